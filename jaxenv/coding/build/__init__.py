"""From photos to a coding dataset, with real x265 and a real model. Needs the build extra."""

from jaxenv.coding.build.folder import build_dataset
from jaxenv.coding.build.merge import merge_datasets, merge_files
from jaxenv.vision.classifier import Classifier
from jaxenv.vision.detections import LABELED_MAP, MAP, Detections
from jaxenv.vision.loading import load_model
from jaxenv.vision.onnx_models import OnnxModel
from jaxenv.vision.scores import AGREEMENT, FEATURE_DISTANCE, KL, MIOU, TOP1, Score
from jaxenv.vision.task_model import TaskModel
from jaxenv.vision.torch_models import TorchModel

__all__ = [
    "AGREEMENT",
    "FEATURE_DISTANCE",
    "KL",
    "LABELED_MAP",
    "MAP",
    "MIOU",
    "TOP1",
    "Classifier",
    "Detections",
    "OnnxModel",
    "Score",
    "TaskModel",
    "TorchModel",
    "build_dataset",
    "load_model",
    "merge_datasets",
    "merge_files",
]
