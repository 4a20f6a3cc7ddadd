"""A coloring dataset on the device, with the task's weights and settings."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxenv.coloring.dataset import Dataset
from jaxenv.coloring.objects import Objects, crop_capacity, in_pieces, measure_objects, spread
from jaxenv.coloring.scenes import Index, Scenes, opened, source_of
from jaxenv.coloring.settings import PRESETS, Augment, Rules, Settings, Weights
from jaxenv.core import platform
from jaxenv.core.checks import checked_weight
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams, as_json
from jaxenv.core.settings import fallbacks
from jaxenv.core.sources import Source
from jaxenv.core.types import Json
from jaxenv.io import datafile
from jaxenv.io.files import PathLike

_PRESET_SIZES = {2: (224, 224), 3: (32, 64, 64)}
_AUGMENTED_AREA = 2  # how much more an augmented crop can show


class Params(EnvParams):
    """The parameters of the coloring environment. Pass them as an argument.

    The four weights are pytree leaves, so `params.replace(split_weight=w)` recompiles nothing and
    works under `vmap`. The other settings are static, and are kept in `params.settings`.

    Args:
        dataset: the images, with labels for training or without for inference; or their file.
            `fit` reads a file straight onto the devices, in parts if it is too large for them.
        size: the crop, one number or one for each axis. By default it suits the objects. With the
            paper's presets it is 224x224 or 32x64x64. It is no larger than the largest image.
        augment: True for the usual augmentations, an `Augment`, or the names of those to use.
            By default it is on, unless a preset is named. `reset(index=...)` never augments.
        preset: what gives the defaults of the settings: the paper's "cremi" or "leaves", or "data"
            for those that suit the labeled objects' size and density. By default "data", or "cremi"
            for images without labeled objects.
        indices: use only the images at these positions.
        **settings: those of `Weights` and `Rules`, `fit` and `reward_parts`.
    """

    weight_names = tuple(fallbacks(Weights()))
    interface = ("image_axes", "image_channels", "steps", "observe_colors", "observe_actions")
    data: Scenes
    settings: Settings
    objects: Objects | None
    in_pieces: bool
    intensity: str
    channels: tuple[int | str, ...] | None
    split_weight: jax.Array
    merge_weight: jax.Array
    first_background_weight: jax.Array
    background_weight: jax.Array

    def __init__(
        self,
        dataset: Dataset | PathLike,
        size: int | Sequence[int] | None = None,
        augment: bool | Augment | Sequence[str] | None = None,
        *,
        preset: str | None = None,
        indices: datafile.Indices = None,
        **settings: object,
    ) -> None:
        source, index = opened(dataset, indices)
        if preset is None:
            has_objects = index.ids is not None and index.ids[spread(source.count)].any()
            preset = "data" if has_objects else "cremi"
            augment = bool(has_objects) if augment is None else augment
        if isinstance(augment, Sequence) and augment:
            for name in augment:
                check_choice("augmentation", name, vars(Augment()))
            augment = Augment(**{name: name in augment for name in vars(Augment())})
        check_choice("preset", preset, (*PRESETS, "data"))
        known = [*self.weight_names, *(f.name for f in dataclasses.fields(Settings) if f.repr)]
        for name in settings:
            check_choice("setting", name, known)
        space, objects = tuple(index.shapes.max(0).tolist()), None
        if preset == "data":
            objects = measure_objects(index.read(spread(source.count)))
            size = tuple(map(min, objects.crop, space)) if size is None else size
        chosen = fallbacks(Weights()) | fallbacks(Rules())
        chosen |= objects.settings if objects else PRESETS[preset]
        chosen |= {name: value for name, value in settings.items() if value is not None}
        weights = {name: checked_weight(name, chosen.pop(name)) for name in self.weight_names}
        for name in ("ring_radii", "core_ratios"):
            chosen[name] = tuple(np.atleast_1d(chosen[name]).tolist())
        chosen.setdefault("max_steps", chosen["steps"])
        size = _crop_size(size, space)
        is_asked = "max_instances" in chosen
        if objects and not is_asked and chosen.get("fit") != "resize":
            chosen["max_instances"] = crop_capacity(index, size)
        if not (isinstance(augment, Augment) and augment.crowd):
            chosen["max_instances"] = _capacity(index, size, chosen)
        elif not is_asked:
            chosen["max_instances"] = 2 * _capacity(index, size, chosen)
        if index.ids is None and chosen.get("warm_start_steps"):
            raise InputError("warm_start_steps needs a dataset with labels")
        augmentation = augment if isinstance(augment, Augment) else Augment() if augment else None
        products = platform.tuning().products
        is_flat = index.ids is not None and len(size) == 2
        super().__init__(
            source=source,
            settings=Settings(size=size, augment=augmentation, products=products, **chosen),
            objects=objects,
            in_pieces=is_flat and in_pieces(index.read(spread(source.count, 4))),
            intensity=index.provenance.get("intensity", "range"),
            channels=(channels := index.provenance.get("channels")) and tuple(channels),
            **weights,
        )

    @functools.cached_property
    def source(self) -> Source:
        """The same rows on the host, or in their file."""
        return source_of(self.data)

    def for_picture(self, picture: np.ndarray) -> Params:
        """The same settings over all of one uint8 (*space, channels) picture, without labels."""
        dataset = Dataset(
            picture[None], np.array([picture.shape[:-1]], np.int32), None, None, ("",)
        )
        settings = dataclasses.replace(
            self.settings,
            size=picture.shape[:-1],
            augment=None,
            max_instances=1,
            warm_start_steps=0,
        )
        return self._with(settings=settings).with_source(opened(dataset, None)[0])

    def describe(self) -> Json:
        """The weights and settings, as a run folder stores them."""
        named = self.weights | dataclasses.asdict(self.settings)
        del named["products"]
        augment = named.pop("augment")
        if self.objects:
            named |= self.objects.sizes
        return {name: as_json(value) for name, value in named.items()} | {
            "augment": [name for name, on in (augment or {}).items() if on],
            "image_axes": len(self.settings.size),
            "image_channels": self.row.images.shape[-1],
            "intensity": self.intensity,
            "channels": as_json(self.channels),
        }

    def __repr__(self) -> str:
        s = self.settings
        return (
            f"coloring.Params({len(self)} images, crop {'x'.join(map(str, s.size))}, "
            f"{s.last_step} steps, split={s.split!r}, augment={s.augment is not None})"
        )


def _crop_size(size: int | Sequence[int] | None, space: tuple[int, ...]) -> tuple[int, ...]:
    if size is None:
        return tuple(map(min, _PRESET_SIZES[len(space)], space))
    sides = np.atleast_1d(size)
    if sides.dtype.kind not in "iu" or sides.shape not in ((1,), (len(space),)):
        raise InputError(f"size must be 1 or {len(space)} whole numbers for this data, not {size}")
    return tuple(np.broadcast_to(sides, len(space)).tolist())


def _capacity(index: Index, size: tuple[int, ...], chosen: Json) -> int:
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
        densest = (np.count_nonzero(index.ids, axis=1) / index.shapes.prod(1)).max()
        share = _AUGMENTED_AREA * math.prod(size) * densest
        asked = max(256, math.ceil(4 * share), int(counts.max()))
    return most if asked is None else min(asked, most)
