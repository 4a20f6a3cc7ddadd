"""Steps per second against batch size, resets included, beside plain NumPy and a bare gather.

Usage: python benchmarks/throughput.py [--only coding] [--batches 1024 65536]
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import timing
import tyro
from loops import Job, bare_gather, episodes, in_turns, job, repeated
from numpy_coding import CodingEpisode

import jaxenv
from agents.cli.common import Output
from agents.training import cluster
from jaxenv import coding, coloring
from jaxenv.core import sharding
from jaxenv.core.types import Json
from jaxenv.io import figures

Rows = Iterator[tuple[str, int, Json]]
_PICTURES = 2400  # 1.7 GB, which no cache holds
_ROUNDS = 16  # plays in a call, whose first pays for fresh memory
_LEAST_STEPS = 2**20  # in a call of a coding task, or filling the cache would be much of it


def coding_rows(dataset: coding.Dataset, batches: tuple[int, ...], at_least: float) -> Rows:
    """The environment with and without pixels, the bare gather, and NumPy."""
    params, features = coding.Params(dataset), coding.Params(dataset, features_only=True)
    steps = coding.max_steps(params)

    def plain() -> None:
        episode = CodingEpisode(dataset, 0)
        episode.observe()
        for t in range(steps):
            episode.step(t % 30)

    params, features = sharding.distribute(params), sharding.distribute(features)
    jobs = {("coding, NumPy", 1): Job(plain, steps)}
    for batch in batches:
        # With new pictures in each round, a small batch cannot stay in the cache either.
        play, rounds = functools.partial(episodes, coding, batch), -(-len(dataset) // batch)
        for name, each, given in (
            ("bare gather", functools.partial(bare_gather, batch), params),
            ("coding", play, params),
            ("coding, features only", play, features),
        ):
            program = functools.partial(repeated, each, rounds)
            jobs[name, batch] = job(program, given, rounds * batch * steps)
    return ((*name, row) for name, row in in_turns(jobs, at_least).items())


def coloring_rows(counts: tuple[int, ...], batches: tuple[int, ...], at_least: float) -> Rows:
    """The CREMI preset at 224x224, on generated scenes with each count of instances."""
    from numpy_coloring import ColoringEpisode, draw_scored  # needs the coloring extra

    def plain(dataset: coloring.Dataset, params: coloring.Params, actions: np.ndarray) -> None:
        image, labels = dataset.example(0)
        assert labels is not None
        scored = draw_scored(labels, params.settings, random)
        episode = ColoringEpisode(image, labels, scored, params)
        episode.observe()
        for action in actions:
            episode.step(action)

    def played(params: coloring.Params, batch: int) -> Job:
        play = functools.partial(repeated, functools.partial(episodes, coloring, batch), _ROUNDS)
        return job(play, sharding.distribute(params), _ROUNDS * batch * coloring.max_steps(params))

    jobs, random = {}, np.random.default_rng(0)
    for cells in counts:
        dataset = coloring.touching_cells(4, (224, 224), cells)
        params, name = coloring.Params(dataset, preset="cremi"), f"coloring, {cells} instances"
        actions = random.integers(2, size=(coloring.max_steps(params), 224, 224))
        jobs[f"{name}, NumPy", 1] = Job(
            functools.partial(plain, dataset, params, actions), len(actions)
        )
        jobs |= {(name, batch): played(params, batch) for batch in batches}
    jobs[f"{name}, augmented", batches[-1]] = played(
        coloring.Params(dataset, augment=True, preset="cremi"), batches[-1]
    )
    return ((*name, row) for name, row in in_turns(jobs, at_least).items())


def task_rows(batches: tuple[int, ...], scenes: tuple[int, ...], at_least: float) -> Rows:
    """Every named task, as `make` gives it. Coloring plays `scenes` episodes at once."""
    jobs = {}
    for name in jaxenv.registered():
        env, params = jaxenv.make(name)
        is_scene = bool(env.action_space(params).shape)
        for batch in scenes if is_scene else batches:
            steps = batch * env.max_steps(params)
            rounds = _ROUNDS if is_scene else max(_ROUNDS, _LEAST_STEPS // steps)
            play = functools.partial(repeated, functools.partial(episodes, env, batch), rounds)
            jobs[name, batch] = job(play, sharding.distribute(params), rounds * steps)
    return ((*name, row) for name, row in in_turns(jobs, at_least).items())


def main(
    only: Literal["tasks", "coding", "coloring"] | None = None,
    batches: tuple[int, ...] = (),
    data: Path | None = None,
    pictures: int | None = None,
    instances: tuple[int, ...] = (200, 20),
    seconds: float = 1.0,
    output: Output = Path("results"),
) -> None:
    """Measure the environments on every device, and write throughput.json and throughput.png.

    Args:
        only: Measure the named tasks, or one environment beside its rivals.
        batches: Episodes at once, over all devices; by default a range that suits the hardware.
        data: A coding dataset; by default the sample.
        pictures: Repeat the coding dataset up to this many pictures; the sample to 2,400.
        instances: The instances in each coloring scene.
        seconds: The least time to spend on each figure.
        output: The folder to write to.
    """
    with cluster.joined():
        on_cpu = jax.default_backend() == "cpu"
        rows: list[tuple[str, int, Json]] = []

        def sizes(cpu: tuple[int, ...], accelerator: tuple[int, ...]) -> tuple[int, ...]:
            return batches or tuple(
                n * jax.device_count() for n in (cpu if on_cpu else accelerator)
            )

        if only in (None, "tasks"):
            many, few = sizes((16, 128, 4096), (4096, 65536)), sizes((16,), (128, 1024))
            rows += task_rows(many, few, seconds)
        if only in (None, "coding"):
            dataset = coding.load(data) if data else coding.sample_dataset()
            pictures = pictures or (None if data else _PICTURES)
            dataset = dataset.subset(np.arange(pictures) % len(dataset)) if pictures else dataset
            rows += coding_rows(dataset, sizes((16, 128, 1024, 4096), (256, 4096, 65536)), seconds)
        if only in (None, "coloring"):
            rows += coloring_rows(instances, sizes((2, 16), (16, 128, 1024)), seconds)
    if jax.process_index() == 0:
        timing.report("throughput", {f"{name} x {n}": row for name, n, row in rows}, output)
        print(f"Peak memory of the process: {timing.peak_process_bytes() / 1e9:.2f} GB")
        plot(rows, output / "throughput.png")


def plot(rows: list[tuple[str, int, Json]], path: Path) -> None:
    """A panel for each environment, with NumPy as a dashed line."""
    groups: dict[str, dict[str, None]] = {}
    for name, *_ in rows:
        kind = "coloring" if name.startswith("coloring") else "coding"
        groups.setdefault("tasks" if name in jaxenv.registered() else kind, {})[name] = None
    figure, (axes,) = figures.panels(1, len(groups), (5.2, 3.8))
    for axis, names in zip(axes, groups.values(), strict=True):
        for color, name in enumerate(names):
            batches, rates = zip(
                *((n, row["steps/s"]) for of, n, row in rows if of == name), strict=True
            )
            if name.endswith("NumPy"):
                axis.axhline(rates[0], linestyle="--", color=f"C{color}", label=name)
            else:
                axis.loglog(batches, rates, marker="o", color=f"C{color}", label=name)
        axis.set(xlabel="episodes at once", ylabel="steps per second")
        axis.legend(fontsize=7)
    figures.save(figure, path)


if __name__ == "__main__":
    tyro.cli(main)
