"""PyTorch models as task models: timm's, transformers' or a user's own. Needs the torch extra."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxenv.core.errors import InputError, check_choice, first_line, import_extra, not_installed
from jaxenv.core.types import Json, PyTree
from jaxenv.io.images import resize
from jaxenv.io.logs import quiet
from jaxenv.vision import torch_heads
from jaxenv.vision.model_files import locate, read_config
from jaxenv.vision.scores import Score

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import BaseImageProcessor

Kind = Literal["classifier", "detector", "segmenter", "features"]
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_AUTO_CLASSES: dict[str, Kind] = {
    "ForImageClassification": "classifier",
    "ForObjectDetection": "detector",
    "ForSemanticSegmentation": "segmenter",
}
_PROBES = 3
DETECTOR_SIDE = 576  # for one that takes any size


class TorchModel:
    """A `TaskModel` from a differentiable function, such as a PyTorch module in eval mode.

    Pictures are resized whole, without cropping.

    Args:
        forward: from normalized float32 (1, 3, height, width) to a batch of one output.
        kind: what that is. A "classifier" gives logits (1, classes), a "segmenter" logits
            (1, classes, h, w), and "features" any shape. A "detector" gives chances
            (1, objects, classes) and boxes (1, objects, 4), as center and size in shares.
        input_size: (height, width).
        name: what tables call it.
        mean: of each channel, for pixels from 0 to 1; by default ImageNet's.
        std: likewise.
        classes: their names, which labels need.
        device: where `forward` takes its input.
    """

    resizes = True

    def __init__(
        self,
        forward: Callable[[Tensor], PyTree],
        kind: Kind,
        input_size: Sequence[int],
        *,
        name: str = "model",
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        classes: Sequence[str] = (),
        device: str = "cpu",
    ) -> None:
        check_choice("kind of model", kind, torch_heads.HEADS)
        self._torch, self._forward = import_extra("torch", "torch"), forward
        self._head, self._device = torch_heads.HEADS[kind], device
        self._mean, self._std = (255 * np.array(values, np.float32) for values in (mean, std))
        self.name, self.kind, self.classes = name, kind, tuple(classes)
        self.input_size = int(input_size[0]), int(input_size[1])
        self.scores: Sequence[Score] = self._head.scores
        self.fingerprint: str | None = None  # of the weights, where they were loaded by name

    def __repr__(self) -> str:
        return f"TorchModel({self.name!r}, {self.kind})"

    def predict(self, picture: np.ndarray) -> object:
        """Logits (classes,), `Detections`, int (h, w) classes, or features."""
        with self._torch.no_grad():
            return self._head.output(self._forward(self._input(picture)))

    def sensitivity(self, picture: np.ndarray) -> np.ndarray:
        """float32 `input_size`, from the gradients of a few random sums of the outputs."""
        return self.predict_with_sensitivity(picture)[1]

    def predict_with_sensitivity(self, picture: np.ndarray) -> tuple[object, np.ndarray]:
        """`predict` and `sensitivity` at once."""
        pixels = self._input(picture).requires_grad_()
        random, squares = np.random.RandomState(0), []
        with self._torch.enable_grad():
            terms = self._head.terms(batch := self._forward(pixels))
            for _ in range(_PROBES):
                signs = terms.new_tensor(random.choice([-1, 1], tuple(terms.shape)))
                (gradients,) = self._torch.autograd.grad(terms, pixels, signs, retain_graph=True)
                squares.append(np.square(gradients[0].permute(1, 2, 0).cpu().numpy() / self._std))
        return self._head.output(batch), np.mean(squares, 0).sum(-1)

    def distortion(self, output: object, original: object) -> float:
        """How far one result of `predict` is from another."""
        return self._head.distortion(output, original)

    def _input(self, picture: np.ndarray) -> Tensor:
        pixels = (resize(picture, self.input_size) - self._mean) / self._std
        return self._torch.from_numpy(pixels)[None].permute(0, 3, 1, 2).to(self._device)


def from_timm(name: str, input_size: Sequence[int] | str | None) -> TorchModel:
    """A timm classifier; or its features, if it has no classes."""
    config, weights = read_config(name), locate(name, "model.safetensors")
    timm, stored = import_extra("timm", "torch"), import_extra("safetensors.torch", "torch")
    with loading(name):
        if not timm.is_model(config["architecture"]):  # other names make timm fetch and unpickle
            raise ValueError(f"timm has no architecture {config['architecture']!r}")
        folder = locate(name, "config.json").parent
        pooling = {key: config[key] for key in ("global_pool",) if key in config}
        pooling = {} if "global_pool" in (config.get("model_args") or {}) else pooling
        classes = {key: config[key] for key in ("num_classes",) if key in config}
        module = timm.create_model(f"local-dir:{folder}", pretrained=False, **pooling, **classes)
        module.load_state_dict(stored.load_file(weights))
        inputs = timm.data.resolve_model_data_config(module, use_test_size=input_size is None)
        size = inputs["input_size"][1:] if isinstance(input_size, str | None) else input_size
        kind: Kind = "classifier" if module.num_classes else "features"
        options = {"name": name, "mean": inputs["mean"], "std": inputs["std"]}
        return _ready(module, module, kind, size, options)


def from_transformers(name: str, input_size: Sequence[int] | str | None) -> TorchModel:
    """A classifier, a detector of DETR's kind, a semantic segmenter, or else a feature model."""
    config, transformers = read_config(name), import_extra("transformers", "torch")
    with loading(name):
        architecture = config["architectures"][0]
        task = next((task for task in _AUTO_CLASSES if task in architecture), "")
        if not task and not architecture.endswith("Model"):
            raise ValueError(f"{architecture} is not a classifier, detector or semantic segmenter")
        with quiet("transformers.modeling_utils"):  # its table of unused weights
            module, report = getattr(transformers, f"AutoModel{task}").from_pretrained(
                name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
            )
        if missing := [key for key in report["missing_keys"] if "pooler" not in key]:
            raise ValueError(f"its weights lack {min(missing)}")
        kind, labels = _AUTO_CLASSES.get(task, "features"), module.config.id2label

        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        size, order, options = _as_processed(processor, kind)

        def forward(pixels: Tensor) -> PyTree:
            output = module(pixels[:, order])
            if kind != "detector":
                return output.logits if task else output.last_hidden_state
            if output.logits.shape[-1] > len(labels):  # the last is "no object"
                return output.logits.softmax(-1)[..., :-1], output.pred_boxes
            return output.logits.sigmoid(), output.pred_boxes

        options |= {"name": name, "classes": [labels[i] for i in sorted(labels)] * bool(task)}
        asked = size if isinstance(input_size, str | None) else input_size
        return _ready(module, forward, kind, asked, options)


