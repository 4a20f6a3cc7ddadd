"""Keeping each member's best policy on held-out data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import jax
import numpy as np

from agents.common.trees import Named, named, with_named
from agents.store.config import Member
from agents.training import sweeps
from agents.training.learner import Learner
from jaxenv.core import sharding
from jaxenv.core.types import PyTree, Weights

TASK_SCORE_NOISE = 0.05  # what a few merged objects change on a few validation images


@runtime_checkable
class HasTaskScore(Protocol):
    """A learner whose policies are chosen by its task's own score, and not by their return."""

    def task_score(self, policy: Weights, params: object) -> float:
        """Computed on the host. From 0 to 1, whatever the reward's weights; higher is better."""


def task_scores(
    learner: Learner, members: Sequence[Member], params: object, policies: Weights
) -> np.ndarray:
    """float (members,): each one's `task_score`; NaN where its weights are not finite."""
    scores = np.full(len(members), np.nan, np.float32)
    for i, member in enumerate(members):
        policy = jax.tree.map(lambda leaf, i=i: leaf[i], policies)
        if all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy)):
            own = sweeps.applied(learner, None, member.settings)[0]
            assert isinstance(own, HasTaskScore)
            scores[i] = own.task_score(jax.device_put(policy), params)
    return sharding.gathered(scores).mean(0)  # each process may hold other data


def updated(
    best: Named, policies: Weights, scores: np.ndarray, steps: int, margin: float = 0
) -> Named:
    """The best so far by name, each with a leading axis of members. A tie goes to the later.

    So does a loss within `margin`, except to the policy that training started from.
    """
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    now = named(
        {"best": {"policy": policies, "score": scores, "step": np.full(len(scores), steps)}}
    )
    if not best or any(best[name].shape != leaf.shape for name, leaf in now.items()):
        return now  # the first score, or a population that has grown
    is_better = scores >= best["best/score"] - margin * (best["best/step"] > 0)
    return {
        name: np.where(is_better.reshape(-1, *(1,) * (leaf.ndim - 1)), leaf, best[name])
        for name, leaf in now.items()
    }


def policies_in(best: Named, latest: PyTree) -> Weights:
    """The best policies in the structure of the latest, which stand in where none was scored."""
    return with_named({"best": {"policy": latest}}, best)["best"]["policy"]
