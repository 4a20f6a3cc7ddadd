"""Tables for the terminal."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(title: str, rows: Mapping[str, Mapping[str, object]]) -> None:
    """Print rows by label and column. Labels are shown as they are, never read as markup."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = Table("", title=Text(title), title_justify="left", min_width=len(title))
    for column in columns:
        table.add_column(Text(column.replace("_", " ")), justify="right")
    for label, row in rows.items():
        table.add_row(Text(label), *(Text(_cell(row.get(column))) for column in columns))
    Console(width=None if sys.stdout.isatty() else 160, force_jupyter=False).print(table)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 10 else f"{value:.3f}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else str(value)