def _as_processed(
    processor: BaseImageProcessor, kind: Kind
) -> tuple[tuple[int, int], list[int], Json]:
    """What a model's own processor makes of a square: its size, channel order, mean and std.

    Gradients cannot pass through a processor, so it is run on plain colors and then imitated.
    """
    colors = 255 * np.eye(4, 3, -1, np.uint8)  # black, red, green and blue
    squares = [np.full((DETECTOR_SIDE, DETECTOR_SIDE, 3), color) for color in colors]
    batch = processor(images=squares, return_tensors="pt")["pixel_values"].float().numpy()
    height, width = batch.shape[2:]
    black, *lit = batch[:, :, min(height, width) // 4, min(height, width) // 4]
    gains = np.array(lit) - black  # by the picture's channel, then the model's
    places = np.abs(gains).argmax(1)
    std = 1 / gains[np.arange(3), places]
    takes_any = kind == "detector" and dict(getattr(processor, "size", None) or {}).get(
        "shortest_edge"
    )
    size = (min(height, DETECTOR_SIDE), min(width, DETECTOR_SIDE)) if takes_any else (height, width)
    return size, np.argsort(places).tolist(), {"mean": -black[places] * std, "std": std}


def _ready(
    module: PyTree, forward: Callable[[Tensor], PyTree], kind: Kind, size: PyTree, options: Json
) -> TorchModel:
    torch, digest = import_extra("torch", "torch"), hashlib.sha256()
    for tensor in module.float().state_dict().values():
        digest.update(tensor.numpy().tobytes())
    device = "cuda" if torch.cuda.is_available() else "cpu"
    module.eval().requires_grad_(False).to(device)
    model = TorchModel(forward, kind, size, device=device, **options)
    model.fingerprint = digest.hexdigest()[:16]
    model.predict(np.zeros((1, 1, 3), np.uint8))  # a size that it cannot read fails here
    return model


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn any library's failure into an error that names the model."""
    try:
        yield
    except InputError:
        raise
    except ImportError as error:  # transformers' message for a backbone runs over many lines
        wanted = re.search(r"requires the (\S+) library", str(error))
        raise not_installed(wanted[1] if wanted else error.name or name, "torch") from error
    except Exception as error:  # these libraries' errors share no base class
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)[:200]
        raise InputError(f"{name}: not a usable vision model: {cause}") from error
