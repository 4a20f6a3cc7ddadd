"""The one result of scoring: a table, with what is known of its luck and its standing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from etils import epy

from jaxenv.core.types import Json

with epy.lazy_imports():
    from scipy import special

Scores = dict[str, float]
_NO_INTERVAL = (np.nan, np.nan)


@dataclass(frozen=True, repr=False, eq=False)
class Evaluation:
    """What `jaxenv.evaluate` and `runs.evaluate` give. Print it for a table.

    With several seeds, the score and the returns are their mean. The intervals are at 95%, over the
    episodes; those that share a photo do not count as independent.

    Attributes:
        title: what was scored.
        table: figures by row, such as "agent" or "optimum", and then by column, such as "return".
        label: the row of what was scored: "policy", "agent" or "model".
        each: every seed's own row.
        figures: single numbers that go with the table.
        notes: sentences to print under it.
        returns: float32 (episodes,); empty where the task is not scored by episodes.
        return_interval: (low, high), for their mean.
        episode_scores: float32 (seeds, episodes), whose mean is the score.
        score_interval: (low, high).
        groups: int (episodes, k), the photos or scenes that each episode shows.
        task: its name.
        changes: the settings that differ from the named task's.
        caveats: why the score cannot stand beside published ones.
        track: "rewards only" or "privileged", for a run that knows it.
    """

    title: str
    table: dict[str, Scores]
    label: str
    each: Sequence[Scores]
    figures: Json = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    returns: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32))
    return_interval: tuple[float, float] = _NO_INTERVAL
    episode_scores: np.ndarray | None = None
    score_interval: tuple[float, float] = _NO_INTERVAL
    groups: np.ndarray | None = None
    task: str = ""
    changes: Json = field(default_factory=dict)
    caveats: tuple[str, ...] = ()
    track: str | None = None

    @classmethod
    def of_episodes(cls, totals: np.ndarray, label: str = "agent", kind: str = "episodes") -> Self:
        """From (episodes, random play and then each policy, 2) returns and lengths."""
        (random, *each), count = mean_rows(totals, ("return", "length")), len(totals)
        table, returns = {"random": random, **seed_rows(label, each)}, totals[:, 1:, 0].mean(1)
        title, figures = f"Mean of {count} new {kind}", {"episodes": count}
        return cls(title, table, label, each, figures, (), returns, interval(returns))

    @property
    def score(self) -> float | None:
        """0 at the simple baseline and 1 at the optimum; None for a task without that scale."""
        return self.table[self.label].get("score")

    @property
    def mean_return(self) -> float:
        """Over the episodes."""
        return self.table[self.label]["return"]

    @property
    def within_budget(self) -> float | None:
        """The share of episodes that kept their budget of bits; None for a task without one."""
        return self.table[self.label].get("within_budget")

    @property
    def is_standard(self) -> bool:
        """Whether the score can stand beside published ones."""
        return not self.caveats

    @property
    def summary(self) -> str:
        """The score and the return in one sentence, with their intervals; empty without those."""
        if np.isnan(self.return_interval[0]):
            return ""
        found = "{:.4g} ({:.4g} to {:.4g})".format(self.mean_return, *self.return_interval)
        if self.score is None:
            return f"Return {found}, with its 95% interval."
        scored = "{:.3f} ({:.3f} to {:.3f})".format(self.score, *self.score_interval)
        return f"Score {scored}, return {found}, with 95% intervals."

    def __repr__(self) -> str:
        columns = list(dict.fromkeys(name for row in self.table.values() for name in row))
        lines = [self.title, " " * 22 + "".join(f"{k.replace('_', ' '):>15}" for k in columns)]
        for label, row in self.table.items():
            cells = (f"{row[k]:15.3f}" if k in row else " " * 15 for k in columns)
            lines.append(f"{label:22}" + "".join(cells))
        return "\n".join([*lines, *self.notes])


def mean_row(rows: Sequence[Mapping[str, float]]) -> Scores:
    """Each column's mean."""
    return {column: float(np.mean([row[column] for row in rows])) for column in rows[0]}


def seed_rows(label: str, rows: Sequence[Scores]) -> dict[str, Scores]:
    """Table rows for an agent: each seed's where there are several, then their mean."""
    each = {f"{label} {i + 1} of {len(rows)}": row for i, row in enumerate(rows)}
    return (each if len(rows) > 1 else {}) | {label: mean_row(rows)}


def mean_rows(values: np.ndarray, columns: Sequence[str]) -> list[Scores]:
    """A row for each method, from (examples, methods, columns)."""
    return [dict(zip(columns, row, strict=True)) for row in values.mean(0, float).tolist()]


def interval(values: np.ndarray, groups: np.ndarray | None = None) -> tuple[float, float]:
    """Student's 95% interval for a mean, with the cluster-robust standard error.

    Two values count as dependent once for each group that they share, in int (values, k) `groups`.
    """
    groups = np.arange(len(values))[:, None] if groups is None else groups
    mean, count = values.mean(dtype=float), len(np.unique(groups))
    if count < 2:
        return _NO_INTERVAL
    errors = values - mean
    sums = np.bincount(groups.ravel(), errors.repeat(groups.shape[1]))
    again = (groups[:, None] == groups[..., None]).sum((1, 2)) - 1  # how often it met itself
    variance = np.square(sums).sum() - again @ np.square(errors)
    variance = max(variance, np.square(errors).sum() * (groups.shape[1] > 1))
    half = special.stdtrit(count - 1, 0.975) * np.sqrt(variance * count / (count - 1)) / len(values)
    return float(mean - half), float(mean + half)
