"""What training gives back."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic

import jax
import numpy as np

from agents.training import config, sweeps
from agents.training.curves import learning_curves
from agents.training.folder import Row
from agents.training.sweeps import Kind, Member
from jaxenv.core import InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.types import Json, PyTree

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False, eq=False)
class Result(Generic[Kind]):
    """What `fit` returns. `Encoder`, `segment`, `evaluate` and `record` take it as it is.

    Attributes:
        policies: the trained policy with a leading axis of members, on the host. With validation
            data, it is each member's best.
        metrics: a dict for each chunk and member, as in `metrics.jsonl`.
        agent: the learner, with its sizes and precision as they were trained.
        params: what it trained on.
        config: the contents of `config.json`.
        folder: where it is stored, or None.
        scores: each member's best validation score, or else its last return or negative loss.
            It is minus infinity for a member that diverged.
        seen: uint64, a hash of each training and validation example; None without a dataset.
    """

    policies: PyTree
    metrics: list[Row]
    agent: Kind
    params: PyTree
    config: Json
    folder: Path | None
    scores: list[float]
    seen: np.ndarray | None

    @functools.cached_property
    def policy(self) -> PyTree:
        """The policy of `best_member`."""
        i = self.members.index(self.best_member)
        return jax.tree.map(lambda leaf: leaf[i], self.policies)

    @property
    def best_member(self) -> Member:
        """The `seed` and swept `settings` with the highest score."""
        return self.members[best_member(self.config, self.scores, {})]

    @property
    def members(self) -> list[Member]:
        """Each member's `seed` and swept `settings`."""
        return config.members(self.config)

    def best(self, **settings: float) -> Result[Kind]:
        """The member with the highest score, among those that have these swept settings."""
        i = best_member(self.config, self.scores, settings)
        member, rows = self.members[i], self.metrics[i :: len(self.scores)]
        agent, params = sweeps.applied(self.agent, self.params, member.settings)
        policies = jax.tree.map(lambda leaf: leaf[i : i + 1], self.policies)
        narrow = narrowed(self.config, member)
        return Result(policies, rows, agent, params, narrow, None, [self.scores[i]], self.seen)

    def plot(self) -> Figure:
        """The learning curves: a line for each swept setting, with the range over its seeds."""
        return learning_curves(self.metrics, self.members)

    def __repr__(self) -> str:
        i = int(np.argmax(self.scores))
        best = f"; the best of {len(self.scores)} is {self.members[i]}" * (len(self.scores) > 1)
        trained = f"{self.config['agent']} on {self.config['environment']}"
        return f"Result({trained}, score {self.scores[i]:.4g}{best})"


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
