"""Flax's dense layer, exact in float32, with a kernel gradient that takes the CPU's fast path.

That path wants the summed axis last on the left, so the inputs are transposed first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxenv.core import platform

Product = Callable[[jax.Array, jax.Array], jax.Array]
Gradient = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
_MOST_ROWS_TRANSPOSED = 1024  # beyond this, transposing costs more than it saves


def precision_for(values: jax.Array) -> str | None:
    """Unless told otherwise, a GPU or TPU rounds float32 to 10 or 7 bits before it multiplies."""
    return "highest" if values.dtype == jnp.float32 else None


def bilinear(forward: Product, *gradients: Gradient) -> Product:
    """`forward(inputs, kernel)` with its own `gradient(inputs, kernel, cotangent)` for each.

    The tangent is written as each gradient's transpose. `jax.grad` transposes that again, and gets
    our gradient; `jax.jvp` works too, which a `custom_vjp` would forbid.
    """
    function = jax.custom_jvp(forward)

    def tangent(
        primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        outputs = function(*primals)
        first, *rest = (
            jax.linear_transpose(functools.partial(gradient, *primals), outputs)(change)[0]
            for gradient, change in zip(gradients, tangents, strict=True)
            if not isinstance(change, SymbolicZero)
        )
        return outputs, sum(rest, first)

    function.defjvp(tangent, symbolic_zeros=True)
    return function


def product(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    """(..., in) times (in, out)."""
    if not platform.tuning().channels_last_gradients:
        return _plain(inputs, kernel)
    return _with_own_gradients(inputs, kernel)


def _plain(inputs: jax.Array, kernel: jax.Array) -> jax.Array:
    return jnp.matmul(inputs, kernel, precision=precision_for(inputs))


def _kernel_gradient(inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> jax.Array:
    columns = inputs.reshape(-1, len(kernel)).T
    if columns.shape[1] <= _MOST_ROWS_TRANSPOSED:
        columns = lax.optimization_barrier(columns)
    return _plain(columns, cotangent.reshape(-1, kernel.shape[1]))


_with_own_gradients = bilinear(
    _plain, lambda _, kernel, cotangent: _plain(cotangent, kernel.T), _kernel_gradient
)

Dense = functools.partial(nn.Dense, dot_general=lambda x, kernel, *_, **__: product(x, kernel))
