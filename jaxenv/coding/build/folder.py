"""Building a dataset from a folder of photos: in parallel, in parts, and through interruptions."""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

import jaxenv
from jaxenv.codec import x265
from jaxenv.coding.build.measure import QUICK_QPS, RECIPE_QPS, measure
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.build.survey import Survey
from jaxenv.coding.dataset import Dataset, concatenate, load
from jaxenv.coding.grid import CTU, PAPER_QPS, PAPER_SIZE, check_block, checked_qps
from jaxenv.core.errors import InputError, check_choice, check_positive
from jaxenv.core.memory import check_memory
from jaxenv.core.types import Json
from jaxenv.io import images
from jaxenv.io.files import PathLike, as_path, check_output, content_hash
from jaxenv.io.workers import Progress
from jaxenv.vision.classifier import DEFAULT_MODEL
from jaxenv.vision.loading import load_model, stored_name
from jaxenv.vision.task_model import USUAL_INPUT, Guide, TaskModel

Preset = Literal["default", "paper"]
MAX_SIDE = 4096
_PRESETS = {"default": (32, RECIPE_QPS, 4), "paper": (CTU, PAPER_QPS, 1)}
_SMALLEST_CROP = 0.6
_CACHED = re.compile(r"(photo-[0-9a-f]{32}|\.partial-[0-9a-f]{12})\.safetensors(\.lock)?")


