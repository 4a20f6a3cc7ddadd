"""The interface of a task, and of one over a dataset."""

from __future__ import annotations

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from agents.tasks.learners import built_in
from agents.training import Learner, config
from agents.training.scores import Report
from jaxenv import coding, coloring, sequences
from jaxenv.core import InputError
from jaxenv.core.types import AnyEnv, Json, PyTree, Weights
from jaxenv.io import datafile
from jaxenv.io.files import absolute
from jaxenv.io.splits import split_indices

Data: TypeAlias = coding.Dataset | coloring.Dataset | sequences.Episodes
NOT_STORED = {"setting": False}
NOT_A_FLAG = {"flag": False}
_MOST_VALIDATED = 256


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A frozen config whose fields are flags of `jaxenv train`."""

    name: str = field(metadata=NOT_STORED)

    @property
    def family(self) -> str:
        """The task that has the same environment, and takes other data and settings."""
        return self.name

    @abstractmethod
    def learners(self) -> dict[str, Learner]:
        """Each agent that suits the task, by name. The first is the default."""

    @abstractmethod
    def training_params(self) -> PyTree:
        """The environment's parameters, over the training data."""

    @abstractmethod
    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Score each seed's policy on unseen data, and leave pictures of one in `folder`.

        Every process must call it, and does its share.
        """

    def starting_from(self, earlier: Task) -> Self:
        """A copy that suits a policy which was trained on the earlier task."""
        return self

    def validation_params(self) -> object:
        """The parameters over the data that chooses the best policy; None if there is none."""
        return None

    def fingerprint(self) -> str | None:
        """A hash of the training data, which a resumed run must match."""
        return None

    def anchored(self) -> Self:
        """A copy whose paths work from any folder, with what a run must know of its data."""
        return self

    def like(self, described: Json) -> Self:
        """The task of a run that `fit` was given parameters for, from their description."""
        own = config.settings(self)
        return config.with_settings(self, {k: v for k, v in described.items() if k in own})

    def describe(self) -> Json:
        """What `config.json` holds of it."""
        task = self.anchored()
        values = {
            k: list(v) if isinstance(v, tuple) else v for k, v in config.settings(task).items()
        }
        return {"environment": task.name, "task": values, "data_fingerprint": self.fingerprint()}


class Split(NamedTuple):
    """Positions in the data. No source is on two sides, and `test` is None with test data."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray | None


@dataclass(frozen=True, kw_only=True)
class DatasetTask(Task):
    """A task over a dataset file, or over built-in data where none is given."""

    data: str | None = None
    """A dataset file from `jaxenv build`; by default the built-in data."""
    test_data: str | None = None
    """A dataset file to score on; by default a share of the data is held out."""
    test_fraction: float = 0.25
    """The share that is held out when there is no test data."""
    validation_fraction: float = 0.1
    """The share of the rest, up to 256 examples, that chooses the best policy; 0 keeps the last."""
    test_set: Data | None = field(default=None, compare=False, metadata=NOT_STORED)
    """Test data that is in memory."""
    knows_its_data: bool = field(default=True, metadata=NOT_STORED)
    """False for a run that `fit` was given the data of."""

    def __post_init__(self) -> None:
        if not 0 <= self.validation_fraction < 1:
            raise InputError(
                f"validation_fraction must be from 0 to below 1, not {self.validation_fraction}"
            )

    def fingerprint(self) -> str | None:
        """A hash of the training file's arrays."""
        return datafile.read_header(self.data, self.name).fingerprint if self.data else None

    def anchored(self) -> Self:
        """A copy whose paths work from any folder."""
        data, test_data = (path and str(absolute(path)) for path in (self.data, self.test_data))
        return dataclasses.replace(self, data=data, test_data=test_data)

    def like(self, described: Json) -> Self:
        """Such a run does not say where its data lies."""
        return dataclasses.replace(super().like(described), knows_its_data=False)

    def training_params(self) -> PyTree:
        """The parameters over the training examples, which are read only when they are needed."""
        return self._params(self._split.train)

    def validation_params(self) -> object:
        """The parameters over the validation examples, if there are any."""
        return self._params(self._split.validation) if len(self._split.validation) else None

    def overlap(self, seen: np.ndarray | None = None) -> tuple[int, int]:
        """How many test examples have the content of a seen one, and how many there are in all.

        Args:
            seen: the hashes of what a run learned from; by default this task's own data's.
        """
        data, rows = self._test_rows()
        if seen is None and self.knows_its_data:
            seen = self._hashes(self.data, np.append(self._split.train, self._split.validation))
        tested = self._hashes(data, rows) if seen is not None else None
        return 0 if seen is None or tested is None else int(np.isin(tested, seen).sum()), len(rows)

    @abstractmethod
    def _hashes(self, data: PyTree, rows: np.ndarray) -> np.ndarray | None:
        """A hash of the content of some rows, for `_read`'s arguments; None if it is unknown."""

    @abstractmethod
    def _params(self, rows: np.ndarray) -> PyTree:
        """The parameters over some rows of the data."""

    @abstractmethod
    def _sources(self) -> Sequence[str]:
        """For each row of the data, what it came from."""

    @abstractmethod
    def _read(self, data: PyTree, rows: np.ndarray) -> PyTree:
        """Some rows of a file or a dataset; of the built-in data for None."""

    def _length(self, path: str) -> int:
        return datafile.read_header(path, self.name).rows

    def _held_out(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return split_indices(sources, self.test_fraction, seed=0)

    @functools.cached_property
    def _split(self) -> Split:
        sources = np.asarray(self._sources())
        rest, test = (np.arange(len(sources)), None) if self.test_data else self._held_out(sources)
        distinct = len(np.unique(sources[rest]))
        if distinct < 2 or not round(self.validation_fraction * distinct):
            return Split(rest, rest[:0], test)
        fraction = min(self.validation_fraction, _MOST_VALIDATED / len(rest))
        train, validation = split_indices(sources[rest], fraction, seed=1)
        spaced = validation[:: -(-len(validation) // _MOST_VALIDATED)]  # a source can be large
        return Split(rest[train], rest[spaced], test)

    def _test_rows(self) -> tuple[PyTree, np.ndarray]:
        """Where the test examples lie, for `_read`, and their positions there."""
        if self.test_set is not None:
            return self.test_set, np.arange(len(self.test_set))
        if self.test_data:
            return self.test_data, np.arange(self._length(self.test_data))
        if not self.knows_its_data:
            raise InputError("fit was given this run's data, so give the test data: --test-data")
        assert self._split.test is not None
        return self.data, self._split.test

    def _tuning_rows(self) -> tuple[PyTree, np.ndarray]:
        """Where a baseline is tuned: on the training data, or failing that on the test data."""
        return (self.data, self._split.train) if self.knows_its_data else self._test_rows()


def agents_for(family: str, env: AnyEnv, default: str) -> dict[str, Learner]:
    """What `Task.learners` gives."""
    kinds = built_in(family)
    return {name: kinds[name](env) for name in (default, *kinds)}  # type: ignore[arg-type, call-arg]
