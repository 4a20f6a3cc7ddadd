"""Reading an image at any points, with zero beyond it: by gathers, or by matrix products.

Points are a list with an array for each axis, which broadcast together. In a volume the depth is
never distorted, so the first is (depth, 1, 1) and the others are (1, height, width).
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxenv.coloring.patches import BITS, SIDE
from jaxenv.core.platform import computed_once, tuning
from jaxenv.core.types import PyTree

Taps = list[tuple[jax.Array, jax.Array | int]]  # positions along an axis, and their weights
_WORTH_CUTTING = 1.25


class Place(NamedTuple):
    """An image's row, int32 (), and shape; and its first patch where the images are packed."""

    row: jax.Array
    shape: jax.Array
    start: jax.Array | None


def nearest(
    stack: jax.Array, place: Place, points: list[jax.Array], reach: int | None
) -> jax.Array:
    """One image at int32 points.

    Args:
        stack: unsigned integers (images, *space) or packed, with or without channels.
        place: of the image.
        points: where to read.
        reach: for matrix products, how far apart the points may lie on an axis; None to gather.
    """
    if reach is None:
        return _gathered(stack, place, points)
    *depth, y, x = points
    window, y, x = _window(stack, place, depth, y, x, reach)
    digits = [window >> shift & 255 for shift in range(0, 8 * stack.dtype.itemsize, 8)]
    read = [_by_products(digit, [(y, 1)], [(x, 1)]).astype(stack.dtype) for digit in digits]
    values = sum((digit << 8 * k for k, digit in enumerate(read[1:], 1)), read[0])
    return (
        values if stack.ndim > (len(points) + 1 if place.start is None else 4) else values[..., 0]
    )


def bilinear(
    stack: jax.Array, place: Place, points: list[jax.Array], reach: int | None
) -> jax.Array:
    """`nearest` for uint8 with channels, at float32 points, as float32. Slices never blend."""
    *depth, y, x = points
    depth = [point.astype(jnp.int32) for point in depth]
    top, left = jnp.floor(y), jnp.floor(x)
    weights = [[1 - jnp.abs(p - (low + k)) for k in (0, 1)] for p, low in ((y, top), (x, left))]
    y, x = top.astype(jnp.int32), left.astype(jnp.int32)
    if reach is not None:
        window, y, x = _window(stack, place, depth, y, x, reach)
        rows: Taps = [(y + k, weight) for k, weight in enumerate(weights[0])]
        return _by_products(window, rows, [(x + k, weight) for k, weight in enumerate(weights[1])])
    total = jnp.zeros((), jnp.float32)
    for down, across in itertools.product((0, 1), (0, 1)):
        weight = weights[0][down] * weights[1][across]
        total += weight[..., None] * _gathered(stack, place, [*depth, y + down, x + across])
    return total


def _gathered(stack: jax.Array, place: Place, points: list[jax.Array]) -> jax.Array:
    inside, clipped = jnp.ones((), bool), []
    sides: PyTree = stack.shape[1:] if place.start is None else place.shape
    for point, length in zip(points, sides, strict=False):
        inside &= (point >= 0) & (point < length)
        clipped.append(jnp.clip(point, 0, length - 1))
    at = (place.row, *clipped)
    if place.start is not None:
        *depth, y, x = clipped
        stack = stack.reshape(-1, *stack.shape[2:])
        at = _patch(place, depth, y >> BITS, x >> BITS), y & SIDE - 1, x & SIDE - 1
    if tuning().small_steps and stack.size < 2**31:  # XLA would write each index to memory
        lengths = stack.shape[: len(at)]
        at = (jnp.ravel_multi_index(at, lengths, mode="clip"),)
        stack = stack.reshape(-1, *stack.shape[len(lengths) :])
    values = stack.at[at].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside if values.ndim == inside.ndim else inside[..., None], values, 0)


