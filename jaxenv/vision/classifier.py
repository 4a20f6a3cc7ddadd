"""A pretrained timm ResNet: its logits, its class activation maps, and where it is sensitive."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxenv.core.errors import InputError, first_line
from jaxenv.core.types import Json, Weights
from jaxenv.io.files import PathLike
from jaxenv.io.images import resize
from jaxenv.vision import resnet
from jaxenv.vision.model_files import locate, timm_input_size
from jaxenv.vision.scores import AGREEMENT, KL, TOP1, Score

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
_SHORT_NAMES = {"resnet18": DEFAULT_MODEL, "resnet50": "timm/resnet50.a1_in1k"}
_ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_TRAINING_ARGUMENTS = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate")
_USUAL_ARGUMENTS = (("global_pool", "avg"), ("output_stride", 32), ("in_chans", 3))
_FILES = ("config.json", "model.safetensors")
_PROBED_STAGE = 3  # the task distortion compares the features that this many stages give
_PROBES, _PIXEL_PROBES = 6, 3
TEMPERATURE = 1.5  # so that the runners-up count even where the classifier is sure
# A picture near a decision boundary has more curvature. Counting all of it starves the confident
# pictures, whose class heavy compression still flips; this power of it saved the most bits.
_CURVATURE_EXPONENT = 0.3
_USUAL_CURVATURE = 0.07


class Reading(NamedTuple):
    """What the classifier makes of an uncompressed picture.

    Attributes:
        label: int32 (), its class.
        cam: float32 (h, w), that class's activation map, after ReLU.
        features: float32 (H, W, channels), from the probed stage.
        importance: float32 (H, W), near 1; how much an error in those features moves the output.
    """

    label: jax.Array
    cam: jax.Array
    features: jax.Array
    importance: jax.Array


class Classifier:
    """A timm ResNet, run in JAX. Pictures are resized whole, without cropping, to its input size.

    Args:
        model: "resnet18", "resnet50", a Hugging Face name such as "timm/resnet18.a1_in1k", or a
            folder that holds timm's `config.json` and `model.safetensors`.
        input_size: (height, width), or "trained" for the config's `input_size`. By default its
            `test_input_size`; but the two models with a short name read 224x224.
    """

    scores: Sequence[Score] = (KL, AGREEMENT, TOP1)
    resizes = True

    def __init__(
        self, model: PathLike = DEFAULT_MODEL, input_size: Sequence[int] | str | None = None
    ) -> None:
        self.name = full_name(model)
        config_path, weights_path = (locate(self.name, file) for file in _FILES)
        try:
            config = json.loads(config_path.read_text(encoding="utf-8-sig"))
            architecture, inputs = config["architecture"], config["pretrained_cfg"]
            if architecture not in _ARCHITECTURES:
                raise ValueError(f"{architecture} is not one of {', '.join(_ARCHITECTURES)}")
            _check_arguments(config)
            weights = resnet.convert(load_file(weights_path))
            weights |= {name: np.array(inputs[name], np.float32) for name in ("mean", "std")}
            is_stock = input_size is None and self.name in _SHORT_NAMES.values()
            height, width = timm_input_size(inputs, "trained" if is_stock else input_size)
            self.input_size = int(height), int(width)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{self.name}: not a usable timm ResNet: {cause}") from error
        self._weights = jax.device_put(weights)
        self.fingerprint = hashlib.sha256(weights_path.read_bytes()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Classifier({self.name!r})"

    def predict(self, picture: np.ndarray) -> np.ndarray:
        """float32 (classes,): the logits of a uint8 (height, width, 3) picture."""
        return np.asarray(_logits(self._weights, self._input(picture)))

    def sensitivity(self, picture: np.ndarray) -> np.ndarray:
        """float32 `input_size`: the KL divergence for each unit of squared error at each pixel."""
        return self.predict_with_sensitivity(picture)[1]

    def predict_with_sensitivity(self, picture: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`predict` and `sensitivity` at once."""
        return jax.device_get(_analyze(self._weights, self._input(picture)))

    def distortion(self, output: np.ndarray, original: np.ndarray) -> float:
        """The KL divergence between two results of `predict`."""
        return KL.record(output, original)

    def read(self, picture: np.ndarray) -> Reading:
        """The class, map and features of an uncompressed uint8 (height, width, 3) picture."""
        return jax.device_get(_read(self._weights, self._input(picture)))

    def examine(self, picture: np.ndarray, reading: Reading) -> tuple[np.ndarray, ...]:
        """A coded picture's CAM (h, w) for the original's class, weighted error (H, W), logits."""
        return jax.device_get(_compare(self._weights, self._input(picture), reading))

    def _input(self, picture: np.ndarray) -> np.ndarray:
        return resize(picture, self.input_size)[None]


