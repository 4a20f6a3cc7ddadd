"""Ranking methods: over tasks as Agarwal et al. (2021) do, and two of them on the same episodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from etils import epy

from jaxenv.suite import evaluation

with epy.lazy_imports():
    from scipy import stats

_RESAMPLES = 10_000


def interquartile_mean(scores: Sequence[Sequence[float]]) -> tuple[float, float, float]:
    """The mean of the middle half of all runs' scores, and its 95% interval as (low, high).

    `scores` holds each task's seeds. The interval is a percentile bootstrap that draws the seeds of
    each task apart from the others'. Every task weighs the same, however many seeds it has.
    """
    random, counts = np.random.RandomState(0), [len(each) for each in scores]
    weights = np.repeat(1 / np.array(counts) / len(counts), counts)
    drawn = [np.vstack([each, random.choice(each, (_RESAMPLES, len(each)))]) for each in scores]
    order = (values := np.hstack(drawn)).argsort(1)
    shares = np.diff(np.clip(weights[order].cumsum(1), 0.25, 0.75), prepend=0.25)
    mean, *others = (2 * shares * np.take_along_axis(values, order, 1)).sum(1)
    low, high = np.percentile(others, (2.5, 97.5)) if max(counts) > 1 else (np.nan, np.nan)
    return float(mean), float(low), float(high)


def difference(first: np.ndarray, second: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """How far the second method is ahead, and half the width of a 95% interval.

    Each is (seeds, episodes) of the same episodes, so what makes an episode hard for both cancels.
    The interval holds the luck of the episodes, and that of the seeds where a method has several.
    """
    gaps = second.mean(0, float) - first.mean(0, float)
    low, high = evaluation.interval(gaps, groups)
    seeds = [float(interval(each.mean(1, float))[1]) for each in (first, second) if len(each) > 1]
    return float(gaps.mean()), float(np.linalg.norm([(high - low) / 2, *seeds]))


def interval(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean along the last axis, and half the width of its 95% Student's t interval."""
    count, mean = values.shape[-1], values.mean(-1)
    if count < 2:
        return mean, np.full_like(mean, np.nan)
    return mean, stats.t.ppf(0.975, count - 1) * stats.sem(values, -1)
