"""Remake the shipped coding policy, from tables of a classifier and of a detector.

Usage: python examples/make_coding_policy.py CID22_TRAIN WORK_FOLDER

The classifier's tables are those of `Coding-v0`, and the training is that task's default.
It needs the torch extra. The run is left in WORK_FOLDER/run, and a second call goes on from there.
"""

import dataclasses
import itertools
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from agents.all_actions import AllActions
from agents.training import fit
from agents.training.progress import progress_bar
from jaxenv import coding
from jaxenv.coding.build import TaskModel, build_dataset, load_model
from jaxenv.coding.dataset import concatenate
from jaxenv.io import images
from jaxenv.vision.detections import CONFIDENT

CLASSIFIER, DETECTOR = "resnet18", "facebook/detr-resnet-50"
EMPTY_KEPT = 8  # of so many pictures in which the detector finds nothing, one is kept


def tables(photos: Path, model: TaskModel, views: int | None, file: Path) -> coding.Dataset:
    """Build a dataset, unless it is there."""
    if not file.exists():
        with progress_bar(model.name) as report:
            cache = file.with_suffix(".parts")
            build_dataset(photos, model=model, views=views, cache=cache, progress=report).save(file)
    return coding.load(file)


def with_objects(photos: Path, detector: TaskModel, folder: Path) -> Path:
    """Copy the pictures that a detector can learn from."""
    folder.mkdir(parents=True, exist_ok=True)
    for i, (name, path) in enumerate(images.find_images([photos]).items()):
        if (
            not i % EMPTY_KEPT
            or detector.predict(images.read_rgb(path)).above(CONFIDENT).boxes.size
        ):
            shutil.copy(path, folder / name)
    return folder


def corners(dataset: coding.Dataset, grid: tuple[int, int]) -> Iterator[coding.Dataset]:
    """Each picture's four corners on a smaller grid. A block's cues and costs are its own."""
    blocks = np.arange(np.prod(dataset.grid)).reshape(dataset.grid)
    for rows, columns in itertools.product(*((slice(n), slice(-n, None)) for n in grid)):
        kept = blocks[rows, columns].ravel()
        yield dataclasses.replace(
            dataset,
            pixels=dataset.pixels[:, kept],
            bpp=dataset.bpp[..., kept],
            distortions={"calibrated": dataset.distortions["calibrated"][..., kept]},
            grid=grid,
            sensitivity=None,
            cues=dataset.cues[:, kept],
        )


def main(photos: Path, work: Path) -> None:
    """Build both datasets, join them on the classifier's grid, and train with the defaults."""
    work.mkdir(parents=True, exist_ok=True)
    classes = tables(photos, load_model(CLASSIFIER), None, work / "classifier.safetensors")
    detector = load_model(DETECTOR)
    chosen, file = work / "with_objects", work / "detector.safetensors"
    boxes = tables(
        chosen if file.exists() else with_objects(photos, detector, chosen), detector, 1, file
    )
    parts = [next(corners(classes, classes.grid)), *corners(boxes, classes.grid)]
    both = concatenate(sum(map(len, parts)), parts, classes.provenance)
    print(fit(AllActions(coding), coding.Params(both), folder=work / "run"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
