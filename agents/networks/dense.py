"""Flax's dense layer, with a kernel gradient that takes the CPU's fast path.

That path wants the summed axis last on the left, so the inputs are transposed first.
"""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
from jax import lax

_MOST_ROWS_TRANSPOSED = 1024  # beyond this, transposing costs more than it saves


@jax.custom_vjp
def product(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """(..., in) times (in, out)."""
    return inputs @ kernel


def _backward(saved: Any, cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    inputs, kernel = saved
    rows, errors = inputs.reshape(-1, len(kernel)), cotangent.reshape(-1, kernel.shape[1])
    columns = rows.T
    if len(rows) <= _MOST_ROWS_TRANSPOSED:
        columns = lax.platform_dependent(
            rows, cpu=lambda rows: lax.optimization_barrier(rows.T), default=lambda rows: rows.T
        )
    return cotangent @ kernel.T, columns @ errors


product.defvjp(lambda inputs, kernel: (inputs @ kernel, (inputs, kernel)), _backward)

Dense = functools.partial(nn.Dense, dot_general=lambda x, kernel, *_, **__: product(x, kernel))
