"""Labeled boxes, from YOLO's text files or COCO's JSON."""

from __future__ import annotations

import collections
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from agents.hevc.labels import ByPath
from jaxenv.coding.build.detections import Detections
from jaxenv.core.errors import InputError, first_line, naming
from jaxenv.core.types import Json
from jaxenv.io.files import PathLike, reaching

# COCO numbers its 80 classes up to 90, and so do detectors such as DETR. YOLO leaves no gaps.
_COCO_IDS = [i for i in range(91) if i not in (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def read_boxes(
    path: PathLike, photos: Mapping[str, Path], classes: Sequence[str]
) -> dict[str, Detections]:
    """Each photo's boxes, in the numbering of a model whose classes have these names."""
    if Path(path).is_dir():
        return _yolo(Path(path), photos, classes)
    with naming(path):
        return _coco(_text(Path(path)), photos, classes)


def _yolo(
    folder: Path, photos: Mapping[str, Path], classes: Sequence[str]
) -> dict[str, Detections]:
    """As in YOLO, a photo without a file has no objects."""
    files = {name: folder / Path(name).with_suffix(".txt") for name in photos}
    if not any(file.is_file() for file in files.values()):
        raise InputError(f"{folder} has no YOLO file for any photo, such as {min(files.values())}")
    ids = _COCO_IDS if len(classes) == _COCO_IDS[-1] + 1 else range(len(classes))
    labels = {}
    for name, file in files.items():
        rows = []
        for number, line in enumerate(_text(file).splitlines() if file.is_file() else [], 1):
            if not line.strip():
                continue
            try:
                kind, x, y, width, height = map(float, line.split())
                if kind not in range(len(ids)) or not all(
                    0 <= v < 1.1 for v in (x, y, width, height)
                ):
                    raise ValueError
            except ValueError as error:
                raise InputError(
                    f"{file}, line {number}: needs a class from 0 to {len(ids) - 1}, then a box's "
                    "center and size as shares of the photo"
                ) from error
            rows.append([x - width / 2, y - height / 2, width, height, ids[int(kind)], 0])
        labels[name] = _detections(rows)
    return labels


def _coco(text: str, photos: Mapping[str, Path], classes: Sequence[str]) -> dict[str, Detections]:
    """Classes are matched by name."""
    try:
        stored = json.loads(text)
    except ValueError as error:
        raise InputError(f"neither a folder of YOLO files nor COCO's JSON: {error}") from error
    known = {name.casefold(): index for index, name in enumerate(classes)}
    names = {category["id"]: str(category["name"]).strip() for category in stored["categories"]}
    objects, listed = collections.defaultdict(list), ByPath[Json]()
    for box in stored["annotations"]:
        objects[box["image_id"]].append(box)
    for image in stored["images"]:
        listed.add(image["file_name"], image)
    labels = {}
    for name, photo in photos.items():
        found = listed.nearest(photo)
        if len(found) != 1:
            raise InputError(f"it lists {name} {len(found)} times")
        sides, rows = np.array([found[0]["width"], found[0]["height"]] * 2, float), []
        for box in objects[found[0]["id"]]:
            if (kind := names[box["category_id"]]).casefold() not in known:
                raise InputError(f"the model has no class named {kind!r}")
            edges = np.array(box["bbox"], float)
            if edges.shape != (4,) or not np.isfinite(edges).all() or not sides.min() > 0:
                raise InputError(f"{name} needs a size above 0, and four numbers in each bbox")
            rows.append([*edges / sides, known[kind.casefold()], box.get("iscrowd", 0)])
        labels[name] = _detections(rows)
    return labels


def _detections(rows: list[list[float]]) -> Detections:
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4].astype(int), np.ones(len(rows)), table[:, 5] > 0)


def _text(path: Path) -> str:
    try:
        with reaching(path):
            return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text ({first_line(error)})") from error
