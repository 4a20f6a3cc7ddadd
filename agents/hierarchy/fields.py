"""Which columns of one grid each column of another sees, and weights looked up through that."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy.codes import Grid
from jaxenv.core import platform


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

    def interleaved(self, table: jax.Array) -> jax.Array:
        """See `interleaved`."""
        return interleaved(table, field(self.target, self.hidden, self.radius))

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


def interleaved(table: jax.Array, seen: np.ndarray) -> jax.Array:
    """(rows of one column, columns, width) where all columns see the same; otherwise as it is.

    They then pick the same rows, which a CPU reads several times faster side by side.
    """
    if not platform.tuning().small_steps or (seen != seen[0]).any():
        return table
    return table.reshape(len(seen), -1, table.shape[-1]).swapaxes(0, 1)


def deinterleaved(table: jax.Array) -> jax.Array:
    """The inverse of `interleaved`."""
    return table.swapaxes(0, 1).reshape(-1, table.shape[-1]) if table.ndim == 3 else table


def take(table: jax.Array, rows: jax.Array | np.ndarray) -> jax.Array:
    """`table[rows]`, for rows that are all in range."""
    return table.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def total(table: jax.Array, rows: jax.Array, weights: jax.Array | None = None) -> jax.Array:
    """float32 (columns, width): the mean of each column's rows, or their weighted sum."""
    if table.ndim == 2:
        if weights is None:
            return take(table, rows).mean(1)
        return jnp.einsum("hs,hsc->hc", weights, take(table, rows), precision="highest")
    found = take(table.reshape(len(table), -1), rows[0])  # only long rows are vectorized
    if weights is not None:
        found = platform.computed_once(found * weights.T.repeat(table.shape[-1], 1))
    sums = platform.computed_once(found.mean(0) if weights is None else found.sum(0))
    return sums.reshape(table.shape[1:])


def add(table: jax.Array, rows: jax.Array, values: jax.Array) -> jax.Array:
    """Add (columns, 1, width) to each column's distinct rows, in place."""
    if table.ndim == 3:
        flat = platform.computed_once(values.ravel())
        return add(table.reshape(len(table), -1), rows[0], flat).reshape(table.shape)
    return table.at[rows].add(
        values, unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def likeness(cells: int, ordered: bool, width: float) -> np.ndarray:
    """float32 (cells, cells): 1 for the same cell; for ordered cells, falling to 0 over `width`."""
    distance = np.abs(np.arange(cells)[:, None] - np.arange(cells))
    return np.maximum(1 - distance / (max(width * cells, 1) if ordered else 1), 0, dtype=np.float32)
