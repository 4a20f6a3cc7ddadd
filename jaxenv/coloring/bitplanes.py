"""Sets of pixels as bits, 32 to a word, so that dilating and counting them is cheap.

The longest axis is cut into 32 bands, and bit k of a word belongs to band k. Moving a set by a
pixel is then a plain slice, with a bit shift only where it crosses into the next band.
"""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxenv.core.platform import computed_once, tuning

_MOST_SLICES = 16


@dataclass(frozen=True)
class Packing:
    """Packs masks (..., *size) into uint32 (..., *words), in a way that suits `stride`.

    A ball's radius is in the units of `spacing`, a pixel's side along each axis.
    """

    size: tuple[int, ...]
    stride: int
    spacing: tuple[float, ...]

    def pack(self, mask: jax.Array) -> jax.Array:
        """Bits from a bool or 0/1 mask (*size)."""
        mask = jnp.moveaxis(mask, int(np.argmax(self.size)), 0)
        units = [32 * self.stride] + [self.stride] * (mask.ndim - 1)
        padding = [(0, -length % unit) for length, unit in zip(mask.shape, units, strict=True)]
        mask = jnp.pad(mask, padding)
        bands = mask.reshape(32, -1, *mask.shape[1:])
        used = range(-(-max(self.size) // bands.shape[1]))
        return _any_of([bands[k].astype(jnp.uint32) << k for k in used])

    def unpack(self, words: jax.Array) -> jax.Array:
        """The bool mask (*size) that `pack` made these from."""
        bits = jnp.arange(32, dtype=jnp.uint32).reshape(32, *(1,) * words.ndim)
        mask = (words >> bits & 1 == 1).reshape(-1, *words.shape[1:])
        return jnp.moveaxis(mask, 0, int(np.argmax(self.size)))[tuple(map(slice, self.size))]

    def pack_digits(self, values: jax.Array, count: int) -> jax.Array:
        """uint32 (count, *words): a set for each binary digit of integers (*size)."""
        digits = jnp.arange(count, dtype=values.dtype)
        return jax.vmap(lambda k: self.pack((values >> k) & 1 == 1))(digits)

    def dilate(self, sets: jax.Array, radius: int) -> jax.Array:
        """Keep every `stride`-th pixel, dilate by a ball, and repeat back to full size."""
        if radius < 0:
            return jnp.full_like(sets, 0xFFFFFFFF)
        axes = range(sets.ndim - len(self.size), sets.ndim)
        coarse = computed_once(sets[(..., *[slice(None, None, self.stride)] * len(self.size))])
        grown = computed_once(_ball(coarse, tuple(axes), *self._ball(radius)))
        return self._repeated(grown)

    def dilate_by_products(self, labels: jax.Array, instances: jax.Array, radius: int) -> jax.Array:
        """`dilate` of each instance's body in int32 labels (*size); nothing for an instance of 0.

        It is one convolution, with the last axis as its channels and a band matrix for each tap.
        """
        coarse = jnp.moveaxis(labels, int(np.argmax(self.size)), 0)
        coarse = coarse[(slice(None, None, self.stride),) * labels.ndim]
        coarse = jnp.pad(coarse, [(0, -len(coarse) % 32)] + [(0, 0)] * (labels.ndim - 1))
        wanted = jnp.where(instances > 0, instances, -1).reshape(-1, *(1,) * labels.ndim)
        *leading, width = coarse.shape
        reach, sides = self._ball(radius)
        taps = [min(int(reach / side), n - 1) for n, side in zip(leading, sides, strict=False)]
        offsets = np.ogrid[tuple(slice(-tap, tap + 1) for tap in taps)]
        left = reach**2 - sum((n * side) ** 2 for n, side in zip(offsets, sides, strict=False))
        left = np.floor(np.divide(left, sides[-1] ** 2)).astype(np.int32)
        columns = jnp.arange(width, dtype=jnp.int32)
        kernel = (columns[:, None] - columns) ** 2 <= jnp.asarray(left)[..., None, None]
        space = "DH"[-len(leading) :]
        reached = lax.conv_general_dilated(
            computed_once(coarse == wanted).astype(jnp.bfloat16),
            kernel.astype(jnp.bfloat16),
            (1,) * len(leading),
            "SAME",
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            preferred_element_type=jnp.float32,
        )
        bands = computed_once(reached > 0).reshape(len(instances), 32, -1, *coarse.shape[1:])
        bands = computed_once(bands)  # or it is widened to 32 bits before it changes layout
        bits = jnp.arange(32, dtype=jnp.uint32).reshape(32, *(1,) * labels.ndim)
        return self._repeated((bands.astype(jnp.uint32) << bits).sum(1, dtype=jnp.uint32))

    def _ball(self, radius: int) -> tuple[int, tuple[float, ...]]:
        """Its radius in strides, and the spacing in the order of the packed axes."""
        diagonal = math.hypot(*np.multiply(self.size, self.spacing))
        sides = list(self.spacing)
        sides.insert(0, sides.pop(int(np.argmax(self.size))))
        return min(radius, math.ceil(diagonal) + self.stride) // self.stride, tuple(sides)

    def _repeated(self, coarse: jax.Array) -> jax.Array:
        for axis in range(-len(self.size), 0):
            coarse = jnp.repeat(coarse, self.stride, axis)
        return coarse


def equal_to(digits: jax.Array, values: jax.Array) -> jax.Array:
    """uint32 (len(values), *words): where the number that `digits` spell is each value."""
    values = values.astype(jnp.uint32).reshape(-1, *(1,) * (digits.ndim - 1))
    planes = [plane ^ (((values >> k) & 1) - 1) for k, plane in enumerate(digits)]
    return computed_once(functools.reduce(operator.and_, planes))


def overlaps(first: jax.Array, second: jax.Array, products: bool) -> jax.Array:
    """int32 (len(first), len(second)): the pixels that each pair of sets shares.

    Pass sets that are `computed_once`, as each is read many times.
    """
    if products or not tuning().small_steps:  # an accelerator sums as it goes
        shared = lax.population_count(first[:, None] & second[None])
        return shared.sum(range(2, shared.ndim), dtype=jnp.uint32).astype(jnp.int32)
    first, second = first.reshape(len(first), 1, -1), second.reshape(1, len(second), -1)
    # XLA on a CPU writes a long sum's terms to memory first, so slices are added up beforehand.
    slices = max(n for n in range(1, _MOST_SLICES + 1) if first.shape[-1] % n == 0)
    pairs = zip(jnp.split(first, slices, -1), jnp.split(second, slices, -1), strict=True)
    counts = functools.reduce(operator.add, (lax.population_count(a & b) for a, b in pairs))
    return counts.sum(-1, dtype=jnp.uint32).astype(jnp.int32)


def _ball(
    sets: jax.Array, axes: tuple[int, ...], radius: int, sides: tuple[float, ...]
) -> jax.Array:
    """A ball is a stack of thinner balls, and each distinct one is computed once."""
    margins = {axis: int(radius / side) for axis, side in zip(axes, sides, strict=True)}
    bands = -(-margins[axes[0]] // sets.shape[axes[0]])
    zero = jnp.zeros_like(sets)
    halo = [
        zero if abs(k) > 31 else sets >> k if k >= 0 else sets << -k
        for k in range(-bands, bands + 1)
    ]
    margins[axes[0]] = bands * sets.shape[axes[0]]
    padding = [(margins[axis],) * 2 if axis in axes[1:] else (0, 0) for axis in range(sets.ndim)]
    padded = computed_once(jnp.pad(computed_once(jnp.concatenate(halo, axes[0])), padding))

    @functools.cache
    def ball(depth: int, squared: float) -> jax.Array:
        """Dilated along the first `depth` axes, whose margins it no longer has."""
        if depth == 0:
            return padded
        axis, side, moved = axes[depth - 1], sides[depth - 1], []
        reach = int(math.sqrt(squared) / side)
        for offset in range(-reach, reach + 1):
            left = max(squared - (offset * side) ** 2, 0)
            line = ((int(math.sqrt(left) / sides[0]) + 0.001) * sides[0]) ** 2
            source = ball(depth - 1, (0, line, left)[depth - 1])
            start = margins[axis] + offset
            moved.append(lax.slice_in_dim(source, start, start + sets.shape[axis], axis=axis))
        return _any_of(moved) if depth > 1 else computed_once(_any_of(moved))

    return ball(len(axes), radius**2)


def _any_of(sets: list[jax.Array]) -> jax.Array:
    return functools.reduce(operator.or_, sets)
