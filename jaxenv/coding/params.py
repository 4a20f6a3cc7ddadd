"""A coding dataset on the device, with the task's weights and modes."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.coding.dataset import KIND, Dataset, read_rows
from jaxenv.coding.grid import grid_text
from jaxenv.coding.settings import Preset, Settings
from jaxenv.coding.tables import LaneTables, Tables, laid_out, padded
from jaxenv.core import platform
from jaxenv.core.checks import Numbers, checked_weight, is_traced
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams
from jaxenv.core.settings import values_of
from jaxenv.core.sources import Source, hash_of
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.files import PathLike

_PICTURES_AT_ONCE = 64
_FEWEST_PADDED = 256
_SENSITIVITY_FLOOR = 1e-2


class Params(EnvParams):
    """The parameters of the coding environment. Pass them as an argument; never close over them.

    The weights and ranges are pytree leaves, so `params.replace(distortion_weight=w)` recompiles
    nothing and works under `vmap`. The other settings are static.

    Args:
        dataset: the pictures, or their file. `fit` reads a file straight onto the devices, in
            parts if it is too large for them.
        distortion_weight: the price of one unit of distortion; by default 0.1.
        legacy_flags: reproduce the published environment's slip in features 0, 2 and 3.
        preset: what gives the defaults of the settings: "paper", or "data" for the best that the
            dataset allows. By default "paper" for a dataset with the paper's blocks and QPs.
        indices: use only the pictures at these positions.
        **settings: the others of `Settings`.
    """

    weight_names: ClassVar[tuple[str, ...]] = (
        "distortion_weight",
        "overshoot_weight",
        "weight_range",
        "budget_range",
    )
    interface = ("block", "qps", "cues_only", "num_cues", "features_only", "observe_sensitivity")
    data: Tables | LaneTables
    distortion_weight: jax.Array
    overshoot_weight: jax.Array
    weight_range: jax.Array | None
    budget_range: jax.Array | None
    distortion: str
    grid: tuple[int, int]
    block: int
    qps: tuple[int, ...]
    cues_only: bool
    num_cues: int
    legacy_flags: bool
    features_only: bool
    observe_sensitivity: bool
    guide_model: str | None
    guide_input: tuple[int, int] | None

    def __init__(
        self,
        dataset: Dataset | PathLike,
        distortion_weight: Numbers | None = None,
        legacy_flags: bool = False,
        *,
        preset: Preset | None = None,
        indices: datafile.Indices = None,
        **settings: object,
    ) -> None:
        if isinstance(dataset, Dataset):
            header, first = None, dataset if indices is None else dataset.subset(indices)
        elif isinstance(dataset, str | os.PathLike):
            header = datafile.read_header(dataset, KIND)
            rows = datafile.row_indices(indices, header.rows)
            first = read_rows(header, rows[:1])
        else:
            raise InputError(
                f"Params needs a coding.Dataset or its file, not {type(dataset).__name__}"
            )
        for name in settings:
            check_choice("setting", name, values_of(Settings(), Settings))
        given: Json = settings | {"distortion_weight": distortion_weight}
        chosen = Settings(**given).resolved(first, preset)
        distortion, cues_only = str(chosen.distortion), chosen.cues_only
        observe_sensitivity = chosen.observe_sensitivity
        check_choice("distortion table", distortion, first.distortions)
        if observe_sensitivity and first.sensitivity is None:
            raise InputError("observe_sensitivity needs a dataset built with a classifier")
        if cues_only and (first.cues is None or observe_sensitivity):
            raise InputError("cues_only needs a dataset with cues, and no observe_sensitivity")
        if not (cues_only or first.has_pixels):
            raise InputError("this dataset has no pixels, so it needs cues_only")
        tiles, features_only = platform.tuning().tiles, chosen.features_only or cues_only

        def tables(part: Dataset) -> Tables | LaneTables:
            cues = part.cues if cues_only else None
            features = _fixed_features(part, legacy_flags) if cues is None else cues
            if observe_sensitivity and part.sensitivity is not None:
                sensitivity = np.log(part.sensitivity + np.float32(_SENSITIVITY_FLOOR))
                features = np.concatenate([features, sensitivity[..., None]], axis=-1)
            pixels = None if features_only else part.pixels
            return laid_out(tiles, pixels, features, part.bpp, part.distortions[distortion])

        def read(part: np.ndarray) -> Tables | LaneTables:
            assert header is not None
            if not features_only:
                return tables(read_rows(header, rows[part]))
            # The features come from the pixels, which must not pile up in memory.
            blocks = np.array_split(rows[part], -(-len(part) // _PICTURES_AT_ONCE))
            parts = [tables(read_rows(header, block)) for block in blocks]
            return jax.tree.map(lambda *each: np.concatenate(each), *parts)

        if header is not None:
            hashes = functools.partial(header.hashes, rows, read_rows)
            source = Source(len(rows), read, lambda: header.fingerprint_of(rows), hashes)
        elif features_only:  # the dataset itself is let go, with its pixels
            hashed = (
                first.bpp,
                first.distortions[distortion],
                first.cues if cues_only else first.mask_means,
            )
            source = Source.of(tables(first), lambda: hash_of(hashed), first.hashes().copy)
        else:
            source = Source.of(tables(first), first.fingerprint, first.hashes)
        photos, origin = first.sources, first.origin
        groups = functools.partial(header.texts, "sources", rows) if header else lambda: photos
        origin = header.origin(rows, is_loaded=False) if header else origin
        super().__init__(
            source=dataclasses.replace(source, groups=groups, origin=origin),
            distortion=distortion,
            grid=first.grid,
            block=first.block,
            qps=first.qps,
            cues_only=bool(cues_only),
            num_cues=first.num_cues if cues_only else 0,
            legacy_flags=bool(legacy_flags),
            features_only=bool(features_only),
            observe_sensitivity=bool(observe_sensitivity),
            guide_model=first.provenance.get("model"),
            guide_input=(size := first.provenance.get("model_input")) and tuple(size),
            **{name: self._checked(name, getattr(chosen, name)) for name in self.weight_names},
        )

    def replace(self, **weights: object) -> Self:
        """A copy with other weights, sharing the data. Nothing recompiles, and `vmap` works.

        Where episodes draw their weight, `distortion_weight` narrows the range to that one.
        """
        copy, weight = super().replace(**weights), weights.get("distortion_weight")
        if weight is None or copy.weight_range is None or "weight_range" in weights:
            return copy
        return copy.replace(weight_range=jnp.full(2, copy.distortion_weight))

    def extent(self) -> tuple[int | jax.Array, int | jax.Array]:
        """How many blocks a picture has, and how many are in each row."""
        return self.grid[0] * self.grid[1], self.grid[1]

    def _checked(self, name: str, value: PyTree) -> PyTree:
        return (_checked_range if name.endswith("_range") else checked_weight)(name, value)

    def __repr__(self) -> str:
        weights = self.weights
        if self.budget_range is None:
            del weights["overshoot_weight"]
        shown = ", ".join(f"{k}={v!s}" for k, v in weights.items() if v is not None)
        return (
            f"coding.Params({len(self)} pictures, {grid_text(self.grid, self.block)}, "
            f"distortion={self.distortion!r}, {shown})"
        )


class Padded(Params):
    """The same episodes with idle steps at their end, so that many grids share one program."""

    weight_names = (*Params.weight_names, "real")
    real: tuple[jax.Array, jax.Array]

    def __init__(self, params: Params) -> None:
        count = max(4 ** math.ceil(math.log2(math.prod(params.grid)) / 2), _FEWEST_PADDED)
        columns = max(min(count, _FEWEST_PADDED), 2 ** (params.grid[1] - 1).bit_length())
        data = padded(params.source.read(np.arange(len(params))), count)
        kept = {name: value for name, value in vars(params).items() if name != "source"}
        real = tuple(map(np.int32, params.extent()))
        EnvParams.__init__(
            self, **kept | {"data": data, "grid": (count // columns, columns), "real": real}
        )

    def extent(self) -> tuple[jax.Array, jax.Array]:
        """Of the picture itself."""
        return self.real


def _fixed_features(dataset: Dataset, legacy_flags: bool) -> np.ndarray:
    """float32 (pictures, CTUs, 11): the features that no action changes."""

    def neighbors(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values.reshape(-1, *dataset.grid), ((0, 0), (1, 1), (1, 1)))
        sides = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
        return np.stack(sides, axis=-1).reshape(*values.shape, 4)

    ratio = dataset.mask_means
    around = neighbors(ratio)
    flags = around > 0
    if legacy_flags:
        exists = neighbors(np.ones_like(ratio)) > 0
        flags[:, 1:] = (exists & flags[..., 1:2])[:, 1:]
    own = ratio[..., None]
    whole = np.broadcast_to(own.mean(1, keepdims=True), own.shape)
    return np.concatenate([flags, own > 0, around, whole, own], axis=-1, dtype=np.float32)


def _checked_range(name: str, bounds: PyTree) -> jax.Array | None:
    if bounds is None:
        return None
    checked = checked_weight(name, bounds)
    if checked.shape != (2,) or not (is_traced(bounds) or 0 < bounds[0] <= bounds[1]):
        raise InputError(f"{name} must be (low, high) with 0 < low <= high, not {bounds!r}")
    return checked
