"""The named tasks. Nothing here may change within a version: a change is a new name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxenv import coding, coloring
from jaxenv.coding import stream
from jaxenv.coding.packaged import SPLITS
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.types import AnyEnv, Json, PyTree
from jaxenv.suite import coding_baselines, coloring_baselines, pictures, stream_baselines
from jaxenv.suite.environment import Environment, Painter
from jaxenv.suite.episodes import Episodes, Options

Dataset = coding.Dataset | coloring.Dataset


class Baselines(Protocol):
    """A module that says how a kind of task is scored."""

    def episodes(self, params: PyTree, sources: Sequence[str]) -> Episodes:
        """The fixed episodes over one split."""

    def baselines(
        self, train: PyTree, tuning: Options, test: PyTree, options: Options
    ) -> dict[str, np.ndarray]:
        """Actions in the test episodes, by name. The first score 0, and the last 1."""


class Kind(NamedTuple):
    """What the tasks of one environment share."""

    env: AnyEnv
    params: Callable[..., EnvParams]
    scoring: Baselines
    painter: Painter


class Task(NamedTuple):
    """One named task. `data` gives a split, and `training` is for the training split alone."""

    summary: str
    kind: Kind
    data: Callable[[str], Dataset]
    settings: Json
    training: Json = {}  # noqa: RUF012


@functools.cache
def _cells(size: tuple[int, ...], counts: tuple[int, int], split: str) -> coloring.Dataset:
    side = SPLITS.index(split)
    return coloring.touching_cells(counts[side], size, coloring_baselines.CELLS, seed=1 + side)


_CODING = Kind(coding, coding.Params, coding_baselines, pictures.coding_picture)
_STREAM = Kind(stream, stream.Params, stream_baselines, pictures.stream_picture)
_COLORING = Kind(coloring, coloring.Params, coloring_baselines, pictures.coloring_picture)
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
TASKS = {
    "Coding-v0": Task(
        "one QP for each block of a photo, at a drawn price",
        _CODING,
        coding.cid22_dataset,
        _CUES | {"weight_range": (0.005, 1.5)},
    ),
    "CodingBudget-v0": Task(
        "the same within a drawn budget",
        _CODING,
        coding.cid22_dataset,
        _CUES | {"budget_range": (0.2, 1.0), "overshoot_weight": 500.0},
    ),
    "CodingStream-v0": Task(
        "16 photos through a buffer, over a link whose rate changes",
        _STREAM,
        coding.cid22_dataset,
        {"drop_distortion": 105.0},  # three times the training pictures' mean at QP 51
    ),
    "CodingPaper-v0": Task(
        "the paper's pixels and reward, on crops of only 11 photos",
        _CODING,
        coding.sample_dataset,
        {"preset": "paper"},
    ),
    "Coloring-v0": Task(
        "a bit for each pixel, until touching cells differ in color",
        _COLORING,
        functools.partial(_cells, (64, 64), (256, 64)),
        _CELLS | {"ring_radii": (3, 7), "min_size": 25},
        {"augment": _FLIPS},
    ),
    "Coloring3D-v0": Task(
        "the same in volumes of 16x32x32",
        _COLORING,
        functools.partial(_cells, (16, 32, 32), (96, 32)),
        _CELLS | {"ring_radii": (2, 5), "min_size": 100},
        {"augment": _FLIPS},
    ),
}


def registered() -> tuple[str, ...]:
    """The names that `make` takes."""
    return tuple(TASKS)


def make(name: str, split: str = "train", **settings: object) -> tuple[Environment, PyTree]:
    """A standard task's environment and parameters. Its data comes with jaxenv.

    Args:
        name: one of `registered()`.
        split: "train", or "test" for the data that `evaluate` scores on.
        **settings: changes to the settings of its `Params`. A score is then not the standard one.
    """
    check_choice("task", name, TASKS)
    check_choice("split", split, SPLITS)
    task = TASKS[name]
    env = Environment(task.kind.env, name, task.kind.painter, settings)
    return env, params_over(name, task.data(split), settings, split == "train")


def params_over(name: str, dataset: PyTree, changes: Json, training: bool) -> EnvParams:
    """A task's parameters over a dataset, with some of its settings changed."""
    task = TASKS[name]
    if "indices" in changes:
        raise InputError("a named task takes its data whole; give indices to Params itself")
    settings = task.settings | (task.training if training else {})
    if changes.keys() & {"distortion_weight", "budget_range"}:  # either is in place of drawn prices
        settings.pop("weight_range", None)
    return task.kind.params(dataset, **settings | changes)
