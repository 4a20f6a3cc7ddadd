"""Prepared episodes on the device, at one bit a pixel."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core import platform
from jaxenv.core.checks import Numbers, is_traced
from jaxenv.core.errors import InputError, first_line, naming
from jaxenv.core.memory import aligned_empty, host_bytes
from jaxenv.core.params import EnvParams
from jaxenv.core.sources import Origin, Source, hash_of, hashes_of
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.files import PathLike, absolute, last_change, load_npy
from jaxenv.sequences import backdrops
from jaxenv.sequences.frames import Preparation, packed

FORMAT_VERSION = 1
NOTES = "recording.json"
MOST_ACTIONS = 4096
_CHUNK_BYTES = 16 * 2**20


class Arrays(NamedTuple):
    """Arrays with a leading axis of episodes."""

    frames: jax.Array  # uint8 (steps + 1, height, ceil(width / 8)), packed bits; see `_in_lanes`
    actions: jax.Array  # int32 (steps,)
    rewards: jax.Array  # float32 (steps,)
    lengths: jax.Array  # int32 (), the real steps; the rest is padding


class Episodes(EnvParams):
    """Prepared episodes: a pytree to pass as an argument. `load` reads them from files.

    Args:
        states: (episodes, steps + 1, height, width), with or without a last axis of 1, 3 or 4
            channels; numbers in 0..255, or floats in 0..1.
        actions: whole numbers (episodes, steps).
        rewards: (episodes, steps).
        preparation: how pictures become frames. By default its threshold and cleared rows are
            those that keep the most of what moves in the first thousand steps.
        lengths: (episodes,), the real steps of episodes that ended early.
        num_actions: by default one more than the highest action.
    """

    data: Arrays
    size: tuple[int, int]
    num_actions: int
    threshold: int
    cleared_rows: int

    def __init__(
        self,
        states: Numbers,
        actions: Numbers,
        rewards: Numbers,
        preparation: Preparation = Preparation(),  # noqa: B008
        *,
        lengths: Numbers | None = None,
        num_actions: int | None = None,
    ) -> None:
        array = _numbers("states", states)
        self._fill(lambda: array, actions, rewards, lengths, num_actions, preparation, None)

    def __repr__(self) -> str:
        return (
            f"sequences.Episodes({len(self)} episodes of {self.steps} steps, "
            f"{self.size[0]}x{self.size[1]}, {self.num_actions} actions)"
        )

    @property
    def steps(self) -> int:
        """The steps in each episode, padding included."""
        return self.row.actions.shape[0]

    @property
    def preparation(self) -> Preparation:
        """How the pictures became frames."""
        return Preparation(threshold=self.threshold, size=self.size, cleared_rows=self.cleared_rows)

    def subset(self, indices: PyTree) -> Episodes:
        """The episodes at a list of positions, a slice or a boolean mask.

        A traced position that is out of range gives an episode of NaN rewards.
        """
        if is_traced((indices, self.data if self.is_placed else None)):
            rows = indices if is_traced(indices) else datafile.row_indices(indices, len(self))
            return self.with_data(jax.tree.map(lambda leaf: jnp.take(leaf, rows, 0), self.data))
        rows, hashes = datafile.row_indices(indices, len(self)), self.source.hashes
        source = Source.of(self.source.read(rows), None, hashes and hashes()[rows].copy)
        origin = self.source.origin and self.source.origin.subset(rows)
        return self.with_source(dataclasses.replace(source, origin=origin))

    def frames(self, episode: ArrayLike, time: ArrayLike) -> jax.Array:
        """uint8 (..., height, width) of 0 and 1, for positions that broadcast together."""
        for name, place, count in (("episode", episode, len(self)), ("time", time, self.steps + 1)):
            if not is_traced(place) and not np.isin(place, np.arange(-count, count)).all():
                raise InputError(f"{name} must be one of 0..{count - 1}, not {place}")
        octets = self.data.frames.at[episode, jnp.minimum(time, self.steps)].get(mode="clip")
        if self.data.frames.ndim == 3:
            shape = self.size[0], -(-self.size[1] // 8)
            octets = octets[..., : shape[0] * shape[1]].reshape(*octets.shape[:-1], *shape)
        return jnp.unpackbits(octets, axis=-1, count=self.size[1])

    def _fill(
        self,
        states: Callable[[], np.ndarray],
        actions: Numbers,
        rewards: Numbers,
        lengths: Numbers | None,
        num_actions: int | None,
        preparation: Preparation,
        indices: datafile.Indices,
    ) -> None:
        shape = states().shape
        if len(shape) not in (4, 5) or shape[4:] not in ((), (1,), (3,), (4,)) or not all(shape):
            raise InputError(
                f"states must be (episodes, steps + 1, height, width, 1, 3 or 4), not {shape}"
            )
        count, steps = shape[0], shape[1] - 1
        actions, rewards = (
            _per_step("actions", actions, shape),
            _per_step("rewards", rewards, shape),
        )
        lengths = np.full(count, steps) if lengths is None else _numbers("lengths", lengths)
        if lengths.shape != (count,) or not np.isin(lengths, np.arange(1, steps + 1)).all():
            raise InputError(f"lengths must be {count} whole numbers from 1 to {steps}")
        known = np.isin(actions, np.arange(num_actions or MOST_ACTIONS))
        if not known.all():
            highest = (num_actions or MOST_ACTIONS) - 1
            raise InputError(f"actions must be whole, 0 to {highest}, not {actions[~known][0]}")
        rows = datafile.row_indices(indices, count)
        scale, in_lanes = _scale(states, rows), platform.tuning().tiles == "lanes"
        preparation = backdrops.resolved(preparation, states())
        small = actions.astype(np.int32), rewards.astype(np.float32), lengths.astype(np.int32)

        def read(chosen: np.ndarray) -> Arrays:
            frames = _prepared(states, rows[chosen], preparation, scale)
            arrays: PyTree = (
                _in_lanes(frames) if in_lanes else frames,
                *(array[rows[chosen]] for array in small),
            )
            return Arrays(*arrays)

        def digest() -> str:
            ends = [hash_of(states()[row, [0, -1]]).encode() for row in rows]
            return hash_of([np.array(ends), *(array[rows] for array in small)])

        def hashes() -> np.ndarray:
            return hashes_of((states()[row, [0, -1]], small[0][row]) for row in rows)

        source = Source(len(rows), read, digest, hashes)
        # Preparing is slow, so frames that fit are kept. With several processes, each needs few.
        if jax.process_count() == 1 and len(rows) * source.row_bytes < host_bytes() / 4:
            hashed = digest()  # now, so that the pictures can be let go
            source = Source.of(read(np.arange(len(rows))), lambda: hashed, hashes().copy)
        _check_not_blank(
            lambda i: _prepared(states, rows[[i]], preparation, scale), len(rows), preparation
        )
        EnvParams.__init__(
            self,
            source=source,
            size=tuple(preparation.size),
            threshold=preparation.threshold,
            cleared_rows=preparation.cleared_rows,
            num_actions=num_actions or int(actions.max()) + 1,
        )


def load(
    folder: PathLike,
    preparation: Preparation = Preparation(),  # noqa: B008
    *,
    indices: datafile.Indices = None,
    num_actions: int | None = None,
) -> Episodes:
    """Read `states.npy`, `actions.npy` and `rewards.npy`, and `lengths.npy` if it is there.

    The states are mapped and prepared in chunks, so they may be far larger than memory.
    `indices` picks episodes.
    """
    folder, episodes = Path(folder), object.__new__(Episodes)
    load_npy(folder / "states.npy")
    written = last_change(folder / "states.npy")
    actions, rewards = (load_npy(folder / f"{name}.npy") for name in ("actions", "rewards"))
    lengths = load_npy(folder / "lengths.npy") if (folder / "lengths.npy").exists() else None
    num_actions = num_actions or _notes(folder).get("num_actions")

    def states() -> np.ndarray:
        """Mapping the file afresh for each chunk lets the pages already read leave memory."""
        if last_change(folder / "states.npy") != written:
            raise InputError(f"{folder} was replaced after it was opened; load it again")
        return _numbers("states", load_npy(folder / "states.npy"))

    with naming(folder):
        episodes._fill(states, actions, rewards, lengths, num_actions, preparation, indices)
    rows = datafile.row_indices(indices, len(actions))
    origin = Origin(str(absolute(folder)), fingerprint(folder), rows, is_loaded=False)
    return episodes.with_source(dataclasses.replace(episodes.source, origin=origin))


def split(
    key: jax.Array, episodes: Episodes, train_ratio: float = 0.8
) -> tuple[Episodes, Episodes]:
    """Shuffle the episodes; the first `int(train_ratio * episodes)` train, and the rest test."""
    count = len(episodes)
    cut = int(train_ratio * count) if 0 < train_ratio < 1 else 0
    if not 0 < cut < count:
        raise InputError(f"train_ratio {train_ratio} of {count} episodes leaves one side empty")
    order = jax.random.permutation(key, count)
    return episodes.subset(order[:cut]), episodes.subset(order[cut:])


def fingerprint(folder: PathLike) -> str:
    """A hash of the actions, the rewards, and each episode's first and last picture."""
    digest = hashlib.sha256()
    for name in ("actions", "rewards"):
        digest.update(load_npy(Path(folder) / f"{name}.npy").tobytes())
    states = np.atleast_3d(load_npy(Path(folder) / "states.npy"))
    for episode in states:
        digest.update(episode[:1].tobytes() + episode[-1:].tobytes())
    return digest.hexdigest()[:16]


