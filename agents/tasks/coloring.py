"""Instance coloring: the default agent, and its scores beside a watershed's."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import jax
import numpy as np

from agents.pixel_a2c import PixelA2C
from agents.tasks.base import NOT_A_FLAG, DatasetTask, Report, mean_rows, seed_rows
from agents.tiling import colors_of, tiled_instances
from agents.training import Agent, Learner, config
from jaxenv import coloring
from jaxenv.coloring.dataset import groups_of, read_rows
from jaxenv.coloring.metrics import SMALLEST_INSTANCE, without_small
from jaxenv.coloring.plots import overlay
from jaxenv.coloring.watershed import tuned_watershed
from jaxenv.core import InputError, sharding
from jaxenv.core.errors import import_extra, remark
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile, figures

_CROPS = {2: 96, 3: 32}
_TUNING_IMAGES = 8
_TUNING_SIDES = {2: 256, 3: 48}
_IMAGES_DRAWN = 4
_OF_THE_DATA = ("image_axes", "image_channels", "intensity", "channels")
_OWN_SETTINGS = ("size", "augment", "min_pixels", *_OF_THE_DATA)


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
    image_axes: int = field(default=2, metadata=NOT_A_FLAG)
    image_channels: int = field(default=1, metadata=NOT_A_FLAG)
    intensity: str = field(default="range", metadata=NOT_A_FLAG)
    channels: tuple[int, ...] | None = field(default=None, metadata=NOT_A_FLAG)

    def learners(self) -> dict[str, Learner]:
        """There is one agent."""
        return {"pixel-a2c": PixelA2C(coloring)}

    def anchored(self) -> Self:
        """Also note what kind of images the data holds."""
        described = coloring.Params(self._read(self.data, np.arange(1))).describe()
        return config.with_settings(super().anchored(), {k: described[k] for k in _OF_THE_DATA})

    def like(self, described: Json) -> Self:
        """Scoring and labeling never augment, so that setting is left out."""
        return super().like({name: value for name, value in described.items() if name != "augment"})

    def training_params(self) -> coloring.Params:
        """The parameters over the training images. What scoring needs is checked here, early."""
        import_extra("skimage", "coloring")
        first = self._read(self.data, np.arange(1))
        self._check_scorable(self._read(self.test_data or self.data, np.arange(1)), first)
        return self._params(self._split.train, self.augment)

    def inference_params(self, dataset: coloring.Dataset) -> coloring.Params:
        """Parameters that take a dataset's images whole."""
        settings: Json = self._settings() | {"warm_start_steps": 0, "max_instances": None}
        return coloring.Params(dataset, dataset.images.shape[1:-1], **settings)

    def evaluate(self, learner: Learner, policies: list[PyTree], folder: Path | None) -> Report:
        """Mean scores on whole images: a watershed, the agent's first step, and its episode."""
        assert isinstance(learner, Agent)
        (data, rows), (tuning_data, tuning_rows) = self._test_rows(), self._tuning_rows()
        tuning, first = (
            self._read(tuning_data, tuning_rows[:_TUNING_IMAGES]),
            self._read(data, rows[:1]),
        )
        self._check_scorable(first, tuning)
        if (first.images.ndim - 2, first.images.shape[-1]) != (
            self.image_axes,
            self.image_channels,
        ):
            raise InputError(
                f"the test data is {first}, unlike the images that the agent learned on"
            )
        corner = (slice(_TUNING_SIDES[self.image_axes]),) * self.image_axes
        examples: PyTree = [tuple(a[corner] for a in tuning.example(i)) for i in range(len(tuning))]  # type: ignore[index]
        baseline = tuned_watershed(examples, self.min_pixels)
        players = [
            (task, p) for task in (dataclasses.replace(self, max_steps=1), self) for p in policies
        ]
        columns: list[str] = []
        drawn: list[tuple[np.ndarray, list[np.ndarray]]] = []

        def scored(row: int) -> list[list[float]]:
            image, truth = self._read(data, np.array([row])).example(0)
            assert truth is not None
            labels = [baseline.label(image, self.min_pixels)]
            for task, policy in players:
                color = functools.partial(colors_of, task.inference_params, learner, policy)
                labels.append(without_small(tiled_instances(image, color), self.min_pixels))
            if len(drawn) < _IMAGES_DRAWN:
                drawn.append((image, [truth, *labels[:2], labels[1 + len(policies)]]))
            scores = [coloring.scores(truth, predicted) for predicted in labels]
            columns[:] = scores[0]
            return [list(each.values()) for each in scores]

        values = sharding.among_processes(lambda part: np.array(list(map(scored, part))), rows)
        flooded, *played = mean_rows(values, columns)
        early, whole = played[: len(policies)], played[len(policies) :]
        table = {
            "watershed": flooded,
            **seed_rows("first step", early),
            **seed_rows("agent", whole),
        }
        if folder:
            _draw_labels(drawn, folder / "segmentations.png")
            self._draw_episode(learner, policies[0], first, folder / "episode.png")
        notes = ("The watershed was tuned on these images.",) * (not self.knows_its_data)
        return Report(
            f"Mean of {len(rows)} unseen images", table, {"images": len(rows)}, notes, whole
        )

    def _draw_episode(
        self, agent: Agent, policy: PyTree, dataset: coloring.Dataset, path: Path
    ) -> None:
        size = [min(side + side % 2, _CROPS[dataset.shapes.shape[1]]) for side in dataset.shapes[0]]
        settings: Json = self._settings() | {"max_instances": None}
        params = coloring.Params(dataset, size, reward_parts=True, **settings)
        play = functools.partial(agent.play, index=0, record=lambda _, timestep: timestep)
        state, stacked = jax.device_get(jax.jit(play)(policy, jax.random.key(0), params))
        steps = [jax.tree.map(lambda a, t=t: a[t], stacked) for t in range(len(stacked.reward))]
        figures.save(coloring.render(state, steps, params), path)

    def _check_scorable(self, test: coloring.Dataset, train: coloring.Dataset) -> None:
        if test.labels is None or train.labels is None:
            path = self.data if train.labels is None and self.knows_its_data else self.test_data
            raise InputError(f"{path or 'the test data'}: no labels")
        if (test.images.ndim, test.images.shape[-1]) != (train.images.ndim, train.images.shape[-1]):
            raise InputError(f"{self.test_data} holds {test}, but the training data is {train}")
        rules = [each.provenance.get("intensity", "range") for each in (train, test)]
        if rules[0] != rules[1]:
            remark(
                f"the training images were scaled by {rules[0]}, the test images by {rules[1]}; "
                "build both with one --intensity"
            )

    def _settings(self) -> Json:
        own = {*_OWN_SETTINGS, *(each.name for each in dataclasses.fields(DatasetTask))}
        return {name: value for name, value in config.settings(self).items() if name not in own}

    def _params(self, rows: np.ndarray, augment: str = "none") -> coloring.Params:
        space = self._read(self.data, rows[:1]).images.shape[1:-1]
        size = self.size or tuple(min(side + side % 2, _CROPS[len(space)]) for side in space)
        only_flips = dict.fromkeys(vars(coloring.Augment()), False)
        only_flips |= {"mirror": True, "flip": True, "turn": True}
        choices: dict[str, bool | coloring.Augment] = {
            "all": True,
            "upright": coloring.Augment(flip=False, turn=False),
            "flips": coloring.Augment(**only_flips),
            "none": False,
        }
        data = self.data or coloring.sample_dataset()
        return coloring.Params(data, size, choices[augment], indices=rows, **self._settings())

    def _sources(self) -> Sequence[str]:
        if not self.data:
            return coloring.sample_dataset().names
        header = datafile.read_header(self.data, self.name)
        names = header.texts("names")
        return groups_of(names, header.texts("sources")) if header.version > 1 else names

    def _marks(self, data: coloring.Dataset | str | None, rows: np.ndarray) -> np.ndarray:
        if isinstance(data, str):
            return datafile.read_header(data, self.name).marks(rows, read_rows)
        return self._read(data, rows).marks()

    def _read(self, data: coloring.Dataset | str | None, rows: np.ndarray) -> coloring.Dataset:
        if isinstance(data, str):
            return coloring.load(data, rows)
        return (data or coloring.sample_dataset()).subset(rows)


def _draw_labels(drawn: list[tuple[np.ndarray, list[np.ndarray]]], path: Path) -> None:
    titles = "truth", "watershed", "first step", "agent"
    figure, axes = figures.panels(len(drawn), len(titles), pictures=True)
    for panels, (image, each) in zip(axes, drawn, strict=True):
        for axis, title, labels in zip(panels, titles, each, strict=True):
            axis.imshow(overlay(image, labels), interpolation="nearest")
            axis.set_title(title, fontsize=10)
    figures.save(figure, path)
