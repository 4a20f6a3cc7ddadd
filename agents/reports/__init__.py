"""Several runs side by side, with intervals over their seeds."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from etils import epy

from agents import runs
from agents.store.folder import Row, RunFolder
from agents.training import config
from agents.training.curves import series
from agents.training.run import narrowed
from jaxenv.core import InputError
from jaxenv.core.errors import naming, printable
from jaxenv.core.types import Json
from jaxenv.io import figures
from jaxenv.io.files import PathLike

with epy.lazy_imports():  # `inspect` imports this module too
    from scipy import stats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["Overview", "report"]

_CURVES = ("return", "validation", "loss")
_SAME = ("environment", "agent", "task", "params", "settings", "own", "code", "init", "validation")
_OF_THE_REWARD = re.compile(r"distortion|.*_(weight|range)")


@dataclass
class _Group:
    """Members that differ only in their seeds."""

    label: str
    task: str
    rows: dict[int, list[Row]] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    diverged: int = 0


@dataclass(frozen=True, repr=False)
class Overview:
    """What `report` gives. Intervals are Student's, at 95%, of the mean over seeds.

    Attributes:
        tables: by task, and then for each setting: "seeds", "steps", and each score as (mean, half
            the interval). One seed has no interval: it is NaN. Runs are of one task if they have
            the same environment, data and reward.
    """

    tables: dict[str, dict[str, Json]]
    _groups: Sequence[_Group]

    def __repr__(self) -> str:
        return f"Overview({len(self._groups)} settings, {len(self.tables)} tasks)"

    @property
    def table(self) -> dict[str, Json]:
        """The only task's table."""
        if len(self.tables) > 1:
            raise InputError(f"the runs are of {len(self.tables)} tasks; see `tables`")
        return next(iter(self.tables.values()))

    def plot(self) -> Figure:
        """A row for each task: each setting's learning curves, with their intervals."""
        tasks = {task: [g for g in self._groups if g.task == task] for task in self.tables}
        curves = {task: _curve_names(groups) for task, groups in tasks.items()}
        figure, axes = figures.panels(len(tasks), max(map(len, curves.values())), (5.5, 3.8))
        for row, (task, groups) in zip(axes, tasks.items(), strict=True):
            for axis in row[len(curves[task]) :]:
                axis.set_axis_off()
            for axis, name in zip(row, curves[task], strict=False):
                _draw(axis, groups, name)
            row[0].set_ylabel(textwrap.fill(printable(task), 50), parse_math=False, fontsize=8)
            for text in row[0].legend(fontsize=7).get_texts() if row[0].lines else ():
                text.set_parse_math(False)
        return figure


def _curve_names(groups: Sequence[_Group]) -> list[str]:
    firsts = [row for group in groups for rows in group.rows.values() for row in rows[:1]]
    names = [name for name in _CURVES if any(name in row for row in firsts)] or ["seconds"]
    return [name for name in names if name != "loss" or "return" not in names]


