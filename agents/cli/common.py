"""Flags and output that several commands share."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import tyro

from jaxenv import coding, coloring
from jaxenv.io.files import as_path, check_output
from jaxenv.io.images import each_readable, find_images, output_stems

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


def save_dataset(dataset: coding.Dataset | coloring.Dataset, output: Path) -> None:
    """Write a dataset, and say what it holds."""
    dataset.save(output)
    print(f"Wrote {as_path(output)}: {dataset}")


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

    skipped = len(jobs)
    for _, line in each_readable(lambda job: work(*job), jobs, warn, workers=workers):
        print(line, flush=True)
        skipped -= 1
    if skipped:
        print(f"Skipped {skipped} unreadable pictures")
