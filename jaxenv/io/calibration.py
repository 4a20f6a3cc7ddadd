"""The size of a pixel, as TIFF files state it, and label TIFFs that keep it."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
from etils import epy

from jaxenv.core.types import Json
from jaxenv.io import ome

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile

_CENTIMETERS = {"inch": 2.54, "m": 100, "cm": 1, "mm": 0.1, "um": 1e-4, "nm": 1e-7, "pm": 1e-10}
_SPELLINGS = dict.fromkeys(("micron", "microns", "µm", "μm", r"\u00b5m", "micrometer"), "um")
_SPELLINGS |= {"in": "inch", "inches": "inch", "pixel": "", "pixels": ""}
_SPELLINGS |= {"reference frame": "", "å": "angstrom", r"\u00c5": "angstrom"}
_SPELLINGS |= {"nanometer": "nm", "millimeter": "mm", "centimeter": "cm", "meter": "m"}
_CENTIMETERS |= {"angstrom": 1e-8}
_SECONDS = {"s": 1, "sec": 1, "ms": 1e-3, "msec": 1e-3, "min": 60, "h": 3600, "hr": 3600}
_LARGEST_PIXEL = 2e-3  # in cm; 1,200 dots an inch or fewer are a screen's or a printer's default
_TIFF_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


class Calibration(NamedTuple):
    """A pixel's width, height and depth in `unit`, and the seconds between frames. 0 is unknown."""

    x: float = 0
    y: float = 0
    z: float = 0
    unit: str = ""
    seconds: float = 0

    @property
    def anisotropy(self) -> float:
        """A voxel's depth over its width; 0 if either is unknown."""
        return self.z / self.x if self.x else 0

    def spacing(self, dims: int) -> tuple[float, ...]:
        """A size for each axis of space, in the order of an array's; all 1 if one is unknown."""
        sizes = (self.z, self.y, self.x)[-dims:]
        return sizes if all(sizes) else (1,) * dims


def in_microns(length: float, unit: str) -> float:
    """A length in micrometers; 0 if its unit is unknown."""
    return float(f"{_in('um', length, _unit(unit)):.12g}") if _unit(unit) in _CENTIMETERS else 0


def tiff_calibration(
    file: tifffile.TiffFile, page: tifffile.TiffPage, shaped: Json, position: int
) -> Calibration:
    """From OME's XML, or else from the resolution tags and the notes of ImageJ or tifffile."""
    xml = file.ome_metadata
    found = _from_ome(ome.image(xml, position)) if xml else Calibration()
    if found.x:
        return found
    notes = file.imagej_metadata or shaped
    tagged = _TIFF_UNITS.get(page.resolutionunit, "") if "XResolution" in page.tags else ""
    named = _unit(notes.get("unit", ""))
    unit = named or tagged
    x, y = (_in(unit, 1 / dots, tagged) if dots > 0 else 0 for dots in page.resolution)
    y = _in(unit, y, _unit(notes.get("yunit", "")))
    # ImageJ leaves out a spacing of 1.
    depth = notes.get("spacing", int(bool(file.is_imagej and named and "slices" in notes)))
    z = _in(unit, _number(depth), _unit(notes.get("zunit", "")))
    is_default = _in("cm", x, unit) > _LARGEST_PIXEL if unit else (x, y) == (1, 1) and not z
    if is_default and not named:
        x, y, unit = 0, 0, ""
    seconds = _number(notes.get("finterval")) * _SECONDS.get(notes.get("tunit", "sec"), 0)
    return Calibration(x, y, z, unit, seconds or found.seconds)


def label_tiff(series: Sequence[tuple[np.ndarray, str, Calibration]], software: str) -> bytes:
    """A file of labels, each with its axes. It is ImageJ's kind wherever that can hold them."""
    dtype = np.uint16 if max(labels.max() for labels, *_ in series) < 2**16 else np.uint32
    imagej = dtype == np.uint16 and len(series) == 1 and "P" not in series[0][1]
    with tifffile.TiffWriter(stream := io.BytesIO(), imagej=imagej) as file:
        for labels, axes, size in series:
            # Only ImageJ reads the unit in its notes; other programs read the tags.
            in_tags = size.unit in _CENTIMETERS and (not imagej or size.unit in ("inch", "cm"))
            tagged = ("inch" if size.unit == "inch" else "cm") if in_tags else size.unit
            notes: dict[str, str | float] = {
                "axes": axes,
                "unit": size.unit.encode("unicode_escape").decode(),
                "spacing": size.z * ("Z" in axes),
                "finterval": size.seconds * ("T" in axes),
            }
            notes = {name: value for name, value in notes.items() if value}
            if "Z" in axes and size.unit:  # 0 where it is unknown, or it would be read as 1
                notes["spacing"] = size.z
            file.write(
                labels.astype(dtype),
                photometric="minisblack",
                compression="zlib",
                resolution=tuple(
                    1 / _in(tagged, side, size.unit) for side in size.spacing(2)[::-1]
                ),  # type: ignore[arg-type]
                resolutionunit={"inch": 2, "cm": 3}[tagged] if in_tags else 1,
                software=software,
                metadata=notes,
            )
    return stream.getvalue()


def _from_ome(image: Element) -> Calibration:
    pixels = next((each.attrib for each in image.iterfind("{*}Pixels")), {})
    units = [_unit(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XYZ"]
    x, y, z = (
        _in(units[0], _number(float(pixels.get(f"PhysicalSize{axis}") or 0)), unit)
        for axis, unit in zip("XYZ", units, strict=True)
    )
    times = {  # of each frame's first plane
        int(plane.get("TheT", 0)): _seconds(plane.attrib, "DeltaT")
        for plane in image.findall("./{*}Pixels/{*}Plane[@DeltaT]")[::-1]
    }
    measured = np.ptp([*times.values()]) / np.ptp([*times]) if len(times) > 1 else 0
    return Calibration(x, y or x, z, units[0], _seconds(pixels, "TimeIncrement") or float(measured))


def _seconds(notes: dict[str, str], name: str) -> float:
    return _number(float(notes.get(name) or 0)) * _SECONDS.get(notes.get(f"{name}Unit", "s"), 0)


def _unit(name: object) -> str:
    return _SPELLINGS.get(str(name).lower(), str(name))


def _in(unit: str, length: float, given: str) -> float:
    """A length in another unit; as it is, unless both units are known."""
    if unit == given or not {unit, given} <= _CENTIMETERS.keys():
        return length
    return length * _CENTIMETERS[given] / _CENTIMETERS[unit]


def _number(value: object) -> float:
    return abs(float(value)) if isinstance(value, int | float) and np.isfinite(value) else 0
