"""A step's reward. It depends only on a pixel's region and new color, so it is one small table."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.coloring.bitplanes import equal_to, overlaps
from jaxenv.coloring.counting import histogram, lookup
from jaxenv.coloring.geometry import Geometry, packing
from jaxenv.coloring.params import Params
from jaxenv.coloring.settings import Settings
from jaxenv.core.platform import computed_once, largest, tuning

_COLORS_AT_ONCE = 4
_MOST_COLORS_AT_ONCE = 64


class Tally(NamedTuple):
    """What the proximity split keeps between steps.

    Attributes:
        digits: uint32 (steps, *words), the colors' packed binary digits.
        ringed: int32 (slots, radii, colors), each ring's pixels of each color.
    """

    digits: jax.Array
    ringed: jax.Array


def rewards(
    geometry: Geometry, colors: jax.Array, tally: Tally | None, t: jax.Array, params: Params
) -> dict[str, jax.Array]:
    """The reward of step `t`, float32 (*size), with "split" and "merge" parts where asked for.

    Args:
        geometry: from `reset`.
        colors: integers (*size), after the step.
        tally: after the step.
        t: int32 (), from 0.
        params: the weights and settings.
    """
    tables, bins, _ = _tables(geometry, colors, tally, t, params)
    tables = computed_once(tables)  # or XLA recomputes the table for every pixel
    products = params.settings.products
    return {name: lookup(table.ravel(), bins, products) for name, table in tables.items()}


def either_bit(
    geometry: Geometry, colors: jax.Array, tally: Tally | None, t: jax.Array, params: Params
) -> jax.Array:
    """float32 (*size, 2): each pixel's reward with a 0 and with a 1, for `rewards`' arguments."""
    tables, bins, own = _tables(geometry, colors, tally, t, params)
    taken, other = computed_once((tables["reward"], tables["reward"] + own))
    products, is_lit = params.settings.products, bins >> t & 1 == 1
    taken = lookup(taken.ravel(), bins, products)
    other = lookup(other.ravel(), bins ^ 1 << t, products)
    if tally is not None and params.settings.ring_stride > 1:
        other -= (t > 0) * params.split_weight * _in_own_rings(geometry, tally, params.settings)
    return jnp.stack([jnp.where(is_lit, other, taken), jnp.where(is_lit, taken, other)], -1)


def _in_own_rings(geometry: Geometry, tally: Tally, settings: Settings) -> jax.Array:
    """float32 (*size): what a pixel counts for in the rings of its own instance.

    It lies in one where a strided dilation misses it.
    """
    assert geometry.rings is not None
    pack, count = packing(settings), len(geometry.scored)
    labels = geometry.regions.astype(jnp.int32) >> len(settings.cores)
    digits = computed_once(pack.pack_digits(labels, max(count - 1, 1).bit_length()))
    own = jnp.bitwise_or.reduce(geometry.rings & equal_to(digits, geometry.slots)[:, None])
    shares = (1 + 1 / settings.steps) / (tally.ringed.sum(-1).astype(jnp.float32) + 1)
    shares = jnp.zeros((count, len(own)), jnp.float32).at[geometry.slots].set(shares)
    total = sum(
        pack.unpack(words) * lookup(share, labels, settings.products)
        for words, share in zip(computed_once(own), shares.T, strict=True)
    )
    return jnp.where((geometry.regions & 1 == 1) & (labels > 0), total, 0)


def _tables(
    geometry: Geometry, colors: jax.Array, tally: Tally | None, t: jax.Array, params: Params
) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
    """Tables (instances + 1, 2**cores, colors), and each pixel's place in them.

    The last result is what a pixel that changed its bit would add by counting itself.
    """
    settings = params.settings
    steps, cores = settings.steps, len(settings.cores)
    count, palette = len(geometry.scored), jnp.arange(2**steps, dtype=jnp.int32)
    bins = geometry.regions.astype(jnp.int32) << steps | colors.astype(jnp.int32)
    counts = histogram(bins, count << cores + steps, settings.products)
    counts = counts.reshape(count, 2**cores, -1)
    in_core = (np.arange(2**cores)[:, None] >> np.arange(cores)) & 1 == 1

    def parted(kept: jax.Array) -> jax.Array:
        """o - n: pixels that had this old color, and took the other bit."""
        return kept[..., palette ^ (1 << t) % 2**steps]

    kept = jnp.where(in_core[..., None], counts[:, :, None], 0).sum(1).astype(jnp.float32)
    core_sizes = kept.sum(-1, keepdims=True)
    merge = ((kept / steps - parted(kept)) / (core_sizes + 1)).sum(1)

    if geometry.touched is None:
        assert tally is not None
        ringed = tally.ringed.astype(jnp.float32)
        by_ring = (parted(ringed) - ringed / steps) / (ringed.sum(-1, keepdims=True) + 1)
        by_ring = by_ring if settings.products else computed_once(by_ring)
    else:
        by_other = (parted(kept) - kept / steps)[:, 0] / jnp.maximum(core_sizes[:, 0], 1)
        touched = geometry.touched.astype(jnp.float32)
        others = touched.sum(-1, keepdims=True)
        total = jnp.matmul(touched, by_other, precision="highest")
        by_ring = jnp.where(others > 0, total / jnp.maximum(others, 1), 1)
    split = by_ring.sum(1)[jnp.cumsum(geometry.scored) - 1]  # the slots are in order

    rewarded = geometry.scored[:, None, None] & (t > 0)
    merge = jnp.where(rewarded, params.merge_weight * merge[:, None], 0)
    split = jnp.where(rewarded & in_core[:, :1], params.split_weight * split[:, None], 0)
    background = (jnp.arange(count) == 0)[:, None, None]
    first = params.first_background_weight
    opening = jnp.where(background, -first, 1 - first) * (2 * (palette & 1) - 1)
    lit = jnp.where(background & (palette == 1 << t), -params.background_weight, 0)
    tables = {"reward": jnp.where(t == 0, opening, lit + merge + split)}
    if settings.reward_parts:
        tables |= {"split": split, "merge": jnp.broadcast_to(merge, split.shape)}
    own = jnp.where(in_core, (1 + 1 / steps) / (core_sizes.swapaxes(1, 2) + 1), 0)
    return tables, bins, jnp.where(rewarded, params.merge_weight * own.sum(-1, keepdims=True), 0)


def start_tally(geometry: Geometry, colors: jax.Array, settings: Settings) -> Tally | None:
    """The tally for an episode's first colors; None for the instance split, which needs none."""
    if geometry.rings is None:
        return None
    digits = jnp.zeros((settings.steps, *geometry.rings.shape[2:]), jnp.uint32)
    if settings.warm_start_steps:
        digits = computed_once(packing(settings).pack_digits(colors, settings.steps))
    started = 2**settings.warm_start_steps
    return Tally(digits, _ring_counts(geometry.rings, digits, 0, started, settings.products))


