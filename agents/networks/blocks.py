"""Trading resolution for channels, and back."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def space_to_depth(values: jax.Array, block: int = 2) -> jax.Array:
    """Move each block of pixels into the channels of (batch, *space, channels), padding with 0."""
    batch, *space, _ = values.shape
    values = jnp.pad(values, [(0, 0), *((0, -side % block) for side in space), (0, 0)])
    coarse = [-(-side // block) for side in space]
    split = values.reshape(batch, *(n for side in coarse for n in (side, block)), -1)
    last = split.ndim - 1
    return split.transpose(0, *range(1, last, 2), *range(2, last, 2), last).reshape(
        batch, *coarse, -1
    )


def depth_to_space(values: jax.Array, space: tuple[int, ...], block: int = 2) -> jax.Array:
    """The inverse of `space_to_depth`, for an array whose sides were `space`."""
    batch, *coarse, _ = values.shape
    axes = len(coarse)
    split = values.reshape(batch, *coarse, *(block,) * axes, -1)
    order = (n for axis in range(1, axes + 1) for n in (axis, axis + axes))
    joined = split.transpose(0, *order, 2 * axes + 1).reshape(
        batch, *(side * block for side in coarse), -1
    )
    return joined[(slice(None), *map(slice, space))]
