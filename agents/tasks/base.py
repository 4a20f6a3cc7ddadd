"""The interface of a task, and the report that it ends with."""

from __future__ import annotations

import dataclasses
import os
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tyro.conf import Suppress

from agents.training import Learner
from jaxenv.core import datafile
from jaxenv.core.splits import split_indices


class Report(NamedTuple):
    """A table of scores, by row and then by column, and single figures that go with it."""

    title: str
    table: dict[str, dict[str, float]]
    figures: dict[str, Any]
    notes: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A frozen config whose fields are flags of `jaxenv train`."""

    name: Suppress[str] = field(metadata={"setting": False})

    @abstractmethod
    def learners(self) -> dict[str, Learner]:
        """Each agent that suits the task, with its default settings. The first is the default."""

    @abstractmethod
    def training_params(self) -> Any:
        """The environment's parameters, holding this process's part of the training data."""

    @abstractmethod
    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """Score one policy for each seed on unseen data, and leave pictures in `folder`."""

    def fingerprint(self) -> str | None:
        """A hash of the training data, which a resumed run must match."""
        return None

    @property
    def anchored_name(self) -> str:
        """The name as a run folder stores it."""
        return self.name

    def anchored(self) -> Self:
        """A copy whose paths work from any folder."""
        paths = {name: getattr(self, name, None) for name in ("data", "test_data")}
        absolute = {name: os.path.abspath(path) for name, path in paths.items() if path}
        return dataclasses.replace(self, name=self.anchored_name, **absolute)


@dataclass(frozen=True, kw_only=True)
class DatasetTask(Task):
    """A task over a dataset file, or over built-in data where none is given."""

    data: str | None = None
    """A dataset file from `jaxenv build`; by default the built-in data."""
    test_data: str | None = None
    """A dataset file to score on; by default a share of the data is held out."""
    test_fraction: float = 0.25
    """The share that is held out when there is no test data."""

    @abstractmethod
    def _built_in(self) -> Any:
        """The default dataset."""

    @abstractmethod
    def _load_file(self, path: str, rows: Any) -> Any:
        """Some rows of a dataset file."""

    def fingerprint(self) -> str | None:
        """A hash of the training file's arrays."""
        return datafile.read_header(self.data, self.name).fingerprint if self.data else None

    def _rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Positions of the training examples, and of the held-out ones."""
        if self.data:
            details = datafile.read_header(self.data, self.name).details
            sources = details.get("sources", details["names"])
        else:
            sources = getattr(self._built_in(), "sources", self._built_in().names)
        if self.test_data:
            return np.arange(len(sources)), None
        return split_indices(sources, self.test_fraction, seed=0)

    def _load(self, rows: Any) -> Any:
        return self._load_file(self.data, rows) if self.data else self._built_in().subset(rows)

    def _test_set(self) -> Any:
        if self.test_data:
            return self._load_file(self.test_data, None)
        return self._load(self._rows()[1])


def seed_rows(label: str, scores: list[dict[str, float]]) -> dict[str, dict[str, float]]:
    """Table rows for an agent: each seed's where there are several, then their mean."""
    mean = {column: float(np.mean([row[column] for row in scores])) for column in scores[0]}
    each = {f"{label} {i + 1} of {len(scores)}": row for i, row in enumerate(scores)}
    return (each if len(scores) > 1 else {}) | {label: mean}
