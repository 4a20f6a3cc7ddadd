"""Instance coloring: the default agent, and its scores beside a watershed's."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import jax
import numpy as np
from tyro.conf import Suppress

from agents.pixel_a2c import PixelA2C
from agents.segmentation import colors_of, tiled_instances
from agents.tasks.base import DatasetTask, Report, seed_rows
from agents.training import Learner
from jaxenv import coloring
from jaxenv.coloring.metrics import SMALLEST_INSTANCE, without_small
from jaxenv.coloring.plots import overlay
from jaxenv.coloring.watershed import tuned_watershed
from jaxenv.core import InputError, figures, mesh
from jaxenv.core.errors import import_extra

_CROPS = {2: 96, 3: 32}
_TUNING_IMAGES = 8
_TUNING_SIDES = {2: 256, 3: 48}
_IMAGES_DRAWN = 4
_OWN_SETTINGS = ("size", "augment", "min_pixels", "image_axes", "image_channels")


@dataclass(frozen=True, kw_only=True)
class ColoringTask(DatasetTask):
    """Settings of the coloring environment. Those left as None come from the preset."""

    preset: Literal["cremi", "leaves"] = "cremi"
    """The paper's settings for neurons or for leaves."""
    size: tuple[int, ...] | None = None
    """The training crop, one number or one for each axis; by default up to 96, or 32 in 3D."""
    augment: Literal["all", "upright", "flips", "none"] = "all"
    """upright never turns a scene on its side or head; flips only flips and turns."""
    min_pixels: int = SMALLEST_INSTANCE
    """Smaller predicted instances count as background."""
    score_all: bool = True
    """Reward every instance of a crop, not a sample of them."""
    steps: int | None = None
    """Bits in a color."""
    max_steps: int | None = None
    """End episodes after this many steps."""
    split: Literal["proximity", "instance"] | None = None
    """Which split reward."""
    split_weight: float | None = None
    """The reward for differing from neighbors."""
    merge_weight: float | None = None
    """The reward for matching one's own instance."""
    first_background_weight: float | None = None
    """The background's share of the first step's reward."""
    background_weight: float | None = None
    """The price of coloring background later."""
    ring_radii: tuple[int, ...] | None = None
    """How far neighbors may lie."""
    ring_stride: int | None = None
    """Rings are dilated on every n-th pixel."""
    core_ratios: tuple[float, ...] | None = None
    """Each core's width over its instance's."""
    min_size: int | None = None
    """Cores are not eroded below this width."""
    scored_seeds: int | None = None
    """Instances drawn for scoring, with --no-score-all."""
    scored_neighbors: int | None = None
    """Neighbors scored with each drawn instance."""
    observe_colors: bool = False
    """Show the colors as one plane."""
    observe_actions: bool = True
    """Show each past action as a plane."""
    half_resolution: bool = False
    """Act on blocks of 2x2 pixels."""
    warm_start_steps: int = 0
    """In training, play this many steps from the labels first."""
    max_instances: int | None = None
    """The most instances in a crop; by default worked out from the data."""
    # Kept with the run, so that `segment` knows them without the training data.
    image_axes: Suppress[int] = 2
    image_channels: Suppress[int] = 1

    def learners(self) -> dict[str, Learner]:
        """There is one agent."""
        return {"pixel-a2c": PixelA2C(coloring)}

    def anchored(self) -> Self:
        """Also note what kind of images the data holds."""
        images = self._load([0]).images
        return dataclasses.replace(
            super().anchored(), image_axes=images.ndim - 2, image_channels=images.shape[-1]
        )

    def training_params(self) -> coloring.Params:
        """This process's part of the training images. What scoring needs is checked here, early."""
        import_extra("skimage", "coloring")
        dataset = self._load(mesh.own_rows(self._rows()[0]))
        if self.test_data:
            self._check_scorable(coloring.load(self.test_data, [0]), dataset)
        space = dataset.images.shape[1:-1]
        size = self.size or tuple(min(side + side % 2, _CROPS[len(space)]) for side in space)
        only_flips = dict.fromkeys(vars(coloring.Augment()), False)
        only_flips |= {"mirror": True, "flip": True, "turn": True}
        augment: dict[str, Any] = {
            "all": True,
            "upright": coloring.Augment(flip=False, turn=False),
            "flips": coloring.Augment(**only_flips),
            "none": False,
        }
        return coloring.Params(dataset, size, augment[self.augment], **self._settings())

    def inference_params(self, dataset: coloring.Dataset) -> coloring.Params:
        """Parameters that take a dataset's images whole."""
        settings: dict[str, Any] = self._settings() | {"warm_start_steps": 0, "max_instances": None}
        return coloring.Params(dataset, dataset.images.shape[1:-1], **settings)

    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """Mean scores on whole images: a watershed, the agent's first step, and its episode."""
        dataset, tuning = self._test_set(), self._load(self._rows()[0][:_TUNING_IMAGES])
        self._check_scorable(dataset, tuning)
        images, truths = zip(*map(dataset.example, range(len(dataset))), strict=True)
        axes = dataset.shapes.shape[1]
        corner = (slice(_TUNING_SIDES[axes]),) * axes
        examples = [tuple(a[corner] for a in tuning.example(i)) for i in range(len(tuning))]
        baseline = tuned_watershed(examples, self.min_pixels)

        def labeled(task: ColoringTask, policy: Any) -> list[np.ndarray]:
            color = functools.partial(colors_of, task, learner, policy)
            return [without_small(tiled_instances(i, color), self.min_pixels) for i in images]

        def scores(predictions: list[np.ndarray]) -> dict[str, float]:
            each = list(map(coloring.scores, truths, predictions))
            return {name: float(np.mean([row[name] for row in each])) for name in each[0]}

        flooded = [baseline.label(image, self.min_pixels) for image in images]
        first = [labeled(dataclasses.replace(self, max_steps=1), policy) for policy in policies]
        whole = [labeled(self, policy) for policy in policies]
        table = {
            "watershed": scores(flooded),
            **seed_rows("first step", list(map(scores, first))),
            **seed_rows("agent", list(map(scores, whole))),
        }
        if folder:
            shown = {"truth": truths, "watershed": flooded, "first step": first[0]}
            _draw_labels(images, shown | {"agent": whole[0]}, folder / "segmentations.png")
            self._draw_episode(learner, policies[0], dataset, folder / "episode.png")
        return Report(f"Mean of {len(dataset)} unseen images", table, {"images": len(dataset)})

    def _draw_episode(self, agent: Any, policy: Any, dataset: coloring.Dataset, path: Path) -> None:
        dataset = dataset.subset([0])
        size = [min(side + side % 2, _CROPS[dataset.shapes.shape[1]]) for side in dataset.shapes[0]]
        settings: dict[str, Any] = self._settings() | {"max_instances": None}
        params = coloring.Params(dataset, size, reward_parts=True, **settings)
        play = functools.partial(agent.play, index=0, record=lambda _, timestep: timestep)
        state, stacked = jax.device_get(jax.jit(play)(policy, jax.random.key(0), params))
        steps = [jax.tree.map(lambda a, t=t: a[t], stacked) for t in range(len(stacked.reward))]
        figures.save(coloring.render(state, steps, params), path)

    def _check_scorable(self, test: coloring.Dataset, train: coloring.Dataset) -> None:
        if test.labels is None or train.labels is None:
            raise InputError(f"{self.data if train.labels is None else self.test_data}: no labels")
        if (test.images.ndim, test.images.shape[-1]) != (train.images.ndim, train.images.shape[-1]):
            raise InputError(f"{self.test_data} holds {test}, but the training data is {train}")

    def _settings(self) -> dict[str, Any]:
        own = {*_OWN_SETTINGS, *(field.name for field in dataclasses.fields(DatasetTask))}
        return {name: value for name, value in vars(self).items() if name not in own}

    def _built_in(self) -> coloring.Dataset:
        return coloring.sample_dataset()

    def _load_file(self, path: str, rows: Any) -> coloring.Dataset:
        return coloring.load(path, rows)


def _draw_labels(images: Any, labels: dict[str, Any], path: Path) -> None:
    figure, axes = figures.panels(min(len(images), _IMAGES_DRAWN), len(labels), pictures=True)
    for row, panels in enumerate(axes):
        for axis, (title, each) in zip(panels, labels.items(), strict=True):
            axis.imshow(overlay(images[row], each[row]), interpolation="nearest")
            axis.set_title(title, fontsize=10)
    figures.save(figure, path)
