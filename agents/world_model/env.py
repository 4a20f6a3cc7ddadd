"""A trained world model as a `reset`/`step` environment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from agents.world_model.learner import Belief, WorldModel
from jaxenv.core import Box, Discrete, EnvParams, InputError, TimeStep, Traits
from jaxenv.core.checks import checked_integers
from jaxenv.core.errors import check_positive
from jaxenv.core.types import PyTree, Weights, select
from jaxenv.sequences import Episodes


class LearnedParams(Episodes):
    """The model's weights, and the recorded episodes that its own start from."""

    weight_names = ("policy",)
    policy: Weights

    def __init__(self, episodes: Episodes, policy: Weights) -> None:
        EnvParams.__init__(self, **vars(episodes) | {"policy": jax.device_put(policy)})

    def _checked(self, name: str, value: PyTree) -> PyTree:
        if len({jax.tree.structure(tree) for tree in (value, self.policy)}) > 1:
            raise InputError("policy must be the weights of a world model like this one")
        return jax.tree.map(jnp.asarray, value)

    def __repr__(self) -> str:
        return f"LearnedParams(starts from {len(self)} episodes, {self.num_actions} actions)"


class State(NamedTuple):
    """The model's memory, the last two frames as uint8 (height, width, 2), and the steps played."""

    memory: jax.Array
    frames: jax.Array
    played: jax.Array


@dataclass(frozen=True)
class LearnedEnv:
    """Starts from a random moment of a recording, and imagines the rest.

    Attributes:
        model: the world model.
        horizon: episodes are truncated after this many steps, as errors add up.
        context: real steps that the model reads first, to know what is moving.
    """

    model: WorldModel
    horizon: int = 64
    context: int = 4
    version: ClassVar[str] = "v0"

    def __post_init__(self) -> None:
        check_positive(horizon=self.horizon, context=self.context)

    def reset(self, key: jax.Array, params: LearnedParams) -> tuple[State, TimeStep]:
        """Start an episode. The observation is the frame before the present one, then that one."""
        if params.steps < self.context:
            raise InputError(f"the recorded episodes are shorter than context ({self.context})")
        episode_key, time_key = jax.random.split(key)
        episode = params.draw(episode_key)
        latest = jnp.maximum(params.data.lengths[episode] - self.context, 0)
        start = jax.random.randint(time_key, (), 0, latest + 1, jnp.int32)
        times = start + jnp.arange(self.context + 1, dtype=jnp.int32)
        frames, actions = params.frames(episode, times), params.data.actions[episode, times[:-1]]

        def read(memory: jax.Array, step: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
            belief, _ = self._predict(memory, *step, jnp.zeros((), bool), params)
            return belief.memory, None

        blank = self.model.blank(params, 1).memory[0]
        memory, _ = jax.lax.scan(read, blank, (frames[:-1], actions))
        state = State(memory, jnp.moveaxis(frames[-2:], 0, -1), jnp.zeros((), jnp.int32))
        return state, self._timestep(state, jnp.zeros((), jnp.float32))

    def step(
        self, state: State, action: ArrayLike, params: LearnedParams
    ) -> tuple[State, TimeStep]:
        """Predict the next frame and reward. A bad traced action gives a NaN reward."""
        action, frame = checked_integers("action", action, params.num_actions), state.frames[..., 1]
        belief, reward = self._predict(state.memory, frame, action, state.played > 0, params)
        advanced = State(belief.memory, jnp.stack([frame, belief.frame], -1), state.played + 1)
        playing = state.played < self.horizon
        state = select(playing, advanced, state)
        reward = jnp.where(playing, jnp.where(action < 0, jnp.nan, reward), 0)
        return state, self._timestep(state, reward)

    def observation_space(self, params: LearnedParams) -> Box:
        """uint8 (height, width, 2) of 0 and 1."""
        return Box(0, 1, (*params.size, 2), np.uint8)

    def action_space(self, params: LearnedParams) -> Discrete:
        """The recorded environment's actions."""
        return Discrete(params.num_actions)

    def traits(self, params: LearnedParams) -> Traits:
        """Each step runs the model."""
        return Traits(simulated=True)

    def max_steps(self, params: LearnedParams) -> int:
        """The horizon."""
        return self.horizon

    def _predict(
        self,
        memory: jax.Array,
        frame: jax.Array,
        action: jax.Array,
        imagined: jax.Array,
        params: LearnedParams,
    ) -> tuple[Belief, jax.Array]:
        action = jax.nn.one_hot(action, params.num_actions, dtype=jnp.float32)
        batch = (leaf[None] for leaf in (memory, frame, action, imagined))
        belief, _, reward = self.model.advance(params.policy, *batch)
        return jax.tree.map(lambda leaf: leaf[0], (belief, reward))

    def _timestep(self, state: State, reward: jax.Array) -> TimeStep:
        return TimeStep(state.frames, reward, jnp.zeros((), bool), state.played >= self.horizon, {})
