"""A trained run, from `fit` or from a folder."""

from __future__ import annotations

import functools
import json
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple

import jax
import numpy as np

from agents.common.trees import check_fits, named, with_named
from agents.store import config
from agents.store.config import Member
from agents.store.folder import Row, RunFolder
from agents.training import sweeps
from agents.training.curves import learning_curves
from agents.training.sweeps import Kind
from jaxenv.core import InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.sources import hash_of
from jaxenv.core.types import Json, Weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Outcome(NamedTuple):
    """What training produced. See the properties of `Run`."""

    policies: Weights
    metrics: list[Row]
    scores: list[float]
    seen: np.ndarray | None


@dataclass(frozen=True, repr=False, eq=False)
class Run(Generic[Kind]):
    """What `fit` and `runs.load` return. `Encoder`, `segment`, `evaluate` and `record` take it.

    A run has one member for each seed and each combination of swept settings.

    Attributes:
        agent: the learner, with every setting as it was trained.
        config: the contents of `config.json`.
        folder: where it is stored, or None.
        params: what it trained on; None for a run that was loaded.
    """

    agent: Kind
    config: Json
    folder: Path | None
    params: object = None
    outcome: Outcome | None = None  # None where it is read from the folder

    @functools.cached_property
    def policy(self) -> Weights:
        """The policy of `best_member`, for `agent.act`."""
        return self._policy_of(self._best({}))

    @functools.cached_property
    def policies(self) -> Weights:
        """Host arrays with a leading axis of members. With validation data, each one's best."""
        return self.outcome.policies if self.outcome else self._store.policies()

    @property
    def metrics(self) -> list[Row]:
        """A dict for each chunk of training and each member, as in `metrics.jsonl`."""
        return self.outcome.metrics if self.outcome else self._store.metrics()

    @functools.cached_property
    def scores(self) -> list[float]:
        """Each member's best validation score, or else its last return; -inf if it diverged."""
        return self.outcome.scores if self.outcome else self._store.scores(len(self.members))

    @property
    def seen(self) -> np.ndarray | None:
        """uint64: a hash of each training and validation example; None without a dataset."""
        return self.outcome.seen if self.outcome else self._store.array("examples")

    @property
    def members(self) -> list[Member]:
        """Each member's `seed` and swept `settings`."""
        return config.members(self.config)

    @property
    def best_member(self) -> Member:
        """The member with the highest score."""
        return self.members[self._best({})]

    @property
    def seeds(self) -> range:
        """The seeds that were trained together."""
        return range(self.config["seed"], self.config["seed"] + self.config["seeds"])

    @property
    def label(self) -> str:
        """What messages call it."""
        return str(self.folder or "the run")

    @property
    def fingerprint(self) -> str:
        """A hash of the policy, with the settings that it was trained with."""
        settings = json.dumps([self.config[name] for name in ("settings", "params")]).encode()
        return hash_of([self.policy, np.frombuffer(settings, np.uint8)])

    def best(self, **settings: float) -> Run[Kind]:
        """The member with the highest score, among those that have these swept settings."""
        return self._of([self._best(settings)])

    def best_setting(self) -> Run[Kind]:
        """Every seed with the swept settings of `best_member`."""
        return self.by_setting()[self.best_member.label] if self.config["sweep"] else self

    def by_setting(self) -> dict[str, Run[Kind]]:
        """For each combination of the swept settings, in words, a run of its seeds."""
        places = np.arange(len(self.members)).reshape(-1, self.config["seeds"]).tolist()
        return {self.members[each[0]].label: self._of(each) for each in places}

    def seed_policies(self, params: object) -> tuple[list[Weights], int]:
        """The weights of each member that did not diverge, and which of them is the best.

        A user's agent gets them in its own kind of tree, which a folder stores as dicts.
        """
        kept = np.flatnonzero(np.isfinite(self.scores)).tolist()
        each, is_on_host = (
            list(map(self._policy_of, kept)),
            self.config["environment"].startswith("gym:"),
        )
        if ":" in self.config["agent"] and hasattr(self.agent, "env") and not is_on_host:
            like = jax.eval_shape(self.agent.resolved(params).init, jax.random.PRNGKey(0), params)
            if not self.agent.is_population:
                shapes = {name: leaf.shape for name, leaf in named(like.policy).items()}
                check_fits("the policy", named(each[0]), shapes)
            each = [with_named(like.policy, named(policy)) for policy in each]
        return each, kept.index(self._best({}))

    def plot(self) -> Figure:
        """The learning curves: a line for each swept setting, with the range over its seeds."""
        return learning_curves(self.metrics, self.members)

    def __repr__(self) -> str:
        trained = f"{self.config['agent']} on {self.config['environment']}"
        if self.outcome is None:
            return f"Run({self.label!r}, {trained})"
        i = int(np.argmax(self.scores))
        best = f"; the best of {len(self.scores)} is {self.members[i]}" * (len(self.scores) > 1)
        return f"Run({trained}, score {self.scores[i]:.4g}{best})"

    @property
    def _store(self) -> RunFolder:
        assert self.folder is not None
        return RunFolder(self.folder)

    def _policy_of(self, member: int) -> Weights:
        return jax.tree.map(lambda leaf: leaf[member], self.policies)

    def _of(self, places: list[int]) -> Run[Kind]:
        """A run of these members alone, which share their settings."""
        members, count = [self.members[i] for i in places], len(self.members)
        agent, params = sweeps.applied(self.agent, self.params, members[0].settings)
        policies = jax.tree.map(lambda leaf: leaf[np.array(places)], self.policies)
        rows = [row for i, row in enumerate(self.metrics) if i % count in places]
        outcome = Outcome(policies, rows, [self.scores[i] for i in places], self.seen)
        return Run(agent, config.narrowed(self.config, members), None, params, outcome)

    def _best(self, settings: dict[str, float]) -> int:
        """The position of the highest score, among the members that have these settings."""
        sweep, settings = self.config["sweep"], dict(settings)
        for name, value in settings.items():
            check_choice("swept setting", name, sweep)
            if value not in sweep[name]:
                raise InputError(f"{name} was swept over {sweep[name]}, not {value}")
        for name in sweep.keys() - self.config["settings"].keys() - settings.keys():
            if self.config["chosen_by"] == "return" and len(values := sweep[name]) > 1:
                settings[name] = values[0]  # or the easiest reward would win
                warnings.warn(
                    f"{name} changes the reward, so its scores do not compare, and its first value "
                    f"is taken; choose one with best({name}={values[0]})",
                    stacklevel=3,
                )
        allowed = [settings.items() <= member.settings.items() for member in self.members]
        if np.max(among := np.where(allowed, self.scores, -np.inf)) == -np.inf:
            raise InputError(f"every member with {settings} diverged")
        return int(among.argmax())