def build_dataset(
    photos: PathLike,
    *,
    model: TaskModel | PathLike = DEFAULT_MODEL,
    masks: PathLike | None = None,
    preset: Preset = "default",
    size: tuple[int, int] | None = None,
    block: int | None = None,
    qps: Sequence[int] | None = None,
    every_qp: bool = False,
    views: int | None = None,
    bit_depth: int | None = None,
    group_by_folder: bool = False,
    part: tuple[int, int] = (1, 1),
    cache: PathLike | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Dataset:
    """Resize each photo, code it, and measure its rates and distortions at each QP.

    Args:
        photos: a folder, searched with its subfolders.
        model: what will read the pictures, as for `load_model`.
        masks: a folder with an importance mask for each photo, used instead of the model.
        preset: what gives the next settings their defaults. "default" is the shipped policy's
            recipe: about the model's input size, blocks of 32, QPs 18 to 51 in steps of 3, and
            4 views. "paper" is 576x576, blocks of 64, QPs 22 to 51, and one view.
        size: (height, width), multiples of the block.
        block: the side of the blocks that get a QP each: 64, 32 or 16.
        qps: the rising QPs to choose from, from 0 to 51.
        every_qp: with a preset's blocks and QPs, code at each QP in place of interpolating.
        views: pictures to make of each photo: itself, then random crops, every other one mirrored.
        bit_depth: how many bits of a 16-bit photo are in use; by default its folder decides.
        group_by_folder: photos in one subfolder share a source, so `split` keeps them together.
        part: (i, n) builds only the i-th of n shares, from 1; see `merge_datasets`.
        cache: a folder that keeps each finished photo, so that a second call resumes.
        workers: how many photos to work on at once; by default one for each core.
        progress: called with the photos done and their total.
        warn: called with a message for each unreadable photo, which is skipped.
    """
    check_choice("preset", preset, _PRESETS)
    usual_block, usual_qps, usual_views = _PRESETS[preset]
    check_block(block := usual_block if block is None else block)
    check_positive(views=(views := usual_views if views is None else views))
    qps = checked_qps(usual_qps if qps is None else qps)
    paths = find_photos([photos])
    reader = None if masks else load_model(model)
    if size is None:
        seen = Survey.view_size(reader.input_size if reader else USUAL_INPUT)
        sides = (PAPER_SIZE,) * 2 if preset == "paper" else seen
        rows, columns = (max(round(side / block), 1) for side in sides)
        size = rows * block, columns * block
    if len(size) != 2 or any(side % block or not block <= side <= MAX_SIDE for side in size):
        raise InputError(f"size must be two multiples of {block}, up to {MAX_SIDE}, not {size}")
    if not 1 <= part[0] <= part[1] <= len(paths):
        raise InputError(f"there is no part {part[0]} of {part[1]} of {len(paths)} photos")
    names = np.array_split(list(paths), part[1])[part[0] - 1].tolist()
    check_memory("the dataset", len(names) * views * size[0] * size[1] * 2)
    mask_paths = find_masks(masks, names) if masks else {}
    if cache is not None:
        check_output(as_path(cache) / "photo", overwrite=True)
    av = x265.require_x265()
    recipe: Json = {
        "made_by": "build",
        "jaxenv": jaxenv.__version__,
        "pyav": av.__version__,
        "size": list(size),
        "model": reader and stored_name(reader),
        "model_input": reader and list(reader.input_size),
        "model_sha256": getattr(reader, "fingerprint", None),
    }
    if whites := images.whites_near(paths.values(), bit_depth):
        recipe["whites"] = whites
    if quick := not every_qp and (block, qps) in QUICK_QPS:
        recipe["measured_qps"] = list(QUICK_QPS[block, qps])
    # Results are filed by content, so an edited photo or model or a changed setting is never stale.
    settings = json.dumps([recipe, block, qps]).encode()
    if reader and cache and not recipe["model_sha256"]:
        noise = np.random.RandomState(0).randint(256, size=(*size, 3), dtype=np.uint8)
        settings += measure(noise, reader, block, (qps[0], qps[-1])).fingerprint().encode()

    def measured(picture: np.ndarray, guide: Guide) -> Dataset:
        if cache is None:
            return measure(picture, guide, block, qps, quick)
        digest = hashlib.sha256(settings + picture.tobytes())
        if isinstance(guide, np.ndarray):
            digest.update(guide.tobytes())
        path = as_path(cache) / f"photo-{digest.hexdigest()[:32]}.safetensors"
        with contextlib.suppress(InputError):
            return load(path)
        dataset = measure(picture, guide, block, qps, quick)
        dataset.save(path)
        return dataset

    def one(name: str) -> list[Dataset]:
        photo, parts = images.read_rgb(paths[name], bit_depth=bit_depth, whites=whites), []
        source = name.partition("/")[0] if group_by_folder else name
        for view in range(views):
            picture = images.resize(_view(photo, name, view), size)
            guide: Guide | None = reader
            if guide is None:
                whole = read_mask(mask_paths[name], photo.shape[:2] if view else size)
                guide = images.resize(_view(whole, name, view), size, "bilinear")
            called = f"{name} (view {view + 1})" if view else name
            parts.append(
                dataclasses.replace(measured(picture, guide), names=(called,), sources=(source,))
            )
        return parts

    built = images.each_readable(one, names, warn, progress, workers)
    dataset = concatenate(len(names) * views, (each for _, parts in built for each in parts), {})
    kept = set(dataset.names)
    skipped = [name for name in names if name not in kept]
    # Parts fit together only if each was dealt from the same list of photos.
    recipe |= {"photos": content_hash(json.dumps([*paths]).encode()), "part": [*part]}
    recipe |= {"views": views, "bit_depth": bit_depth, "skipped": skipped}
    return dataclasses.replace(dataset, provenance=recipe)


def clear_cache(cache: PathLike) -> None:
    """Delete the finished photos that a build kept, and their folder if it holds nothing else."""
    with contextlib.suppress(OSError):
        for path in as_path(cache).iterdir():
            if _CACHED.fullmatch(path.name):
                path.unlink()
        as_path(cache).rmdir()


def _view(photo: np.ndarray, name: str, view: int) -> np.ndarray:
    """The photo itself, or a crop that depends only on its name and the view's number."""
    if not view:
        return photo
    random = np.random.RandomState([view, *name.encode(errors="surrogatepass")])
    sides = np.ceil(random.uniform(_SMALLEST_CROP, 1, 2) * photo.shape[:2]).astype(int)
    top, left = random.randint(photo.shape[:2] - sides + 1)
    crop = photo[top : top + sides[0], left : left + sides[1]]
    return np.ascontiguousarray(crop[:, ::-1] if view % 2 else crop)
