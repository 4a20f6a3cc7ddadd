"""The one record of a task, named or not."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from jaxenv.core import InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.types import AnyEnv, Json, PyTree

if TYPE_CHECKING:
    from jaxenv.suite.episodes import Entry
    from jaxenv.suite.evaluation import Evaluation

SPLITS = ("train", "validation", "test")


class NoSplitError(InputError):
    """A task has no data for a split."""


@dataclass(frozen=True, eq=False)
class Task:
    """What is trained on, and how the result is scored.

    Attributes:
        name: what `make` or `jaxenv train` calls it.
        env: the environment.
        settings: those of its parameters.
        data: `(split, **settings)` gives the parameters over a split.
        scorer: `(task, entry, split)` scores an agent's policies.
        summary: what it is, in a line. A task that has one is a named task.
        budget: the environment steps that a standard result may train for.
        origin: gives what a run must store to find the data again.
        changes: the settings that differ from the named task's.
        weights: what `params.replace` has changed since.
    """

    name: str
    env: AnyEnv
    settings: Json
    data: Callable[..., PyTree]
    scorer: Callable[[Task, Entry, str], Evaluation]
    summary: str = ""
    budget: int | None = None
    origin: Callable[[], Json] = dict
    changes: Json = field(default_factory=dict)
    weights: Json = field(default_factory=dict)
    cache: dict[object, PyTree] = field(default_factory=dict, init=False, repr=False)

    def params(self, split: str = "train") -> PyTree:
        """The parameters over a split."""
        check_choice("split", split, SPLITS)
        params = self.data(split, **self.settings | self.changes)
        return params.replace(**self.weights) if self.weights else params

    def known(self, split: str) -> PyTree:
        """The same, or None where the task has no such data."""
        with contextlib.suppress(NoSplitError):
            return self.params(split)
        return None

    def changed(self, settings: Json, weights: Json | None = None) -> Self:
        """A copy with other settings or weights. With none it is this task, and keeps its cache."""
        if not settings and not weights:
            return self
        changes, weights = self.changes | settings, self.weights | (weights or {})
        return dataclasses.replace(self, changes=changes, weights=weights)
