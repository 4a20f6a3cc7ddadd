"""A coding dataset on the device, with the task's weights and modes."""

from __future__ import annotations

import functools
import math
import os
from typing import ClassVar

import jax
import numpy as np

from jaxenv.coding.dataset import KIND, Dataset, read_rows
from jaxenv.coding.grid import grid_text
from jaxenv.coding.tables import LaneTables, Tables, laid_out, padded
from jaxenv.core import platform
from jaxenv.core.checks import Numbers, checked_weight, is_traced
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams
from jaxenv.core.sources import Source, hash_of
from jaxenv.core.types import PyTree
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
        distortion_weight: the price of one unit of distortion.
        distortion: which of the dataset's tables to use; by default its first, which is the
            paper's ("cam") wherever the dataset has that.
        legacy_flags: reproduce the published environment's slip in features 0, 2 and 3.
        features_only: leave the pixels off the device; `observation.pixels` is None.
        observe_sensitivity: add the log of the CTU's sensitivity to the features.
        weight_range: (low, high); draw the distortion weight of each episode, log-uniformly,
            and add its log to the features.
        budget_range: (low, high) in bits per pixel; draw a target size for each episode and add
            three features. Bits then earn nothing, and cost only beyond the target.
        overshoot_weight: the price of overshooting by one CTU's share of the budget.
        cues_only: show the dataset's cues in place of the pixels and the paper's features. A
            build makes them alike for every model, so one policy can serve all.
        indices: use only the pictures at these positions.
    """

    _weights: ClassVar[tuple[str, ...]] = (
        "distortion_weight",
        "overshoot_weight",
        "weight_range",
        "budget_range",
    )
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
        distortion_weight: Numbers = 0.1,
        legacy_flags: bool = False,
        *,
        distortion: str | None = None,
        features_only: bool = False,
        observe_sensitivity: bool = False,
        weight_range: Numbers | None = None,
        budget_range: Numbers | None = None,
        overshoot_weight: Numbers = 1.0,
        cues_only: bool = False,
        indices: datafile.Indices = None,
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
        distortion = distortion or next(iter(first.distortions))
        check_choice("distortion table", distortion, first.distortions)
        if observe_sensitivity and first.sensitivity is None:
            raise InputError("observe_sensitivity needs a dataset built with a classifier")
        if cues_only and (first.cues is None or observe_sensitivity):
            raise InputError("cues_only needs a dataset with cues, and no observe_sensitivity")
        tiles, features_only = platform.tuning().tiles, features_only or cues_only

        def tables(part: Dataset) -> Tables | LaneTables:
            cues = part.cues if cues_only else None
            features = _fixed_features(part, legacy_flags) if cues is None else cues
            if observe_sensitivity and part.sensitivity is not None:
                sensitivity = np.log(part.sensitivity + np.float32(_SENSITIVITY_FLOOR))
                features = np.concatenate([features, sensitivity[..., None]], axis=-1)
            pixels = None if features_only else part.pixels
            return laid_out(tiles, pixels, features, part.bpp, part.distortions[distortion])

        def read(chosen: np.ndarray) -> Tables | LaneTables:
            assert header is not None
            if not features_only:
                return tables(read_rows(header, rows[chosen]))
            # The features come from the pixels, which must not pile up in memory.
            blocks = np.array_split(rows[chosen], -(-len(chosen) // _PICTURES_AT_ONCE))
            parts = [tables(read_rows(header, block)) for block in blocks]
            return jax.tree.map(lambda *each: np.concatenate(each), *parts)

        if header is not None:
            marks = functools.partial(header.marks, rows, read_rows)
            source = Source(len(rows), read, lambda: header.fingerprint_of(rows), marks)
        elif features_only:  # the dataset itself is let go, with its pixels
            hashed = (
                first.bpp,
                first.distortions[distortion],
                first.cues if cues_only else first.mask_means,
            )
            source = Source.of(tables(first), lambda: hash_of(hashed), first.marks().copy)
        else:
            source = Source.of(tables(first), first.fingerprint, first.marks)
        weights = distortion_weight, overshoot_weight, weight_range, budget_range
        self._set(
            source=source,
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
            **{k: self._checked(k, v) for k, v in zip(self._weights, weights, strict=True)},
        )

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

    _weights = (*Params._weights, "real")  # noqa: SLF001
    real: tuple[jax.Array, jax.Array]

    def __init__(self, params: Params) -> None:
        count = max(4 ** math.ceil(math.log2(math.prod(params.grid)) / 2), _FEWEST_PADDED)
        columns = max(min(count, _FEWEST_PADDED), 2 ** (params.grid[1] - 1).bit_length())
        data = padded(params.source.read(np.arange(len(params))), count)
        kept = {name: value for name, value in vars(params).items() if name != "source"}
        real = tuple(map(np.int32, params.extent()))
        self._set(**kept | {"data": data, "grid": (count // columns, columns), "real": real})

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
