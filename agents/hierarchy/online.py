"""From an environment's spaces to a hierarchy, and its one act-and-learn step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from agents.hierarchy import codes
from agents.hierarchy.image import ImageEncoder
from agents.hierarchy.layers import Input, Layers, LayerSettings, LayersState
from jaxenv.core import Box, spaces, threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.spaces import Space
from jaxenv.core.types import PyTree, Spaces, Tree, Weights

_AVERAGE_RATE = 0.01


@dataclass(frozen=True, kw_only=True)
class OnlineSettings(LayerSettings):
    """How an environment's values become codes, and how the agent explores."""

    observation_resolution: int = 32
    """Cells for each observed number."""
    action_resolution: int = 16
    """Cells for each continuous action."""
    sensitivity: float = 1.0
    """The slope of the tanh that squeezes an unbounded observation."""
    sprites: bool = True
    """Read an Atari screen on which few things move as their places, and not as an image."""
    image_scale: float | None = None
    """Images are resized by this; by default to at most 96 pixels a side."""
    image_radius: int = 8
    """The radius of the patch that each of the image encoder's columns sees."""
    action_importance: float = 0.01
    """The last action's weight in the first layer's code, where an observation has 1."""
    epsilon: float = 0.0
    """The chance that each action column is replaced with a random cell."""
    reward_scale: float = 1.0
    """The agent learns from reward * reward_scale + terminated * terminal_reward."""
    terminal_reward: float = 0.0
    """Added when an episode terminates, but not at a time limit."""
    preprocess: Callable[[PyTree], PyTree] | None = field(default=None, metadata={"setting": False})
    """A JAX function applied to each observation. A result of a new shape keeps the old range."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(sensitivity=self.sensitivity, image_radius=self.image_radius)
        check_positive(image_scale=1 if self.image_scale is None else self.image_scale)
        for name in ("observation_resolution", "action_resolution"):
            check_positive(**{f"{name} - 1": getattr(self, name) - 1})
        check_fraction(epsilon=self.epsilon, action_importance=self.action_importance)


class OnlineState(NamedTuple):
    """One agent. `action` is the code that it has chosen, and `healthy` is false after a NaN."""

    layers: LayersState
    images: Weights
    key: jax.Array
    action: jax.Array
    average_reward: jax.Array
    healthy: jax.Array

    @property
    def policy(self) -> Weights:
        """Everything learned, as nested dicts of arrays."""
        return self.layers.weights | self.images

    def holding(self, policy: Weights | None) -> OnlineState:
        """The same short-term memory with other weights, or with None."""
        images = {name: part for name, part in (policy or {}).items() if _is_sight(name)}
        weights = policy and {name: part for name, part in policy.items() if name not in images}
        return self._replace(layers=self.layers._replace(weights=weights), images=images)


class OnlineAgent:
    """Pure functions for one agent, given its settings and its environment's spaces."""

    def __init__(
        self, settings: OnlineSettings, observation_space: Spaces, action_space: Space
    ) -> None:
        self._settings, self._action_space = settings, action_space
        space = _preprocessed(observation_space, settings.preprocess)
        # A named tuple, such as coding's, is one input for each part. Other containers are errors.
        parts = jax.tree.leaves(space) if isinstance(space, tuple) else [space]
        self._parts = cast(list[Space], parts)
        self._images = {
            f"image{i}": ImageEncoder(part, settings.image_scale, settings.image_radius)
            for i, part in enumerate(self._parts)
            if isinstance(part, Box) and codes.is_image(part)
        }
        inputs = [
            Input(
                codes.observation_grid(part, settings.observation_resolution),
                "observed",
                isinstance(part, Box) and not codes.is_image(part),
            )
            for part in self._parts
        ]
        self._grid = codes.action_grid(action_space, settings.action_resolution)
        ordered = isinstance(action_space, Box)
        inputs.append(Input(self._grid, "action", ordered, settings.action_importance))
        shared = {f.name: getattr(settings, f.name) for f in dataclasses.fields(LayerSettings)}
        self._layers = Layers(tuple(inputs), **shared)

    def init(self, key: jax.Array) -> OnlineState:
        """An agent that knows nothing."""
        key, layers_key, image_key = jax.random.split(key, 3)
        images = {name: encoder.init(image_key) for name, encoder in self._images.items()}
        return self.recall(self._layers.init(layers_key).weights | images, key)

    def recall(self, policy: Weights, key: jax.Array) -> OnlineState:
        """An agent with learned weights and a blank short-term memory."""
        return OnlineState(
            self._layers.recall({k: v for k, v in policy.items() if not _is_sight(k)}),
            {name: part for name, part in policy.items() if _is_sight(name)},
            key,
            jnp.zeros(self._grid.columns, jnp.int32),
            jnp.zeros((), jnp.float32),
            jnp.ones((), bool),
        )

    def interleaved(self, state: OnlineState) -> OnlineState:
        """See `Layers.interleaved`."""
        return state._replace(layers=self._layers.interleaved(state.layers))

    def deinterleaved(self, state: OnlineState) -> OnlineState:
        """The inverse of `interleaved`."""
        return state._replace(layers=self._layers.deinterleaved(state.layers))

    def step(
        self,
        state: OnlineState,
        observation: Tree,
        reward: ArrayLike = 0.0,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        learn: bool = True,
    ) -> tuple[OnlineState, jax.Array]:
        """Take in what the last action led to, and choose the next; the likeliest if not learning.

        An untrained policy is uniform, so the first action is random.
        """
        s = self._settings
        values = jax.tree.leaves(s.preprocess(observation) if s.preprocess else observation)
        healthy = ~jnp.any(jnp.array([jnp.isnan(value).any() for value in values]))
        reward = jnp.float32(reward * s.reward_scale + terminated * s.terminal_reward)
        learning = learn & healthy & jnp.isfinite(reward)
        reward = jnp.where(jnp.isfinite(reward), reward, 0)
        images, seen = dict(state.images), []
        for i, (part, value) in enumerate(zip(self._parts, values, strict=True)):
            name, value = f"image{i}", jnp.nan_to_num(value)
            if name in images:
                images[name], code = self._images[name].step(images[name], value, learning)
            else:
                code = codes.encode(value, part, s.observation_resolution, s.sensitivity)
            seen.append(code)
        layers, outputs = self._layers.step(
            state.layers, [*seen, state.action], reward, terminated, truncated, learning
        )
        assert outputs[-1] is not None
        key, action = self._choose(state.key, outputs[-1], learn)
        average = state.average_reward + _AVERAGE_RATE * (reward - state.average_reward)
        state = OnlineState(layers, images, key, action, average, healthy)
        return state, codes.decode(action, self._action_space, s.action_resolution)

    def _choose(
        self, key: jax.Array, chances: jax.Array, explore: bool
    ) -> tuple[jax.Array, jax.Array]:
        key, draw_key = threefry.split(key)
        if explore:
            chances += self._settings.epsilon * (1 / self._grid.cells - chances)
        else:
            chances = (chances == chances.max(1, keepdims=True)).astype(jnp.float32)
        ends = jnp.cumsum(chances, axis=1)
        draw = (
            jax.random.uniform(threefry.unrolled(draw_key), (len(ends), 1), jnp.float32)
            * ends[:, -1:]
        )
        return key, (ends[:, :-1] <= draw).sum(1, dtype=jnp.int32)


def _is_sight(name: str) -> bool:
    """Whether a part of a policy comes before the layers."""
    return name.startswith(("image", "scene"))


def _preprocessed(space: Spaces, preprocess: Callable[[PyTree], PyTree] | None) -> Spaces:
    if preprocess is None:
        return space
    result = jax.eval_shape(lambda: preprocess(spaces.zeros(space)))
    shape = space.shape if isinstance(space, Space) else None
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape == shape:
        return space
    if not isinstance(space, Box):
        return Box(-np.inf, np.inf, result.shape)
    return Box(np.min(space.low), np.max(space.high), result.shape)
