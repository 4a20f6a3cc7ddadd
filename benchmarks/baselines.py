"""Each method on each standard task: every seed's score, with learning curves, steps and time.

Usage: python benchmarks/baselines.py [--only Coding-v0 CodingBudget-v0/ppo] [--ship]

Each file in `configs/TASK/` is one row. Ours also train with `jaxenv train TASK --config FILE`. A
seed that is in the output folder already is kept, so several processes can share the work.
"""

from __future__ import annotations

import functools
import json
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tyro
from outside_learners import POINTS, Point, Trainer, with_rejax, with_stable_baselines
from watershed import Watershed

import jaxenv
from agents.cli.common import Output
from agents.reports.ranking import interval
from agents.tasks import default_agent
from agents.training import Agent
from jaxenv.core.tracks import PRIVILEGED, REWARDS_ONLY, note_privileged, privileged_uses
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.files import write_text
from jaxenv.suite import published, registry
from jaxenv.suite.episodes import Entry

CONFIGS = Path(__file__).with_name("configs")
_OUTSIDE = {"rejax": with_rejax, "stable-baselines3": with_stable_baselines}
_COLUMNS = ("score", "return", "within_budget", "dropped")
_LOWEST_SHOWN = -0.25
_SEEDS = 10
Rows = dict[str, list[list[Json]]]
"""By method, each seed's points."""


def with_ours(task: str, config: Json) -> Trainer:
    """The agent that `jaxenv train` would train, without its run folder."""
    _, params = jaxenv.make(task)
    settings: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in config.items()}
    agent = default_agent(task, params, **settings)
    assert isinstance(agent, Agent)
    points = 1 if agent.is_population else POINTS  # the hierarchy takes long to score
    if agent.privileged:
        note_privileged("labels")
    ends = np.linspace(0, agent.num_updates(params), points + 1).round().astype(np.int32)

    @jax.jit
    def advance(state: PyTree, params: object, updates: np.ndarray) -> PyTree:
        return jax.lax.fori_loop(0, updates, lambda _, now: agent.update(now, params)[0], state)

    def curve(seed: int) -> Iterator[Point]:
        state, seconds = jax.jit(agent.init)(jax.random.PRNGKey(seed), params), 0.0
        state = jax.block_until_ready(advance(state, params, ends[0]))  # compiling is not timed
        for end, updates in zip(ends[1:], np.diff(ends), strict=True):
            start = time.perf_counter()
            state = jax.block_until_ready(advance(state, params, updates))
            seconds += time.perf_counter() - start
            yield Point(
                int(end) * agent.steps_per_update(params), seconds, Entry(agent, [state.policy])
            )

    return curve


def measured(path: Path, split: str, seeds: int | None, folder: Path) -> None:
    """Store, for each seed, the scores along its training. None of them chooses a policy."""
    task, config = registry.named(path.parent.name), tomllib.loads(path.read_text(encoding="utf-8"))
    count, rule = config.pop("seeds", _SEEDS), config.pop("rule", None)
    make = _OUTSIDE[config.pop("library")] if "library" in config else with_ours
    train, uses = functools.cache(lambda: make(task.name, config)), list[str]()
    for seed in range(1 if rule else seeds or count):
        if (kept := folder / f"{seed}.json").exists():
            continue
        with privileged_uses() as used:
            points = (
                [Point(0, 0, Watershed(rule == "watershed"), False)] if rule else [*train()(seed)]
            )
        uses += used
        track, rows = "no learning" if rule else PRIVILEGED if uses else REWARDS_ONLY, []
        for steps, seconds, policy, jit in points:
            if isinstance(policy, Entry):
                found = task.scorer(task, policy, split)
            else:
                found = jaxenv.evaluate(task.name, policy, split=split, jit=jit)
            rows.append({"steps": steps, "seconds": seconds, "track": track} | found.each[0])
        write_text(kept, json.dumps(rows))
        print(f"{task.name}/{path.stem}, seed {seed}: {rows[-1]['score']:.3f}", flush=True)


