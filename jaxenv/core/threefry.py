"""`jax.random`'s own numbers in one operation.

On a CPU, JAX runs Threefry (Salmon et al., 2011) as a loop of some seventy small operations, and
compiles a dozen kernels for each draw.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.random import define_prng_impl, threefry_prng_impl
from jax.typing import ArrayLike

from jaxenv.core import platform

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def unrolled(key: jax.Array) -> jax.Array:
    """A key from which `jax.random` draws the same numbers. Neither store it nor hand it on."""
    is_usual = jax.random.key_impl(key) == "threefry2x32" and jax.threefry_partitionable.value
    if not (is_usual and platform.tuning().small_steps):
        return key
    return jax.random.wrap_key_data(jax.random.key_data(key), impl=_UNROLLED)


def split(key: jax.Array, count: int = 2) -> jax.Array:
    """`jax.random.split`."""
    return _like(key, jax.random.split(unrolled(key), count))


def fold_in(key: jax.Array, number: ArrayLike) -> jax.Array:
    """`jax.random.fold_in`."""
    return _like(key, jax.random.fold_in(unrolled(key), number))


def _like(given: jax.Array, keys: jax.Array) -> jax.Array:
    words = jax.random.key_data(keys)
    if given.dtype == jnp.uint32:
        return words
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(given))


@jax.jit
def _words(key: jax.Array, counters: jax.Array) -> tuple[jax.Array, jax.Array]:
    schedule = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    x, y = jnp.broadcast_to(key[0], counters.shape), counters + key[1]
    for turn in range(1, 6):
        for by in _ROTATIONS[(turn - 1) % 2]:
            x += y
            y = (y << by | y >> 32 - by) ^ x
        x, y = x + schedule[turn % 3], y + schedule[(turn + 1) % 3] + turn
    return x, y


def _counters(shape: Sequence[int]) -> jax.Array:
    return jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)


def _bits(key: jax.Array, width: int, shape: Sequence[int]) -> jax.Array:
    x, y = _words(key, _counters(shape))
    if width == 64:
        return x.astype(jnp.uint64) << 32 | y
    return (x ^ y).astype(f"uint{width}")


_UNROLLED = define_prng_impl(
    key_shape=(2,),
    seed=threefry_prng_impl.seed,
    split=lambda key, shape: jnp.stack(_words(key, _counters(shape)), -1),
    random_bits=_bits,
    fold_in=lambda key, number: jnp.stack(_words(key, jnp.asarray(number, jnp.uint32))),
    name="unrolled threefry",
    tag="unrolled",
)
