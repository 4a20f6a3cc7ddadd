"""Flax's dense layer, exact in float32 on every platform."""

from __future__ import annotations

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp


def precision_for(values: jax.Array) -> str | None:
    """Unless told otherwise, a GPU or TPU rounds float32 to 10 or 7 bits before it multiplies."""
    return "highest" if values.dtype == jnp.float32 else None


def product(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """(..., in) times (in, out)."""
    return jnp.matmul(inputs, kernel, precision=precision_for(inputs))


Dense = functools.partial(nn.Dense, dot_general=lambda x, kernel, *_, **__: product(x, kernel))
