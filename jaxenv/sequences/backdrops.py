"""What stands still in a game's pictures, and the preparation that keeps what moves."""

from __future__ import annotations

import numpy as np
from etils import epy

from jaxenv.core.errors import remark
from jaxenv.core.settings import fallbacks, filled, unresolved, values_of
from jaxenv.sequences.frames import Preparation

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image

_MOST_CHANGES = 0.03
_MARGIN = 2
_STUDIED_STEPS = 1000
_MOST_LOST = 0.25  # of what moves


def gray(picture: np.ndarray) -> np.ndarray:
    """uint8 (height, width), from uint8 with or without a last axis of 1, 3 or 4 channels."""
    if picture.shape[2:] in ((), (1,)):
        return picture.reshape(picture.shape[:2])
    return np.asarray(Image.fromarray(picture).convert("L"))


def backdrop_of(pictures: np.ndarray) -> tuple[np.ndarray, int]:
    """The scenery and the commonest gray, from consecutive uint8 (steps, height, width).

    Scenery has one gray for most of the time, and seldom changes. The rest is that commonest gray.
    """
    some = pictures[:: -(-len(pictures) // 255)]
    usual = np.sort(some, axis=0)[len(some) // 2]
    blank = int(np.bincount(usual.ravel()).argmax())
    is_still = (pictures[1:] != pictures[:-1]).sum(0) <= _MOST_CHANGES * len(pictures) + 1
    return np.where(is_still & ((some == usual).mean(0) > 0.5), usual, np.uint8(blank)), blank


def first_row(backdrop: np.ndarray, blank: int) -> int:
    """Where play begins: under a wall across the top quarter, above which games show the score."""
    is_wall = (backdrop != blank).all(1) & (backdrop == backdrop[:, :1]).all(1)
    ends = np.flatnonzero(is_wall[:-1] & ~is_wall[1:]) + 1
    return int(ends[ends <= len(backdrop) // 4].max(initial=0))


def preparation_for(
    backdrop: np.ndarray, blank: int, size: tuple[int, int] = (96, 96)
) -> Preparation:
    """It lights what is brighter than the commonest gray, and clears the score."""
    cleared = first_row(backdrop, blank) * size[0] // len(backdrop)
    return Preparation(threshold=min(blank + _MARGIN, 254), size=size, cleared_rows=cleared)


def resolved(preparation: Preparation, states: np.ndarray) -> Preparation:
    """What was left open, from the first steps of (episodes, steps, height, width, ...).

    Pong's values stand, unless others keep more of what moves.
    """
    if not unresolved(preparation):
        return preparation
    some = np.asarray(states[: -(-_STUDIED_STEPS // states.shape[1]), :_STUDIED_STEPS])
    if some.dtype != np.uint8:
        some = np.nan_to_num(some * (255.0 if some.max() <= 1 else 1)).clip(0, 255).astype(np.uint8)
    pictures = np.stack([gray(picture) for episode in some for picture in episode])
    backdrop, blank = backdrop_of(pictures)
    bright = values_of(preparation_for(backdrop, blank, preparation.size), Preparation)
    dark = bright | {"threshold": max(blank - _MARGIN, 0)}  # lights the ground, for dark sprites
    pongs = fallbacks(preparation)
    pongs["cleared_rows"] = min(pongs["cleared_rows"], preparation.size[0] - 1)
    choices = [filled(preparation, each) for each in (pongs, bright, dark)]
    lost = np.array([share_lost(pictures, each) for each in choices])
    if lost.min() > _MOST_LOST:
        remark(f"{lost.min():.0%} of what moves vanishes from the frames; see --threshold")
    return choices[lost.argmin()]


def share_lost(pictures: np.ndarray, preparation: Preparation) -> float:
    """How much of the movement in consecutive uint8 (steps, height, width) no frame shows."""
    moved, lit = pictures[1:] != pictures[:-1], pictures > preparation.threshold
    moved[moved.mean((1, 2)) > 0.5] = False  # a flash, or a change of scene
    top = preparation.cleared_rows * pictures.shape[1] // preparation.size[0]
    kept = (moved & (lit[1:] != lit[:-1]))[:, top:].sum()
    return 1 - kept / moved.sum() if moved.any() else 0.0
