"""Class labels from a CSV file, as spreadsheets save them."""

from __future__ import annotations

import collections
import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Generic, TypeVar

from jaxenv.core.errors import InputError, first_line, import_extra, naming
from jaxenv.io.files import PathLike, reaching

_NUMBER = re.compile(r"(-?[0-9]+)([.,]0*)?")
_LABEL_HEADINGS = ("class_index", "class index", "label", "class", "index", "target")
Entry = TypeVar("Entry")


class ByPath(Generic[Entry]):
    """Entries that name a photo by the end of its path.

    `x.jpg` and `test/x.jpg` both find `photos/test/x.jpg`. Those that match the most of it win.
    """

    def __init__(self) -> None:
        self._by_name: dict[str, list[tuple[list[str], Entry]]] = collections.defaultdict(list)

    def add(self, path: str, entry: Entry) -> None:
        """Note an entry, under a path with either kind of slash."""
        parts = _parts(path)
        self._by_name[parts[0]].append((parts, entry))

    def nearest(self, photo: Path) -> list[Entry]:
        """The entries that name this photo best."""
        own = _parts(str(photo.absolute()))
        named = self._by_name[own[0]]
        shared = [[*map(str.__eq__, own, parts), False].index(False) for parts, _ in named]
        return [entry for (_, entry), n in zip(named, shared, strict=True) if n == max(shared)]


def read_labels(
    path: PathLike, photos: Mapping[str, Path], num_classes: int, column: str | None = None
) -> dict[str, int]:
    """Each photo's class index. `column` is a heading, or a number from 1."""
    headings, rows = _table(path)
    with naming(path):
        at = _column(headings, rows[0][1], column)
    listed, labels = ByPath[int](), {}
    for line, row in rows:
        if len(row) <= max(at, 1):
            raise InputError(f"{path}, line {line}: needs a file name and a class index")
        if not (label := _NUMBER.fullmatch(row[at])) or not 0 <= int(label[1]) < num_classes:
            raise InputError(
                f"{path}, line {line}: {row[at][:40]!r} is not a class from 0 to {num_classes - 1}"
            )
        for cell in row:  # whichever names the file
            listed.add(cell, int(label[1]))
    for name, photo in photos.items():
        best = set(listed.nearest(photo))
        if len(best) != 1:
            raise InputError(f"{name} has {'differing labels' if best else 'no label'} in {path}")
        labels[name] = best.pop()
    return labels


def _table(path: PathLike) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """The headings, and the rows from the first that holds a number, with their lines."""
    decode, tables = import_extra("charset_normalizer", "build").from_path, []
    with reaching(path):
        text = str(decode(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())
    for mark in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True)
        try:
            tables.append([(reader.line_num, [cell.strip() for cell in row]) for row in reader])
        except csv.Error as error:
            raise InputError(f"{path}: not a CSV file: {first_line(error)}") from error
    table = max(tables, key=lambda rows: sum(bool(row[1:] and _numbers(row)) for _, row in rows))
    rows = [(line, row) for line, row in table if "".join(row).strip(",;")]
    first = next((i for i, (_, row) in enumerate(rows) if row[1:] and _numbers(row)), None)
    if first is None:
        raise InputError(f"{path}: holds no rows of a file name and a class index")
    return [cell.casefold() for cell in rows[first - 1][1] if first], rows[first:]


def _column(headings: list[str], row: list[str], asked: str | None) -> int:
    names = [*headings, *[""] * len(row)][: len(row)]
    found = [i for i, name in enumerate(names) if name in _LABEL_HEADINGS] or _numbers(row)
    if asked is not None:
        found = [i for i, name in enumerate(names) if asked.casefold() in (name, str(i + 1))]
    elif "class" in names and names.index("class") not in _numbers(row) and "index" not in names:
        found = [i for i in found if names[i] != "class"] or found  # that one holds their names
    if len(found) != 1:
        listed = ", ".join(repr(names[i] or str(i + 1)) for i in found or range(len(row)))
        raise InputError(f"choose the column of class indices with --label-column: {listed}")
    return found[0]


def _numbers(row: list[str]) -> list[int]:
    return [i for i, cell in enumerate(row) if _NUMBER.fullmatch(cell)]


def _parts(path: str) -> list[str]:
    """A path's parts from the last, in one Unicode form, as macOS spells accents its own way."""
    return re.split(r"[/\\]+", unicodedata.normalize("NFC", path))[::-1]