def full_name(model: PathLike) -> str:
    """A folder or a hub name, for which a short name may stand."""
    name = os.fspath(model)
    return name if Path(name).is_dir() else _SHORT_NAMES.get(name, name)


def runs_in_jax(config: Json) -> bool:
    """Whether a model's `config.json` is that of a plain timm ResNet."""
    try:
        _check_arguments(config)
    except ValueError:
        return False
    return config.get("architecture") in _ARCHITECTURES


def _check_arguments(config: Json) -> None:
    """Most of timm's arguments change what the same weights compute."""
    given = {"global_pool": config.get("global_pool", "avg")} | (config.get("model_args") or {})
    for name, value in given.items():
        if name not in _TRAINING_ARGUMENTS and (name, value) not in _USUAL_ARGUMENTS:
            raise ValueError(f"its model_args set {name} to {value!r}, which only PyTorch runs")


def _probed(weights: Weights, pictures: jax.Array) -> jax.Array:
    images = (pictures.astype(jnp.float32) / 255 - weights["mean"]) / weights["std"]
    return resnet.stages(weights, resnet.stem(weights, images), stop=_PROBED_STAGE)


def _head(weights: Weights, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    last = resnet.stages(weights, features, start=_PROBED_STAGE)
    return resnet.logits(weights, last)[0], last[0]


def _cam(weights: Weights, last: jax.Array, label: jax.Array) -> jax.Array:
    return jax.nn.relu((last * weights["classes"][:, label]).sum(-1))


@jax.jit
def _logits(weights: Weights, pictures: jax.Array) -> jax.Array:
    return _head(weights, _probed(weights, pictures))[0]


def _fisher_probes(logits: jax.Array, count: int) -> jax.Array:
    """(count, classes), with the softmax's Fisher matrix as their covariance.

    So the mean square of their gradients estimates the curvature of the KL divergence.
    """
    chances = jax.nn.softmax(logits / TEMPERATURE)
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (count, len(logits)))
    probes = signs * jnp.sqrt(chances)
    return probes - chances * probes.sum(1, keepdims=True)


@jax.jit
def _analyze(weights: Weights, pictures: jax.Array) -> tuple[jax.Array, jax.Array]:
    logits, pull_back = jax.vjp(lambda x: _logits(weights, x), pictures.astype(jnp.float32))
    (gradients,) = jax.vmap(pull_back)(_fisher_probes(logits, _PIXEL_PROBES))
    return logits, (gradients**2).sum((1, -1)).mean(0) / 2


@jax.jit
def _read(weights: Weights, pictures: jax.Array) -> Reading:
    features = _probed(weights, pictures)
    logits, pull_back, last = jax.vjp(lambda f: _head(weights, f), features, has_aux=True)
    (gradients,) = jax.vmap(pull_back)(_fisher_probes(logits, _PROBES))
    curvature = (gradients**2).sum((1, -1)).mean(0) + 1e-30
    importance = (
        curvature / curvature.mean() * (curvature.sum() / _USUAL_CURVATURE) ** _CURVATURE_EXPONENT
    )
    label = logits.argmax().astype(jnp.int32)
    return Reading(label, _cam(weights, last, label), features[0], importance)


@jax.jit
def _compare(weights: Weights, pictures: jax.Array, reading: Reading) -> tuple[jax.Array, ...]:
    features = _probed(weights, pictures)
    error = ((features[0] - reading.features) ** 2).mean(-1) * reading.importance
    logits, last = _head(weights, features)
    return _cam(weights, last, reading.label), error, logits
