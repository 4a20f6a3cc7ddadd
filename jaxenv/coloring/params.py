"""A coloring dataset on the device, with the task's weights and settings."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxenv.coloring.dataset import Dataset
from jaxenv.coloring.settings import PRESETS, Augment, Settings
from jaxenv.core.checks import checked_weight
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams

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
        dataset: the images, with labels for training or without for inference.
        size: the crop, one number or one for each axis. By default 224x224 or 32x64x64, or the
            largest image where that is smaller.
        augment: True for every augmentation, or an `Augment`.
        preset: "cremi" or "leaves", which gives the defaults of the settings.
        **settings: `split_weight`, `merge_weight`, `first_background_weight`, `background_weight`,
            `steps`, `max_steps`, `split`, `ring_radii`, `ring_stride`, `core_ratios`, `min_size`,
            `scored_seeds`, `scored_neighbors`, `score_all`, `observe_colors`, `observe_actions`,
            `half_resolution`, `warm_start_steps`, `fit`, `max_instances` and `reward_parts`.
    """

    _weights = ("split_weight", "merge_weight", "first_background_weight", "background_weight")
    data: Scenes
    settings: Settings
    split_weight: jax.Array
    merge_weight: jax.Array
    first_background_weight: jax.Array
    background_weight: jax.Array

    def __init__(
        self,
        dataset: Dataset,
        size: Any = None,
        augment: bool | Augment = False,
        *,
        preset: str = "cremi",
        **settings: Any,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InputError(f"Params needs a coloring.Dataset, not {type(dataset).__name__}")
        check_choice("preset", preset, PRESETS)
        known = [*self._weights, *(field.name for field in dataclasses.fields(Settings))]
        for name in settings:
            check_choice("setting", name, known)
        chosen = PRESETS[preset] | {k: v for k, v in settings.items() if v is not None}
        weights = {name: checked_weight(name, chosen.pop(name)) for name in self._weights}
        for name in {"ring_radii", "core_ratios"} & chosen.keys():
            chosen[name] = tuple(np.atleast_1d(chosen[name]).tolist())
        chosen.setdefault("max_steps", chosen.get("steps", Settings.steps))
        size = _crop_size(size, dataset)
        chosen["max_instances"] = _capacity(dataset, size, chosen)
        if dataset.labels is None and chosen.get("warm_start_steps"):
            raise InputError("warm_start_steps needs a dataset with labels")
        augmentation = augment if isinstance(augment, Augment) else Augment() if augment else None
        ids = None if dataset.ids is None else dataset.ids.astype(np.uint32)
        arrays = dataset.images, dataset.shapes, dataset.labels, ids
        self._set(
            data=Scenes(*jax.device_put(arrays, may_alias=True)),
            settings=Settings(size=size, augment=augmentation, **chosen),
            **weights,
        )

    def __repr__(self) -> str:
        s = self.settings
        return (
            f"coloring.Params({len(self)} images, crop {'x'.join(map(str, s.size))}, "
            f"{s.last_step} steps, split={s.split!r}, augment={s.augment is not None})"
        )


def _crop_size(size: Any, dataset: Dataset) -> tuple[int, ...]:
    space = dataset.images.shape[1:-1]
    if size is None:
        return tuple(map(min, _PRESET_SIZES[len(space)], space))
    sides = np.atleast_1d(size)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (len(space),)):
        raise InputError(f"size must be 1 or {len(space)} whole numbers for this data, not {size}")
    return tuple(np.broadcast_to(sides, len(space)).tolist())


def _capacity(dataset: Dataset, size: tuple[int, ...], chosen: dict[str, Any]) -> int:
    """Room for the instances of one crop. `reset` reports a crop that holds more."""
    if dataset.ids is None:
        return 1
    most = max(dataset.ids.shape[1] - 1, 1)
    asked = chosen.get("max_instances")
    whole = (dataset.shapes <= size).all(1) | (chosen.get("fit") == "resize")
    counts = np.count_nonzero(dataset.ids, axis=1) * whole
    if asked is not None and asked < counts.max():
        raise InputError(
            f"{dataset.names[counts.argmax()]} has {counts.max()} instances, but max_instances is "
            f"{asked}; raise it"
        )
    if asked is None and most > 256 and not whole.all():
        # Only part of a large image shows at once. Allow four times its even share.
        share = _AUGMENTED_AREA * math.prod(size) / math.prod(dataset.images.shape[1:-1])
        asked = max(256, math.ceil(4 * share * most), int(counts.max()))
    return most if asked is None else min(asked, most)
