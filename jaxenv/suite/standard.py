"""The standard tasks. Nothing here may change within a version: a change is a new name."""

from __future__ import annotations

import functools
from collections.abc import Callable

from jaxenv import coding, coloring
from jaxenv.coding import packaged, stream
from jaxenv.core import InputError
from jaxenv.core.types import Json, PyTree
from jaxenv.suite import coding_baselines, coloring_baselines, stream_baselines
from jaxenv.suite.scoring import ByReturns
from jaxenv.suite.task import Task

_VECTOR_BUDGET, _PIXEL_BUDGET = 3_000_000, 100_000
_SEEDS = {"train": 1, "test": 2, "validation": 3}
_CUES = {"preset": "paper", "distortion": "calibrated", "cues_only": True}
_CELLS = {
    "preset": "cremi",
    "ring_stride": 1,
    "score_all": True,
    "split_weight": 0.4,
    "first_background_weight": 0.05,
}
_FLIPS = coloring.Augment(
    affine=False, distort=False, intensity=False, noise=False, blur=False, equalize=False
)


def _task(
    name: str, summary: str, env: PyTree, dataset: Callable[[str], object], **settings: object
) -> Task:
    def data(split: str, /, over: object = None, **chosen: object) -> object:
        """`over` is a user's dataset, in place of the split's."""
        if "indices" in chosen:
            raise InputError("a named task takes its data whole; give indices to Params itself")
        has_price = chosen.keys() & {"distortion_weight", "budget_range"}
        if has_price and chosen.get("weight_range") is settings.get("weight_range"):
            chosen.pop("weight_range", None)  # either is in place of drawn prices
        training: Json = {"augment": _FLIPS} if env is coloring and split == "train" else {}
        return env.Params(dataset(split) if over is None else over, **training | chosen)

    rules = {coding: coding_baselines, stream: stream_baselines, coloring: coloring_baselines}[env]
    has_pixels = env is coloring or dataset is packaged.sample_dataset
    budget = _PIXEL_BUDGET if has_pixels else _VECTOR_BUDGET
    return Task(name, env, settings, data, ByReturns(rules.exam), summary, budget)


def _scenes(
    generate: Callable[..., coloring.Dataset], train: int, others: int, **recipe: object
) -> Callable[[str], coloring.Dataset]:
    @functools.cache
    def dataset(split: str) -> coloring.Dataset:
        return generate(train if split == "train" else others, seed=_SEEDS[split], **recipe)

    return dataset


_TASKS = (
    _task(
        "Coding-v0",
        "one QP for each block of a photo, at a drawn price",
        coding,
        packaged.tables,
        **_CUES,
        weight_range=(0.005, 1.5),
    ),
    _task(
        "CodingBudget-v0",
        "the same within a drawn budget",
        coding,
        packaged.tables,
        **_CUES,
        budget_range=(0.2, 1.0),
        overshoot_weight=500.0,
    ),
    _task(
        "CodingStream-v0",
        "16 photos through a buffer, over a link whose rate changes",
        stream,
        packaged.tables,
        drop_distortion=105.0,  # three times the training pictures' mean at QP 51
    ),
    _task(
        "CodingPaper-v0",
        "the paper's pixels and reward, on crops of only 11 photos",
        coding,
        packaged.sample_dataset,
        preset="paper",
    ),
    _task(
        "Coloring-v0",
        "a bit for each pixel, until touching cells differ in color",
        coloring,
        _scenes(coloring.touching_cells, 256, 64, size=(64, 64)),
        **_CELLS,
        ring_radii=(3, 7),
        min_size=25,
    ),
    _task(
        "Coloring3D-v0",
        "the same in volumes of 16x32x32",
        coloring,
        _scenes(coloring.touching_cells, 96, 32, size=(16, 32, 32)),
        **_CELLS,
        ring_radii=(2, 5),
        min_size=100,
    ),
    _task(
        "ColoringWorms-v0",
        "the same for long worms of one brightness, which touch and cross",
        coloring,
        _scenes(coloring.crossing_worms, 4096, 128),
        **_CELLS,
        ring_radii=(3, 7),
        min_size=25,
    ),
)
STANDARD = {task.name: task for task in _TASKS}
