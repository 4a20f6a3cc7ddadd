"""Finding which labels belong to which image, in the layouts that people keep."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from jaxenv.core.errors import InputError, remark
from jaxenv.io.files import find_files
from jaxenv.io.ome import sets_among
from jaxenv.io.rasters import HDF5, SUFFIXES

_SUBFOLDERS = (("a", "b"), ("images", "masks"), ("images", "labels"))
_IMAGE, _LABEL = "img|image|raw|rgb", "cp_masks|masks|mask|labels|label|gt|seg"
_ENDS_IN_LABEL = re.compile(rf"[-_ ](?:{_LABEL})$")
# The pictures that Cellpose and `segment` write beside their labels.
_EXTRAS = re.compile(r"_(?:flows|dp|outlines|cp_output|overlay|preview)$|^contact_sheet(_\d+)?$")


class Pair(NamedTuple):
    """An image's file, and its labels' file; or with `by_object`, a file for each object."""

    image: Path
    labels: tuple[Path, ...]
    by_object: bool = False


def find_pairs(place: Path) -> list[Pair]:
    """Every image in a folder with its labels, sorted. An HDF5 file may hold both."""
    if place.is_file() and place.suffix.lower() in HDF5:
        return [Pair(place, (place,))]
    if not place.is_dir():
        raise InputError(f"{place}: no such folder")
    if sides := _sides(place):
        left, right = (_files(side) for side in sides)
        if not left:
            raise InputError(f"{sides[0]}: holds no images")
        if _is_field(place, left, right):
            return [Pair(left[0], tuple(right), True)]
        return pair_files(left, right, *sides)
    files = _files(place)
    fields: dict[Path, list[Path]] = {}
    for path in files:
        fields.setdefault(place / path.relative_to(place).parts[0], []).append(path)
    if any(folder.is_dir() and _sides(folder) for folder in fields):
        return [_field(place, folder, held) for folder, held in fields.items()]
    labels = {path for path in files if _ENDS_IN_LABEL.search(_stem(path))}
    if labels:
        return _side_by_side(place, files, labels)
    if any(path.suffix.lower() in HDF5 for path in files):
        if others := [path for path in files if path.suffix.lower() not in HDF5]:
            remark(f"passed over {len(others)} images without labels, such as {others[0]}")
        return [Pair(path, (path,)) for path in files if path.suffix.lower() in HDF5]
    raise InputError(
        f"{place}: needs the subfolders A and B, or images and masks; or x_masks.tif beside each "
        "x.tif; or a folder for each field; or HDF5 files"
    )


def find_results(predicted: Path, true: Path) -> list[tuple[Path, Path]]:
    """Two label files; or those of two folders, paired by name. Each true one needs a partner."""
    for place in (predicted, true):
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
    if predicted.is_dir() != true.is_dir():
        raise InputError(f"{predicted} and {true} must be two files, or two folders")
    if not true.is_dir():
        return [(predicted, true)]
    true = (_sides(true) or (true, true))[1]
    left, right = (_label_files(folder) for folder in (predicted, true))
    if not right:
        raise InputError(f"{true}: holds no labels")
    return [(p.image, p.labels[0]) for p in pair_files(left, right, predicted, true, False)]


def _files(folder: Path) -> list[Path]:
    """An OME-TIFF set counts as its first file."""
    return list(sets_among(find_files(folder, SUFFIXES, remark)))


def _label_files(folder: Path) -> list[Path]:
    """Those that are named as labels, if any are; the rest are then images or overlays."""
    files = [path for path in _files(folder) if not _EXTRAS.search(_stem(path))]
    return [path for path in files if _ENDS_IN_LABEL.search(_stem(path))] or files


def pair_files(
    left: list[Path], right: list[Path], left_root: Path, right_root: Path, all_left: bool = True
) -> list[Pair]:
    """Files whose names are the same but for the suffix and a word for their role.

    Each on the right needs a partner, and with `all_left` so does each on the left.
    """
    are_folders = (left_root.name + right_root.name).casefold() == "ab"
    letter = r"[-_ ]|(?=\d)" if are_folders else "[-_ ]"
    # A01 and B01 may be wells. They are roles only if every name on each side starts so.
    are_roles = all(
        re.match(f"{role}(?:{letter})", _stem(path))
        for role, side in (("a", left), ("b", right))
        for path in side
    )
    role = f"(?:{_IMAGE}|{_LABEL})"
    ending, start = rf"[-_ ]{role}$", rf"^{role}(?:[-_ ]|(?=\d))"
    lettered = f"^[ab](?:{letter})|{ending}" if are_roles else r"[-_ ][ab]$"
    # Exact names pair first, so that a name that merely looks like a role is left alone.
    rounds = [("$", "$"), *itertools.product(("$", ending, start), (ending, start)), (ending, "$")]
    pairs = []
    for on_left, on_right in (*rounds, (lettered, lettered), ("$", r"[-_ ]b$|^b[-_ ]")):
        pictures = _keyed(left, left_root, functools.partial(re.sub, on_left, ""))
        labels = _keyed(right, right_root, functools.partial(re.sub, on_right, ""))
        for key in sorted(pictures.keys() & labels.keys()):
            for rivals in (pictures[key], labels[key]):
                if len(rivals) > 1:
                    raise InputError(f"{rivals[0]} and {rivals[1]} claim the same partner")
            pairs.append(Pair(pictures[key][0], (labels[key][0],)))
        paired = {path for pair in pairs for path in (pair.image, *pair.labels)}
        left, right = ([path for path in side if path not in paired] for side in (left, right))
    for alone, other in ((left * all_left, right_root), (right, left_root)):
        if alone:
            raise InputError(f"{alone[0]} has no partner in {other}")
    if left:
        remark(f"passed over {len(left)} images without labels, such as {left[0]}")
    return sorted(pairs)


def _sides(folder: Path) -> tuple[Path, Path] | None:
    children = {child.name.casefold(): child for child in folder.iterdir() if child.is_dir()}
    found = next((pair for pair in _SUBFOLDERS if set(pair) <= set(children)), None)
    return found and (children[found[0]], children[found[1]])


def _is_field(folder: Path, left: list[Path], right: list[Path]) -> bool:
    """The Data Science Bowl names a field's image for its folder."""
    return len(left) == 1 and left[0].stem == folder.absolute().name and len(right) > 1


