"""What the outer loop drives: the state of every member of a run, and the steps that train it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np

from agents.common.metrics import Metrics
from agents.store.checkpoints import Layout, Place, Snapshot
from jaxenv.core import InputError
from jaxenv.core.types import Weights


class Engine(ABC):
    """Making one raises any error in the config. The defaults suit a state that is on the host."""

    score_noise = 0.0
    """A lead in `validate` that says nothing."""

    @abstractmethod
    def start(self, policy: Weights | None) -> None:
        """Begin with fresh weights if `policy` is None, or else give it to every member."""

    @abstractmethod
    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Go on after so many updates."""

    @abstractmethod
    def advance(self, done: int, updates: int) -> Metrics:
        """Train. The metrics are summed over the updates, as host arrays (members,)."""

    @abstractmethod
    def snapshot(self) -> Snapshot:
        """The state now. It must be copied before the next `advance`."""

    @abstractmethod
    def policies(self) -> Weights:
        """The policy on the host, with a leading axis of members."""

    @abstractmethod
    def close(self) -> None:
        """Stop any work in the background."""

    def compile(self, meanwhile: Callable[[], object] = tuple) -> None:  # noqa: B027
        """Do all the slow work that precedes the first update. It may call `meanwhile` too."""

    def place(self, updates: int) -> Place:
        """Where the update after so many is played."""
        return Place(1, 0, 0, 0)

    def span(self, updates: int) -> int:
        """The most updates that `advance` may take from here."""
        return 2**31

    def layout(self) -> Layout:
        """What a checkpoint is read into."""
        return Layout({}, {})

    def validate(self, policies: Weights | None = None) -> np.ndarray:
        """float32 (members,): the validation scores; by default those of the latest policies."""
        raise InputError("this agent takes no validation data")

    def training_scores(self) -> np.ndarray | None:
        """float32 (members,): what ranks them without validation, if their returns cannot."""
        return None
