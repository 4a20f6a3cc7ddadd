"""Folders of labels: with their images as a dataset, or scored against other labels."""

from __future__ import annotations

import functools
from pathlib import Path

import numpy as np

from jaxenv.coloring import labels as labeling
from jaxenv.coloring.dataset import Dataset, Example, examples_of
from jaxenv.coloring.intensity import Intensity
from jaxenv.coloring.labels import Splitting
from jaxenv.coloring.layouts import Pair, find_pairs, find_results
from jaxenv.coloring.metrics import pooled, tallied
from jaxenv.coloring.stacks import (
    Channels,
    checked_channels,
    image_stack,
    labeled_stacks,
)
from jaxenv.core.errors import InputError, Remarks, check_choice, naming, remark
from jaxenv.io.axes import Note, checked_axes
from jaxenv.io.files import PathLike
from jaxenv.io.images import JPEG
from jaxenv.io.raster import Raster
from jaxenv.io.rasters import read_rasters
from jaxenv.io.workers import Progress, in_parallel

_LOSSY = (*JPEG, ".heic", ".heif", ".hif")


def read_folder(
    folder: PathLike,
    *,
    axes: str | None = None,
    channels: Channels = None,
    intensity: Intensity = "percentile",
    labels: Splitting = "auto",
    image_key: str | None = None,
    label_key: str | None = None,
    anisotropy: float | None = None,
    progress: Progress | None = None,
) -> Dataset:
    """Read images and their labels. Each frame, position or well becomes an image of its own.

    Args:
        folder: holds `images/` and `masks/`, or `A/` and `B/`; or `x_masks.tif` beside each
            `x.tif`; or a folder for each field, with a mask for each object; or HDF5 files. It may
            also be one HDF5 file.
        axes: the images' axes, such as "TYX" or "ZCYX", in place of what the files say.
        channels: which to keep, by name or counted from 0; by default all.
        intensity: "percentile" stretches each channel of each image; "range" keeps 8-bit values.
        labels: "split" makes each connected piece an instance, and "keep" takes the ids as they
            are. "auto" splits masks that mark every object with one value.
        image_key: the images' array in an HDF5 file; by default "raw".
        label_key: the labels'; by default "label".
        anisotropy: a voxel's depth over its width, in place of what the files say.
        progress: called with the files done and their total.
    """
    check_choice("labels", labels, ("auto", "split", "keep"))
    axes = axes and checked_axes(axes)
    channels = None if channels is None else checked_channels(channels)
    place, remarks = Path(folder), Remarks()
    root = place if place.is_dir() else place.parent

    def read(pair: Pair) -> list[Example]:
        name, note = pair.image.relative_to(root).as_posix(), remarks.about(pair.image)
        pictures = read_rasters(pair.image, note, "image", image_key)
        truths = _label_rasters(pair, label_key, note)
        other = pair.labels[0].parent if pair.by_object else pair.labels[0]
        with naming(pair.image if other == pair.image else f"{pair.image} and {other}"):
            if len(pictures) != len(truths):
                raise InputError(f"{len(pictures)} positions, but labels for {len(truths)}")
            found = []
            for picture, truth in zip(pictures, truths, strict=True):
                image, labeled = labeled_stacks(picture, truth, axes, note)
                ids = labeling.ids_of(labeled, truth.palette)
                image = image.with_channels(channels, note)
                found += examples_of(name, image, ids, intensity, labels, note)
        if len(found) > 1:
            note("each of its frames or positions is an image of its own")
        return found

    with remarks:
        examples = [
            each for found in in_parallel(read, find_pairs(place), progress) for each in found
        ]
        chosen = channels and [*channels]
        recipe = {"made_by": "read_folder", "intensity": intensity, "channels": chosen}
        return Dataset.from_examples(examples, remarks, recipe, anisotropy)


def read_labels(path: PathLike, axes: str | None = None, key: str | None = None) -> np.ndarray:
    """(*frames, *space), with one number for each id, palette index or color."""
    return _ids_and_dims(path, axes, key)[0]


def score_files(
    predicted: PathLike,
    true: PathLike,
    *,
    axes: str | None = None,
    labels: Splitting = "auto",
    key: str | None = None,
    progress: Progress | None = None,
) -> tuple[dict[str, float], int]:
    """`dataset_scores` of any tool's label files, and how many images or frames they hold.

    Args:
        predicted: a file, or a folder.
        true: the same. Files pair by name, but for an ending such as `_labels` or `_masks`.
        axes: such as "TYX", in place of what the files say.
        labels: as for `read_folder`.
        key: the array in an HDF5 file; by default "label".
        progress: called with the files done and their total.
    """
    axes = axes and checked_axes(axes)

    def instances(path: Path, frames: np.ndarray) -> list[np.ndarray]:
        with naming(path):
            each = list(map(labeling.numbered, frames))
            return [n for n, _ in labeling.as_instances(each, labels, remarks.about(path))]

    def tallies(paths: tuple[Path, Path]) -> list[np.ndarray]:
        (found, truth), dims = zip(*(_ids_and_dims(p, axes, key) for p in paths), strict=True)
        if found.shape != truth.shape:
            raise InputError(f"{paths[0]} has shape {found.shape}, but {paths[1]} {truth.shape}")
        frames = (ids.reshape(-1, *ids.shape[-min(dims) :]) for ids in (found, truth))
        pairs = zip(*map(instances, paths, frames), strict=True)
        return [tallied(true_frame, found_frame) for found_frame, true_frame in pairs]

    with Remarks() as remarks:
        files = in_parallel(tallies, find_results(Path(predicted), Path(true)), progress)
        rows = np.array([row for file in files for row in file])
    return pooled(rows), len(rows)


def _ids_and_dims(path: PathLike, axes: str | None, key: str | None) -> tuple[np.ndarray, int]:
    note = functools.partial(remark, place=path)
    raster, *others = _label_rasters(Pair(Path(path), (Path(path),)), key, note)
    with naming(path):
        if others:
            raise InputError("its positions differ in size; save each apart")
        dims = 3 if raster.maybe_color else None
        stack = image_stack(raster._replace(palette=None, white=None), axes, note, dims)
        if stack.pixels.shape[-1] > 1 and "S" not in raster.axes:
            raise InputError("labels must have one channel; name their axes with --axes")
        return labeling.ids_of(stack, raster.palette).reshape(stack.pixels.shape[:-1]), stack.dims


def _label_rasters(pair: Pair, key: str | None, note: Note) -> list[Raster]:
    for path in pair.labels:
        if path.suffix.lower() in _LOSSY:
            raise InputError(f"{path}: its format blurs labels into false ids; use PNG or TIFF")
    if not pair.by_object:
        return read_rasters(pair.labels[0], note, "label", key)
    joined = None
    for number, path in enumerate(pair.labels, 1):
        ids = read_labels(path)
        with naming(path):
            ids = labeling.sharpened(*labeling.numbered(ids), note)[0]
        joined = np.zeros(ids.shape, np.uint32) if joined is None else joined
        inside = ids > 0
        if ids.shape != joined.shape:
            raise InputError(f"{path} has shape {ids.shape}, but {pair.labels[0]} {joined.shape}")
        if (ids[inside] != ids.max()).any():
            raise InputError(f"{path}: the mask of one object must hold 0 and one other value")
        if joined[inside].any():
            note("its objects' masks overlap, and the later file wins")
        joined[inside] = number
    assert joined is not None
    return [Raster(joined, "ZYX"[-joined.ndim :])]
