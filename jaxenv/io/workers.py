"""Host work on every core. Codecs, Pillow and XLA release the GIL, so threads suffice."""

from __future__ import annotations

import collections
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
Progress = Callable[[int, int], None]


def core_count() -> int:
    """The cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def aside(function: Callable[..., Result], *arguments: object) -> Future[Result]:
    """Start a call on a thread of its own."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments)
    pool.shutdown(wait=False)
    return future


def in_parallel(
    function: Callable[[Item], Result],
    items: Sequence[Item],
    progress: Progress | None = None,
    workers: int | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` in order, working only a little ahead so that memory stays small."""
    workers = workers or core_count()
    pool = ThreadPoolExecutor(workers)
    try:
        submitted = (pool.submit(function, item) for item in items)
        pending = collections.deque(itertools.islice(submitted, 2 * workers))
        for done in range(1, len(items) + 1):
            result = pending.popleft().result()
            pending.extend(itertools.islice(submitted, 1))
            if progress:
                progress(done, len(items))
            yield result
    finally:
        pool.shutdown(cancel_futures=True)
