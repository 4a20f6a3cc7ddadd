"""Tables for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

_MOST_COLUMNS = 12


def print_table(title: str, rows: Mapping[str, Mapping[str, object]]) -> None:
    """Print rows by label and column. Labels are shown as they are, never read as markup."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    cells = {k: [_cell(row.get(column)) for column in columns] for k, row in rows.items()}
    headings = [column.replace("_", " ") for column in columns]
    if len(columns) > _MOST_COLUMNS:  # then they are the rows
        headings, cells = (
            [*cells],
            dict(zip(headings, map(list, zip(*cells.values(), strict=True)), strict=True)),
        )
    table = Table("", title=Text(title), title_justify="left", min_width=len(title))
    for heading in headings:
        table.add_column(Text(heading), justify="right")
    for label, row in cells.items():
        table.add_row(Text(label), *map(Text, row))
    Console(width=None if sys.stdout.isatty() else 160, force_jupyter=False).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 10 else f"{value:.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)
