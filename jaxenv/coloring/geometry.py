"""What `reset` works out once from a crop's labels: scored instances, cores and rings."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxenv.coloring.bitplanes import Packing, equal_to, overlaps
from jaxenv.coloring.counting import histogram, lookup
from jaxenv.coloring.settings import Settings
from jaxenv.core.platform import computed_once

_MOST_RANKED = 512  # so many draws are compared pair by pair, which needs no sort


class Geometry(NamedTuple):
    """A crop's instances, numbered from 1. Only scored instances have a slot, and rings.

    Attributes:
        regions: integers (*size), `instance << cores | a bit for each core that holds the pixel`.
        scored: bool (instances + 1,).
        slots: int32 (slots,), the instance in each; 0 for an empty one.
        rings: uint32 (slots, radii, *words), packed; None for the instance split.
        touched: bool (slots, radii, instances + 1), the others that each ring reaches; None for
            the proximity split.
    """

    regions: jax.Array
    scored: jax.Array
    slots: jax.Array
    rings: jax.Array | None
    touched: jax.Array | None


def packing(settings: Settings) -> Packing:
    """How this crop's sets are packed."""
    return Packing(settings.size, settings.ring_stride, settings.spacing)


def build(
    key: jax.Array,
    labels: jax.Array,
    areas: jax.Array,
    scored: jax.Array | None,
    slot_count: int,
    settings: Settings,
) -> Geometry:
    """From int32 labels (*size) and their areas. Without `scored`, a mask, instances are drawn."""
    pack, count = packing(settings), len(areas)
    digits = computed_once(pack.pack_digits(labels, max(count - 1, 1).bit_length()))
    foreground = ~equal_to(digits, jnp.zeros(1))[0]
    present = (areas > 0).at[0].set(False)
    if scored is None:
        scored = present if settings.score_all else _draw(key, labels, digits, areas, settings)
    scored &= present
    slots = _places(scored, jnp.cumsum(scored) - 1, slot_count)
    bodies = equal_to(digits, slots) & foreground
    dilations = jnp.stack(
        [_dilated(labels, slots, bodies, r, settings) for r in settings.ring_radii], 1
    )
    rings = computed_once((dilations ^ bodies[:, None]) & foreground)
    regions = labels << len(settings.cores) | _core_bits(labels, areas, settings)
    regions = regions.astype(jnp.uint16 if count << len(settings.cores) <= 2**16 else jnp.int32)
    if settings.split == "proximity":
        return Geometry(regions, scored, slots, rings, None)
    everyone = jnp.arange(count)
    shared = overlaps(
        rings.reshape(-1, *foreground.shape), equal_to(digits, everyone), settings.products
    )
    touched = (shared > 0).reshape(*rings.shape[:2], count) & (everyone != slots[:, None, None])
    return Geometry(regions, scored, slots, None, touched)


def _dilated(
    labels: jax.Array, instances: jax.Array, bodies: jax.Array, radius: int, settings: Settings
) -> jax.Array:
    """The packed dilations of some instances, which `bodies` holds packed."""
    if settings.products and radius >= 0:
        return packing(settings).dilate_by_products(labels, instances, radius)
    return packing(settings).dilate(bodies, radius)


def _draw(
    key: jax.Array, labels: jax.Array, digits: jax.Array, areas: jax.Array, settings: Settings
) -> jax.Array:
    """Seeds among the large instances, and for each some that its first dilation reaches."""
    seed_key, neighbor_key = jax.random.split(key)
    everyone = jnp.arange(len(areas))
    seeds = _some(seed_key, (areas > settings.min_size) & (everyone > 0), settings.scored_seeds)
    dilated = _dilated(labels, seeds, equal_to(digits, seeds), settings.ring_radii[0], settings)
    reached = overlaps(computed_once(dilated), equal_to(digits, everyone), settings.products) > 0
    reached &= (seeds[:, None] > 0) & (everyone > 0) & (everyone != seeds[:, None])
    neighbors = _some(neighbor_key, reached, settings.scored_neighbors)
    return (jnp.append(seeds, neighbors) == everyone[:, None]).any(1)


def _some(key: jax.Array, allowed: jax.Array, count: int) -> jax.Array:
    """Up to `count` random positions along the last axis where `allowed`; the rest are 0."""
    draws = jnp.where(allowed, jax.random.uniform(key, allowed.shape, jnp.float32), -1)
    places = jnp.arange(allowed.shape[-1], dtype=jnp.int32)
    if len(places) > _MOST_RANKED:
        draws, positions = jax.lax.top_k(draws, min(count, len(places)))
        return jnp.where(draws >= 0, positions, 0)
    own, others = draws[..., None], draws[..., None, :]
    ranks = ((others > own) | (others == own) & (places < places[:, None])).sum(-1)
    return _places(allowed, ranks, min(count, len(places)))


def _places(chosen: jax.Array, ranks: jax.Array, count: int) -> jax.Array:
    """int32 (..., count): where along the last axis each rank is among the chosen, or 0."""
    is_it = chosen[..., None, :] & (ranks[..., None, :] == jnp.arange(count)[:, None])
    return jnp.where(is_it, jnp.arange(chosen.shape[-1]), 0).sum(-1, dtype=jnp.int32)


def _core_bits(labels: jax.Array, areas: jax.Array, settings: Settings) -> jax.Array | int:
    """For each pixel, bit k says whether it lies in its instance's k-th core."""
    if min(settings.cores) >= 1:  # no such ratio ever erodes
        return 2 ** len(settings.cores) - 1
    levels = (min(settings.size) + 1) // 2 + 1
    depth = _depth(labels)
    at_depth = histogram(labels * levels + depth, len(areas) * levels, settings.products)
    at_depth = at_depth.reshape(-1, levels)
    left = jax.lax.cumsum(at_depth, axis=1, reverse=True)
    bits = jnp.zeros_like(labels)
    for k, ratio in enumerate(settings.cores):
        # The margin makes an exact tie stop the erosion, whichever way float32 rounds.
        erodes = (left > ratio**2 * (1 + 1e-6) * areas[:, None]) & (left > settings.min_size**2)
        erosions = lookup(erodes.sum(1, dtype=jnp.int32), labels, settings.products)
        bits |= (depth >= erosions).astype(jnp.int32) << k
    return bits


def _depth(labels: jax.Array) -> jax.Array:
    """int32 (height, width): how many erosions of its own instance each pixel survives."""
    padded = jnp.pad(labels, 1)
    sides = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
    is_inner = functools.reduce(operator.and_, (side == labels for side in sides), labels > 0)
    # That is its distance to the nearest pixel that is not inner, along rows and columns.
    depth = jnp.where(is_inner, sum(labels.shape), 0).astype(jnp.int32)
    for axis, place in enumerate(jnp.indices(labels.shape, jnp.int32, sparse=True)):
        depth = jax.lax.cummin(depth - place, axis) + place
        depth = jax.lax.cummin(depth + place, axis, reverse=True) - place
    return depth
