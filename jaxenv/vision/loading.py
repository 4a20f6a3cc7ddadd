"""From a model's name to the model."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxenv.core import platform
from jaxenv.core.errors import InputError
from jaxenv.core.imports import instance
from jaxenv.io.files import PathLike, content_hash
from jaxenv.vision.classifier import Classifier, full_name, runs_in_jax
from jaxenv.vision.model_files import read_config
from jaxenv.vision.task_model import TaskModel
from jaxenv.vision.torch_models import TorchModel, from_timm, from_transformers

_MEMBERS = ("name", "input_size", "scores", "predict", "sensitivity", "distortion")


def load_model(
    model: TaskModel | PathLike, input_size: Sequence[int] | str | None = None
) -> TaskModel:
    """A vision model. timm's plain ResNets run in JAX, and the others need the torch extra.

    Args:
        model: "resnet18", "resnet50", the hub name or folder of a timm or transformers model,
            "module:Name" of your own, or a `TaskModel` itself.
        input_size: the (height, width) that a named model reads, or "trained" for timm's size in
            training. By default it is the config's, and 576x576 for a detector that takes any.
    """
    if isinstance(model, str | os.PathLike) and not is_code(model):
        platform.share_gpu()
        name = full_name(model)
        config = read_config(name)
        if runs_in_jax(config):
            return Classifier(name, input_size)
        return (from_timm if "pretrained_cfg" in config else from_transformers)(name, input_size)
    found = instance(model)
    if not isinstance(found, TaskModel):
        missing = ", ".join(name for name in _MEMBERS if name not in dir(found))
        raise InputError(f"{model} is not a TaskModel: it lacks {missing}")
    return found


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
    if type(model) is Classifier or (isinstance(model, TorchModel) and model.fingerprint):
        return model.name
    return f"{type(model).__module__}:{type(model).__qualname__}"
