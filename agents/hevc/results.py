"""What a comparison measured: its curves, their BD-rates and intervals, and its figure."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from agents.hevc.methods import ANCHOR, METHODS
from agents.hevc.rate_curves import BPP_RANGE, Delta, bd_delta, matching_sizes
from jaxenv.coding.build import AGREEMENT, KL, TOP1, Score
from jaxenv.core import InputError
from jaxenv.core.errors import printable
from jaxenv.core.types import Json
from jaxenv.io import figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_RESAMPLES = 1000
_MOST_PLOTTED_BPP = 0.5
_TITLES = {"kl": "KL divergence", "agreement": "same class", "top1": "top-1 accuracy"}


@dataclass(frozen=True, repr=False)
class Comparison:
    """Measurements of each photo.

    Attributes:
        photos: the names of those that could be read.
        bpp: for each method, float (photos, points) real sizes.
        scores: by judge, then score, then method: (photos, points) records, which are floats for
            a score that is a mean, such as "kl", "agreement" or "top1".
        bpp_range: the sizes, at one QP everywhere, that BD-rates cover.
        kinds: each `Score` by its name.
        settings: those that each method used.
        psnr: like `bpp`; in decibels, over RGB, with each picture enlarged to the original's size.
    """

    photos: tuple[str, ...]
    bpp: dict[str, np.ndarray]
    scores: dict[str, dict[str, dict[str, np.ndarray]]]
    bpp_range: tuple[float, float] = BPP_RANGE
    kinds: Mapping[str, Score] = field(
        default_factory=lambda: {kind.name: kind for kind in (KL, AGREEMENT, TOP1)}
    )
    settings: Mapping[str, Json] = field(default_factory=dict)
    psnr: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Comparison({len(self.photos)} photos, judged by {', '.join(self.scores)})"

    def curve(self, judge: str, score: str, method: str) -> tuple[np.ndarray, np.ndarray]:
        """The mean size and the score at each point."""
        sizes, totals = self._resampled(judge, score, method)
        return sizes[0], totals[0]

    def delta(self, judge: str, score: str, method: str, anchor: str = ANCHOR) -> Delta:
        """A method's BD-rate, with the anchor's sizes that it covers."""
        return self._delta(judge, score, method, anchor, 0)

    def bd_rate(
        self, judge: str, score: str, method: str, anchor: str = ANCHOR
    ) -> tuple[float, float, float]:
        """A method's BD-rate, and a 95% bootstrap interval over photos.

        With any anchor it covers the quality that one QP has in `bpp_range`. Resamples whose
        curves barely overlap are left out.
        """
        rates = [self.delta(judge, score, method, anchor).rate]
        for sample in range(1, len(self._weights)):
            with contextlib.suppress(InputError):
                rates.append(self._delta(judge, score, method, anchor, sample).rate)
        low, high = np.percentile(rates, (2.5, 97.5))
        return rates[0], float(low), float(high)

    def psnr_at_equal(self, judge: str, score: str, method: str) -> tuple[float, float]:
        """The mean PSNR of a method and of one QP, over the qualities that its BD-rate covers."""

        def mean(name: str, sizes: np.ndarray) -> float:
            logs = np.log(self.bpp[name].mean(0))
            order = np.argsort(logs)
            return float(
                np.interp(np.log(sizes), logs[order], self.psnr[name].mean(0)[order]).mean()
            )

        theirs = np.geomspace(*self.delta(judge, score, method).covered, 20)
        anchor, own = (self._losses(judge, score, name, 0) for name in (ANCHOR, method))
        return mean(method, matching_sizes(anchor, own, theirs)), mean(ANCHOR, theirs)

    def strongest(self, judge: str, score: str, searches: bool = False) -> str:
        """Of the methods that learn nothing, the one that needs the fewest bits.

        Those that search count only with `searches`.
        """
        rates = {ANCHOR: 0.0}
        for method in self.bpp:
            if (kind := METHODS.get(method)) and not kind.learns and kind.searches <= searches:
                with contextlib.suppress(InputError):
                    rates[method] = self.delta(judge, score, method).rate
        return min(rates, key=rates.__getitem__)

    def plot(self) -> Figure:
        """A row for each judge, with a panel for each score against bits per pixel."""
        columns = max(map(len, self.scores.values()))
        figure, axes = figures.panels(len(self.scores), columns, (4.2, 3.3))
        for row, (judge, scores) in zip(axes, self.scores.items(), strict=True):
            for axis in row[len(scores) :]:
                axis.set_axis_off()
            for axis, (score, methods) in zip(row, scores.items(), strict=False):
                for method in methods:
                    axis.plot(*self.curve(judge, score, method), marker=".", label=method)
                axis.axvspan(*self.bpp_range, color="gray", alpha=0.1)
                axis.set(xscale="log", xlabel="bits per pixel")
                axis.set_ylabel(_TITLES.get(score, score), parse_math=False)
                axis.set_yscale("log" if self.kinds[score].is_loss else "linear")
                ticks = [0.02, 0.05, 0.1, 0.2, _MOST_PLOTTED_BPP]
                axis.set_xticks(ticks, map(str, ticks))
                axis.tick_params("x", which="minor", labelbottom=False)
                axis.set_xlim(right=max(_MOST_PLOTTED_BPP, self.bpp_range[1]))
                axis.set_title(printable(judge), parse_math=False, fontsize=10)
        axes[0, 0].legend(fontsize=8)
        return figure

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        """float (1 + resamples, photos): how often each photo counts; first, each once."""
        count = len(self.photos)
        drawn = np.random.RandomState(0).randint(count, size=(_RESAMPLES, count))
        return np.array([np.ones(count), *(np.bincount(row, minlength=count) for row in drawn)])

    @functools.cached_property
    def _known(self) -> dict[tuple[str, str, str], tuple[np.ndarray, np.ndarray]]:
        return {}

    def _resampled(self, judge: str, score: str, method: str) -> tuple[np.ndarray, np.ndarray]:
        """Mean sizes and scores, each (1 + resamples, points)."""
        if (judge, score, method) not in self._known:
            total, records = self.kinds[score].total, self.scores[judge][score][method]
            totals = np.stack([total(list(point), self._weights) for point in records.T], 1)
            sizes = self._weights @ self.bpp[method] / len(self.photos)
            self._known[judge, score, method] = sizes, totals
        return self._known[judge, score, method]

    def _losses(
        self, judge: str, score: str, method: str, sample: int
    ) -> tuple[np.ndarray, np.ndarray]:
        sizes, totals = (values[sample] for values in self._resampled(judge, score, method))
        is_loss = self.kinds[score].is_loss
        return sizes, np.log(np.maximum(totals, 0) + 1e-12) if is_loss else -totals

    def _delta(self, judge: str, score: str, method: str, anchor: str, sample: int) -> Delta:
        curve = functools.partial(self._losses, judge, score, sample=sample)
        covered = self.bpp_range
        if anchor != ANCHOR:
            covered = tuple(matching_sizes(curve(ANCHOR), curve(anchor), covered).tolist())
        return bd_delta(curve(anchor), curve(method), covered)
