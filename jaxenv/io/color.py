"""From a picture's own depth and color space to 8-bit sRGB."""

from __future__ import annotations

import io
from collections.abc import Callable

import numpy as np
from etils import epy

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image, ImageCms

_DEPTHS = (8, 10, 12, 14, 16)
_BRIGHTEST_HDR = 32  # floats up to here are over a white of 1, rather than under one of 255
# From linear Display P3 and BT.2020 to linear sRGB, by their code in ITU-T H.273.
_TO_SRGB = {
    12: ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983)),
    9: ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187)),
}
_HDR_TRANSFERS = (16, 18)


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


def in_srgb(image: Image.Image, info: dict, note: Callable[[str], None]) -> Image.Image:
    """An RGB picture in sRGB, from one without transparency and its file's color profile."""
    if profile := info.get("icc_profile"):
        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            space = source.profile.xcolor_space.strip()
            own = image.convert({"GRAY": "L", "CMYK": "CMYK"}.get(space, "RGB"))
            if space != "RGB" and image.mode not in (own.mode, "1"):
                raise ValueError("it is for another kind of picture")
            if not (source.profile.profile_description or "").startswith("sRGB"):
                target = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(own, source, target, outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError, ValueError):
            note("its color profile cannot be used, so it is taken as sRGB")
    elif coded := info.get("nclx_profile"):
        if coded["transfer_characteristics"] in _HDR_TRANSFERS:
            note("it is HDR, which is not tone-mapped and will look flat; export it as SDR")
        if matrix := _TO_SRGB.get(coded["color_primaries"]):
            image = _with_primaries(image.convert("RGB"), np.array(matrix, np.float32))
    return image.convert("RGB")


def _with_primaries(image: Image.Image, matrix: np.ndarray) -> Image.Image:
    levels = np.linspace(0, 1, 256, dtype=np.float32)
    linear = np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    mixed = linear[np.asarray(image)] @ matrix.T
    return Image.fromarray(np.searchsorted((linear[1:] + linear[:-1]) / 2, mixed).astype(np.uint8))
