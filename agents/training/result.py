"""What training gives back."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple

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


class _Pair(NamedTuple):
    policies: PyTree
    metrics: list[Row]


class Result(_Pair, Generic[Kind]):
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
        seen: uint64, a hash of each training and validation example; None without a dataset.
    """

    agent: Kind
    params: PyTree
    config: Json
    folder: Path | None
    scores: list[float]
    seen: np.ndarray | None

    @property
    def policy(self) -> PyTree:
        """The first member's policy."""
        return jax.tree.map(lambda leaf: leaf[0], self.policies)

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
        return result_of(policies, rows, agent, params, narrow, None, [self.scores[i]], self.seen)

    def plot(self) -> Figure:
        """The learning curves: a line for each swept setting, with the range over its seeds."""
        return learning_curves(self.metrics, self.members)

    def __repr__(self) -> str:
        return f"Result({len(self.metrics)} metric rows, the last {self.metrics[-1:]})"


def result_of(
    policies: PyTree,
    metrics: list[Row],
    agent: Kind,
    params: PyTree,
    described: Json,
    folder: Path | None,
    scores: list[float],
    seen: np.ndarray | None,
) -> Result[Kind]:
    """A whole `Result`. As a tuple it stays (policies, metrics)."""
    result: Result[Kind] = Result(policies, metrics)
    result.agent, result.params, result.config = agent, params, described
    result.folder, result.scores, result.seen = folder, scores, seen
    return result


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
        if name not in described["settings"] and name not in settings and len(values) > 1:
            warnings.warn(
                f"{name} changes the reward, so its scores do not compare; choose one with "
                f"best({name}={values[0]})",
                stacklevel=3,
            )
    members = config.members(described)
    allowed = [settings.items() <= member.settings.items() for member in members]
    return int(np.where(allowed, scores, -np.inf).argmax())


def narrowed(described: Json, member: Member) -> Json:
    """The config of a run of this member alone."""
    alone: Json = described | {"seed": member.seed, "seeds": 1, "sweep": {}}
    for section in ("settings", "params", "task"):
        if alone[section]:
            own = {k: v for k, v in member.settings.items() if k in alone[section]}
            alone[section] = alone[section] | own
    return alone
