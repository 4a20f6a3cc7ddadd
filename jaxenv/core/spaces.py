"""The shapes, dtypes and bounds of observations and actions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxenv.core import threefry


@dataclass(frozen=True)
class Discrete:
    """One int32 from 0 to `n - 1`."""

    n: int
    shape: ClassVar[tuple[int, ...]] = ()
    dtype: ClassVar[DTypeLike] = np.int32

    def sample(self, key: jax.Array) -> jax.Array:
        """A uniform draw, int32 ()."""
        return jax.random.randint(threefry.unrolled(key), (), 0, self.n, jnp.int32)

    def contains(self, value: ArrayLike) -> bool:
        """Whether a concrete value belongs to the space."""
        value = np.asarray(value)
        return bool(value.shape == () and value.dtype.kind in "iu" and 0 <= value < self.n)


@dataclass(frozen=True)
class MultiBinary:
    """An array of zeros and ones."""

    shape: tuple[int, ...]
    dtype: ClassVar[DTypeLike] = np.uint8

    def sample(self, key: jax.Array) -> jax.Array:
        """Fair coins, uint8 `shape`."""
        return jax.random.bits(threefry.unrolled(key), self.shape, jnp.uint8) & 1

    def contains(self, value: ArrayLike) -> bool:
        """Whether a concrete value belongs to the space."""
        return np.shape(value) == self.shape and bool(np.isin(value, (0, 1)).all())


@dataclass(frozen=True, eq=False)
class Box:
    """An array between two bounds, both included. Bounds may be arrays, and infinite."""

    low: float | np.ndarray
    high: float | np.ndarray
    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32

    def sample(self, key: jax.Array) -> jax.Array:
        """A uniform draw; a clipped normal one where a bound is infinite."""
        if np.issubdtype(self.dtype, np.integer):
            low, high = np.asarray(self.low, np.int32), np.asarray(self.high, np.int32)
            return jax.random.randint(threefry.unrolled(key), self.shape, low, high + 1).astype(
                self.dtype
            )
        bounded = np.isfinite(self.low) & np.isfinite(self.high)
        low, high = np.where(bounded, self.low, 0), np.where(bounded, self.high, 0)
        unit = jax.random.uniform(threefry.unrolled(key), self.shape, jnp.float32)
        normal = jnp.clip(
            jax.random.normal(threefry.unrolled(key), self.shape, jnp.float32), self.low, self.high
        )
        return jnp.where(bounded, low * (1 - unit) + high * unit, normal).astype(self.dtype)

    def contains(self, value: ArrayLike) -> bool:
        """Whether a concrete value belongs to the space."""
        value = np.asarray(value)
        return value.shape == self.shape and bool(
            ((value >= self.low) & (value <= self.high)).all()
        )


Space: TypeAlias = Discrete | MultiBinary | Box


def zeros(space: Any) -> Any:  # noqa: ANN401  (pytrees)
    """Zeros in the shapes and dtypes of a space or a pytree of spaces."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), space)
