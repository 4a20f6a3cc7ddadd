"""What building, encoding and comparing need of the model that will read the pictures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import numpy as np

from jaxenv.core.errors import InputError
from jaxenv.core.types import PyTree
from jaxenv.io.images import resize
from jaxenv.vision.scores import Score

USUAL_INPUT = (224, 224)


@runtime_checkable
class TaskModel(Protocol):
    """A vision model. Its methods take uint8 (height, width, 3) of any size, from any thread.

    One of your own needs only `predict` and `distortion`; `load_model` fills in the rest.

    Attributes:
        name: what tables call it.
        input_size: the (height, width) that it reads. Only the area counts.
        scores: how `compare` judges its outputs; the first is the one to tune by.
    """

    name: str
    input_size: tuple[int, int]
    scores: Sequence[Score]

    def predict(self, picture: np.ndarray) -> PyTree:
        """Its output, in any form that `distortion` and the scores take."""

    def sensitivity(self, picture: np.ndarray) -> np.ndarray:
        """float (h, w), of any size, spanning the picture: how much an error there matters.

        Ideally it is the distortion for each unit of squared error. The agent reads only its shape.
        """

    def distortion(self, output: PyTree, original: PyTree) -> float:
        """How far a coded picture's output is from the original's: 0 or more, 1 if half is lost."""


def analyzed(model: TaskModel, picture: np.ndarray) -> tuple[object, np.ndarray]:
    """A picture's output and its sensitivity. Our own models get both from one pass."""
    if "predict_with_sensitivity" in vars(type(model)):  # a subclass may have changed either
        return model.predict_with_sensitivity(picture)  # type: ignore[attr-defined]
    return model.predict(picture), model.sensitivity(picture)


def distortion_of(model: TaskModel, output: object, original: object) -> float:
    """The model's distortion, checked."""
    if not np.isfinite(distortion := float(model.distortion(output, original))):
        raise InputError(f"{model.name} gave a distortion of {distortion}")
    return max(distortion, 0)


class MaskModel:
    """Stands in for a model where a uint8 (height, width) mask says what matters."""

    name, input_size = "masks", USUAL_INPUT
    scores: Sequence[Score] = ()
    _HALF_LOST = 150  # the squared error at which a classifier's KL divergence is about 1
    _OUTSIDE = 0.01

    def __init__(self, mask: np.ndarray) -> None:
        weights = (resize(mask, USUAL_INPUT, "bilinear") / 255) ** 2 + self._OUTSIDE
        self._weights = weights / weights.sum() / self._HALF_LOST

    def predict(self, picture: np.ndarray) -> np.ndarray:
        """The picture as a model would see it."""
        return resize(picture, USUAL_INPUT).astype(np.float32)

    def sensitivity(self, picture: np.ndarray) -> np.ndarray:
        """The mask's square."""
        return self._weights

    def distortion(self, output: np.ndarray, original: np.ndarray) -> float:
        """The squared error, weighted by it."""
        return float((self._weights * np.square(output - original).mean(-1)).sum())


Guide = TaskModel | np.ndarray
"""A model, or a uint8 (height, width) mask in its place."""


def as_model(guide: Guide) -> TaskModel:
    """The model that a guide is, or stands for."""
    return MaskModel(guide) if isinstance(guide, np.ndarray) else guide
