"""The table of scores that a run ends with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxenv.core.types import Json

Scores = dict[str, float]
EVALUATION_SEED = 2**31 - 1


class Report(NamedTuple):
    """What `evaluate` gives.

    Attributes:
        title: what was scored.
        table: scores by row, such as "agent" or "optimum", and then by column.
        figures: single numbers that go with the table, such as "gap_closed".
        notes: sentences to print under it.
        each: every policy's own row.
    """

    title: str
    table: dict[str, Scores]
    figures: Json
    notes: tuple[str, ...] = ()
    each: Sequence[Scores] = ()


def seed_rows(label: str, scores: Sequence[Scores]) -> dict[str, Scores]:
    """Table rows for an agent: each seed's where there are several, then their mean."""
    mean = {column: float(np.mean([row[column] for row in scores])) for column in scores[0]}
    each = {f"{label} {i + 1} of {len(scores)}": row for i, row in enumerate(scores)}
    return (each if len(scores) > 1 else {}) | {label: mean}


def mean_rows(values: np.ndarray, columns: Sequence[str]) -> list[Scores]:
    """A row for each method, from (examples, methods, columns)."""
    return [dict(zip(columns, row, strict=True)) for row in values.mean(0, float).tolist()]


def episodes_report(episodes: np.ndarray) -> Report:
    """From (episodes, random play and then each policy, 2) returns and lengths."""
    (random, *each), count = mean_rows(episodes, ("return", "length")), len(episodes)
    table = {"random": random, **seed_rows("agent", each)}
    return Report(f"Mean of {count} new episodes", table, {"episodes": count}, (), each)
