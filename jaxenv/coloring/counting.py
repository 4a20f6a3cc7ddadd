"""Histograms and table lookups over pixels: by scatter and gather, or by matrix products.

As products, an index is split into a row and a column, each one-hot. Both forms are exact.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

_USUAL_COLUMNS = 64
_MOST_EXACT = 2**24  # float32 counts by ones up to here


def histogram(bins: jax.Array, count: int, products: bool) -> jax.Array:
    """int32 (count,): how often each value occurs. All must be in range."""
    if products and bins.size <= _MOST_EXACT:
        rows, columns = _one_hots(bins, count)
        axes = tuple(range(bins.ndim))
        counts = jnp.tensordot(
            rows.astype(jnp.bfloat16),
            columns.astype(jnp.bfloat16),
            (axes, axes),
            preferred_element_type=jnp.float32,
        )
        return counts.ravel()[:count].astype(jnp.int32)

    @jax.custom_batching.custom_vmap
    def counted(bins: jax.Array) -> jax.Array:
        counts = jnp.zeros(count, jnp.int32).at[bins.ravel()]
        return counts.add(1, mode="promise_in_bounds", wrap_negative_indices=False)

    @counted.def_vmap
    def batched(size: int, _: object, bins: jax.Array) -> tuple[jax.Array, bool]:
        """One long histogram, as vmap would write a second index for every pixel."""
        offsets = count * jnp.arange(size, dtype=jnp.int32)[:, None]
        long = histogram(bins.reshape(size, -1) + offsets, size * count, False)
        return long.reshape(size, -1), True

    return counted(bins)


def lookup(table: jax.Array, bins: jax.Array, products: bool) -> jax.Array:
    """`table[bins]` for a finite table (count,), whose integers are below 2**24."""
    if not products:
        return table.at[bins].get(mode="promise_in_bounds", wrap_negative_indices=False)
    rows, columns = _one_hots(bins, len(table))
    shape = rows.shape[-1], columns.shape[-1]
    square = jnp.pad(table.astype(jnp.float32), (0, shape[0] * shape[1] - len(table)))
    picked = jnp.matmul(rows.astype(jnp.float32), square.reshape(shape), precision="highest")
    return jnp.where(columns, picked, 0).sum(-1).astype(table.dtype)


def _one_hots(bins: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """bool (*bins, rows) and (*bins, columns), for a table that is about square."""
    bits = (max(count - 1, 1).bit_length() + 1) // 2
    if count % _USUAL_COLUMNS == 0:  # then a table of 64 colors needs no padding or reshaping
        bits = _USUAL_COLUMNS.bit_length() - 1
    bins = bins.astype(jnp.int32)[..., None]
    rows = bins >> bits == jnp.arange(-(-count // 2**bits), dtype=jnp.int32)
    return rows, bins & 2**bits - 1 == jnp.arange(2**bits, dtype=jnp.int32)
