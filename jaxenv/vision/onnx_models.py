"""An ONNX file as a task model. Needs the onnx extra."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, check_choice, import_extra, remark
from jaxenv.core.types import Json, PyTree
from jaxenv.io.files import PathLike
from jaxenv.io.images import resize
from jaxenv.vision.task_model import USUAL_INPUT
from jaxenv.vision.torch_heads import HEADS
from jaxenv.vision.torch_models import DETECTOR_SIDE, IMAGENET_MEAN, IMAGENET_STD, Kind, loading

with epy.lazy_imports():
    from scipy import special

_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16, "tensor(uint8)": np.uint8}


class OnnxModel:
    """A model with one input, a batch of RGB pictures, whose channels come first or last.

    Pictures are resized whole, without cropping. It has no gradients, so `load_model` lends it
    ResNet-18's.

    Args:
        path: the `.onnx` file.
        input_size: (height, width), if the file leaves it open. By default 224x224, or 576x576
            for a detector.
        kind: as for `TorchModel`. By default a detector has outputs `logits` and `pred_boxes`, a
            classifier's first output is (1, classes), and anything else is features. So is an
            output whose name has "embed", "feature" or "pool" in it.
        mean: of each channel, for pixels from 0 to 1. By default that of a
            `preprocessor_config.json` beside the file, or else ImageNet's. uint8 pixels go in raw.
        std: likewise.
    """

    resizes = True

    def __init__(
        self,
        path: PathLike,
        input_size: Sequence[int] | None = None,
        *,
        kind: Kind | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
    ) -> None:
        self.name, runtime = os.fspath(path), import_extra("onnxruntime", "onnx")
        if not Path(path).is_file():
            raise InputError(f"{path}: no such file")
        with loading(self.name):
            self._session = runtime.InferenceSession(self.name, providers=["CPUExecutionProvider"])
            self._input, *others = self._session.get_inputs()
            shape = self._input.shape
            if others or len(shape) != 4 or 3 not in shape[1::2] or self._input.type not in _DTYPES:
                raise ValueError("it must have one input, a batch of RGB pictures")
            self._names = [each.name for each in self._session.get_outputs()]
            self.kind, self._is_planar = kind or self._kind(), shape[1] == 3
            check_choice("kind of model", self.kind, HEADS)
            own = shape[2:] if self._is_planar else shape[1:3]
            usual = (DETECTOR_SIDE,) * 2 if self.kind == "detector" else USUAL_INPUT
            size = own if all(isinstance(side, int) for side in own) else input_size or usual
            self.input_size, self.scores = (int(size[0]), int(size[1])), HEADS[self.kind].scores
            beside = Path(path).with_name("preprocessor_config.json")
            stated: Json = json.loads(beside.read_bytes()) if beside.exists() else {}
            self._mean = np.array(mean or stated.get("image_mean", IMAGENET_MEAN))
            self._std = np.array(std or stated.get("image_std", IMAGENET_STD))
            self.predict(np.zeros((1, 1, 3), np.uint8))  # a size that it cannot read fails here
        if not (mean or "image_mean" in stated or self._input.type == "tensor(uint8)"):
            remark(f"{path} is taken to read pixels that ImageNet's mean and deviation normalize")

    def __repr__(self) -> str:
        return f"OnnxModel({self.name!r}, {self.kind})"

    def predict(self, picture: np.ndarray) -> object:
        """As `TorchModel.predict`, for a uint8 (height, width, 3) picture."""
        pixels, dtype = resize(picture, self.input_size)[None], _DTYPES[self._input.type]
        pixels = pixels if dtype is np.uint8 else (pixels / 255 - self._mean) / self._std
        pixels = pixels.transpose(0, 3, 1, 2) if self._is_planar else pixels
        outputs = self._session.run(None, {self._input.name: pixels.astype(dtype)})
        batch: PyTree = outputs[0].astype(np.float32)
        if self.kind == "detector":
            logits, boxes = (outputs[self._names.index(name)] for name in ("logits", "pred_boxes"))
            batch = special.softmax(logits, -1)[..., :-1], boxes  # the last is "no object"
        elif self.kind == "classifier" and batch.min() >= 0 and abs(batch.sum() - 1) < 1e-2:
            batch = np.log(batch + 1e-30)  # it ends in a softmax
        return HEADS[self.kind].output(batch)

    def distortion(self, output: object, original: object) -> float:
        """How far one result of `predict` is from another."""
        return HEADS[self.kind].distortion(output, original)

    def _kind(self) -> Kind:
        if "pred_boxes" in self._names:
            return "detector"
        first = self._session.get_outputs()[0]
        is_features = len(first.shape) != 2 or re.search("embed|feature|pool", first.name.lower())
        return "features" if is_features else "classifier"
