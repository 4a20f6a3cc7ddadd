"""From what each pixel says of its neighbors to whole objects and their colors. Traced code.

A watershed splits the foreground into superpixels. Two are merged while their mean affinity is high
enough. Each object then takes a color that its neighbors lack.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core.platform import computed_once

Offset = tuple[int, ...]
MOST_SUPERPIXELS = 2**16  # so that two numbers make one uint32
_PLATEAU = 0.95  # higher ground is level, or every ripple in it would be a superpixel
_LEVELS = 5
_PIXELS_A_LINK, _FEWEST_LINKS = 8, 2**13
_ROW, _ROWS_AT_ONCE = 32, 512
_FEW = 3
_MOST_PROBES = 16
_MOST_CODES = 32


class Links(NamedTuple):
    """A hash table of the pairs of superpixels that lie near each other.

    Attributes:
        keys: uint32 (slots,), the lower number times 2**16, plus the higher; 0 in an empty slot.
        sums: float32 (slots, 3): their pairs of pixels, those pairs' summed chances of sharing a
            color, and the pairs that touch.
    """

    keys: jax.Array
    sums: jax.Array

    @property
    def ends(self) -> tuple[jax.Array, jax.Array]:
        """int32 (slots,) each."""
        return (self.keys >> 16).astype(jnp.int32), (self.keys & 0xFFFF).astype(jnp.int32)


class Pairs(NamedTuple):
    """Which pairs of pixels have an affinity, and how it is used.

    Attributes:
        offsets: from a pixel to its partners. The first ones are a step along each axis.
        gaps: a pair's affinity is multiplied by this power of its chance to be all foreground.
        is_tangled: objects cross, so only adjacent pixels can tell where one ends.
    """

    offsets: tuple[Offset, ...]
    gaps: float = 0
    is_tangled: bool = False


def partners(values: jax.Array, offset: Offset, fill: float = 0) -> jax.Array:
    """For each pixel of the last axes, the value at an offset from it; `fill` beyond the edge."""
    edges = [(0, 0, 0)] * (values.ndim - len(offset)) + [(-n, n, 0) for n in offset]
    reach = [(max(low, 0), max(high, 0), 0) for low, high, _ in edges]
    padded = jax.lax.pad(values, jnp.asarray(fill, values.dtype), reach)
    starts = [max(high, 0) for _, high, _ in edges]
    return jax.lax.slice(padded, starts, np.add(starts, values.shape).tolist())


def objects(
    logits: jax.Array, pairs: Pairs, join: float, sure: float, certain: float = 0
) -> tuple[jax.Array, Links]:
    """int32 (*space) with a number for each object and 0 for the background, and their links.

    Args:
        logits: float32 (*space, 1 + offsets): for the foreground, and for sharing a color with the
            pixel at each offset. The first is NaN where the image is only padded.
        pairs: those offsets.
        join: the mean chance above which two superpixels join.
        sure: an object needs one pixel whose first logit is above this.
        certain: a few objects that are all alone need one above this, or they are debris.
    """
    first, chances = computed_once((logits[..., 0], jax.nn.sigmoid(jnp.moveaxis(logits, -1, 0))))
    count = min(first.size + 1, max(first.size // _PIXELS_A_LINK, _FEWEST_LINKS), MOST_SUPERPIXELS)
    offsets, near = pairs.offsets, first.ndim if pairs.is_tangled else len(pairs.offsets)
    basins = jnp.minimum(_basins(first > 0, chances[: 1 + near], offsets[:near]), count - 1)
    each = jnp.stack([jnp.ones_like(first), first > sure], -1).reshape(-1, 2)
    sizes, sures = jnp.zeros((count, 2), jnp.float32).at[basins.ravel()].add(each).T
    affinities = chances[1:]
    if pairs.gaps:
        affinities *= jnp.stack([_unbroken(chances[0], each) for each in offsets]) ** pairs.gaps
    groups, links = _joined(_links(basins, affinities, offsets), sizes, join)
    is_kept = jnp.zeros(count, jnp.float32).at[groups].add(sures) > 0
    is_kept &= (is_kept.sum() > _FEW) | (first > certain).any()
    return jnp.where(is_kept[groups], groups, 0)[basins], links


def colored(numbers: jax.Array, links: Links, steps: int) -> jax.Array:
    """int32 (*space): colors of `steps` bits, the lowest of which is the foreground.

    Each object in turn takes the color that parts it soonest from those near it, and that none
    which it touches has. Objects that are not linked choose at once.
    """
    codes = np.arange(min(2 ** (steps - 1), _MOST_CODES))
    shared = sum((codes[:, None] ^ codes) % 2 ** (bit + 1) == 0 for bit in range(steps))
    count = min(numbers.size + 1, len(links.keys), MOST_SUPERPIXELS)
    is_object = jnp.zeros(count, bool).at[numbers].set(True).at[0].set(False)
    (earlier, later), (pairs, _, touching) = links.ends, links.sums.T
    is_live = is_object[earlier] & is_object[later]
    weights = jnp.stack([pairs, (touching > 0) * steps * pairs.sum()], -1) * is_live[:, None]

    def choose(chosen: jax.Array) -> jax.Array:
        waiting = jnp.zeros(count, bool).at[later].max(is_live & (chosen[earlier] < 0))
        taken = (
            jnp.zeros((count, len(codes), 2), jnp.float32).at[later, chosen[earlier]].add(weights)
        )
        costs = jnp.matmul(taken[..., 0], np.float32(shared), precision="highest") + taken[..., 1]
        return jnp.where(waiting | (chosen >= 0), chosen, costs.argmin(1).astype(jnp.int32))

    chosen = jax.lax.while_loop(lambda c: c.min() < 0, choose, jnp.full(count, -1, jnp.int32))
    return jnp.where(numbers > 0, 1 + 2 * chosen[numbers], 0)


def _unbroken(lit: jax.Array, offset: Offset) -> jax.Array:
    """How surely two pixels and the one midway are foreground.

    The affinities learn nothing from the background, so they miss a faint gap between two objects.
    """
    midway = partners(lit, tuple(int(n / 2) for n in offset))
    return jnp.nan_to_num(jnp.minimum(jnp.minimum(lit, midway), partners(lit, offset)))


def _basins(inside: jax.Array, chances: jax.Array, offsets: Sequence[Offset]) -> jax.Array:
    """int32 (*space), from 1. Each pixel climbs to where it agrees best with those around it."""
    lit, total, count = chances[0], jnp.float32(0), jnp.float32(0)
    for chance, offset in zip(chances[1:], offsets, strict=True):
        agreed = chance * jnp.minimum(lit, partners(lit, offset, np.nan))
        for each in (agreed, partners(agreed, _turned(offset), np.nan)):
            total, count = total + jnp.nan_to_num(each), count + ~jnp.isnan(each)
    height = jnp.where(inside, jnp.minimum(total / jnp.maximum(count, 1), _PLATEAU), -1)
    height = best = computed_once(height)
    steps, strides = offsets[: inside.ndim], np.cumprod([1, *inside.shape[:0:-1]])[::-1].tolist()
    move = jnp.zeros(inside.shape, jnp.int32)
    for chance, step, stride in zip(chances[1:], steps, strides, strict=False):
        back = _turned(step)
        for way, by, holds in ((back, -stride, partners(chance, back)), (step, stride, chance)):
            other = partners(height, way, -1)
            is_better = inside & (holds > 0.5) & ((other > best) | (other == best) & (by > move))
            best, move = jnp.where(is_better, other, best), jnp.where(is_better, by, move)
    places = jnp.arange(move.size, dtype=jnp.int32).reshape(move.shape)
    is_level = height >= _PLATEAU

    def across(tops: jax.Array) -> jax.Array:
        """For a pixel on level ground, the last top among those that its neighbors reach."""
        tops = jnp.where(is_level, tops, -1)
        around = (partners(tops, way, -1) for step in steps for way in (step, _turned(step)))
        return jnp.where(is_level, functools.reduce(jnp.maximum, around), -1)

    def drain(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        """Level ground has a top in each of its corners, and they become one."""
        parents, later = pair
        hooked = jnp.where(later > parents, parents, places.size).ravel()
        parents = parents.ravel().at[hooked].max(later.ravel(), mode="drop")
        tops = _roots(parents).reshape(places.shape)
        return tops, across(tops)

    def is_open(pair: tuple[jax.Array, jax.Array]) -> jax.Array:
        return (pair[1] > pair[0]).any() | (pair[1].max() < -1)

    tops = jax.lax.while_loop(is_open, drain, (places + move, jnp.full_like(move, -2)))[0]
    numbers = jnp.cumsum((inside & (tops == places)).ravel(), dtype=jnp.int32)
    return jnp.where(inside, numbers[tops], 0)


def _links(basins: jax.Array, chances: jax.Array, offsets: Sequence[Offset]) -> Links:
    """Few pairs of pixels lie in two superpixels, so only the rows that hold one are read."""
    keys = jnp.stack([_keys(basins, partners(basins, offset)) for offset in offsets])
    keys, chances = (
        jnp.pad(each.ravel(), (0, _ROW - each.size % _ROW)).reshape(-1, _ROW)
        for each in (keys, chances)
    )
    is_wanted = (keys := computed_once(keys)).any(1)
    rows = jnp.nonzero(is_wanted, size=len(keys) + _ROWS_AT_ONCE, fill_value=len(keys))[0]

    def add(turn: jax.Array, links: Links) -> Links:
        some = jax.lax.dynamic_slice_in_dim(rows, turn * _ROWS_AT_ONCE, _ROWS_AT_ONCE)
        touching = some[:, None] * _ROW + np.arange(_ROW) < basins.ndim * basins.size
        sums = jnp.stack([jnp.ones(touching.shape, jnp.float32), chances[some], touching], -1)
        own = keys.at[some].get(mode="fill", fill_value=0)
        return _inserted(links, own.ravel(), sums.reshape(-1, 3))

    slots = 2 ** math.ceil(math.log2(max(basins.size // _PIXELS_A_LINK, _FEWEST_LINKS)))
    return jax.lax.fori_loop(0, -(-is_wanted.sum() // _ROWS_AT_ONCE), add, _empty(slots))


def _joined(links: Links, sizes: jax.Array, join: float) -> tuple[jax.Array, Links]:
    """Each superpixel's group, by average linkage. The surest links go first, many at a time."""
    numbers = jnp.arange(len(sizes), dtype=jnp.int32)

    def means(links: Links) -> jax.Array:
        return links.sums[:, 1] / jnp.maximum(links.sums[:, 0], 1)

    def merge(carry: tuple[jax.Array, Links, jax.Array]) -> tuple[jax.Array, Links, jax.Array]:
        groups, links, sizes = carry
        (one, other), mean = links.ends, means(links)
        levels = jnp.linspace(join, 1, _LEVELS, endpoint=False, dtype=jnp.float32)
        level = jnp.where(levels < mean.max(), levels, join).max()
        best = jnp.zeros_like(sizes).at[one].max(mean).at[other].max(mean)
        # The smaller one chooses, so that a scrap on a border cannot join both its sides.
        chooser = jnp.where(sizes[one] < sizes[other], one, other)
        chooser = jnp.where((mean > level) & (mean == best[chooser]), chooser, len(sizes))
        chosen = jnp.zeros_like(numbers).at[chooser].max(one + other - chooser, mode="drop")
        merged = _roots(jnp.where(chosen > 0, chosen, numbers))
        links = _inserted(_empty(len(mean)), _keys(merged[one], merged[other]), links.sums)
        return merged[groups], links, jnp.zeros_like(sizes).at[merged].add(sizes)

    start = numbers, links, sizes
    return jax.lax.while_loop(lambda carry: means(carry[1]).max() > join, merge, start)[:2]


