"""OME-TIFF sets: one image in several files, of which each may describe the whole."""

from __future__ import annotations

import contextlib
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
