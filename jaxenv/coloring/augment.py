"""Cropping and augmenting on the device. All geometric changes add up to one resampling."""

from __future__ import annotations

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.coloring.params import Scenes
from jaxenv.coloring.settings import Augment, Settings
from jaxenv.core.fusion import computed_once

_NO_CHANGE = Augment(**dict.fromkeys(vars(Augment()), False))
_CONTROL_POINTS = 5
_EQUALIZE_TILES = 4
_EQUALIZE_BINS = 32
_EQUALIZE_LIMIT = 3.0


def fitted(scenes: Scenes, index: jax.Array, settings: Settings) -> tuple[jax.Array, Any]:
    """The image's center, or all of it resized: uint8 (*size, channels) and int32 labels."""
    points = []
    for axis, grid in enumerate(jnp.indices(settings.size, jnp.int32, sparse=True)):
        length, side = scenes.shapes[index, axis], settings.size[axis]
        if settings.fit == "resize":
            points.append((2 * grid + 1) * length // (2 * side))
        else:
            points.append(grid + jnp.maximum(length - side, 0) // 2)
    return _sample(scenes.images, index, points), _sample_labels(scenes, index, points)


def random_crop(
    key: jax.Array, scenes: Scenes, index: jax.Array, settings: Settings
) -> tuple[jax.Array, Any]:
    """A random crop, augmented if the settings say so. Beyond the image all is zero."""
    augment = settings.augment or _NO_CHANGE
    place_key, look_key = jax.random.split(key)
    points = _source_points(place_key, scenes.shapes[index], settings.size, augment)
    nearest = [jnp.floor(point + 0.5).astype(jnp.int32) for point in points]
    if augment.affine or augment.distort:
        image = _bilinear(scenes.images, index, points)
    else:
        image = _sample(scenes.images, index, nearest)
    if settings.augment:
        image = _restyled(look_key, image.astype(jnp.float32), augment)
    return image, _sample_labels(scenes, index, nearest)


def _source_points(
    key: jax.Array, shape: jax.Array, size: tuple[int, ...], augment: Augment
) -> list[jax.Array]:
    """Where each pixel of the crop lies in the image: a float32 array for each axis."""
    axes = len(size)
    key, field_key = jax.random.split(key)
    lots = iter(jax.random.uniform(key, (16,), jnp.float32, -1, 1))
    halves = [(side - 1) / 2 for side in size]
    grids = jnp.indices(size, jnp.float32, sparse=True)
    *depth, y, x = (grid - half for grid, half in zip(grids, halves, strict=True))
    span = max(size[-2:])
    if augment.distort:
        strength = jnp.maximum(next(lots), 0)  # so that half of the crops stay undistorted
        fields = jax.random.normal(field_key, (3, _CONTROL_POINTS, _CONTROL_POINTS), jnp.float32)
        down, across = (_smooth_weights(side) for side in size[-2:])
        elastic = 0.02 * span * strength * (down @ fields[:2] @ across.T)
        grid = 0.02 * span * strength * fields[2]
        optical = 1 + 0.2 * strength * next(lots) * (y**2 + x**2) / span**2
        y = y * optical + elastic[0] + (down @ grid[0])[:, None]
        x = x * optical + elastic[1] + across @ grid[1]
    if augment.affine:
        strength = (next(lots) > 0).astype(jnp.float32)
        angle, scale = 0.5 * strength * next(lots), 1.15 ** (strength * next(lots))
        cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
        down_by, across_by = (0.05 * span * strength * next(lots) for _ in range(2))
        y, x = cos * y - sin * x + down_by, sin * y + cos * x + across_by
    sides: list[Any] = list(size)
    if augment.turn:
        turned = next(lots) > 0
        y, x = jnp.where(turned, x, y), jnp.where(turned, y, x)
        sides[-2:] = jnp.where(turned, size[-1], size[-2]), jnp.where(turned, size[-2], size[-1])
    points = []
    for axis, (point, side) in enumerate(zip([*depth, y, x], sides, strict=True)):
        if augment.mirror if axis == axes - 1 else augment.flip:
            point = jnp.where(next(lots) > 0, -point, point)
        room = shape[axis] - side  # negative where the image is the smaller
        start = jnp.minimum(room, 0) + jnp.floor((next(lots) + 1) / 2 * (jnp.abs(room) + 1))
        points.append((point + start + (side - 1) / 2).astype(jnp.float32))
    return points


def _smooth_weights(length: int, knots: int = _CONTROL_POINTS) -> np.ndarray:
    """float32 (length, knots): blends the values at evenly spaced knots."""
    distance = np.abs(np.linspace(0, knots - 1, length)[:, None] - np.arange(knots))
    return (np.cos(np.pi / 2 * np.minimum(distance, 1)) ** 2).astype(np.float32)


def _sample(stack: jax.Array, index: jax.Array, points: list[jax.Array]) -> jax.Array:
    """`stack[index]` at integer points, and zero outside."""
    inside: Any = True
    clipped = []
    for point, length in zip(points, stack.shape[1:], strict=False):
        inside &= (point >= 0) & (point < length)
        clipped.append(jnp.clip(point, 0, length - 1))
    values = stack.at[(index, *clipped)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside if values.ndim == inside.ndim else inside[..., None], values, 0)


def _sample_labels(scenes: Scenes, index: jax.Array, points: list[jax.Array]) -> Any:
    if scenes.labels is None:
        return None
    return _sample(scenes.labels, index, points).astype(jnp.int32)


def _bilinear(stack: jax.Array, index: jax.Array, points: list[jax.Array]) -> jax.Array:
    """Blends within a slice only, as a volume's depth is never distorted."""
    *depth, y, x = points
    top, left = jnp.floor(y), jnp.floor(x)
    total = jnp.zeros((), jnp.float32)
    for row, column in itertools.product((top, top + 1), (left, left + 1)):
        weight = (1 - jnp.abs(y - row)) * (1 - jnp.abs(x - column))
        corner = [point.astype(jnp.int32) for point in (*depth, row, column)]
        total += weight[..., None] * _sample(stack, index, corner)
    return total


def _restyled(key: jax.Array, image: jax.Array, augment: Augment) -> jax.Array:
    """Changes of brightness and the like, from float32 in 0..255 to uint8."""
    key, noise_key = jax.random.split(key)
    equalize, blur, noise, contrast, brightness = jax.random.uniform(key, (5,), jnp.float32, -1, 1)
    if augment.equalize and image.shape[2:] == (3,):
        image += jnp.maximum(equalize, 0) * (_equalized(image) - image)
    if augment.blur:
        edges = [(0, 0)] * (image.ndim - 3) + [(1, 1), (1, 1), (0, 0)]
        padded = computed_once(jnp.pad(image, edges, mode="edge"))
        around = padded[..., :-2, 1:-1, :] + padded[..., 2:, 1:-1, :]
        around += padded[..., 1:-1, :-2, :] + padded[..., 1:-1, 2:, :]
        image += 0.8 * jnp.maximum(blur, 0) * (around / 4 - image)
    if augment.intensity:
        image = (image - 128) * (1 + 0.2 * contrast) + 128 + 20 * brightness
    if augment.noise:
        words = jax.random.bits(noise_key, (-(-image.size // 4),), jnp.uint32)
        grain = jnp.concatenate([(words >> shift) & 255 for shift in (0, 8, 16, 24)])
        grain = grain[: image.size].reshape(image.shape).astype(jnp.float32)
        image += 0.1 * jnp.maximum(noise, 0) * (grain - 127.5)
    return jnp.clip(image + 0.5, 0, 255).astype(jnp.uint8)


def _equalized(image: jax.Array) -> jax.Array:
    """Contrast-limited adaptive histogram equalization of an RGB picture's brightness."""
    gray = image.mean(-1)
    down, across = (_smooth_weights(side, _EQUALIZE_TILES) for side in gray.shape)
    tile = down.argmax(1)[:, None] * _EQUALIZE_TILES + across.argmax(1)
    level = gray * (_EQUALIZE_BINS / 256)
    bins = level.astype(jnp.int32)
    shares = jnp.zeros((_EQUALIZE_TILES**2, _EQUALIZE_BINS), jnp.float32).at[tile, bins].add(1)
    shares /= jnp.maximum(shares.sum(1, keepdims=True), 1)
    shares = jnp.minimum(shares, _EQUALIZE_LIMIT / _EQUALIZE_BINS)
    shares += (1 - shares.sum(1, keepdims=True)) / _EQUALIZE_BINS
    mapped = jnp.cumsum(shares, 1).T[bins] - shares.T[bins] * (bins + 1 - level)[..., None]
    blend = (down[:, None, :, None] * jnp.asarray(across)[:, None]).reshape(*gray.shape, -1)
    return image + (255 * (mapped * blend).sum(-1) - gray)[..., None]
