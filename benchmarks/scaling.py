"""Training's cost as the dataset, the batch and the run grow, past the memory, and in a sweep.

Usage: python benchmarks/scaling.py [--num-envs 4096]
"""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from pathlib import Path

import jax
import loops
import numpy as np
import timing
import tyro

import jaxenv
from agents.cli.common import Output
from agents.pixel_a2c import PixelA2C
from agents.pqn import PQN
from agents.store import config
from agents.tasks import default_agent
from agents.training import Learner, fit
from agents.training.device_engine import DeviceEngine
from jaxenv import coding, coloring
from jaxenv.core.types import Json, PyTree


def fitted(learner: Learner, params: object, **options: PyTree) -> Json:
    """The speed of all members in `fit`, with its reading of data, from the first chunk's end."""
    result = fit(learner, params, progress=False, **options)
    first, last = result.metrics[0], result.metrics[-1]
    steps = len(result.members) * (last["step"] - first["step"])
    return {"steps/s": round(steps / (last["seconds"] - first["seconds"]))}


def from_disk(path: Path) -> coding.Params:
    """The file's parameters, with its pages dropped from the system's cache where that can be."""
    if hasattr(os, "posix_fadvise"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return coding.Params(path)


def swept() -> dict[str, Json]:
    """Steps per second over all members, of one run on Coding-v0 and of a sweep of 16, in turns."""
    params = jaxenv.make("Coding-v0")[1]
    learner, jobs = default_agent("coding", params), {}
    rates = {"learning_rate": [1e-3, 2e-3, 3e-3, 4e-3]}
    for name, members, updates in (
        ("Coding-v0, one run", config.members({"seed": 0, "seeds": 1, "sweep": {}}), 160),
        ("Coding-v0, a sweep of 16", config.members({"seed": 0, "seeds": 4, "sweep": rates}), 10),
    ):
        engine = DeviceEngine(learner, params, members)
        engine.compile()
        engine.start(None)
        steps = len(members) * updates * learner.steps_per_update(params)
        jobs[name] = loops.Job(functools.partial(engine.advance, 0, updates), steps)
    return loops.in_turns(jobs, 1)


def main(num_envs: int = 128, pictures: int = 240, output: Output = Path("results")) -> None:
    """Measure PQN on coding at one and ten times each size, and the coloring agent.

    Args:
        num_envs: The usual batch of coding episodes; thousands on a GPU.
        pictures: The usual dataset, made by repeating the sample.
        output: The folder to write to.
    """
    sample = coding.sample_dataset()
    usual = PQN(coding, num_envs=num_envs, total_steps=num_envs * 27 * 120)

    def repeated(count: int) -> coding.Dataset:
        return sample.subset(np.arange(count) % len(sample))

    params = coding.Params(repeated(pictures))
    pixel_agent = PixelA2C(coloring, head="paper", num_envs=2 * jax.device_count())
    cells = coloring.Params(
        coloring.touching_cells(8, (96, 96)), augment=True, preset="cremi", score_all=True
    )
    rows = {
        "coding": timing.training(usual, params, 3),
        "10 x run": timing.training(usual, params, 30),
        "10 x batch": timing.training(
            dataclasses.replace(usual, num_envs=10 * num_envs), params, 3
        ),
        "coloring, 96x96": timing.training(pixel_agent, cells, 20),
    }
    with tempfile.TemporaryDirectory() as folder:
        repeated(10 * pictures).save(path := Path(folder) / "large.safetensors")
        tenth = path.stat().st_size / 10 / jax.device_count() / 1e9
        rows["fit, 10 x dataset"] = fitted(usual, coding.Params(path))
        rows["fit, in a tenth of its memory"] = fitted(usual, from_disk(path), data_memory=tenth)
    rows |= swept()
    timing.report("scaling", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
