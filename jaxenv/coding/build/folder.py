"""Building a dataset from a folder of photos: in parallel, in parts, and through interruptions."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import jaxenv
from jaxenv.coding import bitstream
from jaxenv.coding.build.classifier import DEFAULT_MODEL, Classifier
from jaxenv.coding.build.measure import measure
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.dataset import KIND, Dataset, concatenate, load
from jaxenv.coding.grid import CTU, PAPER_SIZE
from jaxenv.core import datafile, images
from jaxenv.core.errors import InputError
from jaxenv.core.files import PathLike
from jaxenv.core.workers import Progress, in_parallel

MAX_SIDE = 4096


def build_dataset(
    photos: PathLike,
    *,
    model: PathLike = DEFAULT_MODEL,
    masks: PathLike | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    group_by_folder: bool = False,
    part: tuple[int, int] = (1, 1),
    cache: PathLike | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Dataset:
    """Resize each photo, code it at all 30 QPs, and measure its rates and distortions.

    Args:
        photos: a folder, searched with its subfolders.
        model: the classifier, as for `Classifier`.
        masks: a folder with an importance mask for each photo, used instead of the classifier.
        size: (height, width), multiples of 64.
        group_by_folder: photos in one subfolder share a source, so `split` keeps them together.
        part: (i, n) builds only the i-th of n shares, from 1; see `merge_datasets`.
        cache: a folder that keeps each finished photo, so that a second call resumes.
        workers: how many photos to work on at once; by default one for each core.
        progress: called with the photos done and their total.
        warn: called with a message for each unreadable photo, which is skipped.
    """
    if len(size) != 2 or any(side % CTU or not CTU <= side <= MAX_SIDE for side in size):
        raise InputError(f"size must be two multiples of {CTU}, up to {MAX_SIDE}, not {size}")
    paths = find_photos([photos])
    if not 1 <= part[0] <= part[1] <= len(paths):
        raise InputError(f"there is no part {part[0]} of {part[1]} of {len(paths)} photos")
    names = np.array_split(list(paths), part[1])[part[0] - 1].tolist()
    datafile.check_memory("the dataset", len(names) * size[0] * size[1] * 2)
    mask_paths = find_masks(masks, names) if masks else {}
    av = bitstream.require_x265()
    classifier = None if masks else Classifier(model)
    recipe = {
        "made_by": "build",
        "jaxenv": jaxenv.__version__,
        "pyav": av.__version__,
        "size": list(size),
        "model": classifier and classifier.name,
        "model_sha256": classifier and classifier._fingerprint,
    }

    def one(name: str) -> Dataset | str:
        try:
            picture = images.resize(images.read_rgb(paths[name]), size)
        except images.UnreadableImageError as error:
            return str(error)
        guide = classifier or read_mask(mask_paths[name], size)
        source = name.partition("/")[0] if group_by_folder else name
        measured = _measure_once(picture, guide, recipe, cache)
        return dataclasses.replace(measured, names=(name,), sources=(source,))

    skipped = []

    def readable() -> Iterator[Dataset]:
        for name, result in zip(names, in_parallel(one, names, progress, workers), strict=True):
            if isinstance(result, str):
                skipped.append(name)
                warn(f"skipped {result}")
            else:
                yield result
        if len(skipped) == len(names):
            raise InputError(f"{photos}: none of its {len(names)} photos can be read")

    dataset = concatenate(len(names), readable(), {})
    return dataclasses.replace(dataset, provenance=recipe | {"part": [*part], "skipped": skipped})


def merge_datasets(paths: Sequence[PathLike]) -> Dataset:
    """Join dataset files that were built alike. The parts of one build must all be there."""
    if not paths:
        raise InputError("give the files to merge")
    headers = [(path, datafile.read_header(path, KIND)) for path in paths]
    headers.sort(key=lambda entry: _part(entry[1]))
    first, recipe = headers[0][0], headers[0][1].details["provenance"]
    seen: dict[str, PathLike] = {}
    for path, header in headers:
        for setting in ("size", "model_sha256"):
            if header.details["provenance"].get(setting) != recipe.get(setting):
                raise InputError(f"{path} and {first} were built with a different {setting}")
        if header.fingerprint in seen:
            raise InputError(f"{path} holds the same data as {seen[header.fingerprint]}")
        seen[header.fingerprint] = path
    parts = {_part(header) for _, header in headers}
    for count in {count for _, count in parts}:
        if missing := [i for i in range(1, count + 1) if (i, count) not in parts]:
            raise InputError(f"part {missing[0]} of {count} is missing")
    skipped = [name for _, h in headers for name in h.details["provenance"].get("skipped", [])]
    return concatenate(
        sum(header.rows for _, header in headers),
        (load(path) for path, _ in headers),
        recipe | {"part": [1, 1], "skipped": skipped},
    )


def _part(header: datafile.Header) -> tuple[int, int]:
    return tuple(header.details["provenance"].get("part", (1, 1)))


def _measure_once(
    picture: np.ndarray, guide: Any, recipe: dict[str, Any], cache: PathLike | None
) -> Dataset:
    """Results are filed by content, so an edited photo or a changed setting is never stale."""
    if cache is None:
        return measure(picture, guide)
    digest = hashlib.sha256(json.dumps(recipe).encode() + picture.tobytes())
    if isinstance(guide, np.ndarray):
        digest.update(guide.tobytes())
    path = Path(cache) / f"{digest.hexdigest()[:32]}.safetensors"
    with contextlib.suppress(InputError):
        return load(path)
    dataset = measure(picture, guide)
    dataset.save(path)
    return dataset
