"""Which track a learner is on: whether it reads more of an environment than `reset` and `step`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

REWARDS_ONLY, PRIVILEGED = "rewards only", "privileged"
_uses: ContextVar[list[str]] = ContextVar("uses")


def note_privileged(function: str) -> None:
    """Called by each function that tells more than `step` does."""
    _uses.get([]).append(function)


@contextlib.contextmanager
def privileged_uses() -> Iterator[list[str]]:
    """The names of such functions that are called, or traced, within the block."""
    token = _uses.set(uses := list[str]())
    try:
        yield uses
    finally:
        _uses.reset(token)