def _window(
    stack: jax.Array,
    place: Place,
    depth: list[jax.Array],
    y: jax.Array,
    x: jax.Array,
    reach: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The part (*depth, rows, columns, channels) that holds the points, and their places in it."""
    if place.start is not None:
        return _patched_window(stack, place, depth, y, x, reach)
    space = stack.shape[1 : len(depth) + 3]
    sizes = [min(p.size, side) for p, side in zip(depth, space, strict=False)]
    sizes += [reach if side > _WORTH_CUTTING * reach else side for side in space[-2:]]
    starts = [
        jnp.clip(point.min(), 0, side - size) if size < side else jnp.zeros((), jnp.int32)
        for point, side, size in zip([*depth, y, x], space, sizes, strict=True)
    ]
    # Cutting straight from the stack would copy all of it, for every episode.
    image = computed_once(
        stack.at[place.row].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )
    window = image.reshape(*space, -1)
    window = jax.lax.dynamic_slice(window, (*starts, jnp.int32(0)), (*sizes, window.shape[-1]))
    if depth:
        slices = depth[0].ravel() - starts[0]
        inside = ((slices >= 0) & (slices < sizes[0]))[:, None, None, None]
        window = jnp.where(inside, jnp.take(window, slices, 0, mode="clip"), 0)
    y, x = jnp.broadcast_arrays(y - starts[-2], x - starts[-1])
    return window, y.reshape(y.shape[-2:]), x.reshape(x.shape[-2:])


def _patched_window(
    stack: jax.Array, place: Place, depth: list[jax.Array], y: jax.Array, x: jax.Array, reach: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    count, (top, left) = -(-reach // SIDE) + 1, (jnp.maximum(p.min(), 0) // SIDE for p in (y, x))
    rows, columns = top + jnp.arange(count)[:, None], left + jnp.arange(count)
    inside = (rows * SIDE < place.shape[-2]) & (columns * SIDE < place.shape[-1])
    for z in depth:
        inside &= (z >= 0) & (z < place.shape[0])
    patches = stack.reshape(stack.shape[0] * stack.shape[1], SIDE, SIDE, -1)
    window = jnp.take(patches, _patch(place, depth, rows, columns), 0, mode="clip")
    window = jnp.where(inside[..., None, None, None], window, 0).swapaxes(-4, -3)
    window = window.reshape(*inside.shape[:-2], count * SIDE, count * SIDE, -1)
    y, x = jnp.broadcast_arrays(y - top * SIDE, x - left * SIDE)
    return window, y.reshape(y.shape[-2:]), x.reshape(x.shape[-2:])


def _patch(place: Place, depth: list[jax.Array], row: jax.Array, column: jax.Array) -> jax.Array:
    rows, columns = place.shape[-2:] + SIDE - 1 >> BITS
    return place.start + (sum(depth) * rows + row) * columns + column


def _by_products(window: jax.Array, rows: Taps, columns: Taps) -> jax.Array:
    """float32 (*depth, height, width, channels) from bytes, which bfloat16 holds exactly.

    A one-hot product picks each point's row, and a masked sum picks from that row.
    """
    *_, height, width, channels = window.shape

    def plane(weight: jax.Array | int, like: jax.Array) -> jax.Array:
        return jnp.broadcast_to(weight, (1, *like.shape))[0].astype(jnp.float32)

    across = sum(
        jnp.where(x[..., None] == jnp.arange(width), plane(weight, x)[..., None], 0)
        for x, weight in columns
    )
    planes = []
    for channel in range(channels):
        total = jnp.zeros((), jnp.float32)
        for y, weight in rows:
            picked = jnp.einsum(
                "ijh,...hw->...ijw",
                (y[..., None] == jnp.arange(height)).astype(jnp.bfloat16),
                window[..., channel].astype(jnp.bfloat16),
                preferred_element_type=jnp.float32,
            )
            total += plane(weight, y) * (picked * across).sum(-1)
        planes.append(total)
    return jnp.stack(planes, -1)
