"""From labels as people save them to instances numbered from 1."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
from etils import epy

from jaxenv.coloring.stacks import Stack
from jaxenv.core.errors import InputError, check_choice, import_extra
from jaxenv.io.axes import Note

with epy.lazy_imports():
    from scipy import ndimage

Splitting = Literal["auto", "split", "keep"]
Numbered = tuple[np.ndarray, np.ndarray]
_MOST_CLASSES = 3
_MOST_PIECES = 5  # of one instance, such as a leaf that others cover in part
_FALSE_IDS = 0.7  # the least share of a blurred mask's values that cover no area
_CRUMB = 10  # a piece under a tenth of its value's largest does not count


def ids_of(stack: Stack, palette: np.ndarray | None = None) -> np.ndarray:
    """(frames, *space): a number for each id, palette index or color; 0 for black or clear."""
    pixels = stack.frames
    if pixels.shape[-1] in (2, 4):
        if not stack.alpha and pixels.shape[-1] == 2:
            raise InputError("labels must have one channel, or be RGB")
        pixels = pixels[..., :-1] * (pixels[..., -1:] > pixels[..., -1].max() / 2)
    if (pixels == pixels[..., :1]).all():
        ids = pixels[..., 0]
        return _with_black_as_zero(ids, palette) if palette is not None else ids
    if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() >= 2**16:
        raise InputError("labels must have one channel, or be 8- or 16-bit RGB")
    bits = 8 if pixels.dtype == np.uint8 else 16
    return pixels.astype(np.int64) @ np.array([1 << 2 * bits, 1 << bits, 1])


def numbered(labels: np.ndarray) -> Numbered:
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


def as_instances(frames: Sequence[Numbered], splitting: Splitting, note: Note) -> list[Numbered]:
    """The instances in the frames of one file.

    "auto" splits a file that marks every object with one value. Where a pixel classifier gave two
    values and no 0, the one that surrounds the other's pieces is the background.
    """
    check_choice("labels", splitting, ("auto", "split", "keep"))
    if splitting == "keep":
        return list(frames)
    frames = [sharpened(*frame, note) for frame in frames]
    values = np.unique(np.concatenate([ids[1:] for _, ids in frames]))
    if splitting == "auto" and 1 < len(values) <= _MOST_CLASSES:
        return [_of_classes(*frame, note) for frame in frames]
    is_split = splitting == "split" or len(values) == 1
    return [_split(*frame, note) if is_split else frame for frame in frames]


def sharpened(numbers: np.ndarray, ids: np.ndarray, note: Note) -> Numbered:
    """`numbered` labels without the false ids that resizing or a soft brush leaves at edges.

    Such ids cover no area of their own, and lie beside higher ones.
    """
    if len(ids) <= 1 + _MOST_CLASSES:
        return numbers, ids
    highest = ndimage.maximum_filter(numbers, 3, axes=(-2, -1))
    is_inner = ndimage.minimum_filter(numbers, 3, axes=(-2, -1)) == highest
    inner = np.bincount(numbers[is_inner], minlength=len(ids))[1:]
    is_fringe = np.append(False, inner == 0)[numbers]
    if (
        np.mean(inner == 0) < _FALSE_IDS
        or np.mean(highest[is_fringe] > numbers[is_fringe]) < 0.5
        or inner.sum() < np.count_nonzero(numbers) / 50
    ):
        return numbers, ids
    if inner[(ids[1:] > 0.05 * ids[-1]) & (ids[1:] < 0.95 * ids[-1])].sum() > inner.sum() / 10:
        raise InputError(
            "its edges are blurred into false ids; resize labels by the nearest pixel, or pass "
            "--labels keep"
        )
    note("its edges are soft, so it is cut at half of its brightest value")
    return numbered((ids > ids[-1] / 2)[numbers])


def _of_classes(numbers: np.ndarray, ids: np.ndarray, note: Note) -> Numbered:
    """Labels of only a few values, which may be classes and not instances."""
    each = [np.bincount(ndimage.label(numbers == k)[0].ravel())[1:] for k in range(1, len(ids))]
    pieces = [int(np.sum(sizes > sizes.max() / _CRUMB)) for sizes in each]
    if len(ids) == 3 and numbers.all():
        edges = np.hstack([numbers.take((0, -1), axis).ravel() for axis in (-2, -1)])
        ground = np.bincount(edges).argmax()
        is_around = np.mean(edges == ground) > 0.9
        if pieces[ground - 1] == 1 and (is_around or pieces[2 - ground] > 1):
            note(f"it has two values and no 0, so {ids[ground]} is read as the background")
            return _split(*numbered(numbers != ground), note)
    if max(pieces, default=0) > _MOST_PIECES:
        raise InputError(
            f"its value {ids[1 + np.argmax(pieces)]} marks {max(pieces)} separate objects, so its "
            "values look like classes, not instances; save one class with 0 as the background, or "
            "pass --labels split or --labels keep"
        )
    return numbers, ids


def _split(numbers: np.ndarray, ids: np.ndarray, note: Note) -> Numbered:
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
