"""What the benchmarks share: honest timing, and their output."""

from __future__ import annotations

import json
import platform
import resource
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

import jax
import numpy as np

from agents.cli.tables import print_table
from agents.store.config import Member
from agents.training import Learner
from agents.training.device_engine import DeviceEngine
from jaxenv.core.types import Json, PyTree
from jaxenv.io.files import write_text
from jaxenv.io.workers import core_count

Name = TypeVar("Name")


def compiled(
    function: Callable[..., PyTree], *arguments: PyTree, **options: PyTree
) -> tuple[jax.stages.Compiled, float]:
    """The compiled function, and the seconds that tracing and compiling took."""
    start = time.perf_counter()
    program = jax.jit(function, **options).lower(*arguments).compile()
    return program, time.perf_counter() - start


def seconds(run: Callable[[], PyTree], at_least: float = 1.0, repeats: int = 3) -> float:
    """The median time of a call, after one to warm up, waiting for its results each time."""
    return in_turns({"": run}, repeats, at_least)[""]


def in_turns(
    runs: Mapping[Name, Callable[[], PyTree]], rounds: int = 7, at_least: float = 0.0
) -> dict[Name, float]:
    """`seconds` of rivals. They take turns, so that a machine's slow spells hit all alike."""
    times: list[list[float]] = []
    spent = 0.0
    while len(times) <= rounds or spent < at_least * len(runs):
        times.append([])
        for run in runs.values():
            start = time.perf_counter()
            jax.block_until_ready(run())
            times[-1].append(time.perf_counter() - start)
        spent += sum(times[-1]) if len(times) > 1 else 0
    return dict(zip(runs, np.median(times[1:], axis=0).tolist(), strict=True))


def bare_gradients(outputs: Callable[[PyTree], jax.Array], policy: PyTree, steps: int) -> PyTree:
    """A limit on training: so many gradients of a network, with no play, targets or optimizer."""

    def step(policy: PyTree, _: None) -> tuple[PyTree, None]:
        slopes = jax.grad(lambda p: (outputs(p) ** 2).mean())(policy)
        return jax.tree.map(lambda weight, slope: weight - 1e-6 * slope, policy, slopes), None

    return jax.lax.scan(step, policy, length=steps)[0]


def program_bytes(program: jax.stages.Compiled) -> int:
    """The memory that a compiled program needs on one device, with its arguments."""
    use: PyTree = program.memory_analysis()
    held = use.argument_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes
    return held + use.temp_size_in_bytes


def training(learner: Learner, params: object, updates: int, at_least: float = 1.0) -> Json:
    """The speed of updates through the engine that `fit` uses."""
    start, learner = time.perf_counter(), learner.resolved(params, jax.device_count())
    engine = DeviceEngine(learner, params, [Member(0, {})])
    engine.compile()
    compile_seconds = time.perf_counter() - start
    engine.start(None)
    spent = seconds(lambda: engine.advance(0, updates), at_least, repeats=2)
    return {
        "steps/s": round(updates * learner.steps_per_update(params) / spent),
        "compile s": compile_seconds,
        "memory MB": round(program_bytes(engine.programs["chunk"]) / 1e6),
    }


def peak_process_bytes() -> int:
    """The most memory that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1024 if sys.platform == "linux" else 1
    )


def report(name: str, rows: dict[str, Json], folder: Path, machine: str | None = None) -> None:
    """Print a table, and store it as JSON with a description of the hardware."""
    machine = machine or (
        f"{jax.device_count()} x {jax.devices()[0].device_kind}, {core_count()} cores, "
        f"jax {jax.__version__}, Python {platform.python_version()}"
    )
    print_table(f"{name}: {machine}", rows)
    write_text(folder / f"{name}.json", json.dumps({"machine": machine, "rows": rows}, indent=2))
