"""An array as an image file stores it, with whatever the file says about it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from jaxenv.core.errors import InputError
from jaxenv.core.memory import check_memory
from jaxenv.io.calibration import Calibration

MAX_VOXELS = 2**31 - 1
_SMOOTH = 16  # the most that a lookup table's color changes from one value to the next


class Raster(NamedTuple):
    """An array as it is stored.

    Attributes:
        values: any numbers.
        axes: a letter for each axis; see `jaxenv.io.axes`.
        palette: uint8 (256, 3), where the values are indices.
        white: the value of black, where 0 is white.
        alpha: the last channel is transparency.
        maybe_color: the first of its unnamed axes is tagged as RGB, which may be a default.
        calibration: the size of a pixel.
        channel_names: as the file has them; often none.
        channel_aliases: another name for each, such as its dye.
        position_names: of the scene, series or well at each position; often none.
    """

    values: np.ndarray
    axes: str
    palette: np.ndarray | None = None
    white: int | None = None
    alpha: bool = False
    maybe_color: bool = False
    calibration: Calibration = Calibration()
    channel_names: tuple[str, ...] = ()
    channel_aliases: tuple[str, ...] = ()
    position_names: tuple[str, ...] = ()


def from_array(values: np.ndarray) -> Raster:
    """An array from Python, where a last axis of 1 to 4 is channels unless its labels have it."""
    if values.ndim < 2 or not values.size or values.dtype.kind not in "biuf":
        raise InputError(
            f"it must hold numbers in 2 or 3 dimensions, not {values.dtype} {values.shape}"
        )
    has_channels = values.ndim > 2 and values.shape[-1] <= 4
    alpha = has_channels and values.shape[-1] == 4 and is_transparency(values[..., 3])
    return Raster(values, "?" * (values.ndim - has_channels) + "S" * has_channels, alpha=alpha)


def is_transparency(plane: np.ndarray) -> bool:
    """Whether a fourth channel is only opaque or clear. Otherwise it is a stain."""
    top = plane.max()
    opaque = (1, 255) if plane.dtype.kind in "bf" else (255, np.iinfo(plane.dtype).max)
    return top in opaque and bool(((plane == top) | (plane == 0)).all())


def is_lookup_table(palette: np.ndarray) -> bool:
    """Whether uint8 (256, 3) colors are one smooth scale, so that the indices are intensities."""
    steps = np.abs(np.diff(palette.astype(int), axis=0)).max(1)
    return bool(steps.max() <= _SMOOTH and np.count_nonzero(steps) > len(steps) / 2)


def check_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that is too large, before it is read."""
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"over the limit of {MAX_VOXELS:,} values")
    check_memory("reading it", math.prod(shape) * dtype.itemsize)


def as_positions(rasters: list[Raster], letter: str) -> list[Raster]:
    """Those of one file as one array with a new first axis, if they are alike."""
    alike = {
        (r.values.shape, r.values.dtype, r.axes, r.calibration[:4], r.channel_names)
        for r in rasters
    }
    seconds = [raster.calibration.seconds for raster in rasters]  # measured, so never quite equal
    if len(alike) > 1 or len(rasters) == 1 or not np.allclose(seconds, seconds[0], rtol=0.05):
        return rasters
    values, axes = np.stack([r.values for r in rasters]), letter + rasters[0].axes
    names = tuple(name for raster in rasters for name in raster.position_names)
    return [rasters[0]._replace(values=values, axes=axes, maybe_color=False, position_names=names)]
