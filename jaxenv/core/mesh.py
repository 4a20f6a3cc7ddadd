"""The device mesh. Inside `on_devices` these helpers work across it; outside they do nothing.

Code that uses them therefore runs unchanged on one device, under plain `jit`, or on a pod.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxenv.core.errors import InputError
from jaxenv.core.params import EnvParams

AXIS = "devices"


def all_devices() -> Mesh:
    """One axis over the devices of every process, in process order."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda d: (d.process_index, d.id))), (AXIS,))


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
    return jax.random.fold_in(key, jax.lax.axis_index(AXIS) if _is_inside() else 0)


def mean(tree: Any) -> Any:
    """Average a pytree over the devices."""
    return jax.lax.pmean(tree, AXIS) if _is_inside() else tree


def own_rows(rows: np.ndarray) -> np.ndarray:
    """The rows of a dataset that this process holds. The first repeat to fill every device."""
    padded = np.resize(rows, -(-len(rows) // jax.device_count()) * jax.device_count())
    return np.split(padded, jax.process_count())[jax.process_index()]


def distribute(params: Any) -> Any:
    """Split `params.data`, which holds this process's rows, among devices; copy the rest."""
    mesh = all_devices()

    def place(leaf: Any, spec: PartitionSpec) -> jax.Array:
        if mesh.size == 1:
            return jax.device_put(leaf, NamedSharding(mesh, spec), may_alias=True)
        leaf = np.asarray(leaf)
        if spec and len(leaf) % jax.local_device_count():
            leaf = leaf[np.arange(len(leaf) + -len(leaf) % jax.local_device_count()) % len(leaf)]
        return jax.make_array_from_process_local_data(NamedSharding(mesh, spec), leaf)

    return jax.tree.map(place, params, _specs(params))


def on_every_device(array: np.ndarray) -> jax.Array:
    """A copy for each device, along a new leading axis, to start an `on_devices` state from."""
    sharding = NamedSharding(all_devices(), PartitionSpec(AXIS))
    shape = (jax.device_count(), *array.shape)
    return jax.make_array_from_callback(shape, sharding, lambda _: array[None])


def on_devices(function: Callable[..., Any], params: Any) -> Callable[..., Any]:
    """Run `function(state, params, *shared) -> state` on each device, with its part of the data.

    Every leaf of the state, going in and coming out, has a leading axis of devices.
    """

    def local(state: Any, params: Any, shared: tuple[Any, ...]) -> Any:
        result = function(jax.tree.map(lambda leaf: leaf[0], state), params, *shared)
        return jax.tree.map(lambda leaf: leaf[None], result)

    split = PartitionSpec(AXIS)
    mapped = jax.shard_map(
        local,
        mesh=all_devices(),
        in_specs=(split, _specs(params), PartitionSpec()),
        out_specs=split,
        check_vma=False,
    )
    return lambda state, params, *shared: mapped(state, params, shared)


def first_device(tree: Any) -> Any:
    """This process's first slice of each leaf of an `on_devices` state, on the host."""
    return jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0))[0], tree)


def _specs(params: Any) -> Any:
    specs = jax.tree.map(lambda _: PartitionSpec(), params)
    if isinstance(params, EnvParams):
        return specs._with(data=jax.tree.map(lambda _: PartitionSpec(AXIS), params.data))
    return specs


def _is_inside() -> bool:
    return AXIS in jax.sharding.get_abstract_mesh().manual_axes