def table(rows: Rows) -> str:
    """Markdown: each row's last point, as the mean over seeds with its 95% interval."""
    ends = {label: [curve[-1] for curve in curves] for label, curves in rows.items()}
    columns = [name for name in _COLUMNS if name in next(iter(ends.values()))[0]]
    names = (name.replace("_", " ") for name in columns)
    lines = [["method", "track", *names, "seeds", "steps", "seconds"]]
    lines.append(["---"] * len(lines[0]))
    for label, points in ends.items():
        (score, half), *rest = (interval(np.array([p[k] for p in points])) for k in columns)
        cells = [label, points[0]["track"], f"{score:.3f}" + f" ± {half:.3f}" * (len(points) > 1)]
        cells += [*(f"{mean:.4g}" for mean, _ in rest), str(len(points)), f"{points[0]['steps']:,}"]
        lines.append([*cells, f"{np.median([point['seconds'] for point in points]):.1f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def shipped(tasks: dict[str, Rows]) -> None:
    """Put these rows into the file that `jaxenv.suite.baselines` reads, beside its others."""
    stored = json.loads(published.FILE.read_text(encoding="utf-8"))
    for task, rows in tasks.items():
        for label, curves in rows.items():
            row = {"scores": [round(curve[-1]["score"], 4) for curve in curves]}
            stored.setdefault(task, {})[label] = row | {
                k: curves[0][-1][k] for k in ("steps", "track")
            }
        stored[task] = dict(
            sorted(stored[task].items(), key=lambda row: -np.mean(row[1]["scores"]))
        )
    parts = (
        f'"{task}": {{\n' + ",\n".join(f'  "{k}": {json.dumps(v)}' for k, v in rows.items()) + "\n}"
        for task, rows in stored.items()
    )
    write_text(published.FILE, "{" + ",\n".join(parts) + "}\n")


def plot(tasks: dict[str, Rows], path: Path) -> None:
    """A panel of learning curves for each task, as the seeds' median and middle half."""
    figure, axes = figures.panels(-(-len(tasks) // 3), 3, (4.4, 3.4))
    labels = sorted({label for rows in tasks.values() for label in rows})
    for axis, (task, rows) in zip(axes.flat, tasks.items(), strict=False):
        for label, curves in rows.items():
            scores = [[point["score"] for point in curve] for curve in curves]
            low, median, high = np.percentile(scores, (25, 50, 75), axis=0)
            steps, number = [point["steps"] for point in curves[0]], labels.index(label)
            shown = {"label": label, "color": f"C{number}"}
            if not 0 < steps[-1] <= (registry.named(task).budget or np.inf):
                axis.axhline(median[-1], linestyle=":", **shown)  # a rule, or beyond the budget
                continue
            axis.plot(steps, median, ("-", "--")[number // 10 % 2], **shown)
            axis.fill_between(steps, low, high, alpha=0.15, color=f"C{number}")
        axis.set(title=task, xlabel="steps", ylabel="test score", ylim=(_LOWEST_SHOWN, 1.02))
        axis.legend(fontsize=7, ncols=2, loc="lower right")
    for axis in axes.flat[len(tasks) :]:
        axis.set_axis_off()
    figures.save(figure, path)


def main(
    only: tuple[str, ...] = (),
    seeds: int | None = None,
    split: str = "test",
    ship: bool = False,
    output: Output = Path("results"),
) -> None:
    """Train what is missing, then write baselines.md and baselines.png for all that is there.

    Args:
        only: Tasks, or rows such as Coding-v0/ppo; by default all.
        seeds: How many to train for each row; by default as its file says, or else ten.
        split: What to score on. Tune on validation.
        ship: Also put the test scores among those that come with jaxenv.
        output: The folder to write to.
    """
    tasks: dict[str, Rows] = {}
    for task in jaxenv.registered():
        rows: Rows = {}
        for config in sorted(CONFIGS.glob(f"{task}/*.toml")):
            name = f"{task}/{config.stem}"
            folder = output / "baselines" / split / name
            if not only or task in only or name in only:
                measured(config, split, seeds, folder)
            if kept := sorted(folder.glob("*.json"), key=lambda path: int(path.stem)):
                rows[config.stem] = [json.loads(path.read_text()) for path in kept]
        if best := sorted(rows, key=lambda k: -np.mean([curve[-1]["score"] for curve in rows[k]])):
            tasks[task] = {label: rows[label] for label in best}
    if ship and split == "test":
        shipped(tasks)
    if not tasks:
        raise SystemExit(f"no config is named {' or '.join(only)}; see {CONFIGS}")
    page = "\n\n".join(f"## {task}\n\n{table(rows)}" for task, rows in tasks.items())
    write_text(output / "baselines.md", page + "\n")
    plot(tasks, output / "baselines.png")
    print(page)


if __name__ == "__main__":
    tyro.cli(main)
