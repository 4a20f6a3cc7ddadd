"""Class labels from a CSV file, as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

from agents.hevc.matching import matched, parts_of, without_suffix
from jaxenv.core.errors import InputError, first_line, import_extra, naming
from jaxenv.io.files import PathLike, reaching

_NUMBER = re.compile(r"-?[0-9]+([.,]0*)?|[0-9][.,][0-9]+[eE]\+[0-9]+")
_LABEL_HEADING = re.compile(r"(class|label|category|target|truth)s?[ _-]?(id|index|idx|number)?")
_COUNTER_HEADINGS = ("", "id", "index", "idx", "#", "no", "row", "unnamed: 0")


def read_labels(
    path: PathLike, photos: Mapping[str, Path], num_classes: int, column: str | None = None
) -> dict[str, int]:
    """Each photo's class index. `column` is a heading, or a number from 1."""
    headings, lines, rows = _table(path)
    with naming(path):
        columns = [[row[i] if i < len(row) else "" for row in rows] for i in range(len(headings))]
        names, has_suffixes = _file_column(columns, photos)
        at = _label_column(headings, columns, names, column)
        entries = [parts_of(cell) for cell in columns[names]]
        found = matched(entries, photos, parts_of if has_suffixes else without_suffix)
    classes = []
    for line, name, cell in zip(lines, columns[names], columns[at], strict=True):
        if not name or not cell:
            raise InputError(f"{path}, line {line}: needs a file name and a class index")
        label = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else -1.0
        if not (label.is_integer() and 0 <= label < num_classes):
            raise InputError(
                f"{path}, line {line}: {cell[:40]!r} is not a class from 0 to {num_classes - 1}"
            )
        classes.append(int(label))
    for name, positions in found.items():
        if len({classes[i] for i in positions}) != 1:
            cause = "differing labels" if positions else "no label"
            raise InputError(f"{name} has {cause} in {path}")
    return {name: classes[positions[0]] for name, positions in found.items()}


def read_text(path: PathLike) -> str:
    """A text file in UTF-8, UTF-16 or Windows-1252."""
    decode = import_extra("charset_normalizer", "build").from_path
    with reaching(path):
        return str(decode(path, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1).best())


def _table(path: PathLike) -> tuple[list[str], list[int], list[list[str]]]:
    """A heading for each column, and the rows from the first with a number, with their lines."""
    text, tables = read_text(path), []
    for mark in ",;\t| ":  # csv.Sniffer gives up on a title line or on blank lines
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=mark, skipinitialspace=True)
        try:
            tables.append([(reader.line_num, [cell.strip() for cell in row]) for row in reader])
        except csv.Error as error:
            raise InputError(f"{path}: not a CSV file: {first_line(error)}") from error
    table = max(tables, key=lambda rows: sum(_is_data(row) for _, row in rows))
    table = [(line, row) for line, row in table if "".join(row).strip(",;")]
    first = next((i for i, (_, row) in enumerate(table) if _is_data(row)), None)
    if first is None:
        raise InputError(f"{path}: holds no rows of a file name and a class index")
    lines, rows = map(list, zip(*table[first:], strict=True))
    headings = [cell.casefold() for cell in table[first - 1][1] if first]
    width = max(map(len, rows))
    return (headings + [""] * width)[:width], lines, rows


def _is_data(row: list[str]) -> bool:
    return len(row) > 1 and any(map(_NUMBER.fullmatch, row))


def _file_column(columns: list[list[str]], photos: Mapping[str, Path]) -> tuple[int, bool]:
    """The column that names the most photos, and whether it gives their suffixes."""
    for key in (parts_of, without_suffix):
        names = {key(str(path))[:1] for path in photos.values()}
        counts = [len(names & {parts_of(cell)[:1] for cell in column}) for column in columns]
        if max(counts) and (key is parts_of or sum(map(bool, counts)) == 1):
            return counts.index(max(counts)), key is parts_of
    raise InputError(f"no column holds the photos' file names, such as {min(photos)}")


def _label_column(
    headings: list[str], columns: list[list[str]], names: int, asked: str | None
) -> int:
    """The one whose heading says so; or else the only one that could be a class."""
    others = [i for i, column in enumerate(columns) if i != names and any(column)]
    if asked is not None:
        found = [i for i in others if asked.casefold() in (headings[i], str(i + 1))]
    elif headed := [i for i in others if _LABEL_HEADING.fullmatch(headings[i])]:
        found = [i for i in headed if _NUMBER.fullmatch(columns[i][0])] or headed
    elif len(others) == 1 and not any(headings):
        found = others
    else:
        found = [i for i in others if not _counts_rows(headings[i], columns[i])]
    if len(found) != 1:
        listed = ", ".join(repr(headings[i] or str(i + 1)) for i in others)
        raise InputError(f"choose the column of class indices with --label-column: {listed}")
    return found[0]


def _counts_rows(heading: str, column: list[str]) -> bool:
    counts = ([str(i) for i in range(first, first + len(column))] for first in (0, 1))
    return heading in _COUNTER_HEADINGS and (bool(heading) or column in counts)
