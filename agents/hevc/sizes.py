"""How large a picture is coded."""

from __future__ import annotations

import numbers
from typing import Literal

import numpy as np

from jaxenv.coding.grid import scale_between, scaled
from jaxenv.core import InputError
from jaxenv.vision.task_model import USUAL_INPUT

Scale = float | Literal["auto"] | None
# By level, the side as a share of the model's input. Only `--bpp` goes beyond 0 and 1.
_LEVELS, _SHARES = (-1, 0, 0.2, 1, 1.3, 2), (0.3, 0.85, 1, 1, 1.3, 3)
# A file of 1,500 bytes is best 0.96 times as wide as the usual input, for ResNet-18 and for DETR.
_USUAL_BYTES, _USUAL_SHARE, _GROWTH = 1500, 0.96, 0.38
_LARGEST_SHARE = 1.3  # of the model's input
# A model resizes any other size again, which costs a small input about 6% of the bytes.
_NEAR = 0.71, 1.05
_SMALLER_SHARE, _SMALLER_NEAR = 0.72, (0.85, 1.05)  # a search with ViT gains most from these
_OTHER_SHARES = 2, 0.7, 1
_UNIT = 8


def check_size(scale: Scale, max_side: int | None) -> None:
    """Refuse a bad scale or longest side."""
    if scale not in (None, "auto") and not (isinstance(scale, numbers.Real) and 0 < scale <= 1):
        raise InputError(f"scale must be auto, or above 0 and at most 1, not {scale!r}")
    if max_side is not None and not (isinstance(max_side, numbers.Integral) and max_side > 0):
        raise InputError(f"max_side must be a whole number above 0, not {max_side!r}")


def default_scale(scale: Scale, max_side: int | None, has_mask: bool) -> float | Literal["auto"]:
    """A mask names no model, and so no size to shrink to."""
    return scale or (1.0 if max_side or has_mask else "auto")


def auto_scale(shape: tuple[int, int], model_input: tuple[int, int], level: float) -> float:
    """The factor for a picture's sides that suits a model, where no QPs are known yet."""
    # At low quality a large input has more pixels than the bytes can fill.
    fewer = min(scale_between(model_input, USUAL_INPUT), 1) ** np.clip(1 - level, 0, 1)
    return scale_between(shape, model_input) * float(fewer * np.interp(level, _LEVELS, _SHARES))


def other_scales(shape: tuple[int, int], model_input: tuple[int, int]) -> list[float]:
    """Factors to try where the usual size loses an answer, which resizing alone can do."""
    exact = scale_between(shape, model_input)
    return [*dict.fromkeys(min(exact * share, 1.0) for share in _OTHER_SHARES)]


def for_bytes(
    shape: tuple[int, int],
    model_input: tuple[int, int],
    size: float,
    level: float,
    smaller: bool = False,
) -> tuple[int, int]:
    """The (height, width) that makes the most of `size` bytes, and never a larger one."""
    read = scale_between(USUAL_INPUT, model_input)
    small = min(read, 1)
    share, near = (_SMALLER_SHARE, _SMALLER_NEAR) if smaller else (_USUAL_SHARE, _NEAR)
    side = small * share * (size / small**2 / _USUAL_BYTES) ** _GROWTH
    most = read * max(_LARGEST_SHARE, np.interp(level, _LEVELS, _SHARES))
    factor = scale_between(shape, USUAL_INPUT) * min(side, most)
    exact = scale_between(shape, model_input)
    if read <= 1 and scaled(shape, exact) == tuple(model_input) and near[0] < side / read < near[1]:
        return shrunk(shape, exact)
    if factor >= 1:
        return shape
    # HEVC pads a picture to whole coding units, and codes that too.
    height, width = (
        min(_UNIT * round(side / _UNIT) if side > 12 * _UNIT else side, whole)
        for side, whole in zip(scaled(shape, factor), shape, strict=True)
    )
    return height, width


def shrunk(shape: tuple[int, int], factor: float, max_side: int | None = None) -> tuple[int, int]:
    """A (height, width) in the same proportions, and never a larger one."""
    longest = max_side or max(shape)
    if factor >= 1 and max(shape) <= longest:
        return shape
    height, width = scaled(shape, min(factor, max(longest - longest % 2, 1) / max(shape)))
    return min(height, shape[0], longest), min(width, shape[1], longest)
