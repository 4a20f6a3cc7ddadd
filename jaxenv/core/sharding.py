"""Dealing a dataset's rows out to the devices, and work out to the processes. Host code."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxenv.core import mesh
from jaxenv.core.params import EnvParams, Shard
from jaxenv.core.types import PyTree


class Shares(NamedTuple):
    """Each device's part of a dataset.

    Attributes:
        rows: for each of this process's devices, its positions in the source.
        counts: int (devices,), the rows of every device of every process.
        weights: float32 (devices,), with a mean of 1. Weighted so, every example counts the same.
    """

    rows: list[np.ndarray]
    counts: np.ndarray
    weights: np.ndarray


def deal(params: EnvParams, copied: bool = False) -> Shares:
    """Share the examples out, or give each device a copy of all.

    Processes that were each given other data keep it to themselves.
    """
    owners = np.array([device.process_index for device in mesh.all_devices().devices])
    mine, hashes = owners == jax.process_index(), data_of_processes(params)
    if (hashes == hashes[0]).all() and copied:
        parts = [_dealt(len(params), 1)] * len(owners)
    elif (hashes == hashes[0]).all():
        parts = [_dealt(len(params), len(owners))]
    else:
        parts = [_dealt(count, np.sum(owners == i)) for i, (count, _) in enumerate(hashes)]
    starts, counts, worth = map(np.concatenate, zip(*parts, strict=True))
    rows = [start + np.arange(n) for start, n in zip(starts[mine], counts[mine], strict=True)]
    return Shares(rows, counts, (worth / worth.mean()).astype(np.float32))


def data_of_processes(params: EnvParams) -> np.ndarray:
    """int (processes, 2): how many examples each was given, and a hash of them."""
    mark = int(params.source.fingerprint[:7], 16) if jax.process_count() > 1 else 0
    return gathered(np.array([len(params), mark], np.int32))


def distribute(params: PyTree) -> PyTree:
    """The parameters on the mesh, with the data split among the devices and the rest copied."""
    if not isinstance(params, EnvParams):
        return jax.tree.map(_copied, params)
    return place(params, deal(params))


def place(params: EnvParams, shares: Shares) -> EnvParams:
    """Read each device's rows from the source onto it, padded to one length."""
    devices, length = mesh.all_devices(), int(shares.counts.max())
    split = NamedSharding(devices, PartitionSpec(mesh.AXIS))

    def piece(rows: np.ndarray, device: jax.Device) -> PyTree:
        arrays = params.source.read(np.resize(rows, length))
        # Waiting lets the host's copy go before the next device's is read.
        return jax.block_until_ready(jax.device_put(arrays, device, may_alias=True))

    def joined(*pieces: jax.Array) -> jax.Array:
        shape = (devices.size * length, *pieces[0].shape[1:])
        return jax.make_array_from_single_device_arrays(shape, split, list(pieces))

    if devices.size == 1 and length == len(params) and params.is_placed:
        pieces = [jax.device_put(params.data, devices.local_devices[0], may_alias=True)]
    else:
        pieces = list(map(piece, shares.rows, devices.local_devices))
    shard = jax.tree.map(
        lambda leaf: jax.make_array_from_callback(leaf.shape, split, leaf.__getitem__),
        _shard(shares),
    )
    return jax.tree.map(_copied, params.with_data(None)).with_data(
        jax.tree.map(joined, *pieces), shard
    )


def layout(params: object, shares: Shares | None, devices: Mesh) -> PyTree:
    """The shapes, dtypes and shardings that `place` gives, without reading the data."""
    if isinstance(params, EnvParams) and shares is not None:
        length = int(shares.counts.max())
        rows, row = devices.size * length, params.source.row_among(length)
        data = jax.tree.map(lambda x: jax.ShapeDtypeStruct((rows, *x.shape), x.dtype), row)
        params = params.with_data(data, _shard(shares))
    return jax.tree.map(
        lambda leaf, spec: jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=NamedSharding(devices, spec)
        ),
        jax.eval_shape(lambda tree: tree, params),
        mesh.specs(params, devices),
    )


def gathered(array: np.ndarray) -> np.ndarray:
    """Every process's array of one shape, along a new leading axis."""
    if jax.process_count() == 1:
        return array[None]
    return np.asarray(multihost_utils.process_allgather(array))


def among_processes(
    work: Callable[[np.ndarray], np.ndarray], rows: np.ndarray, at_once: int = 2**31
) -> np.ndarray:
    """`work(rows)`, float32 (rows, ...), with each process doing its part and getting the whole."""
    parts = np.array_split(rows, jax.process_count())
    mine = parts[jax.process_index()]
    mine = mine if len(mine) else parts[0][:1]  # a process with no part must learn the shape
    blocks = np.split(mine, range(at_once, len(mine), at_once))
    results = np.concatenate(list(map(work, blocks)), dtype=np.float32)
    padded = gathered(np.resize(results, (len(parts[0]), *results.shape[1:])))
    return np.concatenate([each[: len(part)] for each, part in zip(padded, parts, strict=True)])


def _dealt(count: int, devices: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each device's first row, its number of rows, and how many examples those are worth."""
    if count < devices:
        starts = np.arange(devices) % count
        return starts, np.ones(devices, int), 1 / np.bincount(starts)[starts]
    counts = count // devices + (np.arange(devices) < count % devices)
    return np.cumsum(counts) - counts, counts, counts.astype(float)


def _shard(shares: Shares) -> PyTree:
    if (shares.weights == 1).all() and (shares.counts == shares.counts[0]).all():
        return None
    counts: PyTree = shares.counts.astype(np.int32)
    weights: PyTree = shares.weights
    return Shard(0 * counts, counts, weights)


def _copied(leaf: object) -> jax.Array:
    sharding = NamedSharding(mesh.all_devices(), PartitionSpec())
    array = jax.numpy.asarray(leaf, jax.numpy.asarray(leaf).dtype)
    if jax.process_count() == 1:
        return jax.device_put(array, sharding)
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)
