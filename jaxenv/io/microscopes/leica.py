"""Leica's LIF files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

import numpy as np

from jaxenv.core.errors import import_extra
from jaxenv.io.axes import COLORS
from jaxenv.io.microscopes.scene import Axis, Scene, letter_of, microns

if TYPE_CHECKING:
    import liffile

_WAVELENGTHS = {"λ": "C", "Λ": "C"}  # of emission, and of excitation


def scenes(path: Path) -> Iterator[Scene]:
    """A project's series. Lifetime histograms, and the maps made from them, are no images."""
    with import_extra("liffile", "microscopy").LifFile(path) as file:
        lifetimes = tuple(f"{image.path}/" for image in file.images if image.is_flim)
        for image in file.images:
            if not f"{image.path}/".startswith(lifetimes):
                places = {name: image.coords.get(name, [0]) for name in "XYZT"}
                *sides, seconds = (np.ptp(v) / max(len(v) - 1, 1) for v in places.values())
                axes = [_axis(image, name) for name in image.sizes]
                if not {"C", "S"} & image.sizes.keys():
                    axes.append(_axis(image, "C"))
                size = microns(sides, "m", seconds)
                yield Scene(image.path, axes, image.dtype, image.asarray, size)


def _axis(image: liffile.LifImageABC, name: str) -> Axis:
    length = image.sizes.get(name, 1)
    if name == "S":  # the reader puts red first
        return Axis("S", length, [color.title() for color in COLORS])
    if name.startswith("C"):
        return Axis("C", length, *_channel_names(image.xml_element))
    meters = image.coords.get(name, ()) if name in _WAVELENGTHS else ()
    return Axis(letter_of(name, _WAVELENGTHS), length, [f"{1e9 * m:.4g} nm" for m in meters])


def _channel_names(image: Element) -> tuple[list[str], list[str]]:
    """Each channel's dye, or its filter cube, or else the color that shows it; and that color."""
    channels = image.findall("./Data/Image/ImageDescription/Channels/*")
    cubes = image.findall("./Data/Image/Attachment//WideFieldChannelInfo")
    settings = "./Data/Image/Attachment/{}ATLConfocalSettingDefinition"
    sequence = image.findall(settings.format("LDM_Block_Sequential/LDM_Block_Sequential_List/"))
    colors = [channel.get("LUTName", "") for channel in channels]
    sources = (
        [channel.findtext("ChannelProperty[Key='DyeName']/Value") for channel in channels],
        [dye for each in sequence or image.findall(settings.format("")) for dye in _dyes(each)],
        [cube.get("FluoCubeName") for cube in cubes],
        colors,
    )
    choices = zip(*(source for source in sources if len(source) == len(channels)), strict=True)
    return [next(filter(None, each), "").removeprefix("Leica/") for each in choices], colors


def _dyes(setting: Element) -> list[str | None]:
    """For each detector that a confocal scan used."""
    bands = {band.get("Channel"): band.get("DyeName") for band in setting.iterfind("./*/MultiBand")}
    active = setting.iterfind("./*/Detector[@IsActive='1']")
    return [bands.get(detector.get("Channel")) for detector in active]
