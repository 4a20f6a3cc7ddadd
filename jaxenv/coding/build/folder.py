"""Building a dataset from a folder of photos: in parallel, in parts, and through interruptions."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Callable

import numpy as np

import jaxenv
from jaxenv.coding import bitstream
from jaxenv.coding.build.classifier import DEFAULT_MODEL, Classifier
from jaxenv.coding.build.measure import measure
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.dataset import Dataset, concatenate, load
from jaxenv.coding.grid import CTU, PAPER_SIZE
from jaxenv.core.errors import InputError
from jaxenv.core.memory import check_memory
from jaxenv.core.types import Json
from jaxenv.io import images
from jaxenv.io.files import PathLike, as_path, check_output
from jaxenv.io.workers import Progress

MAX_SIDE = 4096
_CACHED = re.compile(r"(photo-[0-9a-f]{32}|\.partial-[0-9a-f]{12})\.safetensors")


def build_dataset(
    photos: PathLike,
    *,
    model: PathLike = DEFAULT_MODEL,
    masks: PathLike | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    bit_depth: int | None = None,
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
        bit_depth: how many bits of a 16-bit photo are in use; by default the fewest that hold it.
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
    check_memory("the dataset", len(names) * size[0] * size[1] * 2)
    mask_paths = find_masks(masks, names) if masks else {}
    if cache is not None:
        check_output(as_path(cache) / "photo", overwrite=True)
    av = bitstream.require_x265()
    classifier = None if masks else Classifier(model)
    recipe = {
        "made_by": "build",
        "jaxenv": jaxenv.__version__,
        "pyav": av.__version__,
        "size": list(size),
        "model": classifier and classifier.name,
        "model_input": classifier and list(classifier.input_size),
        "model_sha256": classifier and classifier.fingerprint,
    }

    def one(name: str) -> Dataset:
        picture = images.resize(images.read_rgb(paths[name], bit_depth=bit_depth), size)
        guide = classifier or read_mask(mask_paths[name], size)
        source = name.partition("/")[0] if group_by_folder else name
        measured = _measure_once(picture, guide, recipe, cache)
        return dataclasses.replace(measured, names=(name,), sources=(source,))

    built = images.each_readable(one, names, warn, progress, workers)
    dataset = concatenate(len(names), (part for _, part in built), {})
    kept = set(dataset.names)
    skipped = [name for name in names if name not in kept]
    return dataclasses.replace(dataset, provenance=recipe | {"part": [*part], "skipped": skipped})


def clear_cache(cache: PathLike) -> None:
    """Delete the finished photos that a build kept, and their folder if it holds nothing else."""
    with contextlib.suppress(OSError):
        for path in as_path(cache).iterdir():
            if _CACHED.fullmatch(path.name):
                path.unlink()
        as_path(cache).rmdir()


def _measure_once(
    picture: np.ndarray, guide: Classifier | np.ndarray, recipe: Json, cache: PathLike | None
) -> Dataset:
    """Results are filed by content, so an edited photo or a changed setting is never stale."""
    if cache is None:
        return measure(picture, guide)
    digest = hashlib.sha256(json.dumps(recipe).encode() + picture.tobytes())
    if isinstance(guide, np.ndarray):
        digest.update(guide.tobytes())
    path = as_path(cache) / f"photo-{digest.hexdigest()[:32]}.safetensors"
    with contextlib.suppress(InputError):
        return load(path)
    dataset = measure(picture, guide)
    dataset.save(path)
    return dataset
