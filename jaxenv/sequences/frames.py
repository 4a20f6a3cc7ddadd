"""From recorded pictures to binary frames, on the device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core.checks import is_traced
from jaxenv.core.errors import InputError, check_positive
from jaxenv.core.platform import computed_once
from jaxenv.core.settings import auto, fallbacks, filled

_LARGEST_SIDE = 4096  # keeps the resize's whole-number weights within int32
_GRAY_WEIGHTS = (9798, 19235, 3735)  # ITU-R BT.601, in 32768ths


@dataclass(frozen=True, kw_only=True)
class Preparation:
    """How a picture becomes a frame. A recording chooses what is left open; see `Episodes`."""

    threshold: int = auto(89)
    """A pixel is on where its gray value, from 0 to 255, is above this."""
    size: tuple[int, int] = (96, 96)
    """Height and width to resize to."""
    cleared_rows: int = auto(15)
    """Rows at the top that are turned off, after resizing; in Pong, the score."""

    def __post_init__(self) -> None:
        check_positive(size=min(self.size))
        if max(self.size) > _LARGEST_SIDE:
            raise InputError(f"size must be at most {_LARGEST_SIDE} a side, not {self.size}")
        if not 0 <= (self.threshold or 0) < 255:
            raise InputError(f"threshold must be from 0 to 254, not {self.threshold}")
        if not 0 <= (self.cleared_rows or 0) < self.size[0]:
            raise InputError(f"cleared_rows must be from 0 to {self.size[0] - 1}")


def prepare(
    pictures: jax.Array | np.ndarray, preparation: Preparation = Preparation()
) -> jax.Array:
    """uint8 (..., *size) of 0 and 1, from (..., height, width, 1, 3 or 4).

    Values are in 0..255; any that are not bytes and never above 1 are taken as 0..1. Gray, then
    threshold, then a bilinear resize with half-pixel centers and no anti-aliasing, in exact
    arithmetic and rounded half up. What the preparation leaves open suits Pong.
    """
    if pictures.dtype != np.uint8 and not is_traced(pictures):
        low, high = np.asarray(pictures).min(), np.asarray(pictures).max()
        if not (low >= 0 and high <= 255):
            raise InputError(f"pictures must be within 0..255, but span {low} to {high}")
    return _prepared(pictures, filled(preparation, fallbacks(preparation)))


@functools.partial(jax.jit, static_argnums=1)
def _prepared(pictures: jax.Array, preparation: Preparation) -> jax.Array:
    if pictures.dtype != np.uint8:
        pictures = pictures.astype(jnp.float32) * jnp.where(pictures.max() <= 1, 255, 1)
    return jnp.unpackbits(packed(pictures, preparation), axis=-1, count=preparation.size[1])


@functools.partial(jax.jit, static_argnums=1)
def packed(pictures: jax.Array | np.ndarray, preparation: Preparation) -> jax.Array:
    """`prepare` with eight pixels of a row in each byte, as `numpy.packbits` orders them."""
    if pictures.ndim < 3 or pictures.shape[-1] not in (1, 3, 4):
        raise InputError(f"pictures must end in (height, width, 1, 3 or 4), not {pictures.shape}")
    (height, width), cleared = preparation.size, preparation.cleared_rows
    rows, row_weights = (part[:, cleared:] for part in _taps(pictures.shape[-3], height))
    columns, column_weights = (
        np.pad(part, ((0, 0), (0, -width % 8))) for part in _taps(pictures.shape[-2], width)
    )

    def lit(picked: jax.Array) -> jax.Array:
        values = (jnp.rint(picked) if picked.dtype.kind == "f" else picked).astype(jnp.int32)
        if values.shape[-1] == 1:
            return values[..., 0] > preparation.threshold
        gray = _total(weight * values[..., i] for i, weight in enumerate(_GRAY_WEIGHTS))
        return gray + 2**14 >> 15 > preparation.threshold

    blended = _total(
        lit(_taken(pictures, rows[tap], -3)) * row_weights[tap, :, None].astype(np.int16)
        for tap in (0, 1)
    )
    # With the columns first, picking them and packing them work on long runs of memory.
    by_column = computed_once(blended.reshape(-1, blended.shape[-1]).T)
    octets = jnp.zeros((), jnp.uint8)
    for bit in range(8):
        total = _total(
            _taken(by_column, columns[tap, bit::8], 0) * column_weights[tap, bit::8, None]
            for tap in (0, 1)
        )
        octets |= (total >= 2 * height * width).astype(jnp.uint8) << 7 - bit
    frames = computed_once(octets).T.reshape(*blended.shape[:-1], -1)
    return jnp.pad(frames, [(0, 0)] * (frames.ndim - 2) + [(cleared, 0), (0, 0)])


def _taps(length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """int32 (2, size) each: the two source positions, and weights that sum to `2 * size`."""
    first, share = np.divmod((2 * np.arange(size) + 1) * length - size, 2 * size)
    positions = np.clip([first, first + 1], 0, length - 1)
    return positions.astype(np.int32), np.array([2 * size - share, share], np.int32)


def _total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(operator.add, terms)


def _taken(values: jax.Array | np.ndarray, positions: np.ndarray, axis: int) -> jax.Array:
    return jnp.take(values, positions, axis, mode="clip")
