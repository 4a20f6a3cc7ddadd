"""Progress on standard error: a bar in a terminal or notebook, a few plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

_SECONDS_BETWEEN_LINES = 15


@contextlib.contextmanager
def progress_bar(title: str, enabled: bool = True) -> Iterator[Callable[..., None]]:
    """Yield `report(done, total, note="")`."""
    console = Console(stderr=True, force_jupyter=False)
    if not enabled:
        yield lambda *_: None
    elif "ipykernel" in sys.modules or not console.is_terminal:
        yield _plain_reporter(title, in_place="ipykernel" in sys.modules)
    else:
        columns = (
            TextColumn(title, markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(elapsed_when_finished=True),
            TextColumn("{task.description}", markup=False),
        )
        with Progress(*columns, console=console) as bar:
            task = bar.add_task("", total=None)
            yield lambda done, total, note="": bar.update(
                task, completed=done, total=total, description=note
            )


def _plain_reporter(title: str, in_place: bool) -> Callable[..., None]:
    """A notebook redraws one line after a carriage return, with no widget library."""
    last = -float("inf")

    def report(done: int, total: int, note: str = "") -> None:
        nonlocal last
        if done < total and time.monotonic() - last < (0.2 if in_place else _SECONDS_BETWEEN_LINES):
            return
        last = time.monotonic()
        line = f"{title} {done / total:4.0%}  {done:,}/{total:,}  {note}".rstrip()
        end = "\r" if in_place and done < total else "\n"
        print(line.ljust(80 * in_place), end=end, file=sys.stderr, flush=True)

    return report
