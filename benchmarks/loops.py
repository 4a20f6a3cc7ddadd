"""The loops that benchmarks time: whole episodes, and the bare work that bounds each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import timing
from timing import Name

from jaxenv import coding, coloring
from jaxenv.coloring.counting import histogram, lookup
from jaxenv.core import Box, Discrete, TimeStep, mesh, sharding, threefry
from jaxenv.core.types import Json, PyTree, Same, Tree


def keep(values: Same) -> Same:
    """Make XLA write every value to memory. Without it, the work is dropped as unused."""
    return jax.lax.optimization_barrier(values)


def episodes(env: PyTree, batch: int, key: jax.Array, params: object) -> Tree:
    """Reset a batch and play it to the end at random. Every observation and reward is written."""
    reset_key, action_key = jax.random.split(mesh.own_key(key))
    keys = jax.random.split(reset_key, mesh.share("batch", batch))
    state, first = jax.vmap(env.reset, (0, None))(keys, params)
    space = env.action_space(params)
    # Drawing the actions is the agent's work, so one draw is varied cheaply from step to step.
    if space.shape:
        count = len(keys) * math.prod(space.shape) // 4
        words = jax.random.bits(threefry.unrolled(action_key), (count,), jnp.uint32)
        drawn = words.view(jnp.uint8).reshape(len(keys), *space.shape)
    else:
        drawn = jax.vmap(space.sample)(jax.random.split(action_key, len(keys)))

    def step(carry: PyTree, t: jax.Array) -> tuple[PyTree, None]:
        action = (drawn + t) % space.n if drawn.ndim == 1 else drawn >> (t % 8).astype(np.uint8) & 1
        state, timestep = jax.vmap(env.step, (0, 0, None))(carry[0], action, params)
        return keep((state, timestep.observation, timestep.reward)), None

    times = jnp.arange(env.max_steps(params), dtype=jnp.int32)
    return jax.lax.scan(step, keep((state, first.observation, first.reward)), times)[0][1:]


def bare_gather(batch: int, key: jax.Array, params: coding.Params) -> jax.Array:
    """The same tiles in the same order, and nothing else."""
    pixels: PyTree = params.data.pixels
    index = jax.random.randint(mesh.own_key(key), (mesh.share("batch", batch),), 0, len(pixels))

    def step(_: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
        return keep(pixels.at[index, t].get(mode="promise_in_bounds")), None

    return jax.lax.scan(step, pixels[index, 0], jnp.arange(coding.max_steps(params)))[0]


def bare_counts(batch: int, key: jax.Array, params: coloring.Params) -> jax.Array:
    """For each step of each episode, a histogram over the crop and a lookup in it."""
    settings = params.settings
    count = (settings.max_instances + 1) << settings.steps
    shape = (mesh.share("batch", batch), *settings.size)
    first = jax.random.randint(mesh.own_key(key), shape, 0, count, jnp.int32)

    def one(bins: jax.Array) -> jax.Array:
        return lookup(histogram(bins, count, settings.products), bins, settings.products)

    def step(_: jax.Array, t: jax.Array) -> tuple[jax.Array, None]:
        return keep(jax.vmap(one)((first + t) % count)), None

    return jax.lax.scan(step, first, jnp.arange(coloring.max_steps(params), dtype=jnp.int32))[0]


def repeated(play: Callable[..., PyTree], rounds: int, key: jax.Array, params: object) -> PyTree:
    """Several plays in one program, which then reuses its memory, as training does."""

    def once(_: PyTree, key: jax.Array) -> tuple[PyTree, None]:
        return play(key, params), None

    first = jax.tree.map(jnp.zeros_like, jax.eval_shape(play, key, params))
    return jax.lax.scan(once, first, jax.random.split(key, rounds))[0]


class Job(NamedTuple):
    """A call that plays so many steps, and what else its row of a table holds."""

    run: Callable[[], PyTree]
    steps: int
    row: Json | None = None


def job(play: Callable[..., PyTree], params: object, steps: int) -> Job:
    """`play(key, params)`, compiled for all devices. The params must be distributed."""
    keys = mesh.on_every_device(np.asarray(jax.random.PRNGKey(0)))
    program, spent = timing.compiled(mesh.on_devices(play), keys, params)
    row = {"compile s": spent, "memory MB": round(timing.program_bytes(program) / 1e6)}
    return Job(functools.partial(program, keys, params), steps, row)


def in_turns(jobs: Mapping[Name, Job], at_least: float, rounds: int = 5) -> dict[Name, Json]:
    """The row of each of some rivals, with its steps per second."""
    spent = timing.in_turns({name: each.run for name, each in jobs.items()}, rounds, at_least)
    return {
        name: {"steps/s": round(each.steps / spent[name])} | (each.row or {})
        for name, each in jobs.items()
    }


def measured(play: Callable[..., PyTree], params: object, steps: int, at_least: float) -> Json:
    """Time `play(key, params)` over all devices."""
    return in_turns({"": job(play, sharding.distribute(params), steps)}, at_least)[""]


@dataclass(frozen=True)
class CartPole:
    """The classic task (Barto, Sutton and Anderson, 1983), for machines without gymnax."""

    def reset(self, key: jax.Array, params: None) -> tuple[object, TimeStep]:
        """Start near the upright."""
        state = jax.random.uniform(key, (4,), jnp.float32, -0.05, 0.05), jnp.int32(0)
        return state, self._timestep(state, jnp.float32(0))

    def step(self, state: PyTree, action: jax.Array, params: None) -> tuple[object, TimeStep]:
        """Push left or right for 20 ms."""
        (_, speed, angle, spin), playing = state[0], ~self._timestep(state, state[0][0]).done
        sin, cos = jnp.sin(angle), jnp.cos(angle)
        push = (20.0 * action - 10 + 0.05 * spin**2 * sin) / 1.1
        turn = (9.8 * sin - cos * push) / (2 / 3 - 0.05 * cos**2 / 1.1)
        change = jnp.array([speed, push - 0.05 * turn * cos / 1.1, spin, turn], jnp.float32)
        state = state[0] + jnp.where(playing, 0.02 * change, 0), state[1] + playing
        return state, self._timestep(state, jnp.float32(playing))

    def observation_space(self, params: None) -> Box:
        """Position, speed, angle and spin."""
        high = np.array([4.8, np.inf, 0.42, np.inf], np.float32)
        return Box(-high, high, (4,))

    def action_space(self, params: None) -> Discrete:
        """Left or right."""
        return Discrete(2)

    def max_steps(self, params: None) -> int:
        """The time limit."""
        return 500

    def _timestep(self, state: PyTree, reward: jax.Array) -> TimeStep:
        values, steps = state
        fallen = (jnp.abs(values[0]) > 2.4) | (jnp.abs(values[2]) > math.radians(12))
        return TimeStep(values, reward, fallen, steps >= 500, {})
