"""Instance coloring: its settings, its agents, and which images they are scored on."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import numpy as np

from agents.tasks import coloring_scores
from agents.tasks.base import NOT_A_FLAG, DatasetTask, Task, agents_for
from agents.tasks.tiling import Reader
from agents.training import Agent, Learner, config
from agents.training.scores import Report, seed_rows
from jaxenv import coloring
from jaxenv.coloring.baselines import Labeled
from jaxenv.coloring.dataset import groups_of, read_rows, sources_in
from jaxenv.coloring.metrics import SMALLEST_INSTANCE
from jaxenv.coloring.objects import measure_objects, spread
from jaxenv.coloring.rescaling import rescaled_dataset
from jaxenv.coloring.scenes import Index, opened
from jaxenv.core import InputError
from jaxenv.core.errors import import_extra, remark
from jaxenv.core.settings import unresolved, values_of
from jaxenv.core.types import Json, PyTree, Weights
from jaxenv.io import datafile

_CROPS = {2: 96, 3: 32}
_TUNING_IMAGES = 16
_TUNING_SIDES = {2: 256, 3: 64}
_OF_THE_DATA = ("image_axes", "image_channels", "intensity", "channels")
_SAME_SIZE = 1.3
_AUGMENTS: dict[str, bool | coloring.Augment] = {
    "all": True,
    "crowd": coloring.Augment(crowd=True),
    "upright": coloring.Augment(flip=False, turn=False),
    "flips": coloring.Augment(
        **{k: k in ("mirror", "flip", "turn") for k in dataclasses.asdict(coloring.Augment())}
    ),
    "none": False,
}


@dataclass(frozen=True, kw_only=True)
class ColoringTask(DatasetTask, coloring.Rules, coloring.Weights):
    """Settings of the coloring environment. Their defaults come from the preset."""

    preset: Literal["data", "cremi", "leaves"] = "data"
    """data suits the objects' size and density. cremi and leaves are the paper's."""
    size: tuple[int, ...] | None = None
    """The training crop, one number or one for each axis; with the paper's presets up to 96."""
    augment: Literal["all", "crowd", "upright", "flips", "none"] = "all"
    """crowd overlaps glowing objects; upright never tips a scene; flips only flips and turns."""
    min_pixels: int | None = None
    """Smaller predicted instances count as background; by default a twentieth of the median."""
    # Kept with the run, so that `segment` knows them without the training data.
    diameter: float | None = field(default=None, metadata=NOT_A_FLAG)
    image_diameters: tuple[float, ...] | None = field(default=None, metadata=NOT_A_FLAG)
    # The factor on the images' sides that shows a fine-tuned policy objects of its own size.
    zoom: float = field(default=1.0, metadata=NOT_A_FLAG)
    image_axes: int = field(default=2, metadata=NOT_A_FLAG)
    image_channels: int = field(default=1, metadata=NOT_A_FLAG)
    intensity: str = field(default="range", metadata=NOT_A_FLAG)
    channels: tuple[int | str, ...] | None = field(default=None, metadata=NOT_A_FLAG)

    def learners(self) -> dict[str, Learner]:
        """The default, the same network trained on the labels, and the paper's."""
        return agents_for("coloring", coloring, "counterfactual")

    def starting_from(self, earlier: Task) -> Self:
        """The images are rescaled where their objects are much larger or smaller than its own."""
        assert isinstance(earlier, ColoringTask)
        objects = measure_objects(self._index.read(spread(len(self._index.shapes))))
        zoom = (earlier.diameter or objects.diameter) * earlier.zoom / objects.diameter
        if 1 / _SAME_SIZE < zoom < _SAME_SIZE:
            return self
        remark(
            f"these objects have a diameter of {objects.diameter:g} pixels, so the images are "
            f"rescaled by {zoom:.2f} for the policy, in training and whenever the run is used"
        )
        own = {"min_pixels": self.min_pixels} if self.min_pixels != earlier.min_pixels else {}
        return config.with_settings(self, objects.sizes | own | {"zoom": zoom})

    def anchored(self) -> Self:
        """Also note what kind of images the data holds, and the settings that it led to."""
        described, given = self._training.describe(), config.settings(self)
        if "diameter" not in described:
            rows = self._split.train
            objects = measure_objects(self._index.read(rows[spread(len(rows))]))
            described |= objects.sizes
        open_ = [
            *unresolved(self),
            *(k for k in ("size", "diameter", "min_pixels", "image_diameters") if given[k] is None),
        ]
        found = {name: described[name] for name in (*open_, *_OF_THE_DATA)}
        return config.with_settings(super().anchored(), found)

    @property
    def smallest(self) -> int:
        """`min_pixels`, for a run that may not have measured its objects."""
        return SMALLEST_INSTANCE if self.min_pixels is None else self.min_pixels

    def like(self, described: Json) -> Self:
        """Scoring and labeling never augment, so that setting is left out."""
        settings = {name: value for name, value in described.items() if name != "augment"}
        return super().like(settings | {"preset": "cremi"})  # the settings leave it nothing to give

    def training_params(self) -> coloring.Params:
        """The parameters over the training images. What scoring needs is checked here, early."""
        import_extra("skimage", "coloring")
        first = self._read(self.data, np.arange(1))
        self._check_scorable(self._read(self.test_data or self.data, np.arange(1)), first)
        return self._training

    def inference_params(self, dataset: coloring.Dataset) -> coloring.Params:
        """Parameters that take a dataset's images whole."""
        settings: Json = self._settings() | {"warm_start_steps": 0, "max_instances": None}
        return coloring.Params(dataset, dataset.shapes.max(0).tolist(), **settings)

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Scores on whole images: Otsu, a watershed, the agent's first step, and its episode."""
        assert isinstance(learner, Agent)
        (data, rows), (tuning_data, others) = self._test_rows(), self._tuning_rows()
        tuning, first = (
            self._read(tuning_data, others[spread(len(others))]),
            self._read(data, rows[:1]),
        )
        self._check_scorable(first, tuning)
        if (first.shapes.shape[1], first.channels) != (self.image_axes, self.image_channels):
            raise InputError(
                f"the test data is {first}, unlike the images that the agent learned on"
            )

        def read(row: int) -> Labeled:
            return self._read(data, np.array([row])).example(0)  # type: ignore[return-value]

        corner = (slice(_TUNING_SIDES[self.image_axes]),) * self.image_axes
        chosen = range(0, len(tuning), -(-len(tuning) // _TUNING_IMAGES))
        examples: PyTree = [tuple(a[corner] for a in tuning.example(i)) for i in chosen]  # type: ignore[index]
        tuned_on = examples, measure_objects(tuning), self.smallest
        readers = [Reader(self.inference_params, learner, policy, self.zoom) for policy in policies]
        if folder:
            first = rescaled_dataset(first, self.zoom)
            size = [min(side + side % 2, _CROPS[self.image_axes]) for side in first.shapes[0]]
            settings: Json = self._settings() | {"max_instances": None}
            params = coloring.Params(first, size, reward_parts=True, **settings)
            draw_episode = coloring_scores.episode_drawer(readers[shown], params)
        simple = coloring_scores.baselines(*tuned_on)
        early = [coloring_scores.first_step(reader, *tuned_on) for reader in readers]
        whole = [coloring_scores.whole_episode(reader) for reader in readers]
        found = coloring_scores.scored(
            [*early, *whole, *simple.values()], read, rows, self.smallest
        )
        own = found[len(early) : 2 * len(early)]
        table = dict(zip(simple, found[2 * len(early) :], strict=True))
        table |= seed_rows("first step", found[: len(early)]) | seed_rows("agent", own)
        if folder:
            drawn = {
                "watershed": simple["watershed"],
                "first step": early[shown],
                "agent": whole[shown],
            }
            coloring_scores.draw_labels(
                drawn, read, rows, self.smallest, folder / "segmentations.png"
            )
            draw_episode(folder / "episode.png")
        notes = ("Otsu, the watershed and the first step were tuned on these images.",)
        title, count = f"Scores on {len(rows)} unseen images", {"images": len(rows)}
        return Report(title, table, count, notes * (not self.knows_its_data), own)

    @functools.cached_property
    def _training(self) -> coloring.Params:
        settings = self._settings() | {"preset": self.preset}
        size = self.size if self.preset == "data" else self.size or self._within_images()
        return self._over(self._split.train, size, **settings)

    @functools.cached_property
    def _index(self) -> Index:
        return opened(self.data or coloring.sample_dataset(), None)[1]

    def _within_images(self) -> tuple[int, ...]:
        largest = self._index.shapes.max(0)
        return tuple(np.minimum(largest + largest % 2, _CROPS[len(largest)]).tolist())

    def _check_scorable(self, test: coloring.Dataset, train: coloring.Dataset) -> None:
        if test.labels is None or train.labels is None:
            path = self.data if train.labels is None and self.knows_its_data else self.test_data
            raise InputError(f"{path or 'the test data'}: no labels")
        if (test.shapes.shape[1], test.channels) != (train.shapes.shape[1], train.channels):
            raise InputError(f"{self.test_data} holds {test}, but the training data is {train}")
        rules = [each.provenance.get("intensity", "range") for each in (train, test)]
        if rules[0] != rules[1]:
            remark(
                f"the training images were scaled by {rules[0]}, the test images by {rules[1]}; "
                "build both with one --intensity"
            )

    def _settings(self) -> Json:
        """Those of `Params`, without measuring any objects. The command scores every instance."""
        settings = values_of(self, coloring.Rules) | values_of(self, coloring.Weights)
        settings["score_all"] = self.score_all is not False
        return settings | {"preset": "leaves" if self.preset == "leaves" else "cremi"}

    def _params(self, rows: np.ndarray) -> coloring.Params:
        task = self.anchored()
        return self._over(rows, task.size, augment=False, **task._settings())  # noqa: SLF001

    def _over(
        self, rows: np.ndarray, size: Sequence[int] | None, **settings: PyTree
    ) -> coloring.Params:
        settings = {"augment": _AUGMENTS[self.augment]} | settings
        if self.zoom == 1:
            return coloring.Params(
                self.data or coloring.sample_dataset(), size, indices=rows, **settings
            )
        seen = rescaled_dataset(self._read(self.data, rows), self.zoom)
        params = coloring.Params(seen, size, **settings)
        hashes = functools.partial(self._hashes, self.data, rows)  # of the images as given
        return params.with_source(dataclasses.replace(params.source, hashes=hashes))

    def _sources(self) -> Sequence[str]:
        if not self.data:
            return coloring.sample_dataset().names
        header = datafile.read_header(self.data, self.name)
        return groups_of(header.texts("names"), sources_in(header, np.arange(header.rows)))

    def _hashes(self, data: coloring.Dataset | str | None, rows: np.ndarray) -> np.ndarray:
        if isinstance(data, str):
            return datafile.read_header(data, self.name).hashes(rows, read_rows)
        return self._read(data, rows).hashes()

    def _read(self, data: coloring.Dataset | str | None, rows: np.ndarray) -> coloring.Dataset:
        if isinstance(data, str):
            return coloring.load(data, rows)
        return (data or coloring.sample_dataset()).subset(rows)
