"""From a model's name to the model."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxenv.core import platform
from jaxenv.core.errors import InputError
from jaxenv.core.imports import instance
from jaxenv.core.types import PyTree
from jaxenv.io.files import PathLike, content_hash
from jaxenv.vision import classifier
from jaxenv.vision.classifier import Classifier, full_name, runs_in_jax
from jaxenv.vision.model_files import read_config
from jaxenv.vision.onnx_models import OnnxModel
from jaxenv.vision.scores import Score
from jaxenv.vision.task_model import USUAL_INPUT, TaskModel
from jaxenv.vision.torch_models import TorchModel, from_timm, from_transformers


class _Completed:
    """A model with defaults for what it lacks. Without a sensitivity it takes ResNet-18's."""

    def __init__(self, model: PyTree) -> None:
        self.model, self.predict, self.distortion = model, model.predict, model.distortion
        self.name: str = getattr(model, "name", type(model).__name__)
        self.input_size: tuple[int, int] = getattr(model, "input_size", USUAL_INPUT)
        self.scores = getattr(model, "scores", (Score("distortion", model.distortion),))
        self.classes, self.kind = getattr(model, "classes", ()), getattr(model, "kind", None)
        self.resizes: bool = getattr(model, "resizes", False)

    def sensitivity(self, picture: np.ndarray) -> np.ndarray:
        lender = self.model if hasattr(self.model, "sensitivity") else stand_in((*self.input_size,))
        return lender.sensitivity(picture)


@functools.cache
def stand_in(input_size: tuple[int, int]) -> Classifier:
    """ResNet-18, reading pictures of another model's size."""
    return Classifier(classifier.DEFAULT_MODEL, input_size)


def load_model(
    model: TaskModel | PathLike, input_size: Sequence[int] | str | None = None
) -> TaskModel:
    """A vision model. timm's plain ResNets run in JAX, and the others need the torch extra.

    Args:
        model: "resnet18", "resnet50", the hub name or folder of a timm or transformers model,
            an `.onnx` file, "module:Name" of your own, or a `TaskModel` itself.
        input_size: the (height, width) that a named model reads, or "trained" for timm's size in
            training. By default it is the config's, and 576x576 for a detector that takes any.
    """
    if isinstance(model, str | os.PathLike) and os.fspath(model).lower().endswith(".onnx"):
        return _Completed(OnnxModel(model, None if isinstance(input_size, str) else input_size))
    if isinstance(model, str | os.PathLike) and not is_code(model):
        platform.share_gpu()
        name = full_name(model)
        config = read_config(name)
        if runs_in_jax(config):
            return Classifier(name, input_size)
        return (from_timm if "pretrained_cfg" in config else from_transformers)(name, input_size)
    found = instance(model)
    if missing := [name for name in ("predict", "distortion") if name not in dir(found)]:
        raise InputError(f"{model} is not a TaskModel: it lacks {', '.join(missing)}")
    return found if isinstance(found, TaskModel) else _Completed(found)


def is_code(name: PathLike) -> bool:
    """Whether a model's name has the form "module:Name"."""
    return ":" in os.fspath(name) and not Path(name).is_dir()


def fingerprint_of(model: TaskModel) -> str:
    """What tells two models apart: a hash of the weights, or else of how it reads some noise."""
    if not (known := getattr(model, "fingerprint", None)):
        first, second = np.random.RandomState(0).randint(256, size=(2, 64, 64, 3), dtype=np.uint8)
        distortion = model.distortion(model.predict(first), model.predict(second))
        answers = f"{float(distortion):.4g} {np.mean(model.sensitivity(first)):.4g}"
        known = f"{model.name} {content_hash(answers.encode())}"
    return f"{known} at {model.input_size[1]}x{model.input_size[0]}"


def stored_name(model: TaskModel) -> str:
    """What a dataset notes of its model: the name to load it by, or else its class."""
    kind = type(model.model if isinstance(model, _Completed) else model)
    if kind in (Classifier, OnnxModel) or (isinstance(model, TorchModel) and model.fingerprint):
        return model.name
    return f"{kind.__module__}:{kind.__qualname__}"
