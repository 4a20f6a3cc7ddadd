"""The files that cover a whole folder of results: two tables, and a contact sheet."""

from __future__ import annotations

import csv
import io
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from agents.measurements import as_csv, by_stain, keys_of
from jaxenv.coloring.plots import outlined
from jaxenv.coloring.rescaling import resized_labels
from jaxenv.core.errors import InputError, printable
from jaxenv.core.types import Json
from jaxenv.io.manifest import Manifest

PREVIEW, TABLE = "_preview.png", "_objects.csv"
IMAGES, OBJECTS = "images.csv", "objects.csv"
_COLUMNS = (
    "file",
    "position",
    "frame",
    "count",
    "diameter",
    "zoom",
    "channel",
    "warnings",
    "scene",
)
SHEET = re.compile(r"contact_sheet(_\d+)?\.png")
_SIDE, _CAPTION, _GAP = 256, 16, 4
_MOST_ON_A_SHEET = 400
_LETTERS = 44


def preview(pairs: Sequence[tuple[np.ndarray, np.ndarray]]) -> bytes:
    """A PNG with a square for each (picture, labels), one below the other, showing the outlines."""
    strip = Image.new("RGB", (_SIDE, _SIDE * len(pairs)), "white")
    for row, (picture, labels) in enumerate(pairs):
        if labels.ndim == 3:
            picture, labels = picture[len(labels) // 2], labels[len(labels) // 2]
        height, width = (max(side * _SIDE // max(labels.shape), 1) for side in labels.shape)
        small = np.asarray(Image.fromarray(picture.max(-1)).resize((width, height)))[..., None]
        drawn = outlined(small, resized_labels(labels, (height, width)))
        strip.paste(Image.fromarray(drawn), (0, row * _SIDE))
    return png(strip)


def png(picture: Image.Image) -> bytes:
    """A picture's file."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


class Entry(NamedTuple):
    """One image: its rows of `images.csv`, and the files of its preview and its objects."""

    rows: Sequence[Json]
    preview: bytes | None = None
    table: bytes | None = None


def write_summaries(results: Manifest, entries: Iterable[Entry]) -> list[str]:
    """Bring them up to date, and give their names."""
    entries = sorted(entries, key=lambda entry: entry.rows[0]["file"])
    files = {IMAGES: as_csv(_COLUMNS, [row for entry in entries for row in entry.rows])}
    if tables := [entry.table for entry in entries if entry.table]:
        files[OBJECTS] = _joined(tables)
    cells = [cell for entry in entries for cell in _cells(entry)]
    for page, start in enumerate(range(0, len(cells), _MOST_ON_A_SHEET), 1):
        name = "contact_sheet.png" if page == 1 else f"contact_sheet_{page}.png"
        files[name] = _sheet(cells[start : start + _MOST_ON_A_SHEET])
    for record in results.records:
        if (record.name == OBJECTS or SHEET.fullmatch(record.name)) and record.name not in files:
            results.remove(record)
    foreign = list(filter(results.is_foreign, files))
    for name, content in files.items():
        path = results.folder / name
        if name not in foreign and not (path.exists() and path.read_bytes() == content):
            results.add("", {}, {}, {name: content})
    if foreign:
        raise InputError(
            f"{results.folder / foreign[0]} is not as jaxenv wrote it, so it is never replaced, "
            "and may be out of date; move it, and give the command again"
        )
    return list(files)


def _joined(tables: Sequence[bytes]) -> bytes:
    """One table with every column of the others. Their text is already safe for a spreadsheet."""
    readers = [csv.DictReader(io.StringIO(table.decode("utf-8-sig"), "")) for table in tables]
    rows = by_stain(itertools.chain(*readers))
    writer = csv.DictWriter(
        text := io.StringIO(), keys_of([*(r.fieldnames or () for r in readers), *rows])
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")


def _cells(entry: Entry) -> Iterator[tuple[Json, bytes, int]]:
    """For each position: its first frame's row, the file of its preview, and its place there."""
    if strip := entry.preview:
        firsts = (row for row in entry.rows if not row["frame"])
        yield from ((row, strip, place) for place, row in enumerate(firsts))


def _sheet(cells: Sequence[tuple[Json, bytes, int]]) -> bytes:
    columns, (width, height) = math.ceil(len(cells) ** 0.5), (_SIDE + _GAP, _SIDE + _CAPTION + _GAP)
    sheet = Image.new("RGB", (columns * width, -(-len(cells) // columns) * height), "white")
    draw, strips = ImageDraw.Draw(sheet), {s: Image.open(io.BytesIO(s)) for _, s, _ in cells}
    for number, (row, strip, place) in enumerate(cells):
        left, top = number % columns * width, number // columns * height
        scene = row.get("scene") or f"position {row['position']}"
        where = f", {scene}" * (strips[strip].height > _SIDE)
        caption = printable(f"{row['file']}{where}: {row['count']}").replace("\n", " ")
        draw.text((left, top + 2), caption[-_LETTERS:], "firebrick" if row["warnings"] else "black")
        square = strips[strip].crop((0, place * _SIDE, _SIDE, (place + 1) * _SIDE))
        sheet.paste(square, (left, top + _CAPTION))
    return png(sheet)
