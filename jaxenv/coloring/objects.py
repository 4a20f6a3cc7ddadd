"""The size and density of a dataset's objects, and the settings that follow from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epy
from numpy.typing import ArrayLike

from jaxenv.coloring.dataset import Dataset
from jaxenv.coloring.metrics import shared_pixels
from jaxenv.coloring.scenes import Index
from jaxenv.core.errors import InputError
from jaxenv.core.types import Json

with epy.lazy_imports():
    from scipy import ndimage, spatial

_MOST_IMAGES = 64
_DENSEST = 32
_WHOLE, _BROKEN = 0.9, 0.25  # of an object in its largest piece; of the objects
_WARPED_HALF = 0.7  # of a crop's side
_MEMBRANE = 2  # pixels from an object
_CROP_DIAMETERS = {2: 3, 3: 2}
_CROP_LIMITS = {2: (48, 160), 3: (32, 64)}


class Objects(NamedTuple):
    """What labeled images hold. Get it from `measure_objects`.

    Attributes:
        pixels: in the median object.
        diameter: of a disc or a ball of that size, in widths of a pixel.
        neighbors: nine in ten objects have at most so many others close by.
        membranes: the background is only thin lines between the objects.
        anisotropy: a voxel's depth over its width; 1 in 2D.
        dims: 2 or 3.
        image_diameters: a low, the median and a high `typical_diameter` among the images.
    """

    pixels: float
    diameter: float
    neighbors: int
    membranes: bool
    anisotropy: float
    dims: int
    image_diameters: tuple[float, ...] = ()

    @property
    def min_pixels(self) -> int:
        """Anything smaller that is found is taken for a speck."""
        return math.ceil(self.pixels / 20)

    @property
    def sizes(self) -> Json:
        """What a run keeps of them, for `segment`."""
        names = "diameter", "min_pixels", "image_diameters"
        return {name: getattr(self, name) for name in names}

    @property
    def spacing(self) -> tuple[float, ...]:
        """A pixel's side along each axis, in pixel widths."""
        return (self.anisotropy, 1.0, 1.0)[-self.dims :]

    @property
    def crop(self) -> tuple[int, ...]:
        """A size that shows an object with its neighbors."""
        side = np.clip(_CROP_DIAMETERS[self.dims] * self.diameter, *_CROP_LIMITS[self.dims])
        depth = max(8 * round(side / max(self.anisotropy, 1) / 8), 8)
        return (depth, *(16 * round(side / 16),) * 2)[-self.dims :]

    @property
    def settings(self) -> Json:
        """The weights and settings of `Params(preset="data")`."""
        near = int(np.clip(round(self.diameter / 8), 2, 12))
        return {
            "steps": 5 if self.neighbors < 4 else 6,
            "ring_radii": (near, 2 * near + 1),
            "ring_stride": 1,
            "anisotropy": self.anisotropy,
            "min_size": self.min_pixels,
            "score_all": True,
            "object_share": 0.0 if self.membranes else 0.8,
            # A pixel gains by leaving its own object's color once the rings outweigh the merge.
            "split_weight": 0.4,
            "merge_weight": 1.0,
            # Membranes are left to the later steps: a thick one would eat into its cells.
            "first_background_weight": 0.05 if self.membranes else 0.5,
            "background_weight": 0.5,
        }


