"""OME's XML: the names in it, and sets of files of which each may describe the whole image."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from etils import epy

from jaxenv.core.errors import InputError
from jaxenv.io.logs import quiet

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile

TIFF = (".tif", ".tiff", ".btf", ".tf8")


class Description(NamedTuple):
    """A file's OME-XML, wherever that is stored, and the other files of its set."""

    xml: str | None
    others: list[Path]


def describe(path: Path) -> Description:
    """Of a TIFF file. One that is not OME's has no XML."""
    with quiet("tifffile"), tifffile.TiffFile(path) as file:
        xml = file.ome_metadata
    if xml is None:
        return Description(None, [])
    root, others = ElementTree.fromstring(xml), []
    own = root.get("UUID")
    if (pointer := root.find("{*}BinaryOnly")) is not None:
        others.append(holder := path.parent / Path(pointer.get("MetadataFile", "")).name)
        if not holder.is_file():
            raise InputError(f"its axes are described in {holder.name}, which is missing")
        if holder.suffix.lower() in TIFF:
            root = ElementTree.fromstring(tifffile.tiffcomment(holder) or "")
        else:
            root = ElementTree.parse(holder).getroot()
        root.set("UUID", own or "")  # by which tifffile knows the planes of the file at hand
        xml = ElementTree.tostring(root, "unicode")
    for uuid in root.iterfind(".//{*}TiffData/{*}UUID"):
        if uuid.text != own and (name := uuid.get("FileName")):
            others.append(path.parent / name)
    return Description(xml, [other for other in dict.fromkeys(others) if other != path])


def image(xml: str, position: int) -> ElementTree.Element:
    """What the XML says of one image."""
    images = _parsed(xml)[0]
    return images[min(position, len(images) - 1)]


def names(xml: str, position: int) -> tuple[tuple[str, ...], ...]:
    """An image's channels' names, their dyes, and its own name after its well's."""
    own = image(xml, position)
    channels = own.findall("./{*}Pixels/{*}Channel")
    return (
        tuple(channel.get("Name") or channel.get("Fluor", "") for channel in channels),
        tuple(channel.get("Fluor", "") for channel in channels),
        (f"{_parsed(xml)[1].get(own.get('ID'), '')} {own.get('Name', '')}".strip(),),
    )


@functools.lru_cache(1)  # a plate has thousands of images
def _parsed(xml: str) -> tuple[list[ElementTree.Element], dict[str | None, str]]:
    """Its images, and by their ids the names of their wells."""
    root = ElementTree.fromstring(xml)
    wells = {
        held.get("ID"): f"{_row(int(well.get('Row', 0)))}{int(well.get('Column', 0)) + 1}"
        for well in root.iterfind(".//{*}Well")
        for held in well.iterfind(".//{*}ImageRef")
    }
    return root.findall("{*}Image") or [ElementTree.Element("Image")], wells


def _row(number: int) -> str:
    """A to Z, then AA and on."""
    return _row(number // 26 - 1) + chr(ord("A") + number % 26) if number >= 0 else ""


def sets_among(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """The first file of each set, with the others that reading it opens. Most files are alone."""
    sets: dict[Path, list[Path]] = {}
    taken: set[Path] = set()
    for path in (path for path in paths if path not in taken):
        sets[path] = []
        if path.suffix.lower() in TIFF:
            with contextlib.suppress(Exception):  # reading it will name the cause
                sets[path] = describe(path).others
        taken.update(sets[path])
    return sets
