"""Auto-reset, for one episode or a batch, and a user's own reward term."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxenv.core import platform, threefry
from jaxenv.core.checks import is_traced
from jaxenv.core.errors import InputError
from jaxenv.core.spaces import Discrete, Space
from jaxenv.core.types import (
    AnyEnv,
    PyTree,
    Spaces,
    TimeStep,
    Traits,
    select,
    traits_of,
)

_OPTIONAL = ("observe", "action_rewards", "default_params", "version", "task_name")
RewardTerm = Callable[[PyTree, PyTree, TimeStep, PyTree], jax.Array]


@dataclass(frozen=True)
class Wrapper:
    """An environment that has everything of another, but for what a subclass defines."""

    env: AnyEnv

    def __post_init__(self) -> None:
        for name in _OPTIONAL:  # from Python 3.12, a protocol does not ask `__getattr__`
            if not hasattr(type(self), name) and hasattr(self, name):
                vars(self)[name] = getattr(self, name)

    def __getattr__(self, name: str) -> PyTree:
        if name == "env" or name.startswith("_"):  # copying asks before there is an `env`
            raise AttributeError(name)
        return self._forwarded(name, getattr(self.env, name))

    def reset(self, key: jax.Array, params: object, **options: object) -> tuple[PyTree, TimeStep]:
        """Start an episode. The options are the environment's, such as `index=3`."""
        return self.env.reset(key, params, **options)

    def step(self, state: PyTree, action: PyTree, params: object) -> tuple[PyTree, TimeStep]:
        """Play one action."""
        return self.env.step(state, action, params)

    def observation_space(self, params: object) -> Spaces:
        """The space of one episode's observation."""
        return self.env.observation_space(params)

    def action_space(self, params: object) -> Space:
        """The space of one episode's action."""
        return self.env.action_space(params)

    def max_steps(self, params: object) -> int:
        """The most steps that an episode can last."""
        return self.env.max_steps(params)

    def traits(self, params: object) -> Traits:
        """What kind of environment it is."""
        return traits_of(self.env, params)

    def _forwarded(self, name: str, found: PyTree) -> PyTree:
        """What stands for an attribute of the wrapped environment."""
        return found


class AutoResetState(NamedTuple):
    inner: object
    key: jax.Array


@dataclass(frozen=True)
class AutoReset(Wrapper):
    """Starts a new episode in the step that ends one.

    That step returns the old episode's reward, flags and info with the new episode's first
    observation. `info["final_observation"]` always holds the observation from before any reset.

    Attributes:
        num_envs: run this many episodes, with a leading axis on actions and results. With it or
            under `vmap`, a costly reset is computed only when some episode has ended.
    """

    num_envs: int | None = None

    def reset(
        self, key: jax.Array, params: object, **options: object
    ) -> tuple[AutoResetState, TimeStep]:
        """Start the first episodes. Options, such as `index=3`, are for these alone."""
        key, first = threefry.split(key)
        inner, timestep = self._reset(first, params, **options)
        info = timestep.info | {"final_observation": timestep.observation}
        return AutoResetState(inner, key), timestep._replace(info=info)

    def step(
        self, state: AutoResetState, action: jax.Array, params: object
    ) -> tuple[AutoResetState, TimeStep]:
        """Play one action in each episode, and restart those that end."""
        inner, timestep = self._batched(lambda s, a: self.env.step(s, a, params))(
            state.inner, action
        )
        state, done = state._replace(inner=inner), timestep.done
        now, restart = (state, timestep.observation), partial(self._restart, done, params)
        if not is_traced(done):  # outside jit, a cond would compile at every call
            state, observation = restart(now) if done.any() else now
        elif platform.tuning().kernel_launches and _is_cheap(now, done.size):
            state, observation = restart(now)
        else:
            state, observation = jax.lax.cond(platform.largest(done), restart, lambda x: x, now)
        info = timestep.info | {"final_observation": timestep.observation}
        return state, timestep._replace(observation=observation, info=info)

    def _restart(
        self, done: jax.Array, params: object, now: tuple[AutoResetState, PyTree]
    ) -> tuple[AutoResetState, PyTree]:
        state, observation = now
        key, next_key = threefry.split(state.key)
        fresh, first = self._reset(key, params)
        inner = select(done, fresh, state.inner)
        next_key = select(done.any(), next_key, state.key)
        return AutoResetState(inner, next_key), select(done, first.observation, observation)

    def _reset(self, key: jax.Array, params: object, **options: object) -> tuple[object, TimeStep]:
        keys = key if self.num_envs is None else threefry.split(key, self.num_envs)
        return self._batched(lambda key: self.env.reset(key, params, **options))(keys)

    def _forwarded(self, name: str, found: PyTree) -> PyTree:
        """What takes a state is given the episodes' own."""

        def of_each(state: AutoResetState, *given: PyTree) -> PyTree:
            *actions, params = given
            return self._batched(lambda *each: found(*each, params))(state.inner, *actions)

        def render(state: AutoResetState, *given: PyTree, **named: PyTree) -> PyTree:
            if self.num_envs is not None:
                raise InputError("render draws one episode, so it takes no num_envs")
            return found(state.inner, *given, **named)

        return {"observe": of_each, "action_rewards": of_each, "render": render}.get(name, found)

    def _batched(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return function if self.num_envs is None else jax.vmap(function)


def _is_cheap(results: object, episodes: int) -> bool:
    """Whether a reset takes a GPU less time than it would wait for the host to read a branch."""
    return sum(map(jnp.size, jax.tree.leaves(results))) <= 1024 * max(episodes, 16)


def add_reward(env: AnyEnv, term: RewardTerm) -> AnyEnv:
    """An environment that also pays `term(state, action, timestep, params)` at each step.

    The state is from before the action, and the timestep from after it. The term is a float, in the
    reward's shape or a scalar. Every agent that trains on `env` trains on the result.
    """
    return WithTerm(env, term)


@dataclass(frozen=True)
class WithTerm(Wrapper):
    """What `add_reward` returns."""

    term: RewardTerm

    def step(self, state: object, action: jax.Array, params: object) -> tuple[object, TimeStep]:
        """Play one action."""
        following, timestep = self.env.step(state, action, params)
        extra = jnp.asarray(self.term(state, action, timestep, params), jnp.float32)
        if extra.shape not in ((), timestep.reward.shape):
            raise InputError(
                f"a reward term must be a scalar or {timestep.reward.shape}, not {extra.shape}"
            )
        # Only a step after the end is done and leaves the state as it was.
        pairs = zip(jax.tree.leaves(state), jax.tree.leaves(following), strict=True)
        over = functools.reduce(
            jnp.logical_and, (jnp.all(a == b) for a, b in pairs if a is not b), timestep.done
        )
        return following, timestep._replace(reward=timestep.reward + jnp.where(over, 0, extra))

    def _forwarded(self, name: str, found: PyTree) -> PyTree:
        return self._action_rewards if name == "action_rewards" else found

    def _action_rewards(self, state: object, *given: PyTree) -> jax.Array:
        """With the term, which takes a step for each action."""
        space = self.action_space(params := given[-1])
        if not isinstance(space, Discrete):
            raise InputError("a reward term can be priced only for discrete actions; use pixel-a2c")
        actions = jnp.arange(space.n, dtype=jnp.int32)
        return jax.vmap(lambda action: self.step(state, action, params)[1].reward)(actions)
