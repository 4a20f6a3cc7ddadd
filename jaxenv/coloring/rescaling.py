"""Images and labels at another scale, on the host. Needs the coloring extra."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coloring.dataset import Dataset
from jaxenv.core.errors import import_extra
from jaxenv.core.memory import check_memory

_BYTES_A_PIXEL = 24


def rescaled(picture: np.ndarray, zoom: ArrayLike) -> np.ndarray:
    """uint8 (*space, channels) with its sides times one factor, or one for each axis."""
    sides = np.maximum(np.rint(np.multiply(zoom, picture.shape[:-1])), 1)
    if (space := tuple(sides.astype(int).tolist())) == picture.shape[:-1]:
        return picture
    check_memory("rescaling the image", _BYTES_A_PIXEL * math.prod(space))
    resize = import_extra("skimage.transform", "coloring").resize
    return np.rint(resize(picture.astype(np.float32), space, mode="edge")).astype(np.uint8)


def resized_labels(labels: np.ndarray, space: tuple[int, ...]) -> np.ndarray:
    """Labels in another shape, by the nearest pixel."""
    if labels.shape == space:
        return labels
    nearest = [
        (2 * np.arange(n) + 1) * m // (2 * n) for m, n in zip(labels.shape, space, strict=True)
    ]
    return labels[np.ix_(*nearest)]


def rescaled_dataset(dataset: Dataset, zoom: float) -> Dataset:
    """A labeled dataset with every side times a factor."""
    images = [rescaled(dataset.example(i)[0], zoom) for i in range(len(dataset))]
    each = (dataset.example(i)[1] for i in range(len(dataset)))
    labels = [
        resized_labels(np.asarray(a), b.shape[:-1]) for a, b in zip(each, images, strict=True)
    ]
    shapes = np.array([image.shape[:-1] for image in images], np.int32)
    kept = dataset.ids, dataset.names, dataset.provenance, dataset.sources
    return Dataset(images, shapes, labels, *kept)  # type: ignore[arg-type]
