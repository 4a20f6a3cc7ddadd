"""A coloring dataset on the device, with the task's weights and settings."""

from __future__ import annotations

import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxenv.coloring.dataset import KIND, Dataset, read_rows
from jaxenv.coloring.settings import PRESETS, Augment, Settings
from jaxenv.core import platform
from jaxenv.core.checks import checked_weight
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams, as_json
from jaxenv.core.sources import Source
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.files import PathLike

_PRESET_SIZES = {2: (224, 224), 3: (32, 64, 64)}
_AUGMENTED_AREA = 2  # how much more an augmented crop can show


class Scenes(NamedTuple):
    """The dataset's arrays. `ids` keeps the low 32 bits."""

    images: jax.Array
    shapes: jax.Array
    labels: jax.Array | None
    ids: jax.Array | None


class Params(EnvParams):
    """The parameters of the coloring environment. Pass them as an argument.

    The four weights are pytree leaves, so `params.replace(split_weight=w)` recompiles nothing and
    works under `vmap`. The other settings are static, and are kept in `params.settings`.

    Args:
        dataset: the images, with labels for training or without for inference; or their file.
            `fit` reads a file straight onto the devices, in parts if it is too large for them.
        size: the crop, one number or one for each axis. By default 224x224 or 32x64x64, or the
            largest image where that is smaller.
        augment: True for every augmentation, or an `Augment`.
        preset: "cremi" or "leaves", which gives the defaults of the settings.
        indices: use only the images at these positions.
        **settings: `split_weight`, `merge_weight`, `first_background_weight`, `background_weight`,
            `steps`, `max_steps`, `split`, `ring_radii`, `ring_stride`, `core_ratios`, `min_size`,
            `scored_seeds`, `scored_neighbors`, `score_all`, `observe_colors`, `observe_actions`,
            `half_resolution`, `warm_start_steps`, `fit`, `max_instances` and `reward_parts`.
    """

    _weights = ("split_weight", "merge_weight", "first_background_weight", "background_weight")
    data: Scenes
    settings: Settings
    intensity: str
    channels: tuple[int, ...] | None
    split_weight: jax.Array
    merge_weight: jax.Array
    first_background_weight: jax.Array
    background_weight: jax.Array

    def __init__(
        self,
        dataset: Dataset | PathLike,
        size: int | Sequence[int] | None = None,
        augment: bool | Augment = False,
        *,
        preset: str = "cremi",
        indices: datafile.Indices = None,
        **settings: PyTree,
    ) -> None:
        source, index = _opened(dataset, indices)
        check_choice("preset", preset, PRESETS)
        known = [*self._weights, *(f.name for f in dataclasses.fields(Settings) if f.repr)]
        for name in settings:
            check_choice("setting", name, known)
        chosen = PRESETS[preset] | {k: v for k, v in settings.items() if v is not None}
        weights = {name: checked_weight(name, chosen.pop(name)) for name in self._weights}
        for name in {"ring_radii", "core_ratios"} & chosen.keys():
            chosen[name] = tuple(np.atleast_1d(chosen[name]).tolist())
        chosen.setdefault("max_steps", chosen.get("steps", Settings.steps))
        space = source.row.images.shape[:-1]
        size = _crop_size(size, space)
        chosen["max_instances"] = _capacity(index, space, size, chosen)
        if index.ids is None and chosen.get("warm_start_steps"):
            raise InputError("warm_start_steps needs a dataset with labels")
        augmentation = augment if isinstance(augment, Augment) else Augment() if augment else None
        products = platform.tuning().products
        self._set(
            source=source,
            settings=Settings(size=size, augment=augmentation, products=products, **chosen),
            intensity=index.provenance.get("intensity", "range"),
            channels=(channels := index.provenance.get("channels")) and tuple(channels),
            **weights,
        )

    def describe(self) -> Json:
        """The weights and settings, as a run folder stores them."""
        *space, channels = self.row.images.shape
        named = self.weights | dataclasses.asdict(self.settings)
        del named["products"]
        augment = named.pop("augment")
        return {name: as_json(value) for name, value in named.items()} | {
            "augment": [name for name, on in (augment or {}).items() if on],
            "image_axes": len(space),
            "image_channels": channels,
            "intensity": self.intensity,
            "channels": as_json(self.channels),
        }

    def __repr__(self) -> str:
        s = self.settings
        return (
            f"coloring.Params({len(self)} images, crop {'x'.join(map(str, s.size))}, "
            f"{s.last_step} steps, split={s.split!r}, augment={s.augment is not None})"
        )


class _Index(NamedTuple):
    """The small arrays of every image, and a function from its position to its name."""

    shapes: np.ndarray
    ids: np.ndarray | None
    name: Callable[[int], str]
    provenance: Json


def _opened(dataset: Dataset | PathLike, indices: datafile.Indices) -> tuple[Source, _Index]:
    if isinstance(dataset, Dataset):
        held = dataset if indices is None else dataset.subset(indices)
        source = Source.of(_scenes(held), held.fingerprint, held.marks)
        return source, _Index(held.shapes, held.ids, held.names.__getitem__, held.provenance)
    if not isinstance(dataset, str | os.PathLike):
        raise InputError(
            f"Params needs a coloring.Dataset or its file, not {type(dataset).__name__}"
        )
    header = datafile.read_header(dataset, KIND)
    rows = datafile.row_indices(indices, header.rows)
    source = Source(
        len(rows),
        lambda chosen: _scenes(read_rows(header, rows[chosen])),
        lambda: header.fingerprint_of(rows),
        lambda: header.marks(rows, read_rows),
    )
    ids = None if source.row.ids is None else header.arrays["ids"].read(rows)
    shapes = header.arrays["shapes"].read(rows)
    provenance = header.details["provenance"]
    return source, _Index(shapes, ids, lambda i: header.texts("names", rows[[i]])[0], provenance)


def _scenes(dataset: Dataset) -> Scenes:
    ids = None if dataset.ids is None else dataset.ids.astype(np.uint32)
    arrays: PyTree = dataset.images, dataset.shapes, dataset.labels, ids
    return Scenes(*arrays)


def _crop_size(size: int | Sequence[int] | None, space: tuple[int, ...]) -> tuple[int, ...]:
    if size is None:
        return tuple(map(min, _PRESET_SIZES[len(space)], space))
    sides = np.atleast_1d(size)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (len(space),)):
        raise InputError(f"size must be 1 or {len(space)} whole numbers for this data, not {size}")
    return tuple(np.broadcast_to(sides, len(space)).tolist())


def _capacity(index: _Index, space: tuple[int, ...], size: tuple[int, ...], chosen: Json) -> int:
    """Room for the instances of one crop. `reset` reports a crop that holds more."""
    if index.ids is None:
        return 1
    most = max(index.ids.shape[1] - 1, 1)
    asked = chosen.get("max_instances")
    whole = (index.shapes <= size).all(1) | (chosen.get("fit") == "resize")
    counts = np.count_nonzero(index.ids, axis=1) * whole
    if asked is not None and asked < counts.max():
        raise InputError(
            f"{index.name(int(counts.argmax()))} has {counts.max()} instances, but max_instances "
            f"is {asked}; raise it"
        )
    if asked is None and most > 256 and not whole.all():
        # Only part of a large image shows at once. Allow four times its even share.
        share = _AUGMENTED_AREA * math.prod(size) / math.prod(space)
        asked = max(256, math.ceil(4 * share * most), int(counts.max()))
    return most if asked is None else min(asked, most)
