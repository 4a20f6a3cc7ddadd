"""What each kind of PyTorch model puts out, and what counts as damage to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxenv.core.types import PyTree
from jaxenv.vision import scores
from jaxenv.vision.classifier import TEMPERATURE
from jaxenv.vision.detections import LABELED_MAP, MAP, Detections, objects_lost

if TYPE_CHECKING:
    from torch import Tensor

_MOST_DETECTIONS = 100
_LEAST_CONFIDENCE = 0.05
_BOX_TOLERANCE = 0.1  # an edge that moves by this share of its box loses about half of the AP
_CONFIDENCE_TOLERANCE = 3.0  # in logits
# These put the distortion near 1 where a classifier's KL divergence is.
_PER_PIXEL_LOST, _PER_FEATURE_LOST = 8.0, 3.0


class Head(NamedTuple):
    """One kind of model.

    Attributes:
        output: from the batch of one to what `predict` returns.
        terms: from the same to numbers whose squared changes add up to about the distortion.
        distortion: between two outputs.
        scores: of outputs.
    """

    output: Callable[[PyTree], PyTree]
    terms: Callable[[PyTree], Tensor]
    distortion: Callable[[PyTree, PyTree], float]
    scores: Sequence[scores.Score]


def _array(batch: Tensor | np.ndarray) -> np.ndarray:
    return batch[0] if isinstance(batch, np.ndarray) else batch[0].detach().float().cpu().numpy()


def _class_terms(logits: Tensor) -> Tensor:
    """Whitened by the softmax's Fisher matrix, at each position."""
    chances = (logits.detach() / TEMPERATURE).softmax(1)
    centered = logits - (chances * logits).sum(1, keepdim=True)
    return centered * (chances / 2 / logits[0, 0].numel()).sqrt()


def _detections(batch: tuple[Tensor, Tensor]) -> Detections:
    chances, boxes = map(_array, batch)
    corners = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, 2:]])
    best = np.argsort(-chances.max(1), kind="stable")[:_MOST_DETECTIONS]
    found = Detections(corners[best], chances.argmax(1)[best], chances.max(1)[best])
    return found.above(_LEAST_CONFIDENCE)


def _detection_terms(batch: tuple[Tensor, Tensor]) -> Tensor:
    """Each object's box, in shares of its own size, and its confidence. Sure ones count most."""
    confidence, boxes = batch[0][0].amax(1, keepdim=True), batch[1][0]
    moves = boxes / boxes.detach()[:, 2:].clamp(min=0.01).repeat(1, 2) / _BOX_TOLERANCE
    terms = moves.new_zeros(len(moves), 5)
    terms[:, :4], terms[:, 4:] = moves, confidence.logit(1e-6) / _CONFIDENCE_TOLERANCE
    sure, classes = confidence.detach() ** 4, batch[0][0].argmax(1)
    alike = (classes[:, None] == classes).to(sure.dtype) @ sure
    return terms * (sure / alike.clamp(min=1)).sqrt()


HEADS = {
    "classifier": Head(
        _array, _class_terms, scores.KL.record, (scores.KL, scores.AGREEMENT, scores.TOP1)
    ),
    "detector": Head(_detections, _detection_terms, objects_lost, (MAP, LABELED_MAP)),
    "segmenter": Head(
        lambda logits: _array(logits).argmax(0),
        _class_terms,
        lambda classes, original: _PER_PIXEL_LOST * float(np.mean(classes != original)),
        (scores.MIOU,),
    ),
    "features": Head(
        _array,
        lambda features: features * _PER_FEATURE_LOST**0.5 / features.detach().norm(),
        lambda a, b: _PER_FEATURE_LOST * scores.FEATURE_DISTANCE.record(a, b),
        (scores.FEATURE_DISTANCE,),
    ),
}
