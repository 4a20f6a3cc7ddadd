"""Cropping and augmenting on the device. All geometric changes add up to one resampling."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.coloring import resampling
from jaxenv.coloring.counting import histogram
from jaxenv.coloring.scenes import Scenes
from jaxenv.coloring.settings import Augment, Settings
from jaxenv.core.platform import computed_once

_NO_CHANGE = Augment(**dict.fromkeys(dataclasses.asdict(Augment()), False))
_CONTROL_POINTS = 5
_DARTS = 128
_CROWDED_SHARE = 0.4
# In sides of the crop. At the worst scale and angle, only 7.8 sigmas of distortion span more.
_WARPED_REACH = 2.6
_LARGEST_ZOOM = 1.35
_EQUALIZE_TILES = 4
_EQUALIZE_BINS = 32
_EQUALIZE_LIMIT = 3.0


def fitted(
    scenes: Scenes, index: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array | None]:
    """The image's center, or all of it resized: uint8 (*size, channels) and int32 labels."""
    points = []
    for axis, grid in enumerate(jnp.indices(settings.size, jnp.int32, sparse=True)):
        length, side = scenes.shapes[index, axis], settings.size[axis]
        if settings.fit == "resize":
            points.append((2 * grid + 1) * length // (2 * side))
        else:
            points.append(grid + jnp.maximum(length - side, 0) // 2)
    reach = None
    if settings.products:
        reach = max(scenes.images.shape[1:-1] if settings.fit == "resize" else settings.size)
        is_plain = len(points) == 2 and scenes.starts is None
        reach = reach if is_plain or settings.fit == "crop" else None
    image = resampling.nearest(scenes.images, _place(scenes, index), points, reach)
    return image, _labels_at(scenes, index, points, reach)


def random_crop(
    key: jax.Array, scenes: Scenes, index: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array | None]:
    """A random crop, augmented if the settings say so. Beyond the image all is zero."""
    place_key, look_key = jax.random.split(key)
    if settings.layers == 1:
        image, labels = _cut(key, place_key, scenes, index, settings)
    else:
        keys = jax.random.split(place_key, (2, 2))
        images, labels = jax.vmap(lambda k: _cut(k[0], k[1], scenes, index, settings))(keys)
        image, labels = _crowded(key, images.astype(jnp.float32), labels, scenes)
    if settings.augment:
        image = _restyled(look_key, image.astype(jnp.float32), settings.augment, settings.products)
    return image, labels


def _cut(
    aim_key: jax.Array, place_key: jax.Array, scenes: Scenes, index: jax.Array, settings: Settings
) -> tuple[jax.Array, jax.Array | None]:
    """A crop with only its geometry changed."""
    augment = settings.augment or _NO_CHANGE
    target = None
    if settings.object_share and scenes.labels is not None:
        target = _on_an_object(jax.random.fold_in(aim_key, 2), scenes, index, settings.object_share)
    shape = scenes.shapes[index]
    points = computed_once(_source_points(place_key, shape, settings.size, augment, target))
    nearest = [jnp.floor(point + 0.5).astype(jnp.int32) for point in points]
    warped, reach = augment.affine or augment.distort, None
    if settings.products:
        side = max(settings.size[-2:])
        reach = math.ceil(_WARPED_REACH * side) + 2 if warped else side
    if warped:
        image = resampling.bilinear(scenes.images, _place(scenes, index), points, reach)
    else:
        image = resampling.nearest(scenes.images, _place(scenes, index), nearest, reach)
    return image, _labels_at(scenes, index, nearest, reach)


def _crowded(
    key: jax.Array, images: jax.Array, labels: jax.Array | None, scenes: Scenes
) -> tuple[jax.Array, jax.Array | None]:
    """One crop from two. Where objects overlap, some light adds up and the brighter one is seen.

    The second crop's instances are numbered after all of the first's.
    """
    chance, added, dimmed = jax.random.uniform(jax.random.fold_in(key, 3), (3,), jnp.float32)
    is_laid = chance < _CROWDED_SHARE
    under, over = images[0], images[1] * (1 - 0.4 * dimmed) * is_laid
    is_bare = jnp.ones(under.shape[:-1], bool) if labels is None else labels[0] == 0
    ground = jnp.where(is_bare[..., None], under, 0).reshape(-1, under.shape[-1]).sum(0)
    shared = jnp.maximum(jnp.minimum(under, over) - ground / (is_bare.sum() + 1), 0)
    image = jnp.maximum(under, over) + 0.6 * added**2 * shared
    if labels is None or scenes.ids is None:
        return image, None
    lead = (over - under).sum(-1, keepdims=True)
    for _ in range(3):  # or their texture would fray the border
        lead += 0.8 * (_around(lead) - lead)
    is_over = is_laid & (labels[1] > 0) & (is_bare | (lead[..., 0] > 0))
    return image, jnp.where(is_over, labels[1] + scenes.ids.shape[1], labels[0])


def _place(scenes: Scenes, index: jax.Array) -> resampling.Place:
    start = None if scenes.starts is None else scenes.starts[index]
    return resampling.Place(index, scenes.shapes[index], start)


def _on_an_object(key: jax.Array, scenes: Scenes, index: jax.Array, chance: float) -> jax.Array:
    """float32 (axes,): with that chance a point of some object, and otherwise NaN."""
    shape = scenes.shapes[index]
    draws = jax.random.uniform(key, (len(shape) + 1, _DARTS), jnp.float32)
    darts = (draws[1:] * shape[:, None]).astype(jnp.int32)
    labels = _labels_at(scenes, index, list(darts), None)
    assert labels is not None
    is_found = labels.any() & (draws[0, 0] < chance)
    point = darts[:, (labels > 0).argmax()].astype(jnp.float32)
    return computed_once(jnp.where(is_found, point, jnp.nan))


def _source_points(
    key: jax.Array,
    shape: jax.Array,
    size: tuple[int, ...],
    augment: Augment,
    target: jax.Array | None,
) -> list[jax.Array]:
    """Where each pixel of the crop lies in the image: a float32 array for each axis.

    The crop holds the `target`, unless that is NaN.
    """
    axes = len(size)
    key, field_key = jax.random.split(key)
    draws = iter(computed_once(jax.random.uniform(key, (16,), jnp.float32, -1, 1)))
    halves = [(side - 1) / 2 for side in size]
    grids = jnp.indices(size, jnp.float32, sparse=True)
    *depth, y, x = (grid - half for grid, half in zip(grids, halves, strict=True))
    span = max(size[-2:])
    if augment.distort:
        strength = jnp.maximum(next(draws), 0)  # so that half of the crops stay undistorted
        fields = jax.random.normal(field_key, (3, _CONTROL_POINTS, _CONTROL_POINTS), jnp.float32)
        down, across = (_smooth_weights(side) for side in size[-2:])
        elastic = 0.02 * span * strength * _blended(across, _blended(down, fields[:2].mT).mT)
        grid = 0.02 * span * strength * fields[2]
        optical = 1 + 0.2 * strength * next(draws) * (y**2 + x**2) / span**2
        y = y * optical + elastic[0] + _blended(down, grid[0])[:, None]
        x = x * optical + elastic[1] + _blended(across, grid[1])
    if augment.affine:
        strength = (next(draws) > 0).astype(jnp.float32)
        angle, scale = 0.5 * strength * next(draws), _LARGEST_ZOOM ** (strength * next(draws))
        cos, sin = scale * jnp.cos(angle), scale * jnp.sin(angle)
        down_by, across_by = (0.05 * span * strength * next(draws) for _ in range(2))
        y, x = cos * y - sin * x + down_by, sin * y + cos * x + across_by
    sides: list[int | jax.Array] = list(size)
    if augment.turn:
        turned = next(draws) > 0
        y, x = jnp.where(turned, x, y), jnp.where(turned, y, x)
        sides[-2:] = jnp.where(turned, size[-1], size[-2]), jnp.where(turned, size[-2], size[-1])
    points = []
    for axis, (point, side) in enumerate(zip([*depth, y, x], sides, strict=True)):
        if augment.mirror if axis == axes - 1 else augment.flip:
            point = jnp.where(next(draws) > 0, -point, point)
        room = shape[axis] - side  # negative where the image is the smaller
        share = (next(draws) + 1) / 2
        start = jnp.minimum(room, 0) + jnp.floor(share * (jnp.abs(room) + 1))
        if target is not None:
            aimed = jnp.clip(jnp.ceil(target[axis] - (0.1 + 0.8 * share) * side), 0, room)
            start = jnp.where(jnp.isnan(aimed) | (room < 0), start, aimed)
        points.append((point + start + (side - 1) / 2).astype(jnp.float32))
    return points


def _smooth_weights(length: int, knots: int = _CONTROL_POINTS) -> np.ndarray:
    """float32 (length, knots): blends the values at evenly spaced knots."""
    distance = np.abs(np.linspace(0, knots - 1, length)[:, None] - np.arange(knots))
    return (np.cos(np.pi / 2 * np.minimum(distance, 1)) ** 2).astype(np.float32)


def _blended(weights: np.ndarray, knots: jax.Array) -> jax.Array:
    """(..., length) from (..., knots). So short a sum needs no kernel of its own."""
    return functools.reduce(jnp.add, (knots[..., k, None] * w for k, w in enumerate(weights.T)))


def _labels_at(
    scenes: Scenes, index: jax.Array, points: list[jax.Array], reach: int | None
) -> jax.Array | None:
    if scenes.labels is None:
        return None
    return resampling.nearest(scenes.labels, _place(scenes, index), points, reach).astype(jnp.int32)


def _restyled(key: jax.Array, image: jax.Array, augment: Augment, products: bool) -> jax.Array:
    """Changes of brightness and the like, from float32 in 0..255 to uint8."""
    key, noise_key = jax.random.split(key)
    draws = jax.random.uniform(key, (8,), jnp.float32, -1, 1)
    equalize, blur, noise, contrast, brightness, gamma, *slopes = draws
    if augment.equalize and image.shape[2:] == (3,):
        image += jnp.maximum(equalize, 0) * (_equalized(image, products) - image)
    if augment.blur:
        for strength in (2 * blur, 2 * blur - 1):  # a quarter of the crops are blurred twice
            image += 0.8 * jnp.clip(strength, 0, 1) * (_around(image) - image)
    if augment.intensity:
        y, x = (np.linspace(-1, 1, side, dtype=np.float32) for side in image.shape[-3:-1])
        light = 1 + 0.15 * (slopes[0] * y[:, None] + slopes[1] * x)[..., None]
        image *= light * (1 + 0.4 * gamma * (1 - image / 255))
        image = (image - 128) * (1 + 0.2 * contrast) + 128 + 20 * brightness
    if augment.noise:
        words = jax.random.bits(noise_key, (-(-image.size // 4),), jnp.uint32)
        grain = jnp.concatenate([(words >> shift) & 255 for shift in (0, 8, 16, 24)])
        grain = grain[: image.size].reshape(image.shape).astype(jnp.float32)
        image += 0.2 * jnp.maximum(noise, 0) ** 2 * (grain - 127.5)
    return jnp.clip(image + 0.5, 0, 255).astype(jnp.uint8)


def _around(image: jax.Array) -> jax.Array:
    """The mean of each pixel's four neighbors in its slice."""
    edges = [(0, 0)] * (image.ndim - 3) + [(1, 1), (1, 1), (0, 0)]
    padded = computed_once(jnp.pad(image, edges, mode="edge"))
    down = padded[..., :-2, 1:-1, :] + padded[..., 2:, 1:-1, :]
    return (down + padded[..., 1:-1, :-2, :] + padded[..., 1:-1, 2:, :]) / 4


def _equalized(image: jax.Array, products: bool) -> jax.Array:
    """Contrast-limited adaptive histogram equalization of an RGB picture's brightness."""
    gray = image.mean(-1)
    down, across = (_smooth_weights(side, _EQUALIZE_TILES) for side in gray.shape)
    tile = down.argmax(1)[:, None] * _EQUALIZE_TILES + across.argmax(1)
    level = gray * (_EQUALIZE_BINS / 256)
    bins = level.astype(jnp.int32)
    counts = histogram(tile * _EQUALIZE_BINS + bins, _EQUALIZE_TILES**2 * _EQUALIZE_BINS, products)
    shares = counts.reshape(-1, _EQUALIZE_BINS).astype(jnp.float32)
    shares /= jnp.maximum(shares.sum(1, keepdims=True), 1)
    shares = jnp.minimum(shares, _EQUALIZE_LIMIT / _EQUALIZE_BINS)
    shares += (1 - shares.sum(1, keepdims=True)) / _EQUALIZE_BINS
    if products:  # how much of each bin lies below the level
        below = jnp.clip(level[..., None] - jnp.arange(_EQUALIZE_BINS, dtype=jnp.float32), 0, 1)
        mapped = jnp.matmul(below, shares.T, precision="highest")
    else:
        mapped = jnp.cumsum(shares, 1).T[bins] - shares.T[bins] * (bins + 1 - level)[..., None]
    blend = (down[:, None, :, None] * jnp.asarray(across)[:, None]).reshape(*gray.shape, -1)
    return image + (255 * (mapped * blend).sum(-1) - gray)[..., None]
