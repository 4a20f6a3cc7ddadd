"""The device mesh. Inside `on_devices` these helpers work across it; outside they do nothing.

Code that uses them therefore runs unchanged on one device, under plain `jit`, or on a pod.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxenv.core import threefry
from jaxenv.core.errors import InputError
from jaxenv.core.params import EnvParams
from jaxenv.core.types import PyTree

__all__ = ["mean", "own_key", "share", "size"]

AXIS = "devices"
Values = TypeVar("Values")


def size() -> int:
    """How many devices share the work being traced."""
    return jax.lax.axis_size(AXIS) if _is_inside() else 1


def share(setting: str, total: int) -> int:
    """One device's part of a count."""
    if total % size():
        raise InputError(f"{setting} ({total}) must be a multiple of the {size()} devices")
    return total // size()


def own_key(key: jax.Array) -> jax.Array:
    """A key that differs on each device."""
    return threefry.fold_in(key, jax.lax.axis_index(AXIS) if _is_inside() else 0)


def mean(tree: Values, params: object = None) -> Values:
    """Average a pytree over the devices. With `params`, each counts by its share of the data."""
    if not _is_inside():
        return tree
    if isinstance(params, EnvParams) and params.shard is not None:
        weight = params.shard.weight[0]
        tree = jax.tree.map(lambda leaf: weight * leaf, tree)
    return jax.lax.pmean(tree, AXIS)


def all_devices() -> Mesh:
    """One axis over the devices of every process, in process order."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda d: (d.process_index, d.id))), (AXIS,))


def on_every_device(array: np.ndarray) -> jax.Array:
    """A copy for each device, along a new leading axis, to start an `on_devices` state from."""
    sharding = NamedSharding(all_devices(), PartitionSpec(AXIS))
    shape = (jax.device_count(), *array.shape)
    return jax.make_array_from_callback(shape, sharding, lambda _: array[None])


def on_devices(
    function: Callable[..., PyTree], devices: Mesh | None = None
) -> Callable[..., PyTree]:
    """Run `function(state, params, *shared) -> state` on each device, with its part of the data.

    Every leaf of the state, going in and coming out, has a leading axis of devices. On a mesh
    whose axis is not `AXIS`, each device works alone.
    """

    def local(state: object, params: object, shared: tuple[PyTree, ...]) -> PyTree:
        result = function(jax.tree.map(lambda leaf: leaf[0], state), params, *shared)
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf)[None], result)

    def mapped(state: object, params: object, *shared: PyTree) -> PyTree:
        split = PartitionSpec(*(chosen := devices or all_devices()).axis_names)
        return jax.shard_map(
            local,
            mesh=chosen,
            in_specs=(split, specs(params, chosen), PartitionSpec()),
            out_specs=split,
            check_vma=False,
        )(state, params, shared)

    return mapped


def first_device(tree: Values) -> Values:
    """This process's first slice of each leaf of an `on_devices` state, on the host."""
    return jax.tree.map(lambda leaf: np.array(leaf.addressable_data(0))[0], tree)


def specs(params: object, devices: Mesh) -> PyTree:
    """How each leaf of the parameters lies on the mesh: the data split, and the rest copied."""
    copied = jax.tree.map(lambda _: PartitionSpec(), params)
    if not isinstance(params, EnvParams):
        return copied
    split = jax.tree.map(lambda _: PartitionSpec(*devices.axis_names), (params.data, params.shard))
    return copied.with_data(*split)


def _is_inside() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes
