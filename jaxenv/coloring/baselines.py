"""What needs no training: Otsu's threshold, and a watershed. Needs the coloring extra."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from etils import epy

from jaxenv.coloring.metrics import instances, object_counts, scores, without_small
from jaxenv.coloring.objects import Objects
from jaxenv.core.errors import import_extra

with epy.lazy_imports():
    from scipy import ndimage

Choice = TypeVar("Choice")
Labeled = tuple[np.ndarray, np.ndarray]


class Otsu(NamedTuple):
    """Connected components of the blurred image, beyond Otsu's threshold."""

    blur: float
    bright: bool

    def label(self, image: np.ndarray, objects: Objects) -> np.ndarray:
        """int32 (*space) from a uint8 (*space, channels) image."""
        return instances(_beyond_otsu(_height(image, self.blur, self.bright, objects)), 1)


class Watershed(NamedTuple):
    """Seeds flood what is beyond Otsu's threshold; or all, where only membranes are background.

    Attributes:
        blur: a Gaussian's sigma, in pixels.
        bright: objects are brighter than what lies between them.
        by_shape: seeds are the peaks of the distance to the background. Otherwise they are the
            brightest regions.
        level: the least distance between peaks, in diameters; or those regions' quantile.
    """

    blur: float
    bright: bool
    by_shape: bool
    level: float

    def label(self, image: np.ndarray, objects: Objects) -> np.ndarray:
        """int32 (*space) from a uint8 (*space, channels) image."""
        height = _height(image, self.blur, self.bright, objects)
        inside, spacing = _beyond_otsu(height), np.array(objects.spacing)
        mask = inside | objects.membranes
        if not inside.any():
            return np.zeros(inside.shape, np.int32)
        if self.by_shape:
            height = _blurred(ndimage.distance_transform_edt(inside, spacing), 1, objects)
            window = 2 * np.rint(self.level * objects.diameter / spacing).astype(int) + 1
            peaks = inside & (height == ndimage.maximum_filter(height, window))
            seeds = ndimage.label(peaks, np.ones((3,) * peaks.ndim))[0]
        else:
            seeds = instances(height > np.quantile(height[mask], self.level), objects.min_pixels)
        return import_extra("skimage.segmentation", "coloring").watershed(-height, seeds, mask=mask)


def tuned_baselines(
    examples: Sequence[Labeled], objects: Objects, min_pixels: int
) -> dict[str, Otsu | Watershed]:
    """Each with the settings that do best on some (image, labels) pairs."""

    def labeled(method: Otsu | Watershed) -> Iterable[Labeled]:
        return ((t, without_small(method.label(i, objects), min_pixels)) for i, t in examples)

    tuned = functools.partial(best_of, labeled=labeled, objects=objects)
    otsu = tuned(itertools.starmap(Otsu, itertools.product((0.5, 1.0, 2.5), (True, False))))
    seeds = [(True, 0.15), (True, 0.25), (True, 0.4), *((False, q) for q in (0.3, 0.45, 0.6, 0.8))]
    grid = itertools.product(
        (1.0, 2.5), (True, False) if objects.membranes else [otsu.bright], seeds
    )
    return {"Otsu": otsu, "watershed": tuned(Watershed(a, b, *c) for a, b, c in grid)}


def best_of(
    choices: Iterable[Choice], labeled: Callable[[Choice], Iterable[Labeled]], objects: Objects
) -> Choice:
    """The one whose (truth, predicted) pairs have the highest `headline_score`."""
    return max(choices, key=lambda choice: headline_score(labeled(choice), objects))


def headline_score(pairs: Iterable[Labeled], objects: Objects) -> float:
    """The accuracy at IoU 0.5 of (truth, predicted) pairs, over all of their objects together.

    Where cells fill the image, it is 1 less the mean adapted Rand error.
    """
    if objects.membranes:
        return 1 - float(np.mean([scores(*pair)["adapted_rand_error"] for pair in pairs]))
    true, found, _, _, matches, *_ = np.sum([object_counts(*pair) for pair in pairs], 0)
    return float(matches / max(true + found - matches, 1))


def _height(image: np.ndarray, blur: float, bright: bool, objects: Objects) -> np.ndarray:
    return _blurred(image.mean(-1, np.float32), blur, objects) * (1 if bright else -1)


def _blurred(values: np.ndarray, sigma: float, objects: Objects) -> np.ndarray:
    return ndimage.gaussian_filter(values, np.divide(sigma, objects.spacing))


def _beyond_otsu(height: np.ndarray) -> np.ndarray:
    return height > import_extra("skimage.filters", "coloring").threshold_otsu(height.ravel())
