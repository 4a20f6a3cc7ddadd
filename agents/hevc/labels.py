"""Class labels from a CSV file, as spreadsheets save them."""

from __future__ import annotations

import collections
import csv
import io
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path

from jaxenv.core import InputError
from jaxenv.core.errors import first_line, import_extra
from jaxenv.io.files import PathLike

_WHOLE_NUMBER = re.compile(r"-?[0-9]+([.,]0*)?")
_LABEL_HEADINGS = ("class_index", "class index", "label", "class", "index", "target")
_FILE_HEADINGS = ("file", "filename", "file_name", "path", "image", "photo", "name")


def read_labels(path: PathLike, photos: Mapping[str, Path], num_classes: int) -> dict[str, int]:
    """Each photo's class index, from rows of a file name and an index, with or without a header.

    A row names a photo by the end of its path, so `x.jpg` and `test/x.jpg` both find
    `photos/test/x.jpg`. The row that matches the most of it wins.
    """
    by_name = collections.defaultdict(list)
    for line, file, label in _entries(path):
        if not _WHOLE_NUMBER.fullmatch(label) or not 0 <= _number(label) < num_classes:
            raise InputError(
                f"{path}, line {line}: {label[:40]!r} is not a class from 0 to {num_classes - 1}"
            )
        by_name[_parts(file)[:1]].append((_parts(file), _number(label)))
    labels = {}
    for name, photo in photos.items():
        own = _parts(str(photo.absolute()))
        rows = [(_shared(own, parts), label) for parts, label in by_name[own[:1]]]
        best = {label for shared, label in rows if shared == max(rows)[0]}
        if len(best) != 1:
            raise InputError(f"{name} has {'differing labels' if best else 'no label'} in {path}")
        labels[name] = best.pop()
    return labels


def _entries(path: PathLike) -> list[tuple[int, str, str]]:
    """(line number, file name, label) for each row after any header."""
    text = re.sub(r"\Asep=.(?=[\r\n])", "", _text(path))  # Excel's hint; the rows say as much
    tables = []
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}: not a CSV file: {first_line(error)}") from error
        tables.append([(line, row) for line, row in rows if "".join(row).strip(",;")])
    rows = max(tables, key=lambda t: sum(_has_number(row) for _, row in t))
    if not rows:
        raise InputError(f"{path}: holds no rows")
    # Any titles, and then the header, come before the first row that holds a number.
    first = next((i for i, (_, row) in enumerate(rows) if _has_number(row)), 1)
    headings, rows = [cell.casefold() for cell in rows[first - 1][1] if first], rows[first:]
    filled = [i for i, cell in enumerate(rows[0][1]) if cell] if rows else []
    file, label = (
        next((headings.index(name) for name in names if name in headings), default)
        for names, default in zip(
            (_FILE_HEADINGS, _LABEL_HEADINGS), filled if len(filled) > 1 else (0, 1), strict=False
        )
    )
    for line, row in rows:
        if len(row) <= max(file, label):
            raise InputError(f"{path}, line {line}: needs a file name and a class index")
    return [(line, row[file], row[label]) for line, row in rows]


def _text(path: PathLike) -> str:
    detector = import_extra("charset_normalizer", "build")
    try:
        text = detector.from_path(
            path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1
        ).best()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    if text is None:
        raise InputError(f"{path}: not text in a known encoding; save it as UTF-8")
    return str(text)


def _has_number(row: list[str]) -> bool:
    return len(row) > 1 and any(map(_WHOLE_NUMBER.fullmatch, row))


def _number(label: str) -> int:
    return int(re.split("[.,]", label)[0])


def _parts(path: str) -> tuple[str, ...]:
    """A path's parts from the last, in one Unicode form, as macOS spells accents its own way."""
    return tuple(re.split(r"[/\\]+", unicodedata.normalize("NFC", path)))[::-1]


def _shared(first: tuple[str, ...], second: tuple[str, ...]) -> int:
    matches = [a == b for a, b in zip(first, second, strict=False)]
    return [*matches, False].index(False)
