"""Learning curves from the rows of a metrics log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from agents.store.config import Member
from agents.store.folder import Row
from jaxenv.io import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learning_curves(rows: Sequence[Row], members: Sequence[Member]) -> Figure:
    """Each metric against steps: for each swept setting, the median and range of its seeds."""
    labels = np.array([member.label for member in members])
    seeds = len(members) // len(set(labels))
    names: list[str] = [
        name for name in ("return", "validation", "episode_length", "loss") if name in rows[0]
    ]
    if len({round(row["episode_length"]) for row in rows if row.get("episode_length")}) < 2:
        names = [name for name in names if name != "episode_length"]
    own = [
        name for name in rows[0] if name not in ("step", "seed", "seconds", *members[0].settings)
    ]
    names = names or own[:3] or ["seconds"]
    figure, axes = figures.panels(1, len(names), (4.8, 3.2))
    for axis, name in zip(axes.flat, names, strict=True):
        steps, values = series(rows, name, len(members))
        for label in dict.fromkeys(labels):
            chosen = values[:, labels == label]
            known = ~np.isnan(chosen).all(1)
            if known.any():
                low, middle, high = np.nanpercentile(chosen[known], (0, 50, 100), axis=1)
                axis.plot(steps[known], middle, label=label, marker="o" * int(known.sum() <= 12))
                axis.fill_between(steps[known], low, high, alpha=0.25)
        if not axis.lines:
            axis.text(0.5, 0.5, "no episode ended", ha="center", transform=axis.transAxes)
        spread = f", median and range of {seeds} seeds" if seeds > 1 else ""
        axis.set(xlabel="steps", title=name.replace("_", " ") + spread, xlim=(0, 1.03 * steps[-1]))
        axis.locator_params("x", nbins=5)
    if labels[0] and axes[0, -1].lines:
        axes[0, -1].legend(fontsize=7)
    return figure


def series(rows: Sequence[Row], name: str, members: int) -> tuple[np.ndarray, np.ndarray]:
    """The steps (chunks,), and a metric as float (chunks, members), NaN where it is unknown."""
    rows = rows[: len(rows) - len(rows) % members]
    steps = np.array([row["step"] for row in rows[::members]])
    return steps, np.array([row.get(name) for row in rows], float).reshape(-1, members)
