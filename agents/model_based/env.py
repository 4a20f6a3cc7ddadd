"""A model of sprites as a `reset`/`step` environment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.model_based import moments
from agents.model_based.model import SpriteModel
from agents.model_based.moments import Moment
from jaxenv.core import Box, Discrete, TimeStep
from jaxenv.core.types import Weights, select


class Params(NamedTuple):
    """The model's weights, and real moments of which those from `first` up to `stop` are starts."""

    weights: Weights
    starts: Moment
    first: jax.Array
    stop: jax.Array


class State(NamedTuple):
    """An imagined game."""

    moment: Moment
    key: jax.Array
    played: jax.Array
    terminated: jax.Array


@dataclass(frozen=True)
class ImaginedGame:
    """Starts from a real moment, and is truncated after `horizon` steps, as errors add up."""

    model: SpriteModel
    horizon: int

    def reset(self, key: jax.Array, params: Params) -> tuple[State, TimeStep]:
        """Start from a drawn moment."""
        key, row_key = jax.random.split(key)
        row = jax.random.randint(row_key, (), params.first, params.stop, jnp.int32)
        moment = jax.tree.map(lambda leaf: leaf[row], params.starts)
        state = State(moment, key, jnp.zeros((), jnp.int32), jnp.zeros((), bool))
        return state, self._timestep(state, jnp.zeros((), jnp.float32))

    def step(self, state: State, action: jax.Array, params: Params) -> tuple[State, TimeStep]:
        """Draw what happens next. The reward is -1, 0 or 1."""
        key = jax.random.fold_in(state.key, state.played)
        moment, reward, ended = self.model.imagine(params.weights, state.moment, action, key)
        playing = ~state.terminated & (state.played < self.horizon)
        state = select(playing, State(moment, state.key, state.played + 1, ended), state)
        return state, self._timestep(state, jnp.where(playing, reward, 0))

    def seen(self, moment: Moment) -> jax.Array:
        """float32 (features,): what the agent observes, in the model and in the real game."""
        return moments.features(moment, self.model.size, self.model.actions)

    def observation_space(self, params: Params) -> Box:
        """That of `seen`."""
        shape = jax.eval_shape(jax.vmap(self.seen), params.starts).shape[1:]
        return Box(-np.inf, np.inf, shape, np.float32)

    def action_space(self, params: Params) -> Discrete:
        """The real game's."""
        return Discrete(self.model.actions)

    def max_steps(self, params: Params) -> int:
        """The horizon."""
        return self.horizon

    def _timestep(self, state: State, reward: jax.Array) -> TimeStep:
        truncated = (state.played >= self.horizon) & ~state.terminated
        return TimeStep(self.seen(state.moment), reward, state.terminated, truncated, {})
