"""`jax.random`'s own numbers in one operation, for loops whose steps take microseconds.

On a CPU, JAX runs Threefry (Salmon et al., 2011) as a loop of some seventy small operations.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from jaxenv.core import platform

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def split(key: jax.Array) -> jax.Array:
    """`jax.random.split(key)`."""
    if not _applies(key):
        return jax.random.split(key)
    words = jnp.stack(_words(key, 2), -1)
    if key.dtype == jnp.uint32:
        return words
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def bits(key: jax.Array, count: int) -> jax.Array:
    """`jax.random.bits(key, (count,), jnp.uint32)`."""
    if not _applies(key):
        return jax.random.bits(key, (count,), jnp.uint32)
    return jnp.bitwise_xor(*_words(key, count))


def uniform(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`jax.random.uniform(key, shape, jnp.float32)`."""
    if not _applies(key):
        return jax.random.uniform(key, shape, jnp.float32)
    return (bits(key, math.prod(shape)) >> 9).astype(jnp.float32).reshape(shape) / 2**23


def _applies(key: jax.Array) -> bool:
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    return is_usual and platform.tuning().small_steps


@jax.jit(static_argnums=1)
def _words(key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    first, second = jax.random.key_data(key)
    schedule = first, second, first ^ second ^ _PARITY
    x, y = jnp.broadcast_to(first, count), jnp.arange(count, dtype=jnp.uint32) + second
    for turn in range(1, 6):
        for by in _ROTATIONS[(turn - 1) % 2]:
            x += y
            y = (y << by | y >> 32 - by) ^ x
        x, y = x + schedule[turn % 3], y + schedule[(turn + 1) % 3] + turn
    return x, y
