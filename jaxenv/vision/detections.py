"""A detector's boxes, and COCO's mean average precision over weighted photos."""

from __future__ import annotations

import contextlib
import io
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxenv.core.errors import InputError, import_extra
from jaxenv.core.types import Json, PyTree
from jaxenv.vision.scores import Score

__all__ = ["LABELED_MAP", "MAP", "Detections"]

CONFIDENT = 0.7


class Detections(NamedTuple):
    """The objects in a picture.

    Attributes:
        boxes: float (objects, 4): left, top, width and height, as shares of the picture. So they
            hold for a shrunk copy and for the original.
        classes: int (objects,).
        confidences: float (objects,), from 0 to 1.
        crowds: bool (objects,), for labels that mark a crowd; or None.
    """

    boxes: np.ndarray
    classes: np.ndarray
    confidences: np.ndarray
    crowds: np.ndarray | None = None

    def above(self, confidence: float) -> Detections:
        """Only those that are so sure."""
        kept = self.confidences >= confidence
        return Detections(self.boxes[kept], self.classes[kept], self.confidences[kept])


def overlaps(found: Detections, true: Detections) -> np.ndarray:
    """float (found, true): each pair's IoU, or 0 where their classes differ."""
    ours, theirs = found.boxes[:, None], true.boxes[None]
    ends = np.minimum(ours[..., :2] + ours[..., 2:], theirs[..., :2] + theirs[..., 2:])
    shared = np.maximum(ends - np.maximum(ours[..., :2], theirs[..., :2]), 0).prod(-1)
    iou = shared / np.maximum(ours[..., 2:].prod(-1) + theirs[..., 2:].prod(-1) - shared, 1e-12)
    return iou * (found.classes[:, None] == true.classes)


def objects_lost(found: Detections, original: Detections) -> float:
    """How many of the original's sure objects are gone; one that moves or fades counts in part.

    As in mAP, the objects of one class together count once.
    """
    true = original.above(CONFIDENT)
    kept = np.clip(2 * overlaps(found, true) - 1, 0, 1)
    kept *= np.minimum(found.confidences[:, None] / true.confidences, 1)
    alike = (true.classes[:, None] == true.classes).sum(1)
    return float(((1 - kept.max(0, initial=0)) / alike).sum())


def mean_average_precision(
    pairs: Sequence[tuple[Detections, Detections]], weights: np.ndarray
) -> np.ndarray:
    """COCO's AP at IoUs of 0.5 to 0.95, float (samples,). pycocotools matches the boxes.

    Args:
        pairs: for each photo, the `Detections` that were found and those that are true.
        weights: (samples, photos), how often each photo counts.
    """
    summed, classes = np.zeros(len(weights)), np.zeros(len(weights))
    for _, group in itertools.groupby(_matches(pairs), lambda match: match["category_id"]):
        matches = list(group)
        photos = np.array([match["image_id"] for match in matches])
        true = weights[:, photos] @ [(match["gtIgnore"] == 0).sum() for match in matches]
        scores, hits, ignored = (
            np.concatenate([match[key] for match in matches], -1)
            for key in ("dtScores", "dtMatches", "dtIgnore")
        )
        order = np.argsort(-scores, kind="stable")
        owners = photos.repeat([len(match["dtScores"]) for match in matches])[order]
        for hit, counts in zip(hits[:, order] > 0, ignored[:, order] == 0, strict=True):
            counted = weights[:, owners[counts]]
            summed += _average_precision(counted, hit[counts], true) / len(hits)
        classes += true > 0
    if not classes.any():
        raise InputError("the photos hold no objects to find")
    return summed / np.maximum(classes, 1)


def _average_precision(counted: np.ndarray, hit: np.ndarray, true: np.ndarray) -> np.ndarray:
    """The mean of the best precision at 101 recalls, for detections in falling confidence."""
    found, tried = counted[:, hit].cumsum(1), counted.cumsum(1)[:, hit]
    best = np.maximum.accumulate((found / np.maximum(tried, 1))[:, ::-1], axis=1)[:, ::-1]
    reached = np.searchsorted(np.linspace(0, 1, 101), found / np.maximum(true, 1)[:, None], "right")
    return (best * np.diff(reached, prepend=0)).sum(1) / 101


def _matches(pairs: Sequence[tuple[Detections, Detections]]) -> list[Json]:
    """pycocotools' record for each class and photo, by class."""
    coco, cocoeval = (import_extra(f"pycocotools.{name}", "build") for name in ("coco", "cocoeval"))
    classes = sorted({int(kind) for _, true in pairs for kind in true.classes})

    def indexed(photos: Sequence[Detections]) -> PyTree:
        objects = [(i, each, k) for i, each in enumerate(photos) for k in range(len(each.classes))]
        index = coco.COCO()
        index.dataset["images"] = [{"id": i} for i in range(len(photos))]
        index.dataset["categories"] = [{"id": kind} for kind in classes]
        index.dataset["annotations"] = [
            {"id": number, "image_id": i, "category_id": int(each.classes[k]), "area": 1}
            | {"bbox": each.boxes[k].tolist(), "score": float(each.confidences[k])}
            | {"iscrowd": int(each.crowds is not None and each.crowds[k])}
            for number, (i, each, k) in enumerate(objects, 1)
        ]
        index.createIndex()
        return index

    with contextlib.redirect_stdout(io.StringIO()):  # it prints each step
        found, true = map(indexed, zip(*pairs, strict=True))
        evaluation = cocoeval.COCOeval(true, found, "bbox")
        evaluation.params.areaRng = evaluation.params.areaRng[:1]
        evaluation.evaluate()
    return list(filter(None, evaluation.evalImgs))


MAP = Score("mAP", lambda a, b: (a, b.above(CONFIDENT)), False, total=mean_average_precision)
"""For `Detections`: against the original's, of a confidence of 0.7 or more."""
LABELED_MAP = Score("mAP on labels", lambda a, b: (a, b), False, True, mean_average_precision)
"""For `Detections`: against the photo's labeled boxes."""
