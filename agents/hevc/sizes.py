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
    """The factor for a picture's sides that suits a model and a level of quality."""
    # At low quality a large input has more pixels than the bytes can fill.
    fewer = min(scale_between(model_input, USUAL_INPUT), 1) ** np.clip(1 - level, 0, 1)
    return scale_between(shape, model_input) * float(fewer * np.interp(level, _LEVELS, _SHARES))


def shrunk(shape: tuple[int, int], factor: float, max_side: int | None = None) -> tuple[int, int]:
    """A (height, width) in the same proportions, and never a larger one."""
    longest = max_side or max(shape)
    if factor >= 1 and max(shape) <= longest:
        return shape
    height, width = scaled(shape, min(factor, max(longest - longest % 2, 1) / max(shape)))
    return min(height, shape[0], longest), min(width, shape[1], longest)
