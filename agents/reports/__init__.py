"""Several runs side by side, with intervals over their seeds."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from agents import runs
from agents.reports.ranking import difference, interquartile_mean, interval
from agents.store import config
from agents.store.folder import Row, RunFolder
from agents.training.curves import series
from jaxenv.core import InputError
from jaxenv.core.errors import naming, printable
from jaxenv.core.types import Json
from jaxenv.io import figures
from jaxenv.io.files import PathLike
from jaxenv.suite.registry import NAME

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["Overview", "interquartile_mean", "report"]

_CURVES = ("return", "validation", "loss")
_SAME = ("agent", "params", "settings", "own", "code", "init", "validation")
_OF_THE_REWARD = re.compile(r"distortion|.*_(weight|range)")


@dataclass
class _Group:
    """Members that differ only in their seeds."""

    label: str
    task: str
    method: str
    rows: dict[int, list[Row]] = field(default_factory=dict)
    scores: dict[int, dict[str, float]] = field(default_factory=dict)
    tested: dict[int, runs.Tested] = field(default_factory=dict)
    diverged: int = 0


@dataclass(frozen=True, repr=False)
class Overview:
    """What `report` gives. Intervals are Student's, at 95%, of the mean over seeds.

    Attributes:
        tables: by task, and then for each setting: "seeds", "steps", and each score as (mean, half
            the interval). One seed has no interval: it is NaN. Runs are of one task if they have
            the same environment, data and reward.
        ranking: for each method, with its track, the "IQM" of its standard scores as (mean, low,
            high), and how many "tasks" and "runs" that covers: the tasks that every method has.
        differences: by task, and then for each setting but the first, how far its score is ahead of
            the first's on the same episodes, as (mean, half the interval).
        notes: why any score is not a standard one.
    """

    tables: dict[str, dict[str, Json]]
    ranking: dict[str, Json]
    differences: dict[str, dict[str, tuple[float, float]]]
    notes: tuple[str, ...]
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


def report(trained: Sequence[runs.Run | PathLike], methods: Sequence[str] = ()) -> Overview:
    """Compare runs or their folders. Those that differ only in their seeds are pooled.

    Folders may be unfinished, and none of the code that they name is needed. A finished run that
    has no test score yet is scored.

    Args:
        trained: the runs.
        methods: a name for each, by which runs on different tasks count as one method. By default
            that is the agent, with the settings that it was given.
    """
    if methods and len(methods) != len(trained):
        raise InputError(f"there are {len(trained)} runs, but {len(methods)} methods")
    groups: dict[str, _Group] = {}
    tasks: dict[str, Json] = {}
    for position, each in enumerate(trained):
        (label, stored, rows), tested = _contents(each, position), runs.tested_members(each)
        method = methods[position] if methods else stored["method"]
        with naming(label):
            members = config.members(stored)
            for i, member in enumerate(members):
                alone = config.narrowed(stored, [member])
                facts = _task_of(alone)
                key = json.dumps([facts, *(alone[name] for name in _SAME)], sort_keys=True)
                own = rows[i :: len(members)]
                if key in groups and member.seed in groups[key].rows:
                    key += label  # the same seed again is no new sample
                task = tasks.setdefault(json.dumps(facts), facts)
                name = f"{label} {member.label}".strip()
                track = f" ({stored['track']})" if stored["track"] else ""
                way = f"{method} {member.label}".strip() + track
                group = groups.setdefault(key, _Group(name, json.dumps(task), way))
                if own and own[-1].get("diverged"):
                    group.diverged += 1
                    continue
                group.rows[member.seed] = own
                group.scores[member.seed] = _scores(own)
                if i in tested:
                    (column, score), *_ = tested[i].row.items()
                    group.scores[member.seed][f"test {column}"] = score
                    group.tested |= (
                        {member.seed: tested[i]} if NAME.fullmatch(facts["environment"]) else {}
                    )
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
    found = list(groups.values())
    notes = {
        f"{g.label}: {each}": 0 for g in found for t in g.tested.values() for each in t.caveats
    }
    return Overview(tables, _ranking(found), _differences(found), tuple(notes), found)


def _ranking(groups: Sequence[_Group]) -> dict[str, Json]:
    scores: dict[str, dict[str, dict[int, float]]] = {}
    for group in groups:
        for seed, each in group.tested.items():
            if not each.caveats and "score" in each.row:
                scores.setdefault(group.method, {}).setdefault(group.task, {})[seed] = each.row[
                    "score"
                ]
    shared = sorted(set.intersection(*map(set, scores.values()))) if scores else []
    ranking: dict[str, Json] = {}
    for method, tasks in scores.items() if shared else ():
        seeds = [[*tasks[task].values()] for task in shared]
        counts = {"tasks": len(shared), "runs": sum(map(len, seeds))}
        ranking[method] = {"IQM": interquartile_mean(seeds)} | counts
    return dict(sorted(ranking.items(), key=lambda item: -item[1]["IQM"][0]))


def _differences(groups: Sequence[_Group]) -> dict[str, dict[str, tuple[float, float]]]:
    firsts: dict[str, tuple[str, np.ndarray]] = {}
    found: dict[str, dict[str, tuple[float, float]]] = {}
    for group in groups:
        each = list(group.tested.values())
        if each and all(seed.episodes is not None for seed in each) and each[0].groups is not None:
            own = np.array([seed.episodes for seed in each])
            label, first = firsts.setdefault(group.task, (group.label, own))
            if first is not own:
                ahead = difference(first, own, each[0].groups)
                found.setdefault(group.task, {})[f"{group.label} over {label}"] = ahead
    return found


def _task_of(stored: Json) -> Json:
    """What must be the same for two runs' scores to compare."""
    params, task = stored["params"], stored["task"]
    facts = {"environment": stored["environment"], "version": stored.get("environment_version")}
    if NAME.fullmatch(stored["environment"]):
        return facts | {k: v for k, v in params.items() if k != "fingerprint"} | task
    facts["data"] = (
        task.get("data_fingerprint") if "test_fraction" in task else params.get("fingerprint")
    )
    facts["test_data"] = task.get("test_data")
    if stored["chosen_by"] == "return":
        facts |= {k: v for k, v in params.items() if _OF_THE_REWARD.fullmatch(k)}
        facts["reward"] = stored["own"].get("reward")
    return dict(sorted(facts.items()))


def _title(task: Json, tasks: Sequence[Json]) -> str:
    """The environment, and what tells this task from its others."""
    others = [other for other in tasks if other["environment"] == task["environment"]]
    own = [f"{k} {v}" for k, v in task.items() if any(other.get(k) != v for other in others)]
    return ", ".join([task["environment"], *own])


def _contents(run: runs.Run | PathLike, position: int) -> tuple[str, Json, list[Row]]:
    """A label, the config and the metrics."""
    if isinstance(run, str | os.PathLike):
        return str((store := RunFolder(run)).path), store.config(), store.metrics()
    return str(run.folder or f"run {position + 1}"), run.config, run.metrics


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
