"""Replay: add plus sample beside flashbax, the cost of adding by capacity, and a million frames.

Usage: pip install flashbax && python benchmarks/replay.py
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import timing
import tyro

from agents.cli.common import Output
from agents.replay import EpisodeBuffer, FrameBuffer
from jaxenv.core import TimeStep
from jaxenv.core.types import Json, PyTree

ENVS, BATCH, STEPS = 8, 128, 1000


def loop(
    state: PyTree,
    add: Callable[..., PyTree],
    sample: Callable[..., PyTree] | None,
    example: jax.Array,
) -> Callable[[], PyTree]:
    """A compiled scan of adds, each with a sample if one is given."""

    def run(state: PyTree, drawn: PyTree) -> PyTree:
        def step(carry: PyTree, t: jax.Array) -> tuple[PyTree, None]:
            observation = jnp.full((ENVS, *example.shape), t, example.dtype)
            ended = (t + 25 * jnp.arange(ENVS)) % 200 == 0
            state = add(carry[0], observation, ended)
            drawn = sample(state, jax.random.fold_in(jax.random.key(0), t)) if sample else None
            return (state, jax.lax.optimization_barrier(drawn)), None

        return jax.lax.scan(step, (state, drawn), jnp.arange(STEPS))[0]

    held = [jax.tree.map(jnp.copy, (state, sample(state, jax.random.key(0)) if sample else None))]
    del state
    program, _ = timing.compiled(run, *held[0], donate_argnums=(0, 1))

    def call() -> PyTree:
        held[0] = program(*held[0])
        return held[0]

    return call


def ours(buffer: EpisodeBuffer, example: jax.Array, sampling: bool) -> Callable[[], PyTree]:
    """Through the one-call form, as DQN uses it."""

    def add(state: PyTree, observation: jax.Array, ended: jax.Array) -> PyTree:
        info = {"final_observation": observation}
        timestep = TimeStep(observation, jnp.ones(ENVS), ended, jnp.zeros(ENVS, bool), info)
        return buffer.add(state, jnp.zeros(ENVS, jnp.int32), timestep)

    sample = (lambda state, key: buffer.sample(state, key, BATCH)) if sampling else None
    return loop(buffer.init(example, jnp.int32(0)), add, sample, example)


def peer(capacity: int, example: jax.Array) -> Callable[[], PyTree]:
    """flashbax's flat buffer, which stores each observation once but samples across episodes."""
    import flashbax

    buffer = flashbax.make_flat_buffer(capacity, BATCH, BATCH, add_batch_size=ENVS)

    def add(state: PyTree, observation: jax.Array, ended: jax.Array) -> PyTree:
        return buffer.add(state, (observation, jnp.zeros(ENVS, jnp.int32), jnp.ones(ENVS), ended))

    state = buffer.init((example, jnp.int32(0), jnp.float32(0), jnp.bool_(False)))
    return loop(state, add, buffer.sample, example)


def main(capacity: int = 100_000, output: Output = Path("results")) -> None:
    """Time adds for 8 environments and samples of 128.

    Args:
        capacity: The steps that the buffers hold for the comparison with flashbax.
        output: The folder to write to.
    """
    vector, frame = jnp.zeros(8, jnp.float32), jnp.zeros((84, 84), jnp.uint8)
    rows: dict[str, Json] = {}
    for name, example in (("8 floats", vector), ("84x84 bytes", frame)):
        runs = {
            "microseconds": ours(EpisodeBuffer(capacity=capacity, num_envs=ENVS), example, True)
        }
        if importlib.util.find_spec("flashbax"):
            runs["flashbax"] = peer(capacity, example)
        times = timing.in_turns(runs, at_least=2)
        rows[f"add + sample, {name}"] = {k: spent / STEPS * 1e6 for k, spent in times.items()}
    for frames in (capacity // 10, capacity * 10):
        buffer = FrameBuffer(capacity=frames, num_envs=ENVS, history=4)
        leaves = jax.tree.leaves(jax.eval_shape(buffer.init, frame, jnp.int32(0)))
        rows[f"add, {frames:,} frames"] = {
            "microseconds": timing.seconds(ours(buffer, frame, False)) / STEPS * 1e6,
            "GB": sum(leaf.size * leaf.dtype.itemsize for leaf in leaves) / 1e9,
        }
    timing.report("replay", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
