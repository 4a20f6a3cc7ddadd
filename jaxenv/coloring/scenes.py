"""A dataset or its file, as the arrays that a device holds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxenv.coloring import patches
from jaxenv.coloring.dataset import KIND, Dataset, read_rows
from jaxenv.core.errors import InputError
from jaxenv.core.sources import Source
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.files import PathLike

_MOST_PATCHES = 2**31 - 1


class Scenes(NamedTuple):
    """The dataset's arrays. `ids` keeps the low 32 bits.

    Images of mixed sizes are `patches.packed`, and `starts` holds the first patch of each.
    """

    images: jax.Array
    shapes: jax.Array
    labels: jax.Array | None
    ids: jax.Array | None
    starts: jax.Array | None = None


class Index(NamedTuple):
    """The small arrays of every image, and functions from positions to a name and to images."""

    shapes: np.ndarray
    ids: np.ndarray | None
    name: Callable[[int], str]
    read: Callable[[np.ndarray], Dataset]
    provenance: Json


def opened(dataset: Dataset | PathLike, indices: datafile.Indices) -> tuple[Source, Index]:
    """The images at `indices`. A file's pixels are not read yet."""
    if isinstance(dataset, Dataset):
        held = dataset if indices is None else dataset.subset(indices)
        index = Index(held.shapes, held.ids, held.names.__getitem__, held.subset, held.provenance)
        hashed = held.fingerprint, held.hashes
        source = _source(index, *hashed) if held.is_mixed else Source.of(_stacked(held), *hashed)
        return dataclasses.replace(source, origin=held.origin), index
    if not isinstance(dataset, str | os.PathLike):
        raise InputError(
            f"Params needs a coloring.Dataset or its file, not {type(dataset).__name__}"
        )
    header = datafile.read_header(dataset, KIND)
    rows, arrays = datafile.row_indices(indices, header.rows), header.arrays
    index = Index(
        arrays["shapes"].read(rows),
        arrays["ids"].read(rows) if "ids" in arrays else None,
        lambda i: header.texts("names", rows[[i]])[0],
        lambda chosen: read_rows(header, rows[chosen]),
        header.details["provenance"],
    )
    source = _source(
        index, lambda: header.fingerprint_of(rows), lambda: header.hashes(rows, read_rows)
    )
    return dataclasses.replace(source, origin=header.origin(rows, is_loaded=False)), index


def source_of(scenes: Scenes) -> Source:
    """The rows of arrays that are placed already."""
    if scenes.starts is None:
        return Source.of(scenes)
    return opened(as_dataset(scenes), None)[0]


def as_dataset(scenes: Scenes) -> Dataset:
    """The same images on the host, without their names."""
    images, shapes, labels, ids, starts = jax.device_get(scenes)

    def each(rows: np.ndarray) -> PyTree:
        if starts is None:
            return list(rows)
        return [patches.unpacked(rows, *place) for place in zip(starts, shapes, strict=True)]

    names = ("",) * len(shapes)
    return Dataset(each(images), shapes, None if labels is None else each(labels), ids, names)


def _source(index: Index, digest: Callable[[], str], hashes: Callable[[], np.ndarray]) -> Source:
    if (index.shapes == index.shapes[0]).all():
        return Source(len(index.shapes), lambda rows: _stacked(index.read(rows)), digest, hashes)
    counts = patches.patch_counts(index.shapes)
    largest = np.sort(counts)[::-1].cumsum()

    def length(rows: int) -> int:
        """Any so many images must fit, as every device's arrays have one shape."""
        return -(-int(largest[min(rows, len(largest)) - 1]) // rows)

    def read(rows: np.ndarray) -> Scenes:
        distinct, places = np.unique(rows, return_inverse=True)
        held, room = index.read(distinct), (len(rows), length(len(rows)))
        if room[0] * room[1] > _MOST_PATCHES:
            raise InputError("a device can hold 500 billion pixels; set data_memory lower")
        images, labels = zip(*map(held.example, range(len(held))), strict=True)
        dims, starts = held.shapes.shape[1], counts[distinct].cumsum() - counts[distinct]
        arrays: PyTree = [patches.packed(images, dims, room), held.shapes[places], None, None]
        if held.ids is not None:
            numbers: np.ndarray = patches.packed(labels, dims, room).astype(
                _label_type(held), copy=False
            )
            arrays[2:] = numbers, held.ids[places].astype(np.uint32)
        return Scenes(*arrays, starts[places].astype(np.int32))  # type: ignore[call-arg]

    def resized(row: PyTree, rows: int) -> Scenes:
        return row._replace(
            **{
                name: jax.ShapeDtypeStruct((length(rows), *leaf.shape[1:]), leaf.dtype)
                for name in ("images", "labels")
                if (leaf := getattr(row, name)) is not None
            }
        )

    return Source(len(counts), read, digest, hashes, resized=resized)


def _label_type(dataset: Dataset) -> type:
    assert dataset.ids is not None
    return np.uint16 if dataset.ids.shape[1] <= 2**16 else np.uint32


def _stacked(dataset: Dataset) -> Scenes:
    window = (slice(None), *map(slice, dataset.shapes[0]))
    labels = None if dataset.labels is None else dataset.labels[window]
    ids = None if dataset.ids is None else dataset.ids.astype(np.uint32)
    arrays: PyTree = dataset.images[window], dataset.shapes, labels, ids
    return Scenes(*arrays)
