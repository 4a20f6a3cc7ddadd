"""Tables for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text

_MOST_COLUMNS, _COLUMNS_OF_A_PART = 12, 6


def print_table(title: str, rows: Mapping[str, Mapping[str, object]]) -> None:
    """Print rows by label and column. Labels are shown as they are, never read as markup."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    console = Console(width=None if sys.stdout.isatty() else 160, force_jupyter=False)
    step = _COLUMNS_OF_A_PART if len(columns) > _MOST_COLUMNS else _MOST_COLUMNS
    for start in range(0, max(len(columns), 1), step):
        part, heading = columns[start : start + step], "" if start else title
        table = Table("", title=Text(heading), title_justify="left", min_width=len(title))
        for column in part:
            table.add_column(Text(column.replace("_", " ")), justify="right")
        for label, row in rows.items():
            table.add_row(Text(label), *(Text(_cell(row.get(column))) for column in part))
        console.print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 10 else f"{value:.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)
