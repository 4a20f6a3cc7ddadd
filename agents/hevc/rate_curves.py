"""The Bjontegaard delta rate between two curves of size against quality."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core import InputError

BPP_RANGE = (0.03, 0.15)


def bd_rate(
    anchor: Sequence[ArrayLike],
    test: Sequence[ArrayLike],
    bpp_range: tuple[float, float] = BPP_RANGE,
) -> float:
    """The mean change in bits at equal loss; -0.2 means that `test` needs 20% fewer.

    Log size is interpolated linearly in the loss, and averaged over the losses that both curves
    reach and that the anchor has within `bpp_range`.

    Args:
        anchor: (sizes in bits per pixel, losses), where lower losses are better. Pass the log of a
            KL divergence, or a negated accuracy.
        test: the same for the other curve.
        bpp_range: the anchor's sizes that count.
    """
    (anchor_loss, anchor_size), (test_loss, test_size) = _frontier(*anchor), _frontier(*test)
    worst, best = np.interp(np.log(bpp_range), anchor_size[::-1], anchor_loss[::-1])
    low, high = max(best, test_loss[0]), min(worst, test_loss[-1])
    if not low < high:
        raise InputError(
            f"the curves do not overlap in quality between {bpp_range[0]} and {bpp_range[1]} bpp"
        )
    losses = np.linspace(low, high, 200)
    change = np.interp(losses, test_loss, test_size) - np.interp(losses, anchor_loss, anchor_size)
    return float(np.expm1(change.mean()))


def _frontier(sizes: ArrayLike, losses: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Rising losses and falling log sizes, without points that a smaller one matches or beats."""
    order = np.lexsort(np.array([losses, sizes]))
    sizes, losses = np.log(sizes)[order], np.asarray(losses, float)[order]
    kept = np.append(True, losses[1:] < np.minimum.accumulate(losses)[:-1])
    return losses[kept][::-1], sizes[kept][::-1]