def _keys(one: jax.Array, other: jax.Array) -> jax.Array:
    low, high = jnp.minimum(one, other).astype(jnp.uint32), jnp.maximum(one, other)
    return jnp.where((low > 0) & (one != other), low << 16 | high.astype(jnp.uint32), 0)


def _empty(slots: int) -> Links:
    return Links(jnp.zeros(slots, jnp.uint32), jnp.zeros((slots, 3), jnp.float32))


def _inserted(links: Links, keys: jax.Array, sums: jax.Array) -> Links:
    """The table with these sums added for each key but 0. A CPU sorts far more slowly."""
    slots = len(links.keys)

    def probe(
        carry: tuple[jax.Array, jax.Array, jax.Array],
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        turn, table, places = carry
        mixed = (keys ^ keys >> 15) * (jnp.uint32(0x9E3779B1) + turn * jnp.uint32(0x85EBCA6A))
        slot = jnp.where(places < 0, mixed >> 33 - slots.bit_length(), slots).astype(jnp.int32)
        table = jnp.where(table > 0, table, jnp.zeros_like(table).at[slot].max(keys, mode="drop"))
        return turn + 1, table, jnp.where((places < 0) & (table[slot] == keys), slot, places)

    start = jnp.uint32(0), links.keys, jnp.where(keys > 0, jnp.int32(-1), slots)
    _, table, places = jax.lax.while_loop(
        lambda carry: (carry[0] < _MOST_PROBES) & (carry[2].min() < 0), probe, start
    )
    return Links(table, links.sums.at[places].add(sums, mode="drop", wrap_negative_indices=False))


def _roots(parents: jax.Array) -> jax.Array:
    """Where each chain of pointers ends. Every turn doubles their reach."""

    def jump(pair: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return pair[1], pair[1].at[pair[1]].get(mode="promise_in_bounds")

    return jax.lax.while_loop(
        lambda pair: (pair[0] != pair[1]).any(), jump, (parents - 1, parents)
    )[1]


def _turned(offset: Offset) -> Offset:
    return tuple(-n for n in offset)
