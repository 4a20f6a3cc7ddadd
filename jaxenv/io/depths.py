"""From a picture's own depth to 8 bits."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

_DEPTHS = (8, 10, 12, 14, 16)
_BRIGHTEST_HDR = 32  # floats up to here are over a white of 1, rather than under one of 255


def white_of(values: np.ndarray) -> float:
    """The lowest usual value of white that holds these finite values."""
    peak, is_float = float(values.max()), values.dtype.kind == "f"
    if peak <= 1 and values.dtype.itemsize > 2:
        return 1
    if is_float and peak <= _BRIGHTEST_HDR:
        return peak
    white = next((2**depth - 1 for depth in _DEPTHS if peak < 2**depth), peak)
    are_widened_bytes = not is_float and peak and not (values % 257).any()
    return max(white, 65535) if are_widened_bytes else white


def as_8_bit(values: np.ndarray, white: float, note: Callable[[str], None]) -> np.ndarray:
    """uint8 from deeper values, of which none is above `white`."""
    if values.min() < 0:
        note("its negative values are taken as black")
    return np.rint(np.maximum(values, 0) * np.float32(255 / white)).astype(np.uint8)
