"""Batches for truncated backpropagation, as pure functions of a key."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxenv.core.checks import checked_integers
from jaxenv.core.errors import check_positive
from jaxenv.sequences.episodes import Episodes


class Window(NamedTuple):
    """Steps with leading axes (episodes, time). Padding is all zeros.

    Attributes:
        inputs: float32 (height, width, 2), the frame before the action, one-hot.
        labels: int32 (height, width), the frame after it.
        actions: float32 (actions,), one-hot.
        rewards: float32 (1,).
        mask: bool, false for padding.
        new_sequence: bool, one for the whole window; a model's memory resets before it.
    """

    inputs: jax.Array
    labels: jax.Array
    actions: jax.Array
    rewards: jax.Array
    mask: jax.Array
    new_sequence: jax.Array


def num_windows(episodes: Episodes, length: int) -> int:
    """How many windows of `length` steps cover an episode."""
    check_positive(length=length)
    return -(-episodes.steps // length)


def window(
    key: jax.Array, episodes: Episodes, number: ArrayLike, batch_size: int, length: int
) -> Window:
    """Window `number`, from 0, of the episodes that the key draws, with replacement.

    Keep the key and count `number` up to `num_windows` to walk through the same episodes. Beyond
    that, a concrete number raises `ValueError`, and a traced one gives only padding.
    """
    check_positive(batch_size=batch_size)
    number = checked_integers("number", number, num_windows(episodes, length))
    rows = episodes.draw(key, (batch_size,))
    return window_of(episodes, rows, jnp.where(number < 0, episodes.steps, number * length), length)


def sample(key: jax.Array, episodes: Episodes, count: int) -> Window:
    """`count` whole episodes, drawn with replacement."""
    return window(key, episodes, 0, count, episodes.steps)


def window_of(episodes: Episodes, rows: jax.Array, start: int | jax.Array, length: int) -> Window:
    """`length` steps from `start` of the episodes at `rows`."""
    times, rows = start + jnp.arange(length + 1, dtype=jnp.int32), rows[:, None]
    frames, data = (
        episodes.frames(rows, jnp.minimum(times, episodes.steps)).astype(jnp.int32),
        episodes.data,
    )
    mask = times[:-1] < data.lengths[rows]
    actions, rewards = (
        a.at[rows, times[:-1]].get(mode="clip") for a in (data.actions, data.rewards)
    )
    pixel_mask = mask[..., None, None]
    return Window(
        jax.nn.one_hot(jnp.where(pixel_mask, frames[:, :-1], -1), 2, dtype=jnp.float32),
        jnp.where(pixel_mask, frames[:, 1:], 0),
        jax.nn.one_hot(jnp.where(mask, actions, -1), episodes.num_actions, dtype=jnp.float32),
        jnp.where(mask, rewards, 0)[..., None],
        mask,
        jnp.asarray(start == 0),
    )
