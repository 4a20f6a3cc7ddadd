"""Labeled boxes, from YOLO's text files or COCO's JSON."""

from __future__ import annotations

import collections
import contextlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from agents.hevc.labels import read_text
from agents.hevc.matching import Parts, matched, parts_of, without_suffix
from jaxenv.core.errors import InputError, check_fields, first_line, import_extra, naming, remark
from jaxenv.core.types import Json
from jaxenv.io import images
from jaxenv.io.files import PathLike, find_files, reaching
from jaxenv.vision.detections import Detections

# COCO numbers its 80 classes up to 90, and so do detectors such as DETR. YOLO leaves no gaps.
_COCO_IDS = [i for i in range(91) if i not in (0, 12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_VOC_NAMES = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "tvmonitor": "tv",
}
_YAML = (".yaml", ".yml")
_LEVELS_UP = 2  # from labels/val to the data.yaml beside labels
_SLACK = 0.1  # labeling tools let a box reach a little beyond its photo


def read_boxes(
    path: PathLike, photos: Mapping[str, Path], classes: Sequence[str]
) -> dict[str, Detections]:
    """Each photo's boxes, in the numbering of a model whose classes have these names."""
    path = Path(path)
    if path.is_dir():
        return _yolo(path, _class_list(path), photos, classes)
    if path.suffix.lower() in _YAML:
        return _yolo(path.parent, _listed_in(path), photos, classes)
    with reaching(path):
        content = path.read_bytes()
    with naming(path):
        return _coco(content, photos, classes)


def _finder(classes: Sequence[str]) -> Callable[[str], int]:
    """From a class's name, in any of its usual spellings, to its index in the model."""

    def plain(name: str) -> str:
        letters = re.sub(r"[\s_-]", "", name.casefold())
        return _VOC_NAMES.get(letters, letters)

    known = collections.defaultdict(list)
    for index, name in enumerate(classes):
        known[plain(name)].append(index)

    def find(name: str) -> int:
        if len(found := known[plain(name)]) != 1:
            raise InputError(f"the model has {len(found) or 'no'} classes named {name.strip()!r}")
        return found[0]

    return find


def _yolo(
    folder: Path, listed: Json | None, photos: Mapping[str, Path], classes: Sequence[str]
) -> dict[str, Detections]:
    """As in YOLO, a photo without a file has no objects. Without names, classes are the model's."""

    def key(path: str) -> Parts:
        name, *folders = without_suffix(path)
        return (name, *(part for part in folders if part not in ("images", "labels")))

    files = [file for file in find_files(folder, (".txt",)) if not _is_class_list(file)]
    with naming(folder):
        found = matched([key(str(file.relative_to(folder))) for file in files], photos, key)
    if not any(found.values()):
        raise InputError(f"{folder} has no YOLO file for any photo, such as {min(photos)}")
    if listed and not listed["names"]:
        raise InputError(f"{folder}: its list of classes is empty")
    ids = _COCO_IDS if len(classes) == _COCO_IDS[-1] + 1 else range(len(classes))
    find, names = _finder(classes), listed["names"] if listed else dict.fromkeys(range(len(ids)))
    labels = {}
    for name, positions in found.items():
        if len(positions) > 1:
            raise InputError(f"{files[positions[0]]} and {files[positions[1]]} both claim {name}")
        rows = []
        for file in (files[i] for i in positions):
            for number, line in enumerate(read_text(file).splitlines(), 1):
                if line.strip():
                    with naming(f"{file}, line {number}"):
                        kind, box = _yolo_row(line, names, bool(listed and "kpt_shape" in listed))
                        rows.append([*box, find(str(names[kind])) if listed else ids[kind], 0])
        labels[name] = _detections(rows)
    return labels


def _yolo_row(line: str, kinds: Mapping[int, object], has_keypoints: bool) -> tuple[int, list]:
    """A class, and the left, top, width and height of a box or of a polygon's bounds."""
    with contextlib.suppress(ValueError):
        kind, *numbers = map(float, line.split())
        values = np.array(numbers[:4] if has_keypoints else numbers)
        if kind in kinds and (np.abs(values - 0.5) <= 0.5 + _SLACK).all():
            if len(values) == 4 and values.min() >= 0:
                return int(kind), [*(values[:2] - values[2:] / 2), *values[2:]]
            if len(values) > 4:
                return int(kind), _bounds(values)
    raise InputError(
        f"needs a class from 0 to {max(kinds)}, then a box's center and size or a polygon's "
        "points, as shares of the photo"
    )


def _bounds(points: np.ndarray) -> list[float]:
    points = points.reshape(-1, 2)
    return [*points.min(0), *np.ptp(points, axis=0)]


def _is_class_list(path: Path) -> bool:
    name = path.name.casefold()
    return name in ("classes.txt", "labels.txt", "notes.json") or name.endswith(
        (".names", ".labels", *_YAML)
    )


def _class_list(folder: Path) -> Json | None:
    """The nearest one, in the folder or above it."""
    for place in (folder, *folder.resolve().parents[:_LEVELS_UP]):
        with reaching(place):
            files = sorted(filter(_is_class_list, place.iterdir()))
        lists = {file: listed for file in files if (listed := _listed_in(file))}
        for file, listed in lists.items():
            if listed["names"] != lists[first := min(lists)]["names"]:
                raise InputError(f"{first} and {file} list different classes; remove one of them")
        if lists:
            return max(lists.values(), key=len)
    return None


def _listed_in(path: Path) -> Json | None:
    """A file's "names" by number, with its other settings; None if it lists no classes."""
    text, yaml = read_text(path), import_extra("yaml", "build")
    if path.suffix.lower() not in (".json", *_YAML):
        return {"names": dict(enumerate(map(str.strip, text.rstrip().splitlines())))}
    try:
        stored = json.loads(text) if path.suffix.lower() == ".json" else yaml.safe_load(text)
        if isinstance(stored, dict) and "categories" in stored:  # Label Studio's notes
            stored = {"names": {each["id"]: each["name"] for each in stored["categories"]}}
        if not isinstance(stored, dict) or not isinstance(
            names := stored.get("names"), dict | list
        ):
            return None
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return stored | {"names": {int(number): str(name).strip() for number, name in pairs}}
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: cannot read its classes: {first_line(error)}") from error


def _coco(
    content: bytes, photos: Mapping[str, Path], classes: Sequence[str]
) -> dict[str, Detections]:
    """Classes are matched by name."""
    try:
        stored = json.loads(content)
    except ValueError as error:
        raise InputError(f"neither a folder of YOLO files nor COCO's JSON: {error}") from error
    check_fields(stored, images=list, annotations=list, categories=list)
    listed = _by_id("images", stored["images"], "file_name")
    kinds, find = _by_id("categories", stored["categories"], "name"), _finder(classes)
    objects = collections.defaultdict(list)
    for box in stored["annotations"]:
        objects[_id_of(box, "image_id")].append(box)
    if strays := objects.keys() - listed.keys():
        message = f"it has boxes for {len(strays):,} images that it lacks, such as {min(strays)}"
        if len(strays) == len(objects):
            raise InputError(message)
        remark(message, "COCO's JSON")
    ids, labels = list(listed), {}
    for name, found in matched([parts_of(i["file_name"]) for i in listed.values()], photos).items():
        if len(found) != 1:
            raise InputError(f"it lists {name} {len(found)} times")
        with naming(name):
            sides, rows = _sides(listed[ids[found[0]]], photos[name]), []
            for box in objects[ids[found[0]]]:
                if (kind := _id_of(box, "category_id")) not in kinds:
                    raise InputError(f"a box is of category {kind}, which is not listed")
                is_crowd = box.get("iscrowd") in (1, "1")
                rows.append([*_coco_box(box, sides), find(kinds[kind]["name"]), is_crowd])
        labels[name] = _detections(rows)
    return labels


def _id_of(entry: Json, field: str) -> str:
    """Tools write the same id as 1, 1.0 or "1"."""
    check_fields(entry, **{field: int | float | str})
    return re.sub(r"^0*(\d+)(\.0*)?$", r"\1", str(entry[field]).strip())


def _by_id(what: str, entries: list[Json], name: str) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for entry in entries:
        with naming(f"one of its {what}"):
            number = _id_of(entry, "id")
            check_fields(entry, **{name: str})
        if (other := found.setdefault(number, entry)[name]) != entry[name]:
            raise InputError(f"two of its {what} have the id {number}: {other} and {entry[name]}")
    return found


def _sides(listed: Json, photo: Path) -> np.ndarray:
    """The width and height that boxes were drawn on, which must be in the photo's proportions."""
    sides = _numbers([listed.get("width"), listed.get("height")])
    if not (sides > 0).all():
        raise InputError("it needs a width and a height above 0")
    with contextlib.suppress(images.UnreadableImageError):
        height, width = images.upright_shape(photo)
        if abs(np.log(sides[0] / sides[1] * height / width)) > 0.05:
            raise InputError(
                f"it was labeled at {sides[0]:g}x{sides[1]:g}, but upright it is {width}x{height}"
            )
    return sides


def _coco_box(box: Json, sides: np.ndarray) -> np.ndarray:
    """Left, top, width and height, as shares of the photo."""
    edges, outline = _numbers(box.get("bbox") or []), box.get("segmentation")
    if not edges.size and isinstance(outline, list) and outline:
        points = np.concatenate([_numbers(part).ravel() for part in outline])
        edges = np.array(_bounds(points) if points.size and not points.size % 2 else [])
    if edges.shape != (4,) or not np.isfinite(edges).all() or edges[2:].min() < 0:
        raise InputError(f"a bbox must be four numbers, with no negative size: {box.get('bbox')}")
    shares = edges / np.tile(sides, 2)
    if shares[:2].min() < -_SLACK or (shares[:2] + shares[2:]).max() > 1 + _SLACK:
        raise InputError(f"the bbox {edges.tolist()} leaves the photo; give x, y, width and height")
    if edges.max() <= 1 and 0 < edges[2:].max() < 1:
        raise InputError(f"the bbox {edges.tolist()} is in shares of the photo, not in pixels")
    return shares


def _numbers(values: object) -> np.ndarray:
    try:
        return np.array(values, float)
    except (ValueError, TypeError):
        return np.full(1, np.nan)


def _detections(rows: list[list[float]]) -> Detections:
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4].astype(int), np.ones(len(rows)), table[:, 5] > 0)
