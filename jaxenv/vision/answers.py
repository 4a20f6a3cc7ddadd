"""Whether a model gives the original's answer on a coded picture, by a margin.

The margins are there so that other hardware, or bfloat16, gives that answer too.
"""

from __future__ import annotations

import numpy as np
from etils import epy

from jaxenv.core.types import PyTree
from jaxenv.vision.detections import CONFIDENT, Detections, objects_lost, overlaps
from jaxenv.vision.scores import AGREEMENT, FEATURE_DISTANCE
from jaxenv.vision.task_model import TaskModel

with epy.lazy_imports():
    from scipy import optimize

DEFAULT_DISTANCE = 0.1
_LEAD = 0.3  # in logits
_LEAST_IOU, _DOUBT = 0.55, 0.02  # for the usual IoU of 0.5; around the least confidence
_ROOM = 0.95  # of the distance


def shortfall(
    model: TaskModel, output: PyTree, original: PyTree, distance: float | None = None
) -> float:
    """How far the output is from the original's answer. At 0 or less, the answer is kept.

    An answer is the top class, the confident detections, or else any output within `distance`.
    That is the feature distance for a feature model, and any other model's own distortion.
    """
    if isinstance(original, Detections):
        return 0 if _same_objects(output, original) else 1 + objects_lost(output, original)
    if AGREEMENT in model.scores:
        logits, top = np.ravel(output), np.argmax(original)
        return float(np.delete(logits, top).max(initial=-np.inf) + _LEAD - logits[top])
    measure = FEATURE_DISTANCE.record if FEATURE_DISTANCE in model.scores else model.distortion
    return float(measure(output, original)) - _ROOM * (distance or DEFAULT_DISTANCE)


def _same_objects(found: Detections, original: Detections) -> bool:
    """Each confident object has a match of its own, and no other comes near to being confident."""
    true, sure = original.above(CONFIDENT), found.above(CONFIDENT + _DOUBT)
    if not len(true.classes) == len(sure.classes) == len(found.above(CONFIDENT - _DOUBT).classes):
        return False
    fits = overlaps(sure, true) >= _LEAST_IOU
    return bool(fits[optimize.linear_sum_assignment(fits, maximize=True)].all())
