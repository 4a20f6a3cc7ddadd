"""The episode buffer for video: frames stored once, and stacked when sampled."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from agents.replay.episodes import BufferState, EpisodeBuffer
from jaxenv.core import InputError
from jaxenv.core.errors import check_positive
from jaxenv.core.types import Tree


@dataclass(frozen=True, kw_only=True)
class FrameBuffer(EpisodeBuffer):
    """Stores uint8 frames, and samples float32 (samples, *frame, history) stacks from 0 to 1.

    A stack holds the last `history` frames, oldest first, with zeros before the episode's first.
    """

    history: int = 4

    def __post_init__(self) -> None:
        check_positive(history=self.history)
        super().__post_init__()

    def init(self, observation: Tree, action: Tree) -> BufferState:
        """An empty buffer, from one example frame (or pytree of frames) and action."""
        for frame in jax.tree.leaves(observation):
            if jnp.result_type(frame) != jnp.uint8:
                raise InputError(f"frames must be uint8, not {jnp.result_type(frame)}")
        return super().init(observation, action)

    def current(self, state: BufferState) -> Tree:
        """The stack at each environment's newest step, to act on."""
        newest = state.counters.start + state.counters.size - 1
        return self._observation(state, jnp.arange(self.num_envs), newest)

    @property
    def _history(self) -> int:
        return self.history

    def _observation(self, state: BufferState, env: jax.Array, slot: jax.Array) -> Tree:
        back = jnp.arange(self.history - 1, -1, -1, dtype=jnp.int32)
        in_episode = back <= self._read(state.steps.age, env, slot)[:, None]

        def stack(frames: jax.Array) -> jax.Array:
            real = in_episode.reshape(*in_episode.shape, *(1,) * (frames.ndim - 2))
            return jnp.moveaxis(jnp.where(real, frames, 0), 1, -1).astype(jnp.float32) / 255

        frames = self._read(state.observations, env[:, None], slot[:, None] - back)
        return jax.tree.map(stack, frames)
