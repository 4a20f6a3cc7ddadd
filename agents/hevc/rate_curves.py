"""The Bjontegaard delta rate between two curves of size against quality."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core import InputError
from jaxenv.core.errors import remark

BPP_RANGE = (0.03, 0.15)
_LEAST_OVERLAP = 0.25
_GOOD_OVERLAP = 0.75


class Delta(NamedTuple):
    """A BD-rate, and what it covers.

    Attributes:
        rate: the mean change in bits.
        covered: the anchor's sizes at the two ends of the quality that counted.
        overlap: that quality, as a share of what the anchor spans in the range asked for.
    """

    rate: float
    covered: tuple[float, float]
    overlap: float


def bd_rate(
    anchor: Sequence[ArrayLike],
    test: Sequence[ArrayLike],
    bpp_range: tuple[float, float] = BPP_RANGE,
) -> float:
    """The mean change in bits at equal loss; -0.2 means that `test` needs 20% fewer.

    Log size is interpolated linearly in the loss, and averaged over the losses that both curves
    reach and that the anchor has within `bpp_range`. Where `test` reaches under three quarters
    of those, a warning gives the range; under a quarter is refused. `bd_delta` always gives it.

    Args:
        anchor: (sizes in bits per pixel, losses), where lower losses are better. Pass the log of a
            KL divergence, or a negated accuracy.
        test: the same for the other curve.
        bpp_range: the anchor's sizes that count.
    """
    rate, (low, high), overlap = bd_delta(anchor, test, bpp_range)
    if overlap < _GOOD_OVERLAP:
        remark(f"this BD-rate covers only {low:.3g} to {high:.3g} bpp, {overlap:.0%} of the range")
    return rate


def bd_delta(
    anchor: Sequence[ArrayLike],
    test: Sequence[ArrayLike],
    bpp_range: tuple[float, float] = BPP_RANGE,
) -> Delta:
    """`bd_rate`, with the range that it covers."""
    (anchor_loss, anchor_size), (test_loss, test_size) = _frontier(*anchor), _frontier(*test)
    worst, best = np.interp(np.log(bpp_range), anchor_size[::-1], anchor_loss[::-1])
    low, high = max(best, test_loss[0]), min(worst, test_loss[-1])
    overlap = (high - low) / (worst - best) if low < high else 0
    if overlap < _LEAST_OVERLAP:
        raise InputError(
            f"the curves do not overlap enough: they share {overlap:.0%} of the quality between "
            f"{bpp_range[0]:.3g} and {bpp_range[1]:.3g} bpp"
        )
    losses = np.linspace(low, high, 200)
    sizes = np.interp(losses, anchor_loss, anchor_size)
    change = np.interp(losses, test_loss, test_size) - sizes
    covered = float(np.exp(sizes[-1])), float(np.exp(sizes[0]))
    return Delta(float(np.expm1(change.mean())), covered, float(overlap))


def matching_sizes(
    anchor: Sequence[ArrayLike], other: Sequence[ArrayLike], sizes: ArrayLike
) -> np.ndarray:
    """The sizes at which another curve has the losses that the anchor has at these."""
    anchor_loss, anchor_size = _frontier(*anchor)
    losses = np.interp(np.log(sizes), anchor_size[::-1], anchor_loss[::-1])
    return np.exp(np.interp(losses, *_frontier(*other)))


def _frontier(sizes: ArrayLike, losses: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Rising losses and falling log sizes, without points that a smaller one matches or beats."""
    order = np.lexsort(np.array([losses, sizes]))
    sizes, losses = np.log(sizes)[order], np.asarray(losses, float)[order]
    kept = np.append(True, losses[1:] < np.minimum.accumulate(losses)[:-1])
    return losses[kept][::-1], sizes[kept][::-1]
