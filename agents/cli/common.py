"""Flags and output that several commands share."""

from __future__ import annotations

import collections
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated

import tyro

from jaxenv import coding, coloring
from jaxenv.core import InputError
from jaxenv.io.batches import Outcome
from jaxenv.io.files import as_path

_MOST_NAMED = 20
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


def print_outcomes(outcomes: Iterable[Outcome]) -> None:
    """A line for each picture that was written or skipped. It fails at the end if any was."""
    lines = collections.defaultdict(list)
    for status, line, _ in outcomes:
        lines[status].append(line)
        if status == "written":
            print(line, flush=True)
        elif status == "skipped":
            warn(f"skipped {line}")
    for line in lines.pop("summary", ()):
        print(f"All of them are in {line}")
    others = list(filter(None, lines.pop("other", ())))
    for line in others[:_MOST_NAMED]:
        warn(line)
    if more := others[_MOST_NAMED:]:
        warn(f"and likewise {len(more):,} more results")
    count, skipped = sum(map(len, lines.values())), lines["skipped"]
    if kept := lines["kept"]:
        print(f"Kept the results of {len(kept):,} pictures, which are up to date")
    if skipped:
        raise InputError(f"skipped {len(skipped):,} of {count:,} pictures, the first {skipped[0]}")


def save_dataset(dataset: coding.Dataset | coloring.Dataset, output: Path) -> None:
    """Write a dataset, and say what it holds."""
    dataset.save(output)
    print(f"Wrote {as_path(output)}: {dataset}")
