"""Checks on values that may be traced: concrete ones raise, traced ones return a mask."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core.errors import InputError

Numbers: TypeAlias = ArrayLike | Sequence[ArrayLike]


def is_traced(value: object) -> bool:
    """Whether any part of a value is unknown until the compiled program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def checked_integers(
    name: str, value: Numbers, count: int, shape: tuple[int, ...] = ()
) -> jax.Array:
    """Check for whole numbers from 0 to `count - 1`. Bits may also be booleans or floats.

    Returns:
        int32 `shape`, with -1 where a traced value is out of range. JAX would clamp such an index
        in silence, so the caller turns -1 into a NaN reward.
    """
    traced = is_traced(value)
    value = cast(jax.Array, jnp.asarray(value) if traced else np.asarray(value))
    if value.shape != shape:
        raise InputError(
            f"{name} must have shape {shape}, not {value.shape}; use jax.vmap for a batch"
        )
    if count == 2 and value.dtype.kind in "bf":
        valid = (value == 0) | (value == 1)
    elif value.dtype.kind in "iu":
        valid = (value >= 0) & (value <= min(count - 1, np.iinfo(value.dtype).max))
    else:
        raise InputError(f"{name} must be a whole number, not {value.dtype}")
    if not traced and not valid.all():
        raise InputError(f"{name} must be one of 0..{count - 1}, not {value[~valid].ravel()[0]}")
    return jnp.where(valid, value.astype(jnp.int32), -1) if traced else value.astype(np.int32)


def checked_weight(name: str, value: Numbers) -> jax.Array:
    """A float32 array from numbers that, where concrete, are finite and not negative."""
    if not is_traced(value):
        numbers = np.asarray(value)
        if numbers.dtype.kind not in "iuf" or not (np.isfinite(numbers) & (numbers >= 0)).all():
            raise InputError(f"{name} must be a finite number, 0 or above, not {value!r}")
    return jnp.asarray(value, jnp.float32)
