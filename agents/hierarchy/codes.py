"""Values as codes: a grid of columns, each holding the index of its one active cell."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core import Box, Discrete, InputError
from jaxenv.core.spaces import Space

__all__ = ["Grid", "action_grid", "decode", "encode", "observation_grid"]

IMAGE_GRID = (8, 8, 16)
_UNBOUNDED = 100_000


class Grid(NamedTuple):
    """The shape of a code. The code itself is int32 (columns,), in C order."""

    width: int
    height: int
    cells: int

    @property
    def columns(self) -> int:
        """The length of a code."""
        return self.width * self.height


def is_image(space: Space) -> bool:
    """Whether an observation space is (height, width), or that with up to three channels."""
    if not isinstance(space, Box) or not np.isfinite(_bounds(space)).all():
        return False
    return len(space.shape) == 2 or (len(space.shape) == 3 and space.shape[2] <= 3)


def observation_grid(space: Space, resolution: int = 32) -> Grid:
    """The grid for a discrete value, a vector, or an image after the image encoder."""
    if is_image(space):
        return Grid(*IMAGE_GRID)
    return _plain_grid("observation", space, resolution)


def action_grid(space: Space, resolution: int = 16) -> Grid:
    """The grid for a discrete action, or a bounded vector or matrix."""
    if isinstance(space, Box) and not np.isfinite(_bounds(space)).all():
        raise InputError("the hierarchy cannot handle a Box action space with infinite bounds")
    if isinstance(space, Box) and len(space.shape) == 2:
        return Grid(space.shape[0], space.shape[1], resolution)
    return _plain_grid("action", space, resolution)


def encode(
    value: ArrayLike, space: Space, resolution: int = 32, sensitivity: float = 1.0
) -> jax.Array:
    """int32 (columns,) for a discrete value or a vector. Values out of range are clipped."""
    grid = _plain_grid("observation", space, resolution)
    if isinstance(space, Discrete):
        return jnp.clip(jnp.reshape(value, 1), 0, space.n - 1).astype(jnp.int32)
    value = jnp.ravel(jnp.asarray(value, jnp.float32))
    low, high = _bounds(space)
    bounded = np.maximum(np.abs(low), np.abs(high)) <= _UNBOUNDED
    low, high = np.where(bounded, low, 0), np.where(bounded, high, 0)
    linear = jnp.clip((value - low) / np.where(high > low, high - low, 1), 0, 1)
    unit = jnp.where(bounded, linear, jnp.tanh(sensitivity * value) / 2 + 0.5)
    return jnp.pad((unit * (resolution - 1) + 0.5).astype(jnp.int32), (0, grid.columns - len(low)))


def decode(code: jax.Array, space: Space, resolution: int = 16) -> jax.Array:
    """The action that a code stands for, in the shape and dtype of its space."""
    if isinstance(space, Discrete):
        return code[0]
    low, high = _bounds(space)
    values = low + code[: len(low)].astype(jnp.float32) / (resolution - 1) * (high - low)
    values = jnp.clip(values if np.dtype(space.dtype).kind == "f" else jnp.rint(values), low, high)
    return values.reshape(space.shape).astype(space.dtype)


def _plain_grid(role: str, space: Space, resolution: int) -> Grid:
    if isinstance(space, Discrete):
        return Grid(1, 1, space.n)
    if isinstance(space, Box) and len(space.shape) <= 1:
        side = math.ceil(math.sqrt(math.prod(space.shape)))
        return Grid(side, side, resolution)
    shape = f" of shape {space.shape}" if isinstance(space, Space) else ""
    raise InputError(f"the hierarchy cannot handle a {type(space).__name__} {role} space{shape}")


def _bounds(space: Space) -> tuple[np.ndarray, np.ndarray]:
    assert isinstance(space, Box)
    low, high = (np.broadcast_to(bound, space.shape).ravel() for bound in (space.low, space.high))
    return low.astype(np.float32), high.astype(np.float32)
