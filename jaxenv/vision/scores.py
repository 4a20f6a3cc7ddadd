"""How a model's outputs on coded pictures are scored, over many photos."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from jaxenv.core.types import PyTree

__all__ = ["AGREEMENT", "FEATURE_DISTANCE", "KL", "MIOU", "TOP1", "Score"]


def weighted_mean(records: Sequence[float], weights: np.ndarray) -> np.ndarray:
    """float (samples,), from a number for each photo and weights (samples, photos)."""
    return weights @ np.asarray(records, float) / weights.sum(1)


@dataclass(frozen=True)
class Score:
    """One measure of how well a model reads coded pictures.

    Attributes:
        name: its heading in tables.
        record: from the model's output on a coded picture and on the original, to what is kept
            of that photo: a number, unless `total` is given.
        is_loss: lower is better and 0 is best, so that curves are compared in its logarithm.
            Otherwise higher is better.
        needs_labels: `record` gets the photo's label in place of the original's output.
        total: from the records, and how often each photo counts in some samples, float
            (samples, photos), to each sample's score.
    """

    name: str
    record: Callable[[PyTree, PyTree], PyTree]
    is_loss: bool = True
    needs_labels: bool = False
    total: Callable[[Sequence[PyTree], np.ndarray], np.ndarray] = weighted_mean


def _kl(logits: np.ndarray, original: np.ndarray) -> float:
    ours, theirs = (x - np.logaddexp.reduce(x) for x in np.array([logits, original], float))
    return float(np.exp(theirs) @ (theirs - ours))


def _feature_distance(features: np.ndarray, original: np.ndarray) -> float:
    return float(np.square(features - original).sum() / np.square(original).sum())


def _class_areas(classes: np.ndarray, original: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class's intersection and union, as shares of the picture."""
    count = max(classes.max(), original.max()) + 1
    shared, ours, theirs = (
        np.bincount(found.ravel(), minlength=count) / classes.size
        for found in (classes[classes == original], classes, original)
    )
    return shared, ours + theirs - shared


def _mean_iou(records: Sequence[tuple[np.ndarray, np.ndarray]], weights: np.ndarray) -> np.ndarray:
    count = max(len(union) for _, union in records)
    areas = np.array([np.pad(pair, ((0, 0), (0, count - len(pair[0])))) for pair in records])
    shared, union = weights @ areas[:, 0], weights @ areas[:, 1]
    return (shared / np.maximum(union, 1e-30)).sum(1) / (union > 0).sum(1)


KL = Score("kl", _kl)
"""For logits (classes,): the KL divergence from the original's chances."""
AGREEMENT = Score("agreement", lambda a, b: a.argmax() == b.argmax(), is_loss=False)
"""For logits: how often the class is the original's."""
TOP1 = Score("top1", lambda logits, label: logits.argmax() == label, False, needs_labels=True)
"""For logits: how often the class is the label."""
FEATURE_DISTANCE = Score("feature distance", _feature_distance)
"""For features of any shape: their squared change, over the original's square."""
MIOU = Score("mIoU", _class_areas, is_loss=False, total=_mean_iou)
"""For int (height, width) classes: the mean IoU with the original's, over those that occur."""
