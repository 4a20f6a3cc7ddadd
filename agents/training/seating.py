"""Which devices train which members of a run, and the way between them and the host."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxenv.core import mesh, platform
from jaxenv.core.types import PyTree


@dataclass(frozen=True)
class Seating:
    """The members train in groups. A group is one call, with leaves (devices, members, ...).

    Attributes:
        members: how many there are.
        is_dealt: each lies whole on one device. Otherwise all devices share each of them.
        is_population: the devices that share a member each hold a part of its population.
    """

    members: int
    is_dealt: bool
    is_population: bool = False

    @functools.cached_property
    def seats(self) -> np.ndarray:
        """int (groups, devices, members): who trains where. The last one fills the spare seats.

        A CPU's groups run side by side on its cores, with one member on each device.
        """
        count, devices = self.members, jax.device_count()
        if not self.is_dealt:
            return np.broadcast_to(np.arange(count), (1, devices, count))
        rounds = -(-count // devices)
        shape = (-1, devices, 1) if platform.tuning().small_steps else (1, devices, -1)
        return np.minimum(np.arange(rounds * devices), count - 1).reshape(shape)

    @property
    def devices(self) -> Mesh:
        """A dealt member runs outside `mesh.AXIS`, so it takes itself to be alone."""
        return Mesh(mesh.all_devices().devices, ("members" if self.is_dealt else mesh.AXIS,))

    @property
    def sharding(self) -> NamedSharding:
        """That of a group's leaves."""
        return NamedSharding(self.devices, PartitionSpec(*self.devices.axis_names))

    def host_shape(self, like: jax.ShapeDtypeStruct) -> tuple[int, ...]:
        """That of a group's leaf after `to_host`."""
        devices, _, *rest = like.shape
        if self._is_parted:
            rest[0] *= devices
        return self.members, *rest

    def to_host(self, groups: Sequence[PyTree], is_whole: bool = False) -> PyTree:
        """Leaves (members, ...). Metrics are whole on each device, even a population's."""
        if not self.is_dealt and (is_whole or not self.is_population):
            return mesh.first_device(groups[0])
        if jax.process_count() > 1:
            groups = multihost_utils.process_allgather(groups, tiled=True)

        def joined(*leaves: jax.Array) -> np.ndarray:
            pieces = [piece for leaf in leaves for piece in np.asarray(leaf)]
            return np.concatenate(pieces, axis=int(self._is_parted))[: self.members]

        return jax.tree.map(joined, *groups)

    def seated(self, tree: PyTree, is_whole: bool = False) -> list[PyTree]:
        """The inverse of `to_host`."""

        def own(seats: np.ndarray, leaf: np.ndarray) -> jax.Array:
            if self._is_parted and not is_whole:
                return self.put(np.stack(np.split(leaf, len(seats), axis=1)))
            return self.put(leaf[seats])

        return [jax.tree.map(functools.partial(own, seats), tree) for seats in self.seats]

    def put(self, array: np.ndarray) -> jax.Array:
        """A leaf (devices, ...) on its devices."""
        return jax.make_array_from_callback(array.shape, self.sharding, lambda at: array[at].copy())

    @property
    def _is_parted(self) -> bool:
        return self.is_population and not self.is_dealt
