"""From a microscope's values to the bytes that an agent sees."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from jaxenv.core.errors import InputError, check_choice

Intensity = Literal["percentile", "range"]
_PERCENTILES = (1, 99.8)
_FEWEST_PIXELS = 1024  # with fewer, noise cannot be told from detail
_STANDS_OUT = 6  # in standard deviations of the noise, as are the next two
_NOISE_ALONE = 3.5
_EMPTY_SPAN = 32


def as_bytes(image: np.ndarray, intensity: str) -> np.ndarray:
    """uint8 from numbers (*space, channels).

    "percentile" stretches each channel, whatever its dtype; see `limits`. "range" keeps values in
    0..255, multiplies floats in 0..1 by 255, and stretches anything deeper, all channels together,
    from the darkest value to the 99.9th percentile.
    """
    check_choice("intensity", intensity, ("percentile", "range"))
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise InputError("the image holds NaN or infinite values")
    if intensity == "range":
        return image if image.dtype == np.uint8 else _stretched(image, *_range(image))
    channels = np.moveaxis(image.astype(np.uint8) if image.dtype == bool else image, -1, 0)
    return np.stack([_stretched(channel, *limits(channel)) for channel in channels], -1)


def is_shallow(image: np.ndarray) -> bool:
    """Whether the values are already on a scale of 0..1 or 0..255."""
    if image.dtype.itemsize == 2 and image.dtype.kind in "iu":
        return False
    return image.dtype == np.uint8 or bool(image.min() >= 0 and image.max() <= 255)


def limits(channel: np.ndarray) -> tuple[float, float]:
    """The values of one channel (*space) that become 0 and 255.

    They are its 1st and 99.8th percentiles once lone pixels are evened out. In a nearly empty
    field those lie in the noise, so they widen to hold what stands out of it. Where nothing does,
    they widen until the noise stays dark.
    """
    if channel.size < _FEWEST_PIXELS or min(channel.shape[-2:]) < 3:
        return float(channel.min()), float(channel.max())
    low, high = np.percentile(_despeckled(channel), _PERCENTILES).tolist()
    noise, blocks = _noise(channel), _block_medians(channel).astype(float)
    background = np.median(blocks)
    if (bright := blocks[blocks > background + _STANDS_OUT * noise]).size:
        high = max(high, float(np.percentile(bright, 90)))
    if (dark := blocks[blocks < background - _STANDS_OUT * noise]).size:
        low = min(low, float(np.percentile(dark, 10)))
    if noise:
        span = np.interp(np.ptp(blocks) / noise, (_NOISE_ALONE, _STANDS_OUT), (_EMPTY_SPAN, 0))
        high = max(high, low + noise * float(span))
    return low, high if high > low else float(channel.max())


def _range(image: np.ndarray) -> tuple[float, float]:
    if is_shallow(image):
        return 0, 1 if image.dtype.kind in "bf" and image.max() <= 1 else 255
    values = image.astype(np.float32)
    low, bright = float(values.min()), float(np.percentile(values, 99.9))
    return low, bright if bright > low else float(values.max())


def _stretched(values: np.ndarray, low: float, high: float) -> np.ndarray:
    shares = values.astype(np.result_type(values, np.float32))
    shares -= low
    shares /= high - low or 1
    shares.clip(0, 1, out=shares)
    shares *= 255
    return np.rint(shares, out=shares).astype(np.uint8)


def _despeckled(channel: np.ndarray) -> np.ndarray:
    """The inner pixels, each held between the least and the greatest of its four neighbors."""
    inner, before, after = slice(1, -1), slice(None, -2), slice(2, None)
    pairs = (before, inner), (after, inner), (inner, before), (inner, after)
    around = [channel[..., rows, columns] for rows, columns in pairs]
    least, greatest = (functools.reduce(pick, around) for pick in (np.minimum, np.maximum))
    return channel[..., inner, inner].clip(least, greatest)


def _block_medians(channel: np.ndarray) -> np.ndarray:
    """The median of each 3x3 block, which a small cluster of hot pixels does not move."""
    height, width = (side - side % 3 for side in channel.shape[-2:])
    nine = [channel[..., y:height:3, x:width:3].ravel() for y in range(3) for x in range(3)]
    return np.partition(np.stack(nine, -1), 4)[:, 4]


def _noise(channel: np.ndarray) -> float:
    """A standard deviation, from the steps between neighbors less the largest, which are edges."""
    rows = channel.reshape(-1, channel.shape[-1])
    rows = rows[:: -(-rows.size // 2**20)].astype(float)
    steps = np.abs(np.diff(rows))
    return float(np.minimum(steps, np.percentile(steps, 95)).mean() * 0.91)
