"""Agents that play a Gymnasium environment, which steps on the host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from agents.store.config import Member
from agents.training.engine import Engine
from jaxenv.core.types import Weights

if TYPE_CHECKING:
    import gymnasium

    from jaxenv.suite import Evaluation
    from jaxenv.suite.episodes import Entry

Player = Callable[[np.ndarray, bool], int]
"""From an observation, and whether it is an episode's first, to an action."""


@runtime_checkable
class HostAgent(Protocol):
    """All that `fit`, the tasks and `record` ask of an agent whose `env` is a Gymnasium id."""

    def engine(self, members: Sequence[Member]) -> Engine:
        """What trains it."""

    def player(self, policy: Weights, seed: int) -> tuple[gymnasium.Env, Player]:
        """The environment as this agent plays it, and a trained policy's moves in it."""

    def report(self, entry: Entry, episodes: int | None, limit: int) -> Evaluation:
        """The scores of new episodes of at most `limit` steps."""
