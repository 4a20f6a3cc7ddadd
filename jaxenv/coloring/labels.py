"""From labels as people save them to instances numbered from 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from etils import epy

from jaxenv.coloring.stacks import Stack
from jaxenv.core.errors import InputError, import_extra
from jaxenv.io.axes import Note

with epy.lazy_imports():
    from scipy import ndimage

Splitting = Literal["auto", "split", "keep"]
_WHITE = (255, 65535, 2**24 - 1, 2**48 - 1)


def ids_of(stack: Stack, palette: np.ndarray | None = None) -> np.ndarray:
    """(frames, *space): a number for each id, palette index or color; 0 for black or clear."""
    pixels = stack.frames
    if pixels.shape[-1] in (2, 4):
        if not stack.alpha and pixels.shape[-1] == 2:
            raise InputError("labels must have one channel, or be RGB")
        pixels = pixels[..., :-1] * (pixels[..., -1:] > 0)
    if (pixels == pixels[..., :1]).all():
        ids = pixels[..., 0]
        return _with_black_as_zero(ids, palette) if palette is not None else ids
    if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() >= 2**16:
        raise InputError("labels must have one channel, or be 8- or 16-bit RGB")
    bits = 8 if pixels.dtype == np.uint8 else 16
    return pixels.astype(np.int64) @ np.array([1 << 2 * bits, 1 << bits, 1])


def numbered(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels numbered from 1 with no gaps, and the id that each number stands for."""
    distinct = np.unique(labels)
    if distinct[0] < 0:
        raise InputError(f"labels must not be negative, but one is {distinct[0]}")
    if labels.dtype.kind == "f":
        whole = np.isfinite(distinct) & (distinct == np.floor(distinct))
        if not whole.all():
            raise InputError(f"labels must be whole, but one is {distinct[~whole][0]}")
    if distinct[0] != 0:
        distinct = np.insert(distinct, 0, 0)
    numbers = np.searchsorted(distinct, labels)
    small = len(distinct) <= 2**16
    ids = distinct.astype(np.uint64) * np.uint64(255 if labels.dtype == bool else 1)
    return numbers.astype(np.uint16 if small else np.uint32), ids


def are_masks(ids: Sequence[np.ndarray], ones_too: bool) -> list[bool]:
    """Which images mark all of their objects with one value, from each one's ids.

    White always counts. With `ones_too` any value does, where no image has two.
    """
    any_value = ones_too and all(len(each) <= 2 for each in ids)
    return [len(each) == 2 and (any_value or each[1] in _WHITE) for each in ids]


def split(numbers: np.ndarray, ids: np.ndarray, note: Note) -> tuple[np.ndarray, np.ndarray]:
    """`numbered` labels with each connected piece as an instance of its own."""
    if len(ids) == 2:
        pieces = ndimage.label(numbers)[0]
    else:
        pieces = import_extra("skimage.measure", "coloring").label(numbers, connectivity=1)
    if pieces.max() < len(ids):
        return numbers, ids
    note("one value marks several objects, so it is split into connected components")
    return numbered(pieces)


def _with_black_as_zero(indices: np.ndarray, palette: np.ndarray) -> np.ndarray:
    """A program that sorts a palette can move the black background away from index 0."""
    counts = np.bincount(indices.ravel(), minlength=len(palette))
    black = np.flatnonzero(~palette.any(1) & (counts > 0))
    if len(black) != 1 or counts[black[0]] <= counts[0]:
        return indices
    return np.where(indices == black[0], 0, np.where(indices == 0, black[0], indices))
