"""Ways to choose QPs that learn nothing."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from jaxenv.coding.build.survey import Survey

_COARSEST, _FINEST = 47, 26  # the base QP at levels 0 and 1
_USUAL_SENSITIVITY, _USUAL_DISTORTION, _USUAL_BPP = 7e-4, 1.0, 0.2
_LARGEST_SHIFT = 9


@dataclass(frozen=True, kw_only=True)
class Rule:
    """QP = base - slope * log2(what a block's error costs), for `Encoder(rule=...)`.

    The defaults were tuned for ResNet-18 and DETR, on photos that no published figure uses.

    Attributes:
        slope: QPs for each doubling, between the blocks of a picture.
        picture_slope: the same between pictures; by default 1.8, and 3 for a detector.
        trial: price errors by one trial encode: its real distortion for each bit. Otherwise only
            the model's gradients count.
    """

    slope: float = 2.8
    picture_slope: float | None = None
    trial: bool = True

    def planner(
        self, survey: Survey, shape: tuple[int, int], block: int
    ) -> Callable[[float], np.ndarray]:
        """Float QPs (rows, columns) for the survey's view, by level from 0 to 1."""
        costs = survey.pooled(survey.weights(), shape, block)
        whole = survey.sensitivity.mean() / _USUAL_SENSITIVITY
        if self.trial:
            bpp, error, distortion, *_ = survey.trial()
            damage = survey.damage(error) + 1e-6
            shares = survey.pooled(
                np.stack([damage / damage.mean(), bpp / bpp.mean()]), shape, block
            )
            costs = shares[0] / shares[1]
            whole = (distortion / _USUAL_DISTORTION + 0.2) / (bpp.mean() / _USUAL_BPP)
        slope = self.picture_slope
        slope = (3.0 if survey.is_detector else 1.8) if slope is None else slope
        shift = np.clip(slope * np.log2(whole), -_LARGEST_SHIFT, _LARGEST_SHIFT)
        offsets = self.slope * np.log2(costs + 0.02) + shift
        return lambda level: _COARSEST + level * (_FINEST - _COARSEST) - offsets
