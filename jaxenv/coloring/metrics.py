"""From colors to instances, and how well they match the truth. Needs the coloring extra."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core.errors import InputError, import_extra

SMALLEST_INSTANCE = 100
IOUS = (0.5, 0.6, 0.7, 0.8, 0.9)
_MEANS = ("adapted_rand_error", "voi_split", "voi_merge", "best_dice", "count_difference", "aji")


def instances(colors: ArrayLike, min_pixels: int | None = None) -> np.ndarray:
    """int32 labels from 1: connected regions of one color. Color 0 and small regions become 0.

    By default a region is small below a twentieth of the median region, or 100 pixels if that is
    less. The median leaves out specks, which together hold a twentieth of the colored pixels.
    """
    measure = import_extra("skimage.measure", "coloring")
    labels = measure.label(np.asarray(colors), connectivity=1)
    if min_pixels is None:
        areas = np.sort(np.bincount(labels.ravel())[1:])
        usual = areas[areas.cumsum() >= areas.sum() / 20]
        min_pixels = min(int(np.median(usual)) // 20, SMALLEST_INSTANCE) if usual.size else 0
    return without_small(labels, min_pixels)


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
    return dict(zip(_MEANS, tallied(truth, predicted).tolist(), strict=False))


def dataset_scores(truths: Iterable[ArrayLike], predicted: Iterable[ArrayLike]) -> dict[str, float]:
    """The mean of each of `scores` over some images, and scores of all their objects together.

    Returns:
        Also StarDist's `accuracy_0.5` to `accuracy_0.9`, which are matches / (matches + misses +
        extras) at that IoU, and `f1_0.5` to `f1_0.9`; all are 1 where there is no object at all.
        `splits` is the share of true objects that hold most of each of several predicted ones,
        and `merges` the share that lie mostly in a predicted one which holds most of another too.
    """
    return pooled(np.array([tallied(*pair) for pair in zip(truths, predicted, strict=True)]))


def pooled(tallies: np.ndarray) -> dict[str, float]:
    """The scores from what `tallied` gives for each image, along a first axis."""
    true, found, splits, merges, *matches = tallies[:, len(_MEANS) :].sum(0, float).tolist()
    means = dict(zip(_MEANS, tallies.mean(0, float).tolist(), strict=False))
    both, at = true + found, dict(zip(IOUS, matches, strict=True))
    means |= {f"accuracy_{iou}": n / (both - n) if both else 1.0 for iou, n in at.items()}
    means["splits"] = splits / max(true, 1)
    means |= {f"f1_{iou}": 2 * n / both if both else 1.0 for iou, n in at.items()}
    return means | {"merges": merges / max(true, 1)}


def tallied(truth: ArrayLike, predicted: ArrayLike) -> np.ndarray:
    """One image's six scores that are averaged, and then the counts that are added up."""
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
    means = error, split, merge, dice, abs(truth.max() - predicted.max()), jaccard
    return np.array([*means, *object_counts(truth, predicted)], float)


def object_counts(truth: np.ndarray, predicted: np.ndarray) -> list[int]:
    """True, predicted, split and merged objects, then the matches at each IoU; labels from 1."""
    true, found, shared = shared_pixels(truth, predicted)
    true_areas, found_areas = np.bincount(truth.ravel()), np.bincount(predicted.ravel())
    ious = shared / (true_areas[true] + found_areas[found] - shared)
    parts = np.bincount(true[2 * shared > found_areas[found]])
    joined = np.bincount(found[2 * shared > true_areas[true]])
    # Only two exact halves of one object can both reach an IoU of 0.5 with it.
    matches = [(ious >= iou).sum() for iou in IOUS]
    matches[0] -= sum((np.bincount(side[ious >= 0.5]) > 1).sum() for side in (true, found))
    present = (int(np.count_nonzero(areas[1:])) for areas in (true_areas, found_areas))
    return [*present, (parts > 1).sum(), joined[joined > 1].sum(), *matches]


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
