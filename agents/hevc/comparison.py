"""Really encoding and decoding photos in several ways, and scoring what models then see."""

from __future__ import annotations

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from agents.hevc.boxes import read_boxes
from agents.hevc.encoder import Encoder
from agents.hevc.labels import read_labels
from agents.hevc.methods import ANCHOR, METHODS, Photo
from agents.hevc.rate_curves import BPP_RANGE
from agents.hevc.results import Comparison
from jaxenv import coding
from jaxenv.coding.build import LABELED_MAP, Classifier, Score, TaskModel, load_model
from jaxenv.coding.build.measure import luma_of
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.build.survey import squared_error
from jaxenv.coding.grid import CTU, PAPER_SIZE, to_tiles
from jaxenv.core import InputError
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.sources import hashes_of
from jaxenv.core.types import Json, PyTree
from jaxenv.io import images
from jaxenv.io.files import PathLike
from jaxenv.io.workers import Progress, in_parallel
from jaxenv.vision.scores import weighted_mean

Photos = Sequence[PathLike] | PathLike
_Curves = Mapping[str, tuple[str, Json]]  # by label: a method's name and its settings
_ROUNDING_ERROR = 1 / 12  # so that an exact copy has a finite PSNR


class _Point(NamedTuple):
    bpp: float
    psnr: float
    records: dict[tuple[str, str], object]  # by judge and score


