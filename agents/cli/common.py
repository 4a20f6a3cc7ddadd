"""Flags and output that several commands share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxenv.core import InputError
from jaxenv.core.files import check_output
from jaxenv.core.images import UnreadableImageError, find_images, output_stems
from jaxenv.core.workers import in_parallel

Output = Annotated[Path, tyro.conf.arg(aliases=["-o"])]


def command(name: str) -> Callable[[Callable[..., None]], Callable[[list[str]], None]]:
    """Turn a typed, documented function into a command that takes its arguments as flags."""

    def decorate(function: Callable[..., None]) -> Callable[[list[str]], None]:
        def run(arguments: list[str]) -> None:
            config = (tyro.conf.FlagCreatePairsOff,)
            tyro.cli(function, args=arguments, prog=f"jaxenv {name}", config=config)

        return run

    return decorate


def warn(message: str) -> None:
    """One line on standard error."""
    print(f"jaxenv: {message}", file=sys.stderr, flush=True)


def save_dataset(dataset: Any, output: Path) -> None:
    """Write a dataset, and say what it holds."""
    dataset.save(output)
    print(f"Wrote {output}: {dataset}")


def each_picture(
    work: Callable[..., str],
    places: Sequence[Path],
    folder: Path,
    endings: Sequence[str],
    overwrite: bool,
    workers: int | None = None,
) -> None:
    """Print `work(picture's path, *output paths)` for each picture, skipping unreadable ones."""
    paths = find_images(places)
    stems = output_stems(list(paths))
    jobs = [(path, *(folder / (stems[name] + e) for e in endings)) for name, path in paths.items()]
    for job in jobs:
        for output in job[1:]:
            check_output(output, overwrite)

    def attempt(job: tuple[Path, ...]) -> str | UnreadableImageError:
        try:
            return work(*job)
        except UnreadableImageError as error:
            return error

    skipped = 0
    for result in in_parallel(attempt, jobs, workers=workers):
        if isinstance(result, str):
            print(result, flush=True)
        else:
            skipped += 1
            warn(f"skipped {result}")
    if skipped == len(jobs):
        raise InputError("no picture could be read")
    if skipped:
        print(f"Skipped {skipped} unreadable pictures")


def print_table(title: str, rows: Mapping[str, Mapping[str, Any]]) -> None:
    """Print rows by label and column. Labels are shown as they are, never read as markup."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = Table("", title=Text(title), title_justify="left", min_width=len(title))
    for column in columns:
        table.add_column(Text(column.replace("_", " ")), justify="right")
    for label, row in rows.items():
        table.add_row(Text(label), *(Text(_cell(row.get(column))) for column in columns))
    Console(width=None if sys.stdout.isatty() else 160, force_jupyter=False).print(table)


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if abs(value) >= 10 else f"{value:.3f}"
    return "-" if value is None else str(value)
