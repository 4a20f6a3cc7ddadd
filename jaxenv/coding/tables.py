"""A coding dataset as the device holds it, in each platform's layout. Both read the same."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core import platform
from jaxenv.core.memory import aligned_empty
from jaxenv.core.types import PyTree

_LANES = 128


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Tables:
    """For a CPU or GPU. Arrays with leading axes (pictures, CTUs).

    A block's numbers lie together, so that a step reads few lines of the cache.
    """

    pixels: jax.Array | None  # uint8 (side, side, 2), or the same bytes as flat uint32
    numbers: jax.Array  # float32: the features or the cues, then each QP's bpp and distortion
    features: int = field(metadata={"static": True})

    @property
    def bpp(self) -> jax.Array:
        """float32 (pictures, CTUs, QPs), a copy."""
        return self.numbers[..., self.features :: 2]

    @property
    def distortion(self) -> jax.Array:
        """The same."""
        return self.numbers[..., self.features + 1 :: 2]

    def picture(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One picture's bits per pixel and distortion, each float32 (blocks, QPs)."""
        own = Tables(None, self.numbers[index], self.features)
        return own.bpp, own.distortion

    def seen(self, index: jax.Array, position: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """A block's uint8 (side, side, 2) pixels, zero after the last, and its fixed features."""
        pixels = None
        if self.pixels is not None:
            pixels = jnp.where(
                position < self.pixels.shape[1], _at(self.pixels, index, position), 0
            )
            pixels = jax.lax.bitcast_convert_type(pixels, jnp.uint8)
            pixels = pixels.reshape(-1, math.isqrt(pixels.size // 2), 2)
        return pixels, self._runs((self.features,), index, position, 0)

    def costs(
        self, index: jax.Array, position: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """float32 (): bits per pixel at the finest QP, and this action's bits and distortion."""
        found = self._runs((1, 2), index, position, self.features, self.features + 2 * action)
        return found[0], found[1], found[2]

    @functools.partial(jax.jit, static_argnums=1, inline=True)
    def _runs(self, sizes: tuple[int, ...], *place: ArrayLike) -> jax.Array:
        """Runs of a block's numbers, joined, from its picture, its position and their starts."""

        def read(numbers: jax.Array, *place: jax.Array) -> jax.Array:
            cut = functools.partial(jax.lax.dynamic_slice, numbers, allow_negative_indices=False)
            pairs = zip(place[2:], sizes, strict=True)
            return jnp.concatenate([cut((*place[:2], at), (1, 1, n))[0, 0] for at, n in pairs])

        start = [jnp.asarray(each, jnp.int32) for each in place]
        few = 512 if self.pixels is None else 64  # many tiles wake the threads anyway
        return platform.read_rows(read, self.numbers, *start, few=few)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LaneTables:
    """For a TPU, which copies a whole table at every step unless its rows are 128 wide.

    The leading axes are pictures, and CTUs followed by zeros: one tile of them, for the end, and
    enough numbers to make a multiple of 8 rows.
    """

    pixels: jax.Array | None  # uint8 (rows, 128): for each row of pixels its luma, then its mask
    numbers: jax.Array  # float32, a multiple of 128: bpp, distortion, the features, then zeros
    ctus: int = field(metadata={"static": True})
    actions: int = field(metadata={"static": True})
    features: int = field(metadata={"static": True})

    @property
    def bpp(self) -> jax.Array:
        """A copy, as `Tables` holds it."""
        return self.numbers[:, : self.ctus, : self.actions]

    @property
    def distortion(self) -> jax.Array:
        """A copy, as `Tables` holds it."""
        return self.numbers[:, : self.ctus, self.actions : 2 * self.actions]

    def picture(self, index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """As for `Tables`."""
        rows = self.numbers[index, : self.ctus]
        return rows[:, : self.actions], rows[:, self.actions : 2 * self.actions]

    def seen(self, index: jax.Array, position: jax.Array) -> tuple[jax.Array | None, jax.Array]:
        """As for `Tables`."""

        def read(
            tables: LaneTables, index: jax.Array, position: jax.Array
        ) -> tuple[jax.Array | None, jax.Array]:
            features = _at(tables.numbers, index, position)[2 * self.actions :][: self.features]
            # Waiting for the features leaves no gap in which to copy their table ahead.
            features, index = jax.lax.optimization_barrier((features, index))
            return None if tables.pixels is None else _at(tables.pixels, index, position), features

        planes, features = platform.read_in_place(read, self, index, position)
        if planes is not None:
            planes = planes.reshape(-1, 2, math.isqrt(planes.size // 2)).swapaxes(1, 2)
        return planes, features

    def costs(
        self, index: jax.Array, position: jax.Array, action: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """As for `Tables`."""

        def read(numbers: jax.Array, action: jax.Array, *place: jax.Array) -> PyTree:
            row, lanes = _at(numbers, *place), jnp.arange(numbers.shape[-1], dtype=jnp.int32)
            wanted = 0, action, self.actions + action
            return tuple(jnp.where(lanes == lane, row, 0).sum() for lane in wanted)

        return platform.read_in_place(read, self.numbers, jnp.maximum(action, 0), index, position)


def laid_out(
    tiles: str,
    pixels: np.ndarray | None,
    features: np.ndarray,
    bpp: np.ndarray,
    distortion: np.ndarray,
) -> Tables | LaneTables:
    """Host tables in the layout of `Tuning.tiles`, from arrays as a `Dataset` holds them."""
    (count, ctus, _), costs = features.shape, [bpp.swapaxes(1, 2), distortion.swapaxes(1, 2)]
    arrays: PyTree
    if tiles != "lanes":
        if pixels is not None and tiles == "words":
            pixels = np.ascontiguousarray(pixels).reshape(count, ctus, -1).view(np.uint32)
        pairs = np.stack(costs, -1).reshape(count, ctus, -1)
        arrays = pixels, np.concatenate([features, pairs], -1, dtype=np.float32), features.shape[-1]
        return Tables(*arrays)
    numbers = np.concatenate([*costs, features], axis=-1, dtype=np.float32)
    numbers = np.pad(numbers, ((0, 0), (0, 8 - ctus % 8), (0, -numbers.shape[-1] % _LANES)))
    planes = None
    if pixels is not None:
        side = pixels.shape[2]
        planes = aligned_empty((count, ctus + 1, side, 2, side), np.uint8)
        planes[:, :-1], planes[:, -1] = pixels.swapaxes(3, 4), 0
        planes = planes.reshape(count, ctus + 1, -1, _LANES)
    arrays = planes, numbers, ctus, bpp.shape[1], features.shape[-1]
    return LaneTables(*arrays)


def padded(tables: Tables | LaneTables, count: int) -> Tables | LaneTables:
    """Host tables with blocks of zeros added, up to `count` in each picture."""

    def grown(table: np.ndarray, rows: int) -> np.ndarray:
        return np.pad(table, [(0, 0), (0, rows - table.shape[1])] + [(0, 0)] * (table.ndim - 2))

    if isinstance(tables, Tables):
        return jax.tree.map(lambda table: grown(table, count), tables)
    return dataclasses.replace(jax.tree.map(lambda t: grown(t, count + 8), tables), ctus=count)


def _at(table: jax.Array, *position: ArrayLike) -> jax.Array:
    return table.at[position].get(mode="clip", wrap_negative_indices=False)