def recorded_game(folder: PathLike) -> str | None:
    """The Gymnasium id that `record` noted, if there is one."""
    return _notes(Path(folder)).get("environment")


def _notes(folder: Path) -> Json:
    """What `record` wrote about a recording; nothing for a user's own files."""
    with contextlib.suppress(FileNotFoundError), naming(folder / NOTES):
        try:
            notes = json.loads((folder / NOTES).read_text(encoding="utf-8-sig"))
        except ValueError as error:
            raise InputError(f"not valid JSON: {first_line(error)}") from error
        datafile.check_version(notes["format_version"], FORMAT_VERSION)
        return notes
    return {}


def _numbers(name: str, values: Numbers) -> np.ndarray:
    values = np.asarray(values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must be one array of numbers, not of {values.dtype}")
    return values


def _per_step(name: str, values: Numbers, states_shape: tuple[int, ...]) -> np.ndarray:
    values, shape = _numbers(name, values), (states_shape[0], states_shape[1] - 1)
    if values.shape not in (shape, (*shape, 1)) or not values.size:
        raise InputError(
            f"states hold {shape[0]} episodes of {shape[1]} steps and a last picture, "
            f"but {name} have shape {values.shape}"
        )
    if not np.isfinite(values).all():
        raise InputError(f"{name} hold NaN or infinite values")
    return values.reshape(shape)


def _chunks(
    states: Callable[[], np.ndarray], rows: np.ndarray
) -> Iterator[tuple[tuple[int, slice], np.ndarray]]:
    """Runs of pictures (steps, height, width, channels), each with its place among the rows."""
    length, parts = states().shape[1], -(-states()[0].nbytes // _CHUNK_BYTES)
    chunk = -(-length // parts)
    for position, row in enumerate(rows):
        for start in range(0, length, chunk):
            span = slice(min(start, length - chunk), start + chunk)  # one shape, one program
            pictures = states()[row, span]
            yield (position, span), pictures.reshape(*pictures.shape[:3], -1)


def _scale(states: Callable[[], np.ndarray], rows: np.ndarray) -> int:
    """What brings the pictures to 0..255."""
    if states().dtype == np.uint8:
        return 1
    ends = np.array([(part.min(), part.max()) for _, part in _chunks(states, rows)], float)
    if not (ends.min() >= 0 and ends.max() <= 255):
        raise InputError(f"states must be within 0..255, but span {ends.min()} to {ends.max()}")
    return 255 if ends.max() <= 1 else 1


def _prepared(
    states: Callable[[], np.ndarray], rows: np.ndarray, preparation: Preparation, scale: int
) -> np.ndarray:
    height, width = preparation.size
    frames = aligned_empty((len(rows), states().shape[1], height, -(-width // 8)), np.uint8)
    with jax.ensure_compile_time_eval():  # the frames' first use may be in a traced function
        for place, pictures in _chunks(states, rows):
            if pictures.dtype != np.uint8:
                pictures = np.rint(pictures * np.float32(scale)).astype(np.uint8)
            frames[place] = packed(jax.device_put(pictures, may_alias=True), preparation)
    return frames


def _in_lanes(frames: np.ndarray) -> np.ndarray:
    """Each frame as one row, padded to a TPU's tiles. It would copy the whole table otherwise."""
    rows = frames.reshape(*frames.shape[:2], -1)
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 32), (0, -rows.shape[2] % 128)))


def _check_not_blank(
    episode: Callable[[int], np.ndarray], count: int, preparation: Preparation
) -> None:
    for blank, cause in ((0, "no pixel is above"), (1, "every pixel is above")):
        row = np.packbits(np.full(preparation.size[1], blank, np.uint8))
        episodes = map(episode, range(count))
        if all((frames[:, :, preparation.cleared_rows :] == row).all() for frames in episodes):
            raise InputError(
                f"every frame comes out blank: {cause} threshold {preparation.threshold}"
            )
