"""From what each pixel says of its neighbors to colors for whole objects, on the host.

A watershed splits the foreground into superpixels. Two are merged while their mean affinity is high
enough. Each object then takes a color that its neighbors lack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epy

from jaxenv.core.errors import import_extra

with epy.lazy_imports():
    from scipy import ndimage, sparse, special

Offset = tuple[int, ...]
_PLATEAU = 0.95  # higher ground is level, or every ripple in it would be a superpixel
_LEVELS = 5


class Links(NamedTuple):
    """Between superpixels: the two of each link, its pairs of pixels, and their summed chances."""

    first: np.ndarray
    second: np.ndarray
    pairs: np.ndarray
    chances: np.ndarray

    def among(self, groups: np.ndarray) -> Links:
        """One link for every two groups, given each superpixel's group."""
        ends = np.sort([groups[self.first], groups[self.second]], 0).astype(np.int64)
        kept = ends[0] != ends[1]
        keys, link = np.unique((ends[0] * len(groups) + ends[1])[kept], return_inverse=True)
        sums = (np.bincount(link, values[kept]) for values in (self.pairs, self.chances))
        return Links(*np.divmod(keys, len(groups)), *sums)


def pairs_of(values: np.ndarray, offset: Offset) -> tuple[np.ndarray, np.ndarray]:
    """Views of the pixels that have a partner at this offset, and of those partners."""
    own = tuple(slice(-n, None) if n <= 0 else slice(-n) for n in offset)
    return values[own], values[tuple(slice(n, None) if n >= 0 else slice(n) for n in offset)]


def colored(
    logits: np.ndarray, offsets: Sequence[Offset], steps: int, join: float, sure: float
) -> np.ndarray:
    """int32 (*space): colors whose lowest bit is the foreground.

    Args:
        logits: float32 (*space, 1 + offsets): for the first bit, and for sharing a color with the
            pixel at each offset.
        offsets: the first ones are a step along each axis.
        steps: bits in a color.
        join: the mean chance above which two superpixels join.
        sure: an object needs one pixel whose first logit is above this.
    """
    first, chances = logits[..., 0], special.expit(np.moveaxis(logits[..., 1:], -1, 0))
    chances = [pairs_of(each, offset)[0] for each, offset in zip(chances, offsets, strict=True)]
    superpixels = _superpixels(first, chances, offsets)
    links = _links(superpixels, chances, offsets)
    groups = _joined(links, np.bincount(superpixels.ravel()), join)
    objects = groups[superpixels]
    touching = _links(objects, chances[: first.ndim], offsets[: first.ndim])
    colors = 1 + 2 * _codes(links.among(groups), touching, len(groups), 2 ** (steps - 1))
    colors *= np.bincount(objects[first > sure], minlength=len(groups)) > 0
    return np.where(superpixels > 0, colors[objects], 0)


def flooded_cores(first: np.ndarray, sure: float) -> np.ndarray:
    """int32 (*space): what the first logit alone can do. Its sure regions flood the foreground."""
    watershed = import_extra("skimage.segmentation", "coloring").watershed
    return watershed(-first, ndimage.label(first > sure)[0], mask=first > 0)


def _superpixels(
    first: np.ndarray, chances: list[np.ndarray], offsets: Sequence[Offset]
) -> np.ndarray:
    """The basins of how well each pixel agrees with those around it, cut where two disagree."""
    inside, lit = first > 0, special.expit(first)
    total, count = np.zeros((2, *first.shape), np.float32)
    for chance, offset in zip(chances, offsets, strict=True):
        agreed = chance * np.minimum(*pairs_of(lit, offset))
        for summed, counted in zip(pairs_of(total, offset), pairs_of(count, offset), strict=True):
            summed += agreed
            counted += 1
    height = (1 + np.minimum(total / np.maximum(count, 1), _PLATEAU)) * inside
    maxima = import_extra("skimage.morphology", "coloring").local_maxima
    peaks = maxima(np.pad(height, 1), connectivity=1)[(slice(1, -1),) * inside.ndim] & inside
    watershed = import_extra("skimage.segmentation", "coloring").watershed
    basins = watershed(-height, ndimage.label(peaks)[0], mask=inside)
    # On a grid of twice the size, the places between two pixels say whether they hold together.
    fine, pixels = np.zeros([2 * side - 1 for side in first.shape], bool), np.s_[::2,] * first.ndim
    fine[pixels] = inside
    for chance, step in zip(chances[: first.ndim], offsets, strict=False):
        own, other = pairs_of(basins, step)
        fine[tuple(slice(n, None, 2) for n in step)] = (own == other) & (own > 0) & (chance > 0.5)
    return ndimage.label(fine)[0][pixels]


def _links(superpixels: np.ndarray, chances: list[np.ndarray], offsets: Sequence[Offset]) -> Links:
    found = []
    for chance, offset in zip(chances, offsets, strict=True):
        own, other = pairs_of(superpixels, offset)
        across = (own != other) & (own > 0) & (other > 0)
        found.append((own[across], other[across], np.ones(across.sum()), chance[across]))
    return Links(*map(np.concatenate, zip(*found, strict=True))).among(
        np.arange(superpixels.max() + 1)
    )


def _joined(links: Links, sizes: np.ndarray, join: float) -> np.ndarray:
    """Each superpixel's group, by average linkage. The surest links go first, many at a time."""
    groups = np.arange(count := len(sizes))
    for level in np.linspace(1, join, _LEVELS + 1)[1:]:
        while ((mean := links.chances / links.pairs) > level).any():
            best = np.zeros(count)
            np.maximum.at(best, np.append(links.first, links.second), np.tile(mean, 2))
            # The smaller one chooses, so that a scrap on a border cannot join both its sides.
            chooser = np.where(sizes[links.first] < sizes[links.second], links.first, links.second)
            taken = (mean > level) & (mean == best[chooser])
            ends = links.first[taken], links.second[taken]
            graph = sparse.coo_array((mean[taken], ends), shape=(count, count))
            merged = sparse.csgraph.connected_components(graph, directed=False)[1]
            links, groups = links.among(merged), merged[groups]
            sizes = np.bincount(merged, sizes, count)
    return groups


def _codes(near: Links, touching: Links, count: int, codes: int) -> np.ndarray:
    """int32 (count,): each in turn takes the code that those it touches, then those near, lack."""
    weights = np.append(near.pairs, np.full(len(touching.pairs), near.pairs.sum() + 1))
    ends = np.append(near.second, touching.second), np.append(near.first, touching.first)
    earlier = sparse.csr_array((weights, ends), shape=(count, count))
    chosen = np.zeros(count, np.int32)
    for i in np.flatnonzero(np.diff(earlier.indptr)):
        row = slice(*earlier.indptr[i : i + 2])
        chosen[i] = np.bincount(chosen[earlier.indices[row]], earlier.data[row], codes).argmin()
    return chosen
