"""From a microscope's values to the bytes that an agent sees."""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, check_choice

with epy.lazy_imports():
    from scipy import ndimage

Intensity = Literal["percentile", "range"]
_PERCENTILES = (1, 99.8)
_FEWEST_PIXELS = 1024  # with fewer, noise cannot be told from detail
_STANDS_OUT = 6  # in standard deviations of the noise, as are the next two
_NOISE_ALONE = 3.5
_EMPTY_SPAN = 32
_DEBRIS = 3  # times as bright as the usual object
_BLOCK = 3


def as_bytes(image: np.ndarray, intensity: str) -> np.ndarray:
    """uint8 from numbers (*space, channels).

    "percentile" stretches each channel, whatever its dtype; see `_normalized`. "range" keeps values
    in 0..255, multiplies floats in 0..1 by 255, and stretches anything deeper, all channels
    together, from the darkest value to the 99.9th percentile.
    """
    check_choice("intensity", intensity, ("percentile", "range"))
    if image.dtype.kind == "f" and not np.isfinite(image).all():
        raise InputError("the image holds NaN or infinite values")
    if intensity == "range":
        return image if image.dtype == np.uint8 else _stretched(image, *_range(image))
    channels = np.moveaxis(image.astype(np.uint8) if image.dtype == bool else image, -1, 0)
    return np.stack([_normalized(channel) for channel in channels], -1)


def _normalized(channel: np.ndarray) -> np.ndarray:
    """uint8 (*space): one channel, from its 1st to its 99.8th percentile.

    Lone pixels, padding, scale bars and bright debris do not count. In a nearly empty field those
    percentiles lie in the noise, so they widen to hold what stands out of it. Where nothing does,
    they widen until the noise stays dark.
    """
    if channel.size < _FEWEST_PIXELS or min(channel.shape[-2:]) < _BLOCK:
        return _stretched(channel, float(channel.min()), float(channel.max()))
    blocks = _block_medians(channel)
    drawn = _drawn(channel, blocks)
    noise = _noise(channel, _as_pixels(~drawn, channel.shape))
    counted = ~drawn & ~_debris(blocks, ~drawn, noise)
    inner = _as_pixels(counted, channel.shape)[..., 1:-1, 1:-1]
    low, high = np.percentile(_despeckled(channel)[inner], _PERCENTILES).tolist()
    values = blocks[counted]
    background = np.median(values)
    if (bright := values[values > background + _STANDS_OUT * noise]).size:
        high = max(high, float(np.percentile(bright, 90)))
    if (dark := values[values < background - _STANDS_OUT * noise]).size:
        low = min(low, float(np.percentile(dark, 10)))
    if noise:
        span = np.interp(np.ptp(values) / noise, (_NOISE_ALONE, _STANDS_OUT), (_EMPTY_SPAN, 0))
        high = max(high, low + noise * float(span))
    if drawn.any():  # white padding would pass for an object
        channel = np.where(_padding(channel), np.array(background, channel.dtype), channel)
    return _stretched(channel, low, high if high > low else float(channel.max()))


def _drawn(channel: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """bool blocks: those that a program filled with the least or the greatest value.

    A background that was cut to 0 looks the same. So what is left must be one field, with a
    background of its own.
    """
    is_flat = functools.reduce(np.logical_and, (each == blocks for each in _in_blocks(channel)))
    drawn = is_flat & ((blocks == channel.min()) | (blocks == channel.max()))
    if not drawn.any():
        return drawn
    drawn = _grown(drawn)
    sizes = np.bincount(ndimage.label(~drawn)[0].ravel())[1:]
    if sizes.max(initial=0) < max(0.9 * sizes.sum(), _FEWEST_PIXELS / _BLOCK**2):
        return np.zeros_like(drawn)
    noise = _noise(channel, _as_pixels(~drawn, channel.shape))
    low, quarter, three_quarters, high = np.percentile(blocks[~drawn], (1, 25, 75, 99.8))
    has_ground = min(quarter - low, high - three_quarters) <= 3 * noise + (high - low) / 10
    return drawn & bool(noise and has_ground)


def _padding(channel: np.ndarray) -> np.ndarray:
    """bool (*space): rows and columns that hold only the greatest value."""
    is_white = channel == channel.max()
    return is_white.all(-1, keepdims=True) | is_white.all(-2, keepdims=True)


def _debris(blocks: np.ndarray, field: np.ndarray, noise: float) -> np.ndarray:
    """bool blocks: the objects that are far brighter than those with most of the objects' area."""
    background = np.median(blocks[field])
    pieces, count = ndimage.label(field & (blocks > background + _STANDS_OUT * noise))
    if count < 3 or not noise:
        return np.zeros_like(field)
    owners, peaks = pieces[pieces > 0], np.zeros(count + 1)
    np.maximum.at(peaks, owners, blocks[pieces > 0] - background)
    return _grown((peaks > _DEBRIS * np.median(peaks[owners]))[pieces])


def _range(image: np.ndarray) -> tuple[float, float]:
    is_16_bit = image.dtype.itemsize == 2 and image.dtype.kind in "iu"
    if not is_16_bit and image.min() >= 0 and image.max() <= 255:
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


def _in_blocks(channel: np.ndarray) -> list[np.ndarray]:
    """Nine views, one for each pixel of a 3x3 block."""
    height, width = (side - side % _BLOCK for side in channel.shape[-2:])
    return [channel[..., y:height:_BLOCK, x:width:_BLOCK] for y, x in np.ndindex(_BLOCK, _BLOCK)]


def _block_medians(channel: np.ndarray) -> np.ndarray:
    """The median of each 3x3 block, which a small cluster of hot pixels does not move."""
    return np.partition(np.stack(_in_blocks(channel), -1), 4)[..., 4].astype(float)


def _as_pixels(blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    edges = [(0, 0)] * (len(shape) - 2) + [(0, side % _BLOCK) for side in shape[-2:]]
    return np.pad(blocks.repeat(_BLOCK, -2).repeat(_BLOCK, -1), edges, mode="edge")


def _grown(blocks: np.ndarray) -> np.ndarray:
    return ndimage.maximum_filter(blocks, 3, axes=(-2, -1))


def _noise(channel: np.ndarray, counted: np.ndarray | None = None) -> float:
    """A standard deviation, from the steps between neighbors less the largest, which are edges."""
    some = np.s_[:: -(-channel.size // 2**20)]
    steps = np.abs(np.diff(channel.reshape(-1, channel.shape[-1])[some].astype(float)))
    if counted is not None:
        steps = steps[counted.reshape(-1, channel.shape[-1])[some, 1:]]
    return float(np.minimum(steps, np.percentile(steps, 95)).mean() * 0.91) if steps.size else 0
