"""Structured observations in the two forms that outside learners take."""

from __future__ import annotations

import math
from typing import Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core import Box, Discrete
from jaxenv.core.spaces import Space
from jaxenv.core.types import PyTree, Spaces, Tree


@runtime_checkable
class _NamedTuple(Protocol):
    def _asdict(self) -> dict[str, PyTree]: ...


def as_dict(tree: PyTree) -> PyTree:
    """A named tuple as a dict without its None fields; anything else unchanged."""
    if not isinstance(tree, _NamedTuple):
        return tree
    return {name: as_dict(value) for name, value in tree._asdict().items() if value is not None}


def as_vector(observation: Tree) -> jax.Array:
    """One observation's leaves, in order, as one float32 vector of unchanged values."""
    leaves = jax.tree.leaves(observation)
    return jnp.concatenate([jnp.ravel(leaf).astype(jnp.float32) for leaf in leaves])


def vector_space(space: Spaces) -> Box:
    """The space of `as_vector`'s results."""
    bounds = [
        np.broadcast_to(bound, leaf.shape).ravel()
        for leaf in jax.tree.leaves(space)
        for bound in _bounds(leaf)
    ]
    size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(space))
    low, high = (np.concatenate(bounds[side::2]).astype(np.float32) for side in (0, 1))
    return Box(low, high, (size,))


def _bounds(space: Space) -> tuple[float | np.ndarray, float | np.ndarray]:
    if isinstance(space, Box):
        return space.low, space.high
    return 0, space.n - 1 if isinstance(space, Discrete) else 1
