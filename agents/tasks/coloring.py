"""Instance coloring on a user's images."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agents.store.migrations import crop_size
from agents.tasks import coloring_scores
from agents.tasks.data import DataOptions, Splits
from agents.tasks.tiling import Recipe
from jaxenv import coloring
from jaxenv.coloring.dataset import groups_of, sources_in
from jaxenv.coloring.objects import measure_objects, spread
from jaxenv.coloring.rescaling import rescaled_dataset
from jaxenv.coloring.scenes import opened
from jaxenv.core import InputError
from jaxenv.core.errors import import_extra, remark
from jaxenv.core.settings import among
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.suite import Task

_SAME_SIZE = 1.3
_SIZES = ("diameter", "min_pixels", "image_diameters")
_AUGMENTS: dict[str, object] = {
    "all": True,
    "crowd": coloring.Augment(crowd=True),
    "upright": coloring.Augment(flip=False, turn=False),
    "flips": ("mirror", "flip", "turn"),
    "none": False,
}


@dataclass(frozen=True, kw_only=True)
class ColoringOptions(DataOptions, coloring.Rules, coloring.Weights):
    """Settings of the coloring environment. Their defaults come from the preset."""

    preset: Literal["data", "cremi", "leaves"] = "data"
    """data suits the objects' size and density. cremi and leaves are the paper's."""
    size: tuple[int, ...] | None = None
    """The training crop, one number or one for each axis."""
    augment: Literal["all", "crowd", "upright", "flips", "none"] = "all"
    """crowd overlaps glowing objects; upright never tips a scene; flips only flips and turns."""
    min_pixels: int | None = None
    """Smaller predicted instances count as background; by default a twentieth of the median."""


def coloring_task(name: str, values: Json) -> Task:
    """It is scored on whole images. "zoom" rescales them for a policy that was fine-tuned."""
    splits, zoom = _splits(values), values.get("zoom", 1)
    preset = values.get("preset") or ("data" if "diameter" in values else "cremi")
    settings = among(values, coloring.Rules, coloring.Weights)
    settings |= {k: values[k] for k in ("size", "augment", "fit", "reward_parts") if k in values}

    def over(split: str, /, **settings: PyTree) -> coloring.Params:
        if zoom == 1:
            return coloring.Params(splits[split].data, indices=splits[split].rows, **settings)
        params = coloring.Params(rescaled_dataset(splits.read(split), zoom), **settings)
        as_given = opened(*splits[split])[0].hashes
        return params.with_source(dataclasses.replace(params.source, hashes=as_given))

    def training(size: PyTree = None, augment: PyTree = "all", **settings: PyTree) -> PyTree:
        import_extra("skimage", "coloring")  # what scoring needs fails now, before training
        if "test" in splits:
            _check_scorable(splits.read("train", [0]), splits.read("test", [0]), values)
        size = crop_size(size, lambda: opened(splits["train"].data, None)[1].shapes)
        augment = _AUGMENTS[augment] if isinstance(augment, str) else augment
        return over("train", size=size, augment=augment, preset=preset, **settings)

    @functools.cache
    def described() -> Json:
        """A stored run has it all, so that its training data need not be at hand."""
        return values if "image_axes" in values else training(**settings).describe()

    def data(split: str, /, **changes: PyTree) -> coloring.Params:
        if split == "train":
            return training(**changes)
        chosen = Recipe.of(described() | {"preset": preset}).settings
        chosen |= {k: v for k, v in changes.items() if k in chosen and v is not None}
        size = crop_size(described().get("size"), lambda: opened(*splits[split])[1].shapes)
        return over(split, size=size, **chosen | {"max_instances": None})

    def origin() -> Json:
        sizes = {} if preset == "data" else _measured(splits).sizes
        sizes |= {k: values[k] for k in (*_SIZES, "zoom") if values.get(k) is not None}
        return splits.origin() | {"preset": preset} | sizes

    scorer = functools.partial(coloring_scores.on_whole_images, splits, values | {"preset": preset})
    return Task(name, coloring, settings, data, scorer, origin=origin)


def fine_tuning(values: Json, earlier: Json) -> Json:
    """The values, with a "zoom" if the objects are much larger or smaller than an earlier run's."""
    objects = _measured(_splits(values))
    zoom = (earlier.get("diameter") or objects.diameter) * earlier.get("zoom", 1) / objects.diameter
    if 1 / _SAME_SIZE < zoom < _SAME_SIZE:
        return values
    remark(
        f"these objects have a diameter of {objects.diameter:g} pixels, so the images are "
        f"rescaled by {zoom:.2f} for the policy, in training and whenever the run is used"
    )
    is_given = values.get("min_pixels") != earlier.get("min_pixels")
    sizes = {k: v for k, v in objects.sizes.items() if k != "min_pixels" or not is_given}
    return values | sizes | {"zoom": zoom}


def _splits(values: Json) -> Splits:
    def groups(data: coloring.Dataset | str) -> Sequence[str]:
        if not isinstance(data, str):
            return groups_of(data.names, data.sources)
        header = datafile.read_header(data, "coloring")
        return groups_of(header.texts("names"), sources_in(header, np.arange(header.rows)))

    def fingerprint(file: str) -> str:
        return datafile.read_header(file, "coloring").fingerprint

    return Splits(values, groups, coloring.load, fingerprint, lambda _: coloring.sample_dataset())


def _measured(splits: Splits) -> coloring.Objects:
    return measure_objects(splits.read("train", spread(len(splits["train"].rows))))


def _check_scorable(train: coloring.Dataset, test: coloring.Dataset, values: Json) -> None:
    if train.labels is None or test.labels is None:
        path = values.get("data" if train.labels is None else "test_data")
        raise InputError(f"{path}: no labels")
    if (test.shapes.shape[1], test.channels) != (train.shapes.shape[1], train.channels):
        raise InputError(f"{values['test_data']} holds {test}, but the training data is {train}")
    rules = [each.provenance.get("intensity", "range") for each in (train, test)]
    if rules[0] != rules[1]:
        remark(
            f"the training images were scaled by {rules[0]}, the test images by {rules[1]}; "
            "build both with one --intensity"
        )