def _draw(axis: Axes, groups: Sequence[_Group], name: str) -> None:
    for number, group in enumerate(groups):
        steps, values = _aligned(group, name)
        if len(steps):
            (mean, half), color = interval(values), f"C{number}"
            style = ("-", "--", ":")[number // 10 % 3] + "o" * (len(steps) <= 12)
            axis.plot(steps, mean, style, label=f" {printable(group.label)}", color=color)
            axis.fill_between(steps, mean - half, mean + half, alpha=0.2, color=color)
    axis.set(xlabel="steps", title=f"{name}: mean and 95% interval")
    axis.locator_params("x", nbins=5)


def report(trained: Sequence[runs.Run | PathLike]) -> Overview:
    """Compare runs or their folders. Those that differ only in their seeds are pooled.

    Folders may be unfinished, and none of the code that they name is needed.
    """
    groups: dict[str, _Group] = {}
    tasks: dict[str, Json] = {}
    for position, each in enumerate(trained):
        label, stored, rows, tested = _contents(each, position)
        with naming(label):
            members = config.members(stored)
            for i, member in enumerate(members):
                alone = narrowed(stored, member)
                key = json.dumps([alone[name] for name in _SAME], sort_keys=True)
                own = rows[i :: len(members)]
                if key in groups and member.seed in groups[key].rows:
                    key += label  # the same seed again is no new sample
                task = tasks.setdefault(json.dumps(facts := _task_of(alone)), facts)
                name = f"{label} {member.label}".strip()
                group = groups.setdefault(key, _Group(name, json.dumps(task)))
                if own and own[-1].get("diverged"):
                    group.diverged += 1
                    continue
                group.rows[member.seed] = own
                group.scores[member.seed] = _scores(own) | (tested[i] if i < len(tested) else {})
    if not groups:
        raise InputError("give at least one run")
    tables: dict[str, dict[str, Json]] = {}
    for group in groups.values():
        group.task = _title(tasks[group.task], list(tasks.values()))
        steps = min((rows[-1]["step"] if rows else 0 for rows in group.rows.values()), default=0)
        row: Json = {"seeds": len(group.rows), "steps": steps}
        row |= {"diverged": group.diverged} if group.diverged else {}
        for name in next(iter(group.scores.values()), ()):
            values = [scores[name] for scores in group.scores.values() if name in scores]
            row[name] = tuple(map(float, interval(np.array(values))))
        tables.setdefault(group.task, {})[group.label] = row
    return Overview(tables, list(groups.values()))


def _task_of(stored: Json) -> Json:
    """What must be the same for two runs' scores to compare."""
    params = stored["params"] or stored["task"] or {}
    facts = {"environment": stored["environment"], "version": stored.get("environment_version")}
    facts["data"] = stored["data_fingerprint"] if stored["task"] else params.get("fingerprint")
    facts["test_data"] = (stored["task"] or {}).get("test_data")
    if stored["chosen_by"] == "return":
        facts |= {k: v for k, v in params.items() if _OF_THE_REWARD.fullmatch(k)}
        facts["reward"] = stored["own"].get("reward")
    return dict(sorted(facts.items()))


def _title(task: Json, tasks: Sequence[Json]) -> str:
    """The environment, and what tells this task from its others."""
    others = [other for other in tasks if other["environment"] == task["environment"]]
    own = [f"{k} {v}" for k, v in task.items() if any(other.get(k) != v for other in others)]
    return ", ".join([task["environment"], *own])


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean along the last axis, and half the width of its 95% Student's t interval."""
    count, mean = values.shape[-1], values.mean(-1)
    if count < 2:
        return mean, np.full_like(mean, np.nan)
    return mean, stats.t.ppf(0.975, count - 1) * stats.sem(values, -1)


def _contents(
    run: runs.Run | PathLike, position: int
) -> tuple[str, Json, list[Row], list[dict[str, float]]]:
    """A label, the config, the metrics, and each member's first test score, if any."""
    if isinstance(run, str | os.PathLike):
        store = RunFolder(run)
        folder: Path | None
        folder, stored, rows = store.path, store.config(), store.metrics()
    else:
        folder, stored, rows = run.folder, run.config, run.metrics
    summary = RunFolder(folder).summary() if folder else {}
    tested = [member.get("test", {}) for member in summary.get("members", ())]
    if not any(tested):  # format 1 has them only in its table
        table = summary.get("scores", {})
        tested = [v for k, v in table.items() if re.fullmatch(r"(agent|model) \d+ of \d+", k)]
        tested = tested or [table[label] for label in ("agent", "model") if label in table]
    firsts = [{f"test {name}": row[name] for name in list(row)[:1]} for row in tested]
    return str(folder or f"run {position + 1}"), stored, rows, firsts


def _scores(rows: Sequence[Row]) -> dict[str, float]:
    known = {name: [row[name] for row in rows if row.get(name) is not None] for name in _CURVES}
    last = next((name for name in ("return", "loss") if known[name]), None)
    scores = {f"last {last}": known[last][-1]} if last else {}
    return scores | ({"best validation": max(known["validation"])} if known["validation"] else {})


def _aligned(group: _Group, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Steps, and a metric as (steps, seeds), over the span that every seed has reached."""
    curves = [series(rows, name, 1) for rows in group.rows.values()]
    curves = [(steps[~np.isnan(v[:, 0])], v[~np.isnan(v)]) for steps, v in curves]
    if not curves or not all(len(steps) for steps, _ in curves):
        return np.zeros(0), np.zeros((0, len(curves)))
    steps = curves[0][0][curves[0][0] <= min(own[-1] for own, _ in curves)]
    return steps, np.stack([np.interp(steps, *curve) for curve in curves], -1)
