"""Auto-reset, for one episode or a batch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxenv.core.types import Env, TimeStep, select


@dataclass(frozen=True)
class Wrapper:
    """An environment that takes its spaces and length from another."""

    env: Env

    def observation_space(self, params: Any) -> Any:
        """The space of one episode's observation."""
        return self.env.observation_space(params)

    def action_space(self, params: Any) -> Any:
        """The space of one episode's action."""
        return self.env.action_space(params)

    def max_steps(self, params: Any) -> int:
        """The most steps that an episode can last."""
        return self.env.max_steps(params)


class AutoResetState(NamedTuple):
    inner: Any
    key: jax.Array


@dataclass(frozen=True)
class AutoReset(Wrapper):
    """Starts a new episode in the step that ends one.

    That step returns the old episode's reward, flags and info with the new episode's first
    observation. `info["final_observation"]` always holds the observation from before any reset.

    Attributes:
        num_envs: run this many episodes, with a leading axis on actions and results. Prefer it to
            `vmap`, under which a reset is computed at every step: here it is computed only when
            some episode has ended.
    """

    num_envs: int | None = None

    def reset(self, key: jax.Array, params: Any) -> tuple[AutoResetState, TimeStep]:
        """Start the first episodes."""
        key, first = jax.random.split(key)
        inner, timestep = self._reset(first, params)
        info = timestep.info | {"final_observation": timestep.observation}
        return AutoResetState(inner, key), timestep._replace(info=info)

    def step(
        self, state: AutoResetState, action: Any, params: Any
    ) -> tuple[AutoResetState, TimeStep]:
        """Play one action in each episode, and restart those that end."""
        inner, timestep = self._batched(lambda s, a: self.env.step(s, a, params))(
            state.inner, action
        )

        def restart(state: AutoResetState, observation: Any) -> tuple[AutoResetState, Any]:
            key, next_key = jax.random.split(state.key)
            fresh, first = self._reset(key, params)
            return (
                AutoResetState(select(timestep.done, fresh, state.inner), next_key),
                select(timestep.done, first.observation, observation),
            )

        state, observation = jax.lax.cond(
            timestep.done.any(),
            restart,
            lambda *unchanged: unchanged,
            state._replace(inner=inner),
            timestep.observation,
        )
        info = timestep.info | {"final_observation": timestep.observation}
        return state, timestep._replace(observation=observation, info=info)

    def _reset(self, key: jax.Array, params: Any) -> tuple[Any, TimeStep]:
        keys = key if self.num_envs is None else jax.random.split(key, self.num_envs)
        return self._batched(lambda key: self.env.reset(key, params))(keys)

    def _batched(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self.num_envs is None else jax.vmap(function)