def next_tally(
    tally: Tally, geometry: Geometry, bits: jax.Array, t: jax.Array, settings: Settings
) -> Tally:
    """After step `t` has set `bits`. Only the colors that it made are counted afresh."""
    assert geometry.rings is not None
    is_now = (jnp.arange(settings.steps) == t).reshape(-1, *(1,) * bits.ndim)
    digits = tally.digits | jnp.where(is_now, packing(settings).pack(bits), 0)
    palette = jnp.arange(2**settings.steps, dtype=jnp.int32)
    is_new = palette >> t == 1
    lit = jnp.where(
        is_new, _ring_counts(geometry.rings, digits, 1 << t, 2 << t, settings.products), 0
    )
    return Tally(digits, tally.ringed + lit - lit[..., palette ^ (1 << t) % len(palette)])


def _ring_counts(
    rings: jax.Array,
    digits: jax.Array,
    start: int | jax.Array,
    stop: int | jax.Array,
    products: bool,
) -> jax.Array:
    """int32 (slots, radii, colors), right for the colors from `start` up to `stop`."""
    flat = rings.reshape(-1, *digits.shape[1:])
    if products and 2 ** len(digits) <= _MOST_COLORS_AT_ONCE:  # one pass over the rings
        known = stop if isinstance(stop, int) else 2 ** len(digits)
        counts = overlaps(equal_to(digits, jnp.arange(known)), flat, products)
        counts = jnp.pad(counts, ((0, 2 ** len(digits) - known), (0, 0)))
        return counts.reshape(-1, *rings.shape[:2]).transpose(1, 2, 0)
    if not products:
        return _in_one_pass(flat, digits, start, stop).reshape(*rings.shape[:2], -1)
    width = min(_COLORS_AT_ONCE, 2 ** len(digits))

    def count(group: jax.Array, counts: jax.Array) -> jax.Array:
        colored = equal_to(digits, group * width + jnp.arange(width))
        return counts.at[group].set(overlaps(colored, flat, products))

    counts = jnp.zeros((2 ** len(digits) // width, width, len(flat)), jnp.int32)
    counts = jax.lax.fori_loop(start // width, -(-stop // width), count, counts)
    return counts.reshape(-1, *rings.shape[:2]).transpose(1, 2, 0)


def _in_one_pass(
    rings: jax.Array, digits: jax.Array, start: int | jax.Array, stop: int | jax.Array
) -> jax.Array:
    """int32 (rings, colors). Reading the rings is the cost, so each is read once for 16 colors."""
    colors = 2 ** len(digits)

    def count(width: int, first: int | jax.Array) -> jax.Array:
        found = overlaps(rings, equal_to(digits, first + jnp.arange(width)), False)
        return jnp.tile(found, colors // width)  # `first` is a multiple of the width, or less

    if isinstance(stop, int):
        return jnp.where(jnp.arange(colors) < stop, count(stop, 0), 0)
    if tuning().kernel_launches:  # no step makes more than half of the colors
        return count(colors // 2, start // (colors // 2) * (colors // 2))
    widths = [w for w in (4, 16) if w <= colors] or [colors]
    most = largest(stop - start)
    choice = sum((most > width).astype(jnp.int32) for width in widths[:-1])

    def group(k: jax.Array, counts: jax.Array) -> jax.Array:
        branches = [lambda w=w: count(w, start // w * w + k * w) for w in widths]
        fresh = jax.lax.switch(choice, branches)
        return jnp.where(jnp.arange(colors) >= start + k * widths[-1], fresh, counts)

    counts = jnp.zeros((len(rings), colors), jnp.int32)
    return jax.lax.fori_loop(0, -(-most // widths[-1]), group, counts)
