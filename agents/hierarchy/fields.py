"""Which columns of one grid each column of another sees, and weights looked up through that."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy.codes import Grid


@dataclass(frozen=True)
class Readout:
    """A table through which each column of `target` reads `count` codes on `hidden`."""

    hidden: Grid
    count: int
    target: Grid
    radius: int

    def _zeros(self, width: int) -> jax.Array:
        rows = self._rows(jnp.zeros((self.count, self.hidden.columns), jnp.int32))
        return jnp.zeros((rows.size * self.hidden.cells, width), jnp.float32)

    def _rows(self, context: jax.Array) -> jax.Array:
        return active_rows(field(self.target, self.hidden, self.radius), context, self.hidden.cells)


def field(viewer: Grid, viewed: Grid, radius: int) -> np.ndarray:
    """int32 (viewer's columns, seen): the square of columns around each projected position.

    At an edge the square moves inward instead of shrinking, so that all columns see equally many.
    """
    across, down = (window(a, b, radius) for a, b in zip(viewer[:2], viewed[:2], strict=True))
    seen = across[:, None, :, None] * viewed.height + down[None, :, None, :]
    return seen.reshape(viewer.columns, -1).astype(np.int32)


def window(viewers: int, length: int, radius: int) -> np.ndarray:
    """int (viewers, seen): positions along one axis of `length`."""
    width = min(2 * radius + 1, length)
    centers = ((np.arange(viewers) + 0.5) * length / viewers).astype(int)
    return np.clip(centers - radius, 0, length - width)[:, None] + np.arange(width)


def active_rows(seen: np.ndarray, codes: jax.Array, cells: int) -> jax.Array:
    """int32 (columns, seen of all codes): the rows of a weight table that codes (n, columns) pick.

    The table has one row for each viewing column, code, seen column and cell, in that order.
    """
    active = take(codes.T, seen).swapaxes(1, 2).reshape(len(seen), -1)
    return cells * jnp.arange(active.size, dtype=jnp.int32).reshape(active.shape) + active


def take(table: jax.Array, rows: jax.Array | np.ndarray) -> jax.Array:
    """`table[rows]`, for rows that are all in range."""
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Add to distinct rows, in place."""
    return table.at[rows].add(
        values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def likeness(cells: int, ordered: bool, width: float) -> np.ndarray:
    """float32 (cells, cells): 1 for the same cell; for ordered cells, falling to 0 over `width`."""
    distance = np.abs(np.arange(cells)[:, None] - np.arange(cells))
    return np.maximum(1 - distance / (max(width * cells, 1) if ordered else 1), 0, dtype=np.float32)
