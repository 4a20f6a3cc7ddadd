"""A trained run, from `fit` or from a folder."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple

import jax
import numpy as np

from agents.store.folder import Row, RunFolder
from agents.training import config, sweeps
from agents.training.curves import learning_curves
from agents.training.sweeps import Kind, Member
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
        i = self.members.index(self.best_member)
        return jax.tree.map(lambda leaf: leaf[i], self.policies)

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
        if self.outcome:
            return self.outcome.scores
        if members := self._store.summary().get("members"):
            return [-np.inf if member["score"] is None else member["score"] for member in members]
        return without_diverged(last_scores(rows := self.metrics, len(self.members)), rows)

    @property
    def seen(self) -> np.ndarray | None:
        """uint64: a hash of each training and validation example; None without a dataset."""
        return self.outcome.seen if self.outcome else self._store.seen()

    @property
    def members(self) -> list[Member]:
        """Each member's `seed` and swept `settings`."""
        return config.members(self.config)

    @property
    def best_member(self) -> Member:
        """The member with the highest score."""
        return self.members[best_member(self.config, self.scores, {})]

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
        i = best_member(self.config, self.scores, settings)
        member, rows = self.members[i], self.metrics[i :: len(self.scores)]
        agent, params = sweeps.applied(self.agent, self.params, member.settings)
        policies = jax.tree.map(lambda leaf: leaf[i : i + 1], self.policies)
        outcome = Outcome(policies, rows, [self.scores[i]], self.seen)
        return Run(agent, narrowed(self.config, member), None, params, outcome)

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


def without_diverged(scores: Sequence[float], rows: Sequence[Row]) -> list[float]:
    """The scores, with minus infinity for each member whose last row marks it."""
    last = rows[-len(scores) :] or [{}] * len(scores)
    return [-np.inf if row.get("diverged") else s for s, row in zip(scores, last, strict=True)]


def last_scores(rows: Sequence[Row], members: int) -> list[float]:
    """Each member's last return; or its negative loss, where there are no episodes."""

    def last(own: Sequence[Row]) -> float:
        for name, sign in (("return", 1), ("reward", 1), ("loss", -1)):
            if known := [row[name] for row in own if row.get(name) is not None]:
                return sign * known[-1]
        return 0.0

    return [last(rows[i::members]) for i in range(members)]


def best_member(described: Json, scores: Sequence[float], settings: dict[str, float]) -> int:
    """The position of the highest score, among the members that have these settings."""
    for name, value in settings.items():
        check_choice("swept setting", name, described["sweep"])
        if value not in described["sweep"][name]:
            raise InputError(f"{name} was swept over {described['sweep'][name]}, not {value}")
    for name, values in described["sweep"].items():
        is_weight = name not in described["settings"] and described["chosen_by"] == "return"
        if is_weight and name not in settings and len(values) > 1:
            warnings.warn(
                f"{name} changes the reward, so its scores do not compare; choose one with "
                f"best({name}={values[0]})",
                stacklevel=3,
            )
    members = config.members(described)
    allowed = [settings.items() <= member.settings.items() for member in members]
    if np.max(among := np.where(allowed, scores, -np.inf)) == -np.inf:
        raise InputError(f"every member with {settings} diverged")
    return int(among.argmax())


def narrowed(described: Json, member: Member) -> Json:
    """The config of a run of this member alone."""
    alone: Json = described | {"seed": member.seed, "seeds": 1, "sweep": {}}
    for section in ("settings", "params", "task"):
        if alone[section]:
            own = {k: v for k, v in member.settings.items() if k in alone[section]}
            alone[section] = alone[section] | own
    return alone
