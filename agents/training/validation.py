"""Keeping each member's best policy on held-out data."""

from __future__ import annotations

import numpy as np

from agents.training.trees import Named, named, with_named
from jaxenv.core.types import PyTree


def updated(best: Named, policies: PyTree, scores: np.ndarray, steps: int) -> Named:
    """The best so far by name, each with a leading axis of members. A tie goes to the later."""
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    now = named(
        {"best": {"policy": policies, "score": scores, "step": np.full(len(scores), steps)}}
    )
    if not best or any(best[name].shape != leaf.shape for name, leaf in now.items()):
        return now  # the first score, or a population that has grown
    is_better = scores >= best["best/score"]
    return {
        name: np.where(is_better.reshape(-1, *(1,) * (leaf.ndim - 1)), leaf, best[name])
        for name, leaf in now.items()
    }


def policies_in(best: Named, latest: PyTree) -> PyTree:
    """The best policies in the structure of the latest, which stand in where none was scored."""
    return with_named({"best": {"policy": latest}}, best)["best"]["policy"]
