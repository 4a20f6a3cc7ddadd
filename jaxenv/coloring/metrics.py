"""From colors to instances, and how well they match the truth. Needs the coloring extra."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core.errors import InputError, import_extra

SMALLEST_INSTANCE = 100


def instances(colors: ArrayLike, min_pixels: int = SMALLEST_INSTANCE) -> np.ndarray:
    """int32 labels from 1: connected regions of one color. Color 0 and small regions become 0."""
    measure = import_extra("skimage.measure", "coloring")
    return without_small(measure.label(np.asarray(colors), connectivity=1), min_pixels)


def without_small(labels: np.ndarray, min_pixels: int) -> np.ndarray:
    """Number the instances of at least `min_pixels` from 1, and drop the rest."""
    kept = np.bincount(labels.ravel()) >= max(min_pixels, 1)
    kept[0] = False
    return (np.cumsum(kept, dtype=np.int32) * kept)[labels]


def scores(truth: ArrayLike, predicted: ArrayLike) -> dict[str, float]:
    """Compare two label arrays of one shape, in which 0 is background.

    Returns:
        `adapted_rand_error`, `voi_split` and `voi_merge`, which ignore the true background and are
        best at 0; `best_dice` (symmetric) and `aji` (the aggregated Jaccard index), best at 1; and
        `count_difference`, the absolute difference in the number of instances.
    """
    metrics = import_extra("skimage.metrics", "coloring")
    if np.shape(truth) != np.shape(predicted):
        raise InputError(f"shapes differ: truth {np.shape(truth)}, predicted {np.shape(predicted)}")
    truth, predicted = _numbered(truth), _numbered(predicted)
    error = split = merge = 0.0
    if truth.any():
        inside = truth[truth > 0], predicted[truth > 0]
        with np.errstate(invalid="ignore", divide="ignore"):  # 0/0 where no two pixels pair up
            error = np.nan_to_num(metrics.adapted_rand_error(*inside)[0])
        split, merge = metrics.variation_of_information(*inside)
    dice, jaccard = _overlap_scores(truth, predicted)
    return {
        "adapted_rand_error": float(error),
        "voi_split": float(split),
        "voi_merge": float(merge),
        "best_dice": dice,
        "count_difference": float(abs(truth.max() - predicted.max())),
        "aji": jaccard,
    }


def shared_pixels(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each pair of nonzero labels that overlap: the first's, the second's, and their pixels."""
    both, width = (first > 0) & (second > 0), int(second.max(initial=0)) + 1
    pairs, counts = np.unique(
        first[both].astype(np.int64) * width + second[both], return_counts=True
    )
    return pairs // width, pairs % width, counts


def _numbered(labels: ArrayLike) -> np.ndarray:
    labels = np.asarray(labels)
    return np.searchsorted(np.union1d(labels, np.zeros(1, labels.dtype)), labels)


def _overlap_scores(truth: np.ndarray, predicted: np.ndarray) -> tuple[float, float]:
    """Symmetric best Dice and the aggregated Jaccard index."""
    if not truth.any() or not predicted.any():
        return (float(truth.any() == predicted.any()),) * 2
    true, found, shared = shared_pixels(truth, predicted)
    true_areas, found_areas = np.bincount(truth.ravel()), np.bincount(predicted.ravel())
    sums = true_areas[true] + found_areas[found]
    means = []
    for owners, areas in ((true, true_areas), (found, found_areas)):
        best = np.zeros(len(areas))
        np.maximum.at(best, owners, 2 * shared / sums)
        means.append(best[1:].mean())
    order = np.argsort(-shared / (sums - shared), kind="stable")
    matches = order[np.unique(true[order], return_index=True)[1]]
    unmatched = np.delete(found_areas, [0, *found[matches]]).sum()
    union = true_areas[1:].sum() + (found_areas[found] - shared)[matches].sum() + unmatched
    return float(min(means)), float(shared[matches].sum() / union)
