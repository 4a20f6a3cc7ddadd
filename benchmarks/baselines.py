"""Each agent on each named task: five seeds, with learning curves, steps and time.

Usage: python benchmarks/baselines.py [--only Coding-v0 CodingBudget-v0/ppo]

Each file in `configs/TASK/` is one row. Ours also train with `jaxenv train TASK --config FILE`. A
row that is in the output folder already is kept, so several processes can share the work.
"""

from __future__ import annotations

import json
import time
import tomllib
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
import tyro
from outside_learners import POINTS, Point, Trainer, with_rejax, with_stable_baselines

import jaxenv
from agents.cli.common import Output
from agents.reports import interval
from agents.tasks import default_agent
from agents.training import Agent
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.files import write_text
from jaxenv.suite.episodes import Played

CONFIGS = Path(__file__).with_name("configs")
_OUTSIDE = {"rejax": with_rejax, "stable-baselines3": with_stable_baselines}
_COLUMNS = ("score", "return", "within_budget", "dropped")
_LOWEST_SHOWN = -0.25


def with_ours(task: str, config: Json) -> Trainer:
    """The agent that `jaxenv train` would train, without its run folder."""
    _, params = jaxenv.make(task)
    settings: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in config.items()}
    agent = default_agent(task, params, **settings)
    assert isinstance(agent, Agent)
    points = 2 if agent.is_population else POINTS  # the hierarchy takes long to score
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
                int(end) * agent.steps_per_update(params), seconds, Played(agent, state.policy)
            )

    return curve


def measured(path: Path, seeds: int) -> list[list[Json]]:
    """For each seed, the test scores along its training. None of them chooses a policy."""
    task, config = path.parent.name, tomllib.loads(path.read_text(encoding="utf-8"))
    train = _OUTSIDE[config.pop("library")](task, config) if "library" in config else None
    train = train or with_ours(task, config)
    return [
        [
            {"steps": steps, "seconds": seconds} | jaxenv.evaluate(task, policy).table["policy"]
            for steps, seconds, policy in train(seed)
        ]
        for seed in range(seeds)
    ]


def table(rows: dict[str, list[list[Json]]]) -> str:
    """Markdown: each row's last point, as the mean over seeds with its 95% interval."""
    ends = {label: [curve[-1] for curve in curves] for label, curves in rows.items()}
    columns = [name for name in _COLUMNS if name in next(iter(ends.values()))[0]]
    lines = [["agent", *(name.replace("_", " ") for name in columns), "steps", "seconds"]]
    lines.append(["---"] * len(lines[0]))
    for label, points in sorted(ends.items(), key=lambda row: -sum(p["score"] for p in row[1])):
        (score, half), *rest = (interval(np.array([p[k] for p in points])) for k in columns)
        cells = [label, f"{score:.3f} ± {half:.3f}", *(f"{mean:.4g}" for mean, _ in rest)]
        seconds = np.median([point["seconds"] for point in points])
        lines.append([*cells, f"{points[0]['steps']:,}", f"{seconds:.0f}"])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(tasks: dict[str, dict[str, list[list[Json]]]], path: Path) -> None:
    """A panel of learning curves for each task, with their intervals."""
    figure, axes = figures.panels(-(-len(tasks) // 3), 3, (4.4, 3.4))
    labels = sorted({label for rows in tasks.values() for label in rows})
    for axis, (task, rows) in zip(axes.flat, tasks.items(), strict=False):
        for label, curves in rows.items():
            mean, half = interval(np.array([[p["score"] for p in curve] for curve in curves]).T)
            steps, number = [point["steps"] for point in curves[0]], labels.index(label)
            style = ("-", "--")[number // 10 % 2]
            axis.semilogx(steps, mean, style, label=label, color=f"C{number}")
            axis.fill_between(steps, mean - half, mean + half, alpha=0.15, color=f"C{number}")
        axis.set(title=task, xlabel="steps", ylabel="test score", ylim=(_LOWEST_SHOWN, 1.02))
        axis.tick_params(which="minor", labelbottom=False)  # on a short axis they overlap
        axis.legend(fontsize=7)
    figures.save(figure, path)


def main(only: tuple[str, ...] = (), seeds: int = 5, output: Output = Path("results")) -> None:
    """Train what is missing, then write baselines.md and baselines.png for all that is there.

    Args:
        only: Tasks, or rows such as Coding-v0/ppo; by default all.
        seeds: How many to train for each row.
        output: The folder to write to.
    """
    tasks: dict[str, dict[str, list[list[Json]]]] = {}
    for task in jaxenv.registered():
        for config in sorted(CONFIGS.glob(f"{task}/*.toml")):
            name = f"{task}/{config.stem}"
            kept = output / "baselines" / f"{name}.json"
            if not kept.exists() and (not only or task in only or name in only):
                write_text(kept, json.dumps(measured(config, seeds)))
                print(f"Measured {name}", flush=True)
            if kept.exists():
                tasks.setdefault(task, {})[config.stem] = json.loads(kept.read_text())
    if not tasks:
        raise SystemExit(f"no config is named {' or '.join(only)}; see {CONFIGS}")
    page = "\n\n".join(f"## {task}\n\n{table(rows)}" for task, rows in tasks.items())
    write_text(output / "baselines.md", page + "\n")
    plot(tasks, output / "baselines.png")
    print(page)


if __name__ == "__main__":
    tyro.cli(main)