def spread(count: int, most: int = _MOST_IMAGES) -> np.ndarray:
    """The positions of enough images to measure."""
    return np.arange(0, count, -(-count // most))


def measure_objects(dataset: Dataset) -> Objects:
    """Measure up to 64 of the labeled images, spread evenly."""
    labeled = [dataset.example(i)[1] for i in spread(len(dataset))]
    labels = [each for each in labeled if each is not None and each.any()]
    if not labels:
        raise InputError("these images have no labeled objects to measure")
    areas = np.concatenate([np.bincount(each.ravel())[1:] for each in labels])
    pixels, dims = float(np.median(areas[areas > 0])), labels[0].ndim
    anisotropy = float(dataset.provenance.get("anisotropy") or 1)
    diameter = float(_diameter(pixels * anisotropy, dims))
    typical = [typical_diameter(each, anisotropy) for each in labels]
    # Enlarging an image costs more than shrinking it, and helps only well below what was seen.
    usual = tuple((np.percentile(typical, (2, 50, 90)) * [0.9, 1, 1]).round(1).tolist())
    reach = max(round(diameter / 4), 1)
    neighbors = np.concatenate([_neighbors(each, reach) for each in labels])
    background = sum(np.sum(each == 0) for each in labels)
    far = sum(np.sum(~ndimage.maximum_filter(each > 0, 2 * _MEMBRANE + 1)) for each in labels)
    crowding, is_thin = int(np.percentile(neighbors, 90)), bool(far <= 0.2 * background)
    return Objects(pixels, round(diameter, 1), crowding, is_thin, anisotropy, dims, usual)


def in_pieces(dataset: Dataset) -> bool:
    """Whether others cut many of these 2D images' objects in pieces, as crossing worms do."""
    broken = []
    for labels in () if dataset.labels is None else dataset.labels:
        for number, box in enumerate(ndimage.find_objects(labels), 1):
            if box:
                sizes = np.bincount(ndimage.label(labels[box] == number)[0].ravel())[1:]
                broken.append(sizes.max() < _WHOLE * sizes.sum())
    return sum(broken) > _BROKEN * len(broken)


def diameters(labels: np.ndarray, anisotropy: float = 1) -> np.ndarray:
    """float (objects,): that of a disc or a ball of each one's size."""
    areas = np.bincount(labels.ravel())[1:]
    return _diameter(areas[areas > 0] * anisotropy, labels.ndim)


def typical_diameter(labels: np.ndarray, anisotropy: float = 1) -> float:
    """The median of the objects' diameters, weighted by them; 0 with no object.

    So neither many specks decide it, nor one clump.
    """
    return weighted_median(diameters(labels, anisotropy))


def weighted_median(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """By default each value is its own weight; 0 with no values."""
    order = np.argsort(values)
    totals = (values if weights is None else weights)[order].cumsum()
    return float(values[order][np.searchsorted(totals, totals[-1] / 2)]) if len(values) else 0.0


def _diameter(size: ArrayLike, dims: int) -> np.ndarray:
    return np.multiply(size, (4 if dims == 2 else 6) / math.pi) ** (1 / dims)


def crop_capacity(index: Index, size: Sequence[int]) -> int:
    """Room for the instances of a crop: twice what the densest images ever show in one."""
    assert index.ids is not None
    counts, most = np.count_nonzero(index.ids, axis=1), 0
    densest = index.read(np.sort(np.argsort(counts / index.shapes.prod(1))[-_DENSEST:]))
    for _, labels in map(densest.example, range(len(densest))):
        boxes = [[(s.start, s.stop) for s in box] for box in ndimage.find_objects(labels) if box]
        tree = spatial.KDTree(np.reshape(boxes, (-1, len(size), 2)).mean(-1) / size)
        near = tree.query_ball_point(tree.data, _WARPED_HALF, np.inf, return_length=True)
        most = max(most, near.max(initial=0))
    return int(max(2 * most + 8, *counts[(index.shapes <= size).all(1)], 0))


def _neighbors(labels: np.ndarray, reach: int) -> np.ndarray:
    """For each object, how many others lie `reach` pixels away along a row or a column."""
    down = shared_pixels(labels[..., :-reach, :], labels[..., reach:, :])[:2]
    across = shared_pixels(labels[..., :-reach], labels[..., reach:])[:2]
    pairs = np.unique(np.sort(np.hstack([down, across]), 0), axis=1)
    return np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=int(labels.max()) + 1)[1:]
