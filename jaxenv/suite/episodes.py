"""Fixed episodes: getting a policy's actions in them, and what those actions earn."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core import InputError, rollout
from jaxenv.core.rollouts import Policy, RecurrentPolicy, Trajectory
from jaxenv.core.types import AnyEnv, PyTree, Tree, Weights

Options = dict[str, np.ndarray]
Totals = dict[str, np.ndarray]
_NUMBERS_AT_ONCE = 2**20  # of observations, which bounds a network's memory


class Episodes(NamedTuple):
    """A task's fixed episodes.

    Attributes:
        options: the keyword arguments of `reset`, each with a leading axis of episodes.
        groups: int (episodes,); those that share a photo are not independent, and share a number.
    """

    options: Options
    groups: np.ndarray


class Player(Protocol):
    """An agent of `agents`."""

    def play(
        self, policy: Weights, key: jax.Array, params: PyTree, **options: PyTree
    ) -> tuple[object, Trajectory]:
        """One episode."""


@runtime_checkable
class Trained(Protocol):
    """A run, from `fit` or `runs.load`."""

    @property
    def agent(self) -> Player:
        """What plays."""

    @property
    def policy(self) -> Weights:
        """Its weights."""


AnyPolicy: TypeAlias = Policy | RecurrentPolicy | Trained


class Played(NamedTuple):
    """An agent with one of its policies."""

    agent: Player
    policy: Weights


@dataclass(frozen=True, eq=False)
class _Function:
    """A function as a `Player`. Each is traced afresh, as what it closes over may have changed."""

    env: AnyEnv
    policy: Policy | RecurrentPolicy

    def play(self, memory: Tree, key: jax.Array, params: object, **options: PyTree) -> PyTree:
        return rollout(self.env, self.policy, key, params, memory=memory, **options)


def actions_of(
    env: AnyEnv, params: object, policy: AnyPolicy, memory: Tree, keys: jax.Array, options: Options
) -> jax.Array:
    """(episodes, steps, ...): what a policy does, with one of the `keys` in each episode."""
    if isinstance(policy, str | os.PathLike):
        raise InputError(f"open the run first, with agents.runs.load({os.fspath(policy)!r})")
    if isinstance(policy, Trained):
        return _actions(env, policy.agent, policy.policy, params, (keys, options))
    if not callable(policy):
        raise InputError(
            f"a policy is a function (key, observation) or a run, not a {type(policy).__name__}"
        )
    return _actions(env, _Function(env, policy), memory, params, (keys, options))


def replay(env: AnyEnv, params: object, options: Options, actions: PyTree) -> Totals:
    """The "return" and each scalar of the last info, as (episodes,), for the episodes' actions.

    A reward map counts by its mean.
    """
    return jax.device_get(_replay(env, params, options, jnp.asarray(actions, jnp.int32)))


def constant_returns(env: AnyEnv, params: object, options: Options, count: int) -> np.ndarray:
    """(episodes, count): what each of `count` actions earns if it is played at every step."""
    shape = len(jax.tree.leaves(options)[0]), env.max_steps(params)
    tries = [replay(env, params, options, np.full(shape, a))["return"] for a in range(count)]
    return np.stack(tries, 1, dtype=float)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _actions(
    env: AnyEnv, agent: Player, policy: Weights, params: object, all_: PyTree
) -> jax.Array:
    def one(episode: tuple[jax.Array, Options]) -> jax.Array:
        return agent.play(policy, episode[0], params, **episode[1])[1].action

    return _in_batches(env, params, one, all_)


@functools.partial(jax.jit, static_argnums=0)
def _replay(env: AnyEnv, params: object, options: Options, actions: jax.Array) -> PyTree:
    def step(state: object, action: jax.Array) -> tuple[object, PyTree]:
        state, timestep = env.step(state, action, params)
        scalars = {name: value for name, value in timestep.info.items() if not value.ndim}
        return state, (timestep.reward.mean(), scalars)

    def one(episode: tuple[Options, jax.Array]) -> dict[str, jax.Array]:
        state, _ = env.reset(jax.random.key(0), params, **episode[0])
        rewards, info = jax.lax.scan(step, state, episode[1])[1]
        return {"return": rewards.sum()} | {name: values[-1] for name, values in info.items()}

    return _in_batches(env, params, one, (options, actions))


def _in_batches(env: AnyEnv, params: object, one: Callable[..., PyTree], all_: PyTree) -> PyTree:
    """`vmap(one)`, a batch at a time. The batches are equal, so that one is compiled."""
    count = len(jax.tree.leaves(all_)[0])
    size = sum(np.prod(space.shape) for space in jax.tree.leaves(env.observation_space(params)))
    most = min(max(_NUMBERS_AT_ONCE // size, 1), count)
    return jax.lax.map(one, all_, batch_size=max(n for n in range(1, most + 1) if not count % n))