def compare(
    photos: Photos,
    encoder: Encoder | None = None,
    *,
    labels: PathLike | None = None,
    label_column: str | None = None,
    judges: Sequence[TaskModel | PathLike] = (),
    masks: PathLike | None = None,
    methods: Sequence[str] = (),
    tune_on: Photos | None = None,
    settings: Mapping[str, Json] | None = None,
    data: PathLike | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    bit_depth: int | None = None,
    bpp_range: tuple[float, float] = BPP_RANGE,
    workers: int | None = None,
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Comparison:
    """Measure the agent beside one QP, a plain shrink, AVIF, rules that learn nothing, and more.

    Args:
        photos: files or folders.
        encoder: the agent and its model; by default the shipped policy and ResNet-18.
        labels: a CSV file of file names and class indices; or for a detector, a folder of YOLO
            files or COCO's JSON.
        label_column: the CSV's column of class indices: a heading, or a number from 1.
        judges: the models that read the decoded pictures; by default the encoder's own.
        masks: a folder with an importance mask for each photo, to guide in the model's place.
        methods: which to measure beside one QP; by default all, but those that search only if
            the encoder does.
        tune_on: other photos, on which each method's settings are tuned first, one at a time.
        settings: by method, settings to start from, such as an earlier `Comparison`'s.
        data: a dataset built from these photos, which saves measuring the optimum's tables again.
        size: (height, width) to resize to, in multiples of 64.
        bit_depth: how many bits of a 16-bit photo are in use; by default the fewest that hold it.
        bpp_range: the sizes, at one QP everywhere, that BD-rates cover.
        workers: how many photos to work on at once; by default one for each core.
        progress: called with the photos done and their total.
        warn: called for each unreadable photo, which is skipped, and for photos seen before.
    """
    check_positive(size=min(size), bpp_range=min(bpp_range[0], bpp_range[1] - bpp_range[0]))
    if size[0] % CTU or size[1] % CTU:
        raise InputError(f"size must be two multiples of {CTU}, not {size}")
    chosen = _chosen(methods, settings or {})
    paths, others = _found(photos), _found(tune_on) if tune_on else {}
    mask_paths = find_masks(masks, [*paths, *others]) if masks else {}
    encoder = encoder or Encoder()
    whites = images.whites_near([*paths.values(), *others.values()], bit_depth)
    readers = {model.name: model for model in map(load_model, judges or [encoder.model])}
    if len(readers) < len(judges) or not all(reader.scores for reader in readers.values()):
        raise InputError("each judge needs a name of its own, and at least one score")
    if not methods and not masks and not isinstance(encoder.model, Classifier):
        del chosen["CAM rule"]
    if masks and any(METHODS[name].searches for name in methods):
        raise InputError("a search needs a model, and masks stand in its place")
    if not methods and (masks or not encoder.searches):
        chosen = {name: each for name, each in chosen.items() if not METHODS[name].searches}
    truths = {k: _truth(v, paths, labels, label_column) for k, v in readers.items() if labels}
    if labels and not any(truths.values()):
        raise InputError(f"{labels}: none of these judges has a score that takes labels")
    built, known = coding.load(data) if data else None, encoder.run.seen

    def opened(name: str, path: Path) -> tuple[Photo, int]:
        photo = images.read_rgb(path, bit_depth=bit_depth, whites=whites)
        picture = images.resize(photo, size)
        guide = read_mask(mask_paths[name], size) if masks else encoder.model
        trained = luma_of(images.resize(photo, encoder.recipe.picture_size))
        mark = int(hashes_of(to_tiles(trained, encoder.recipe.block)[None])[0])
        return Photo(name, picture, guide, encoder.survey(picture, guide), encoder, built), mark

    used = set() if known is None else set(known.tolist())
    if others:
        read = images.each_readable(lambda name: opened(name, others[name]), list(others), warn)
        training, hashes = zip(*(pair for _, pair in read), strict=True)
        tuner = next(iter(readers.values())) if masks else encoder.model
        chosen = _tuned(chosen, training, tuner, bpp_range, workers, progress)
        used.update(hashes)
    curves, repeated = {method: (method, each) for method, each in chosen.items()}, []

    def one(name: str) -> Json:
        photo, mark = opened(name, paths[name])
        repeated.extend([name] * (mark in used))
        return _measured(photo, curves, readers, {k: v[name] for k, v in truths.items() if v})

    results = dict(images.each_readable(one, list(paths), warn, progress, workers))
    if repeated:
        warn(f"{len(repeated)} photos were also trained or tuned on, such as {min(repeated)}")
    return _gathered(results, readers, bpp_range, chosen)


def _found(photos: Photos) -> dict[str, Path]:
    return find_photos(photos if isinstance(photos, list | tuple) else [photos])  # type: ignore[list-item]


def _chosen(methods: Sequence[str], settings: Mapping[str, Json]) -> dict[str, Json]:
    """Each method to measure, with its settings."""
    for method in (*methods, *settings):
        check_choice("method", method, METHODS)
        for name in settings.get(method, {}):
            check_choice(f"setting of {method}:", name, METHODS[method].choices)
    wanted = (name for name in METHODS if not methods or name in (ANCHOR, *methods))
    return {name: METHODS[name].defaults() | dict(settings.get(name, {})) for name in wanted}


def _truth(
    judge: TaskModel, photos: Mapping[str, Path], labels: PathLike, column: str | None
) -> Mapping[str, PyTree]:
    if LABELED_MAP in judge.scores:
        if not (classes := getattr(judge, "classes", ())):
            raise InputError(f"{judge.name} needs `classes`, their names, to be scored on labels")
        return read_boxes(labels, photos, classes)
    if not any(score.needs_labels for score in judge.scores):
        return {}
    count = np.size(judge.predict(np.zeros((*judge.input_size, 3), np.uint8)))
    return read_labels(labels, photos, count, column)


def _measured(
    photo: Photo, curves: _Curves, judges: Mapping[str, TaskModel], truths: Mapping[str, PyTree]
) -> Json:
    """By label, each `_Point` of that curve."""
    originals = {name: judge.predict(photo.picture) for name, judge in judges.items()}

    def point(count: int, decoded: np.ndarray) -> _Point:
        records = {}
        for name, judge in judges.items():
            output = judge.predict(decoded)
            for score in judge.scores:
                if name in truths or not score.needs_labels:
                    wanted = truths[name] if score.needs_labels else originals[name]
                    records[name, score.name] = score.record(output, wanted)
        error = squared_error(images.resize(decoded, photo.picture.shape[:2]), photo.picture).mean()
        psnr = 10 * math.log10(255**2 / max(error, _ROUNDING_ERROR))
        return _Point(8 * count / (photo.picture.size // 3), psnr, records)

    return {
        label: [point(*file) for file in METHODS[method].code(photo, **settings)]
        for label, (method, settings) in curves.items()
    }


def _gathered(
    results: Mapping[str, Json],
    judges: Mapping[str, TaskModel],
    bpp_range: tuple[float, float],
    settings: Mapping[str, Json],
) -> Comparison:
    kinds: dict[str, Score] = {s.name: s for judge in judges.values() for s in judge.scores}
    bpp: dict[str, np.ndarray] = {}
    psnr: dict[str, np.ndarray] = {}
    scores: Json = {name: {} for name in judges}
    for label, first in next(iter(results.values())).items():
        points = [point for result in results.values() for point in result[label]]
        bpp[label] = np.reshape([point.bpp for point in points], (len(results), -1))
        psnr[label] = np.reshape([point.psnr for point in points], (len(results), -1))
        for judge, score in first[0].records:
            kind = float if kinds[score].total is weighted_mean else object
            records = np.fromiter((point.records[judge, score] for point in points), kind)
            scores[judge].setdefault(score, {})[label] = records.reshape(bpp[label].shape)
    return Comparison(tuple(results), bpp, scores, bpp_range, kinds, settings, psnr)


def _tuned(
    chosen: Mapping[str, Json],
    photos: Sequence[Photo],
    judge: TaskModel,
    bpp_range: tuple[float, float],
    workers: int | None,
    progress: Progress | None,
) -> dict[str, Json]:
    """Each method's best settings by the judge's first score, one setting after another."""
    best, judges = dict(chosen), {judge.name: judge}

    def measured(method: str, settings: Json) -> list[Json]:
        curves = {method: (method, settings)}
        return list(
            in_parallel(lambda p: _measured(p, curves, judges, {}), photos, progress, workers)
        )

    anchors = measured(ANCHOR, {})

    @functools.cache
    def rate(method: str, settings: tuple[tuple[str, object], ...]) -> float:
        each = zip(photos, anchors, measured(method, dict(settings)), strict=True)
        results = {photo.name: anchor | points for photo, anchor, points in each}
        with contextlib.suppress(InputError):
            so_far = _gathered(results, judges, bpp_range, {})
            delta = so_far.delta(judge.name, judge.scores[0].name, method)
            # A curve gains nothing by leaving out the sizes where it is weak.
            return delta.rate * delta.overlap if delta.rate < 0 else delta.rate
        return math.inf

    for method in best:
        for name, values in METHODS[method].choices.items():
            tries = [best[method] | {name: value} for value in (best[method][name], *values)]
            best[method] = min(tries, key=lambda each: rate(method, tuple(each.items())))
    return best
