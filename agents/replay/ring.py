"""A fixed-size queue of pytrees. All but `ordered` and `grow` work under `jit` and `vmap`."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxenv.core import InputError
from jaxenv.core.checks import is_traced
from jaxenv.core.errors import check_positive
from jaxenv.core.types import Tree

__all__ = [
    "Ring",
    "clear",
    "drop_back",
    "drop_front",
    "empty",
    "extend",
    "get",
    "grow",
    "ordered",
    "push",
]


class Ring(NamedTuple):
    """Items from oldest (the front) to newest (the back).

    Attributes:
        items: a pytree whose leaves have a leading axis of slots.
        start: int32 (), the front's slot.
        length: int32 (), how many items it holds.
    """

    items: Tree
    start: jax.Array
    length: jax.Array

    @property
    def capacity(self) -> int:
        """The number of slots."""
        return jax.tree.leaves(self.items)[0].shape[self.start.ndim]


def empty(example: Tree, capacity: int) -> Ring:
    """A ring for items with the shapes and dtypes of `example`."""
    check_positive(capacity=capacity)
    items = jax.tree.map(
        lambda leaf: jnp.zeros((capacity, *jnp.shape(leaf)), jnp.result_type(leaf)), example
    )
    return Ring(items, jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))


def push(ring: Ring, item: Tree) -> Ring:
    """Add one item at the back. A full ring loses its oldest."""
    return extend(ring, jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], item))


def extend(ring: Ring, items: Tree) -> Ring:
    """Push the items along the leading axis, in order."""
    count = min(len(jax.tree.leaves(items)[0]), ring.capacity)
    slots = _slot(ring, ring.length + jnp.arange(count, dtype=jnp.int32))
    stored = jax.tree.map(
        lambda old, new: old.at[slots].set(new[len(new) - count :].astype(old.dtype)),
        ring.items,
        items,
    )
    grown = Ring(stored, ring.start, ring.length + count)
    return drop_front(grown, grown.length - ring.capacity)


def drop_front(ring: Ring, count: ArrayLike = 1) -> Ring:
    """Forget the oldest `count` items, or all if there are fewer."""
    count = _clipped(ring, count)
    return Ring(ring.items, _slot(ring, count), ring.length - count)


def drop_back(ring: Ring, count: ArrayLike = 1) -> Ring:
    """Forget the newest `count` items, or all if there are fewer."""
    return ring._replace(length=ring.length - _clipped(ring, count))


def clear(ring: Ring) -> Ring:
    """Forget every item."""
    return drop_front(ring, ring.length)


def get(ring: Ring, index: int | jax.Array) -> Tree:
    """Items by position, an int or an array: 0 is the oldest, -1 the newest.

    Out of range, a concrete position raises `IndexError`; a traced one gives NaN in float leaves.
    """
    position = jnp.where(index < 0, index + ring.length, index)
    valid = (position >= 0) & (position < ring.length)
    if not is_traced(valid) and not valid.all():
        raise IndexError(f"position {index} is outside a ring of {ring.length} items")
    slots = jnp.where(valid, _slot(ring, position), ring.capacity)
    return jax.tree.map(lambda leaf: leaf.at[slots].get(mode="fill"), ring.items)


def ordered(ring: Ring) -> Tree:
    """All items, oldest first, along a leading axis of the ring's length."""
    return get(ring, jnp.arange(int(ring.length)))


def grow(ring: Ring, capacity: int) -> Ring:
    """A larger ring with the same contents."""
    if capacity < ring.capacity:
        raise InputError(f"a ring of capacity {ring.capacity} cannot grow to {capacity}")
    return extend(empty(jax.tree.map(lambda leaf: leaf[0], ring.items), capacity), ordered(ring))


def _slot(ring: Ring, position: ArrayLike) -> jax.Array:
    return (ring.start + position) % ring.capacity


def _clipped(ring: Ring, count: ArrayLike) -> jax.Array:
    return jnp.clip(count, 0, ring.length).astype(jnp.int32)