def _field(place: Path, folder: Path, files: list[Path]) -> Pair:
    sides = _sides(folder) if folder.is_dir() else None
    if sides is None:
        raise InputError(f"{folder} needs the subfolders images and masks, as its neighbors have")
    left, right = ([path for path in files if path.is_relative_to(side)] for side in sides)
    if len(left) != 1:
        raise InputError(
            f"{place} holds sets of images, such as {folder.name}; give one of those folders"
        )
    if not right:
        raise InputError(f"{left[0]} has no partner in {sides[1]}")
    return Pair(left[0], tuple(right), len(right) > 1)


def _side_by_side(place: Path, files: list[Path], labels: set[Path]) -> list[Pair]:
    """Cellpose's layout. Masks that a person made win over those that Cellpose did."""
    files = [path for path in files if not _EXTRAS.search(_stem(path))]
    made = {path for path in labels if _stem(path).endswith("_cp_masks")}
    if made and made != labels:
        remark(f"passed over {len(made)} of Cellpose's own results, such as {min(made)}")
    left = [path for path in files if path not in labels]
    return pair_files(left, sorted(labels - made or made), place, place, all_left=False)


def _keyed(paths: list[Path], root: Path, strip: Callable[[str], str]) -> dict[tuple, list[Path]]:
    keyed: dict[tuple, list[Path]] = {}
    for path in paths:
        keyed.setdefault((path.parent.relative_to(root), strip(_stem(path))), []).append(path)
    return keyed


def _stem(path: Path) -> str:
    return path.stem.casefold().removesuffix(".ome")
