"""The baseline that needs no training: threshold, then watershed. Needs the coloring extra."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxenv.coloring.metrics import instances, scores, without_small
from jaxenv.core.errors import import_extra


class Watershed(NamedTuple):
    """Seeds are the regions brighter than a quantile of the blurred image; they flood the rest."""

    blur: float
    quantile: float
    bright: bool

    def label(self, image: np.ndarray, min_pixels: int) -> np.ndarray:
        """int32 (*space) from a uint8 (*space, channels) image."""
        filters = import_extra("skimage.filters", "coloring")
        segmentation = import_extra("skimage.segmentation", "coloring")
        height = filters.gaussian(image.mean(-1), self.blur) * (1 if self.bright else -1)
        seeds = instances(height > np.quantile(height, self.quantile), min_pixels // 4)
        return without_small(segmentation.watershed(-height, seeds), min_pixels)


def tuned_watershed(examples: Sequence[tuple], min_pixels: int) -> Watershed:
    """The settings with the lowest adapted Rand error on some (image, labels) pairs."""

    def error(baseline: Watershed) -> float:
        labeled = (scores(truth, baseline.label(image, min_pixels)) for image, truth in examples)
        return sum(score["adapted_rand_error"] for score in labeled)

    grid = itertools.product((1.0, 2.5), (0.3, 0.45, 0.6, 0.8), (True, False))
    return min(itertools.starmap(Watershed, grid), key=error)
