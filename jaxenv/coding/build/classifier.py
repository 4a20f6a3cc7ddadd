"""A pretrained timm ResNet: its logits, its class activation maps, and where it is sensitive."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from jaxenv.coding.build import resnet
from jaxenv.core.errors import InputError, first_line, import_extra
from jaxenv.core.types import Json
from jaxenv.io.files import PathLike
from jaxenv.io.images import resize
from jaxenv.io.logs import quiet

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
_SHORT_NAMES = {"resnet18": DEFAULT_MODEL, "resnet50": "timm/resnet50.a1_in1k"}
_ARCHITECTURES = ("resnet18", "resnet34", "resnet50", "resnet101", "resnet152")
_TRAINING_ARGUMENTS = ("num_classes", "drop_rate", "drop_path_rate", "drop_block_rate")
_USUAL_ARGUMENTS = (("global_pool", "avg"), ("output_stride", 32), ("in_chans", 3))
_FILES = ("config.json", "model.safetensors")
_PROBED_STAGE = 3  # the task distortion compares the features that this many stages give
_PROBES = 6
_TEMPERATURE = 1.5  # so that the runners-up count even where the classifier is sure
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

    def __init__(
        self, model: PathLike = DEFAULT_MODEL, input_size: Sequence[int] | str | None = None
    ) -> None:
        self.name = str(model) if Path(model).is_dir() else _SHORT_NAMES.get(str(model), str(model))
        config_path, weights_path = (_locate(self.name, file) for file in _FILES)
        try:
            config = json.loads(config_path.read_text(encoding="utf-8-sig"))
            architecture, inputs = config["architecture"], config["pretrained_cfg"]
            if architecture not in _ARCHITECTURES:
                raise ValueError(f"{architecture} is not one of {', '.join(_ARCHITECTURES)}")
            _check_arguments(config)
            weights = resnet.convert(load_file(weights_path))
            weights |= {name: np.array(inputs[name], np.float32) for name in ("mean", "std")}
            tested = self.name not in _SHORT_NAMES.values() and inputs.get("test_input_size")
            own = (tested if tested and input_size is None else inputs["input_size"])[1:]
            height, width = own if input_size is None or isinstance(input_size, str) else input_size
            self.input_size = int(height), int(width)
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise InputError(f"{self.name}: not a usable timm ResNet: {cause}") from error
        self._weights = jax.device_put(weights)
        self.fingerprint = hashlib.sha256(weights_path.read_bytes()).hexdigest()[:16]

    def __repr__(self) -> str:
        return f"Classifier({self.name!r})"

    @property
    def num_classes(self) -> int:
        """The length of `logits`."""
        return len(self._weights["class_bias"])

    def logits(self, picture: np.ndarray) -> np.ndarray:
        """float32 (classes,) for a uint8 (height, width, 3) picture."""
        return np.asarray(_logits(self._weights, self._input(picture)))

    def read(self, picture: np.ndarray) -> Reading:
        """The class, map and features of an uncompressed uint8 (height, width, 3) picture."""
        return jax.device_get(_read(self._weights, self._input(picture)))

    def compare(self, picture: np.ndarray, reading: Reading) -> tuple[np.ndarray, np.ndarray]:
        """A coded picture's CAM (h, w) for the original's class, and its weighted error (H, W)."""
        return jax.device_get(_compare(self._weights, self._input(picture), reading))

    def _input(self, picture: np.ndarray) -> np.ndarray:
        return resize(picture, self.input_size)[None]


def _check_arguments(config: Json) -> None:
    """Most of timm's arguments change what the same weights compute."""
    given = {"global_pool": config.get("global_pool", "avg")} | (config.get("model_args") or {})
    for name, value in given.items():
        if name not in _TRAINING_ARGUMENTS and (name, value) not in _USUAL_ARGUMENTS:
            raise ValueError(f"its model_args set {name} to {value!r}, which only PyTorch runs")


def _probed(weights: resnet.Weights, pictures: jax.Array) -> jax.Array:
    images = (pictures.astype(jnp.float32) / 255 - weights["mean"]) / weights["std"]
    return resnet.stages(weights, resnet.stem(weights, images), stop=_PROBED_STAGE)


def _head(weights: resnet.Weights, features: jax.Array) -> tuple[jax.Array, jax.Array]:
    last = resnet.stages(weights, features, start=_PROBED_STAGE)
    return resnet.logits(weights, last)[0], last[0]


def _cam(weights: resnet.Weights, last: jax.Array, label: jax.Array) -> jax.Array:
    return jax.nn.relu((last * weights["classes"][:, label]).sum(-1))


@jax.jit
def _logits(weights: resnet.Weights, pictures: jax.Array) -> jax.Array:
    return _head(weights, _probed(weights, pictures))[0]


@jax.jit
def _read(weights: resnet.Weights, pictures: jax.Array) -> Reading:
    features = _probed(weights, pictures)
    logits, pull_back, last = jax.vjp(lambda f: _head(weights, f), features, has_aux=True)
    # These probes have the softmax's Fisher matrix as their covariance, so the mean squared
    # gradient estimates the curvature of the KL divergence at each position.
    chances = jax.nn.softmax(logits / _TEMPERATURE)
    signs = np.random.RandomState(0).choice(np.array([-1, 1], np.float32), (_PROBES, len(logits)))
    probes = signs * jnp.sqrt(chances)
    (gradients,) = jax.vmap(pull_back)(probes - chances * probes.sum(1, keepdims=True))
    curvature = (gradients**2).sum((1, -1)).mean(0) + 1e-30
    importance = (
        curvature / curvature.mean() * (curvature.sum() / _USUAL_CURVATURE) ** _CURVATURE_EXPONENT
    )
    label = logits.argmax().astype(jnp.int32)
    return Reading(label, _cam(weights, last, label), features[0], importance)


@jax.jit
def _compare(
    weights: resnet.Weights, pictures: jax.Array, reading: Reading
) -> tuple[jax.Array, jax.Array]:
    features = _probed(weights, pictures)
    error = ((features[0] - reading.features) ** 2).mean(-1) * reading.importance
    return _cam(weights, _head(weights, features)[1], reading.label), error


def _locate(model: str, file: str) -> Path:
    if Path(model).is_dir():
        if not (Path(model) / file).is_file():
            raise InputError(f"{model}: a model folder needs {' and '.join(_FILES)}")
        return Path(model) / file
    if model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise InputError(
            f"model {model!r} is not a folder, a hub name such as {DEFAULT_MODEL}, or one of "
            f"{', '.join(_SHORT_NAMES)}"
        )
    hub = import_extra("huggingface_hub", "build")
    if isinstance(cached := _try(hub.try_to_load_from_cache, model, file), str):
        return Path(cached)
    return Path(_try(hub.hf_hub_download, model, file))


def _try(fetch: Callable[[str, str], str], model: str, file: str) -> str:
    try:
        with quiet("huggingface_hub.utils._http", "huggingface_hub.file_download"):  # its retries
            return fetch(model, file)
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise InputError(
            f"cannot download {model} ({first_line(error)[:120]}); check the name and the "
            f"connection, or give a folder with its {' and '.join(_FILES)}"
        ) from error
