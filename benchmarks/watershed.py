"""What a skeptic tries first on the coloring tasks: a threshold, and a watershed."""

from __future__ import annotations

import numpy as np
from scipy import ndimage
from skimage import filters, segmentation

from jaxenv.coloring.metrics import without_small

_SMOOTHING, _SMALLEST_MARKER = 0.7, 10
_GROUND = 0.25  # darker than any cell or worm


class Watershed:
    """A policy for `jit=False`. It labels the first observation, and then plays each label's bits.

    Args:
        splits: False plays the foreground alone, which is a threshold.
    """

    def __init__(self, splits: bool = True) -> None:
        self._splits, self._step, self._colors = splits, 0, np.zeros(0, int)

    def reset(self) -> None:
        """Begin an episode."""
        self._step = 0

    def __call__(self, key: object, observation: np.ndarray) -> np.ndarray:
        """The next bit of each pixel's color."""
        if not self._step:
            image = ndimage.gaussian_filter(observation[..., 0], _SMOOTHING)
            inside = (image > _GROUND) | (np.median(image) > _GROUND)
            labels = _basins(image, inside) if self._splits else inside.astype(int)
            self._colors = _parted(labels)[labels]
        self._step += 1
        return self._colors >> self._step - 1 & 1


def _basins(image: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Cells are flooded up to their dark walls, and shapes on a ground from their bright parts."""
    height = ndimage.gaussian_laplace(np.log(image), 1) if inside.all() else -image
    low = filters.threshold_otsu(height[inside]) / (2 if inside.all() else 1)
    markers = ndimage.label(ndimage.binary_opening(inside & (height < low)))[0]
    return segmentation.watershed(height, without_small(markers, _SMALLEST_MARKER), mask=inside)


def _parted(labels: np.ndarray) -> np.ndarray:
    """A color for each label. Each bit parts as much as it can of the borders that are left."""
    count = labels.max() + 1
    borders = np.zeros((count, count))
    for axis in range(labels.ndim):
        along = np.moveaxis(labels, axis, 0)
        np.add.at(borders, (along[:-3], along[3:]), 1)
    borders = (borders + borders.T) * (1 - np.eye(count))
    borders[0] = borders[:, 0] = 0
    colors = np.minimum(np.arange(count), 1)
    for bit in range(1, 6):
        left, sides = borders * (colors[:, None] == colors), np.ones(count)
        while (gains := sides * (left @ sides)).max() > 0:
            sides[gains.argmax()] *= -1
        colors |= (sides < 0) << bit
    return colors
