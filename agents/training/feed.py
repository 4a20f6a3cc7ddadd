"""Training data on the devices: all of it, or one part at a time while the next is read."""

from __future__ import annotations

import bisect
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh

from agents.training.learner import Pace
from jaxenv.core import EnvParams, InputError, memory, mesh, platform, sharding
from jaxenv.core.types import PyTree

_COPIED_BYTES = 2**26


class Feed:
    """Deals the examples out to the devices, and gives the parameters for each part of them.

    Args:
        params: the environment's parameters.
        gigabytes: what the data may take on each device; by default half of its memory.
        seed: for the order of the examples. Without one, each is played once, on one device.
            With one, small data is copied to all, as an episode may draw several examples.
        devices: the mesh of the programs. If they work alone, each gets all of the data.

    Attributes:
        layout: the shapes and shardings of every part.
        parts: how many parts one pass over the data takes.
        rows: how many examples of a part each device holds.
    """

    def __init__(
        self,
        params: PyTree,
        gigabytes: float | None = None,
        seed: int | None = None,
        devices: Mesh | None = None,
    ) -> None:
        devices = devices or mesh.all_devices()
        self._params, self._seed, self.parts, self.rows = params, seed or 0, 1, 0
        self._reader = ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[PyTree]] = {}
        self.shares = held = None
        if isinstance(params, EnvParams):
            is_small = params.nbytes <= min(_COPIED_BYTES, (gigabytes or np.inf) * 1e9)
            copied = (is_small and seed is not None) or mesh.AXIS not in devices.axis_names
            self.shares = held = sharding.deal(params, copied)
        if self.shares is not None:
            longest = int(self.shares.counts.max())
            self.rows = _rows_that_fit(params, gigabytes, longest)
            self.parts = -(-longest // self.rows)
            if self.parts > 1:
                held = self.shares._replace(counts=np.full_like(self.shares.counts, self.rows))
        self._held = held
        self.layout = sharding.layout(params, held, devices)

    def stay(self, pace: Pace, updates: int) -> int:
        """For how many updates each part stays: whole episodes, and so that every part is met."""
        if self.parts == 1:
            return 2**31
        examples = platform.tuning().passes * self.rows * jax.device_count()
        rounds = min(-(-examples // pace.episodes), updates // self.parts // pace.updates)
        return max(rounds, 1) * pace.updates

    def part(self, number: int, read_ahead: bool = False) -> object:
        """The parameters with this part of the data. The caller must have let go of the last."""
        pending = self._ahead.pop(number, None)
        placed = pending.result() if pending else self._read(number)
        if read_ahead and self.parts > 1:
            self._ahead = {number + 1: self._reader.submit(self._read, number + 1)}
        return placed

    def close(self) -> None:
        """Drop what was read ahead."""
        self._reader.shutdown(wait=False, cancel_futures=True)
        self._ahead = {}

    def rows_of(self, number: int) -> list[np.ndarray]:
        """Each local device's examples in a part. It goes through its share in ever new orders."""
        assert self.shares is not None
        if self.parts == 1:
            return self.shares.rows
        chosen = []
        for rows in self.shares.rows:
            epochs, places = np.divmod(number * self.rows + np.arange(self.rows), len(rows))
            picked = [
                np.random.RandomState([self._seed, epoch]).permutation(rows)[
                    places[epochs == epoch]
                ]
                for epoch in np.unique(epochs)
            ]
            chosen.append(np.sort(np.concatenate(picked)))
        return chosen

    def _read(self, number: int) -> PyTree:
        if self._held is None:
            return sharding.distribute(self._params)
        return sharding.place(self._params, self._held._replace(rows=self.rows_of(number)))


def fits_each_device(params: object, gigabytes: float | None) -> bool:
    """Whether every device of every process can hold all of the data."""
    if not isinstance(params, EnvParams):
        return True
    given = sharding.data_of_processes(params)
    is_same = bool((given == given[0]).all())
    return is_same and _rows_that_fit(params, gigabytes, len(params)) == len(params)


def _rows_that_fit(params: EnvParams, gigabytes: float | None, longest: int) -> int:
    """All of a device's share; or else half of what fits, as the next part needs room too."""
    source, device = params.source, memory.device_bytes()
    if gigabytes is not None:
        allowed = gigabytes * 1e9
    elif device is not None:  # each device's rows pass through the host in turn
        allowed = min(device, memory.host_bytes()) / 2
    else:
        allowed = np.inf if source.in_memory else memory.host_bytes() / 2 / jax.local_device_count()
    fit = bisect.bisect(range(1, longest + 1), allowed, key=source.bytes_of)
    fit = int(sharding.gathered(np.array(fit, np.int32)).min())
    if fit < min(longest, 2):
        raise InputError(
            f"data_memory is {allowed / 1e9:.3g} GB, but must hold two examples of "
            f"{source.row_bytes / 1e9:.3g} GB"
        )
    return fit if fit == longest else fit // 2
