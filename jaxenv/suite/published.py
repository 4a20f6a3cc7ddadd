"""The scores to beat, which come with jaxenv. `benchmarks/baselines.py` measures them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxenv.core.errors import check_choice

FILE = Path(__file__).with_name("baselines.json")


class Published(NamedTuple):
    """One method's result on a standard task.

    Attributes:
        scores: float (seeds,), on the test split.
        steps: how many it trained for, which for some is beyond the task's budget.
        track: "rewards only" or "privileged"; or "no learning", for a rule.
    """

    scores: np.ndarray
    steps: int
    track: str


def baselines(name: str) -> dict[str, Published]:
    """Each method's result on a standard task, the best first."""
    tasks = json.loads(FILE.read_text(encoding="utf-8"))
    check_choice("task with baselines", name, tasks)
    return {
        method: Published(np.array(row["scores"]), row["steps"], row["track"])
        for method, row in tasks[name].items()
    }


def best_known(name: str) -> str:
    """A sentence on the best of them, at any budget; empty for a task that has none."""
    if name not in json.loads(FILE.read_text(encoding="utf-8")):
        return ""
    method, best = next(iter(baselines(name).items()))
    return f"The best score known from the observation is {best.scores.mean():.3f}, by {method}."
