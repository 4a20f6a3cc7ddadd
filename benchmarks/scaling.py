"""Training's cost as the dataset, the batch and the run grow, and the bytes that devices exchange.

Usage: python benchmarks/scaling.py [--num-envs 4096]
"""

from __future__ import annotations

import dataclasses
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import timing
import tyro

from agents.cli.common import Output
from agents.pixel_a2c import PixelA2C
from agents.tasks import default_task
from agents.training.engine import Engine
from jaxenv import coding, coloring


def measured(learner: Any, params: Any, updates: int) -> dict[str, Any]:
    """Run updates through the engine that `jaxenv train` uses."""
    engine = Engine(learner, params, range(1))
    held = [engine.init()]
    start = time.perf_counter()
    program = engine._chunk.lower(held[0], engine.params, np.int32(1)).compile()
    compile_seconds = time.perf_counter() - start

    def advance() -> Any:
        held[0] = program(held[0], engine.params, np.int32(updates))[0]
        return held[0]

    seconds = timing.seconds(advance, repeats=2)
    gradient_steps = updates * getattr(learner, "epochs", 1) * getattr(learner, "minibatches", 1)
    return {
        "steps/s": round(updates * learner.steps_per_update(params) / seconds),
        "compile s": compile_seconds,
        "memory MB": round(timing.program_bytes(program) / 1e6),
        "ms a gradient": 1e3 * seconds / gradient_steps,
        "gradient kB": sum(leaf.nbytes for leaf in jax.tree.leaves(engine.policies(held[0]))) / 1e3,
    }


def main(num_envs: int = 128, pictures: int = 240, output: Output = Path("results")) -> None:
    """Measure PQN on coding at one and ten times each size, and the coloring agent.

    Args:
        num_envs: The usual batch of coding episodes; thousands on a GPU.
        pictures: The usual dataset, made by repeating the sample.
        output: The folder to write to.
    """
    sample = coding.sample_dataset()
    usual: Any = default_task("coding").learners()["pqn"]
    usual = dataclasses.replace(usual, num_envs=num_envs)

    def repeated(count: int) -> coding.Params:
        return coding.Params(sample.subset(np.arange(count) % len(sample)))

    params, wide = repeated(pictures), dataclasses.replace(usual, num_envs=10 * num_envs)
    pixel_agent = PixelA2C(coloring, num_envs=2 * jax.device_count())
    cells = coloring.Params(coloring.touching_cells(8, (96, 96)), augment=True, score_all=True)
    rows = {
        "coding": measured(usual, params, 3),
        "10 x run": measured(usual, params, 30),
        "10 x batch": measured(wide, params, 3),
        "10 x dataset": measured(usual, repeated(10 * pictures), 3),
        "coloring, 96x96": measured(pixel_agent, cells, 20),
    }
    timing.report("scaling", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
