"""The standard tasks of `jaxenv.make`, which have no settings of their own."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np

from agents.tasks.base import Task, agents_for
from agents.training import Agent, Learner
from agents.training.scores import Report, seed_rows
from jaxenv import coloring, suite
from jaxenv.core import EnvParams
from jaxenv.core.types import Named, Weights
from jaxenv.io.workers import aside
from jaxenv.suite.episodes import Played
from jaxenv.suite.tasks import TASKS


@dataclass(frozen=True, kw_only=True)
class NamedTask(Task):
    """A standard task. Its data and rules are fixed, so that scores compare."""

    @property
    def family(self) -> str:
        """The stream has none, and keeps its own name."""
        env = TASKS[self.name].kind.env
        return env.task_name if isinstance(env, Named) else self.name

    def learners(self) -> dict[str, Learner]:
        """Where the steps of coding are linked, the default must look ahead."""
        env, params = self._made
        if env.env is coloring:
            return agents_for("coloring", env, "counterfactual")
        if not env.traits(params).linked:
            return agents_for("coding", env, "all-actions")
        return agents_for("jax", env, "es")

    def training_params(self) -> EnvParams:
        """The parameters over the training split."""
        return self._made[1]

    def overlap(self, seen: np.ndarray | None) -> tuple[int, int]:
        """How many test examples have the content of a seen one, and how many there are in all."""
        tested = TASKS[self.name].data("test").hashes()
        return int(np.isin(tested, () if seen is None else seen).sum()), len(tested)

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """`jaxenv.evaluate` for each policy."""
        assert isinstance(learner, Agent)
        played = [Played(learner, policy) for policy in policies]
        if folder:
            env, params = suite.make(self.name, "test")
            gif = aside(
                env.animate, played[shown], jax.random.key(0), params, folder / "episode.gif"
            )
        found = [suite.evaluate(self.name, each) for each in played]
        if folder:
            gif.result()
        each = [evaluation.table["policy"] for evaluation in found]
        *below, best = (row for row in found[0].table.items() if row[0] != "policy")
        table = dict(below) | seed_rows("agent", each) | dict([best])
        title = f"{self.name}: mean of {len(found[0].returns):,} unseen episodes"
        notes = (found[0].summary,) * (len(found) == 1)
        return Report(title, table, {"score": table["agent"]["score"]}, notes, each)

    @functools.cached_property
    def _made(self) -> tuple[suite.Environment, EnvParams]:
        return suite.make(self.name)
