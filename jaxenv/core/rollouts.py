"""Playing a policy inside `lax.scan`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax.typing import ArrayLike

from jaxenv.core import threefry
from jaxenv.core.types import AnyEnv, PyTree, TimeStep, Tree

Policy = Callable[[jax.Array, PyTree], ArrayLike]
RecurrentPolicy = Callable[[jax.Array, PyTree, PyTree], tuple[ArrayLike, PyTree]]


class Trajectory(NamedTuple):
    """What `rollout` keeps by default, with a leading axis of steps. It holds no observation."""

    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


def summarize(action: jax.Array, timestep: TimeStep) -> Trajectory:
    """What `rollout` records by default."""
    return Trajectory(action, timestep.reward, timestep.terminated, timestep.truncated)


def rollout(
    env: AnyEnv,
    policy: Policy | RecurrentPolicy,
    key: jax.Array,
    params: object,
    num_steps: int | None = None,
    *,
    record: Callable[[PyTree, TimeStep], PyTree] = summarize,
    memory: Tree | Callable[[PyTree], Tree] = None,
    **reset_options: object,
) -> tuple[PyTree, PyTree]:
    """Reset, then play. Works under `jit` and `vmap`.

    Args:
        env: the environment; wrap it in `AutoReset` to play on after an episode ends.
        policy: `(key, observation) -> action`.
        key: the source of all randomness.
        params: the environment's parameters.
        num_steps: how long to play; by default one episode's greatest length.
        record: `(action, the timestep that it led to) -> what to keep`.
        memory: a policy's first memory, as arrays or as a function of the first observation. The
            policy is then `(key, observation, memory) -> (action, memory)`.
        **reset_options: passed to `env.reset`, such as `index=3`.

    Returns:
        The last state, and the records stacked along a leading axis of steps.
    """
    reset_key, policy_key = threefry.split(key)
    state, timestep = env.reset(reset_key, params, **reset_options)

    act: Callable[..., PyTree] = policy
    first = memory(timestep.observation) if callable(memory) else memory

    def play(carry: PyTree, key: jax.Array) -> tuple[PyTree, PyTree]:
        state, seen, held = carry
        action, held = (act(key, seen), None) if memory is None else act(key, seen, held)
        state, timestep = env.step(state, action, params)
        return (state, timestep.observation, held), record(action, timestep)

    keys = threefry.split(policy_key, env.max_steps(params) if num_steps is None else num_steps)
    start: PyTree = state, timestep.observation, first
    (state, *_), records = jax.lax.scan(play, start, keys)
    return state, records
