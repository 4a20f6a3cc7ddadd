"""From photos to a coding dataset, with real x265 and a real classifier. Needs the build extra."""

from jaxenv.coding.build.classifier import Classifier
from jaxenv.coding.build.folder import build_dataset
from jaxenv.coding.build.merge import merge_datasets, merge_files

__all__ = ["Classifier", "build_dataset", "merge_datasets", "merge_files"]
