"""From a picture's own color space to sRGB, however its file states that space."""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from etils import epy

from jaxenv.io.axes import Note

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image, ImageCms

_D65, _C = (0.3127, 0.329), (0.31, 0.316)
_SRGB = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
_ADOBE = (*_D65, 0.64, 0.33, 0.21, 0.71, 0.15, 0.06)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
# Primaries and transfer functions by their codes in ITU-T H.273. Any other is shown as sRGB's.
_PRIMARIES = {
    4: (*_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),
    **dict.fromkeys((6, 7), (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07)),
    8: (*_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, *_P3),
    12: (*_D65, *_P3),
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),
}
_GAMMAS, _PQ, _HLG = {4: 2.2, 5: 2.8, 8: 1.0}, 16, 18
_WHITE_NITS, _PEAK_NITS = 203, 1000  # ITU-R BT.2408
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)
_CODES = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}  # Pillow skips these
_PIXELS = {"PNG": b"IDAT", "AVIF": b"mdat"}
_EXIF, _COLOR_SPACE, _INTEROPERABILITY, _GAMMA = 0x8769, 0xA001, 0xA005, 0xA500
_WHITE_POINT, _CHROMATICITIES = 318, 319


def _from_srgb(levels: np.ndarray) -> np.ndarray:
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)


class _Space(NamedTuple):
    """The x and y of its white, red, green and blue; and a gamma, or else a transfer's code."""

    points: Sequence[float] = _SRGB
    gamma: float | None = None
    transfer: int = 0


def in_srgb(image: Image.Image, stored: Image.Image, note: Note) -> Image.Image:
    """An RGB picture in sRGB, from one of 8 bits without transparency and its opened file."""
    codes, profile = _codes(stored), stored.info.get("icc_profile")
    if profile and not (codes and stored.format == "PNG"):  # there alone the codes come first
        try:
            return _by_profile(image, profile)
        except (ImageCms.PyCMSError, OSError, ValueError):
            note("its color profile cannot be used, so it is taken as sRGB")
            return image.convert("RGB")
    space = _tagged(stored)
    if codes:
        space = _Space(_PRIMARIES.get(codes[0], _SRGB), _GAMMAS.get(codes[1]), codes[1])
    is_hdr = space.transfer in (_PQ, _HLG)
    if is_hdr:
        note("it is HDR, so it is tone-mapped")
    elif space.gamma is None and np.allclose(space.points, _SRGB, atol=2e-3):
        return image.convert("RGB")
    return _converted(np.asarray(image.convert("RGB")), space, is_hdr)


def _codes(stored: Image.Image) -> tuple[int, int] | None:
    """Its primaries' and its transfer function's."""
    if coded := stored.info.get("nclx_profile"):
        return coded["color_primaries"], coded["transfer_characteristics"]
    if stored.format not in _CODES:
        return None
    header = Path(stored.filename).read_bytes().partition(_PIXELS[stored.format])[0]  # type: ignore[attr-defined]
    found = re.search(_CODES[stored.format], header, re.DOTALL)
    return found and (found[1][0], found[2][0])


def _tagged(stored: Image.Image) -> _Space:
    """By PNG's chunks, or by the tags of EXIF and TIFF."""
    info, exif = stored.info, stored.getexif()
    if "srgb" in info or (own := exif.get_ifd(_EXIF)).get(_COLOR_SPACE) == 1:
        return _Space()
    kind = exif.get_ifd(_INTEROPERABILITY).get(1) if _INTEROPERABILITY in own else None
    if kind == "R03" or own.get(_COLOR_SPACE) == 2:
        return _Space(_ADOBE, 563 / 256)
    tags = np.hstack([exif.get(_WHITE_POINT, ()), exif.get(_CHROMATICITIES, ())]).astype(float)
    points = np.array(info.get("chromaticity", tags))
    is_usable = len(points) == len(_SRGB) and (points[1::2] > 0).all()
    gamma = 1 / info["gamma"] if info.get("gamma") else float(own.get(_GAMMA, 0))
    is_own = gamma > 0 and abs(gamma - 2.2) > 0.02  # programs write 2.2 for sRGB
    return _Space(points.tolist() if is_usable else _SRGB, gamma if is_own else None)


def _by_profile(image: Image.Image, profile: bytes) -> Image.Image:
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    space = source.profile.xcolor_space.strip()
    mode = {"GRAY": "L", "CMYK": "CMYK", "Lab": "LAB"}.get(space, "RGB")
    if space != "RGB" and image.mode not in (mode, "1"):
        raise ValueError("it is for another kind of picture")
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":  # most profiles are sRGB's own, and their names do not tell
        probe = np.uint8(np.indices((8, 8, 8)).reshape(3, 8, -1).T * 36)
        if np.allclose(np.asarray(transform.apply(Image.fromarray(probe)), int), probe, atol=1.5):
            return image.convert("RGB")
    return transform.apply(image.convert(mode))


def _converted(pixels: np.ndarray, space: _Space, is_hdr: bool) -> Image.Image:
    levels = np.linspace(0, 1, 256, dtype=np.float32)
    light = _light(levels, space)[pixels]
    if space.transfer == _HLG:  # its signal is of the scene, which a screen shows with this gamma
        light *= (light @ np.array([[0.2627], [0.678], [0.0593]], np.float32)) ** 0.2
        light *= _PEAK_NITS / _WHITE_NITS
    light = light @ np.linalg.solve(_to_cones(_SRGB), _to_cones(space.points)).T.astype(np.float32)
    if is_hdr:  # Reinhard's curve on the brightest channel, which takes the peak to white
        brightest = light.max(-1, keepdims=True)
        light *= (1 + brightest * (_WHITE_NITS / _PEAK_NITS) ** 2) / (1 + brightest)
    steps = _from_srgb((levels[1:] + levels[:-1]) / 2)
    return Image.fromarray(np.searchsorted(steps, light).astype(np.uint8))


def _light(levels: np.ndarray, space: _Space) -> np.ndarray:
    """Linear light from a signal in 0..1."""
    if space.transfer == _PQ:
        root = levels ** (32 / 2523)
        share = (np.maximum(root - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * root)) ** (
            8192 / 1305
        )
        return share * (10_000 / _WHITE_NITS)
    if space.transfer == _HLG:
        bright = (np.exp((levels - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(levels <= 0.5, levels**2 / 3, bright)
    return levels**space.gamma if space.gamma else _from_srgb(levels)


def _to_cones(points: Sequence[float]) -> np.ndarray:
    """(3, 3): from linear RGB to Bradford's cone responses, of which white gives 1 each."""
    x, y = np.reshape(points, (4, 2)).T
    cones = _BRADFORD @ (np.array([x, y, 1 - x - y]) / y)
    white, primaries = cones[:, 0], cones[:, 1:]
    return primaries * np.linalg.solve(primaries, white) / white[:, None]
