"""Learning curves from the rows of a metrics log."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from agents.training.storage import Row
from jaxenv.core import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def learning_curves(rows: list[Row]) -> Figure:
    """Return, episode length and loss against steps; over seeds, their median and range."""
    seeds = len({row["seed"] for row in rows})
    steps = np.array([row["step"] for row in rows[::seeds]])
    names = [name for name in ("return", "episode_length", "loss") if name in rows[0]]
    if len({round(row["episode_length"]) for row in rows if row.get("episode_length")}) < 2:
        names = [name for name in names if name != "episode_length"]
    figure, axes = figures.panels(1, len(names), (4.8, 3.2))
    for axis, name in zip(axes.flat, names, strict=True):
        values = np.array([row[name] for row in rows], float).reshape(-1, seeds)
        known = ~np.isnan(values).all(1)
        if known.any():
            low, middle, high = np.nanpercentile(values[known], (0, 50, 100), axis=1)
            axis.plot(steps[known], middle)
            axis.fill_between(steps[known], low, high, alpha=0.25)
        spread = f", median and range of {seeds} seeds" if seeds > 1 else ""
        axis.set(xlabel="steps", title=name.replace("_", " ") + spread)
        axis.locator_params("x", nbins=5)
    return figure
