"""What each choice made for speed gains: a job with it, and with it turned off, in turns.

Usage: python benchmarks/tricks.py [--only gradient]
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import jax
import loops
import numpy as np
import timing
import tyro

import jaxenv
from agents.cli.common import Output
from agents.networks import conv
from agents.tasks import default_agent
from jaxenv import coding, coloring
from jaxenv.core import platform
from jaxenv.core.types import Json, PyTree

Program = tuple[Callable[..., PyTree], tuple[PyTree, ...]]
Patches = dict[str, object]


def updates(task: str, params: object, count: int, agent: str | None = None) -> Program:
    """Some updates of a task's agent, with its defaults."""
    learner: PyTree = default_agent(task, params, agent)

    def advance(state: PyTree, params: object) -> PyTree:
        return jax.lax.fori_loop(0, count, lambda _, now: learner.update(now, params)[0], state)

    state = jax.eval_shape(learner.init, jax.random.PRNGKey(0), params)
    options = platform.single_use_options(state)
    start = jax.jit(learner.init, compiler_options=options)
    return advance, (start(jax.random.PRNGKey(0), params), params)


def named(task: str, count: int, agent: str | None = None) -> Program:
    """The same on a named task."""
    return updates(task, jaxenv.make(task)[1], count, agent)


def with_pixels() -> Program:
    """PQN on 240 pictures of the paper's size."""
    sample = coding.sample_dataset()
    return updates("coding", coding.Params(sample.subset(np.arange(240) % len(sample))), 3, "pqn")


def coloring_steps() -> Program:
    """Episodes of the CREMI preset at 224x224."""
    params = coloring.Params(coloring.touching_cells(4, (224, 224), 20), preset="cremi")
    play = functools.partial(loops.repeated, functools.partial(loops.episodes, coloring, 8), 4)
    return play, (jax.random.PRNGKey(0), params)


def tuned(module: str, **changes: PyTree) -> Patches:
    """Other platform choices, in one module alone."""
    other = mock.Mock(wraps=platform, tuning=lambda: platform.tuning()._replace(**changes))
    return {f"{module}.platform": other}


def same(value: PyTree) -> PyTree:
    """In place of a function that only helps the compiler."""
    return value


_JOBS: dict[str, Callable[[], Program]] = {
    "PPO on CodingBudget-v0": functools.partial(named, "CodingBudget-v0", 20, "ppo"),
    "PQN with pixels": with_pixels,
    "training on Coloring-v0": functools.partial(named, "Coloring-v0", 4),
    "coloring steps": coloring_steps,
}
_PPO, _PIXELS, _TRAINING, _STEPS = _JOBS
_COLORING = [f"jaxenv.coloring.{name}" for name in ("bitplanes", "geometry", "rewards", "env")]
_TRICKS: dict[str, tuple[tuple[str, ...], Patches]] = {
    "storing states": ((_PIXELS,), {"agents.common.actors.Observable": type(None)}),
    "skipping resets": ((_PPO,), tuned("jaxenv.core.wrappers", kernel_launches=True)),
    "computed_once": ((_STEPS,), {f"{module}.computed_once": same for module in _COLORING}),
    "counting new colors alone": (
        (_STEPS,),
        {"jaxenv.coloring.rewards.tuning": lambda: platform.TUNINGS["gpu"]},
    ),
    "summing counts in slices": ((_STEPS,), {"jaxenv.coloring.bitplanes._MOST_SLICES": 1}),
    "the convolutions' gradient": ((_TRAINING,), {"agents.networks.conv.convolve": conv.plain}),
    "nested patches": (
        (_PIXELS,),
        tuned("agents.networks.textures", products=True),
    ),
    "one flat optimizer": ((_PPO,), {"optax.flatten": same}),
    "unrolled random numbers": ((_PPO,), {"jaxenv.core.threefry.unrolled": same}),
}


def compiled(job: str, patches: Patches) -> tuple[Callable[[], PyTree], float]:
    """A call of the job with some names replaced, and the seconds that it took to compile."""
    jax.clear_caches()
    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        function, arguments = _JOBS[job]()
        program, seconds = timing.compiled(function, *arguments)
    return functools.partial(program, *arguments), seconds


def main(only: str = "", seconds: float = 1.0, output: Output = Path("results")) -> None:
    """Write tricks.json. Its figures are the times without a trick over those with it.

    Args:
        only: A regular expression that the tricks' names must hold.
        seconds: The least time to spend on each figure.
        output: The folder to write to.
    """
    jax.config.update("jax_enable_compilation_cache", False)
    usual, rows = functools.cache(lambda job: compiled(job, {})), dict[str, Json]()
    for name, (jobs, patches) in _TRICKS.items():
        for job in jobs if re.search(only, name) else ():
            (on, on_seconds), (off, off_seconds) = usual(job), compiled(job, patches)
            spent = timing.in_turns({"on": on, "off": off}, at_least=seconds)
            row = {"running": spent["off"] / spent["on"], "compiling": off_seconds / on_seconds}
            rows[f"{name}: {job}"] = row
            print(f"{name}: {job}: {row}", flush=True)
    timing.report("tricks", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
