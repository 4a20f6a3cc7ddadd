"""A coding dataset on the device, with the task's weights and modes."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxenv.coding.dataset import Dataset
from jaxenv.core.checks import checked_weight, is_traced
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import EnvParams

_SENSITIVITY_FLOOR = 1e-2


class Tables(NamedTuple):
    """Arrays with leading axes (pictures, CTUs)."""

    pixels: jax.Array | None  # uint8 (64, 64, 2), or the same bytes as uint32 (2048,)
    features: jax.Array  # float32 (11,): features 0 to 10; then the log sensitivity, if observed
    bpp: jax.Array  # float32 (30,)
    distortion: jax.Array  # float32 (30,)


class Params(EnvParams):
    """The parameters of the coding environment. Pass them as an argument; never close over them.

    The weights and ranges are pytree leaves, so `params.replace(distortion_weight=w)` recompiles
    nothing and works under `vmap`. The other settings are static.

    Args:
        dataset: the pictures.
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
    """

    _weights = ("distortion_weight", "overshoot_weight", "weight_range", "budget_range")
    data: Tables
    distortion_weight: jax.Array
    overshoot_weight: jax.Array
    weight_range: jax.Array | None
    budget_range: jax.Array | None
    distortion: str
    grid: tuple[int, int]
    legacy_flags: bool

    def __init__(
        self,
        dataset: Dataset,
        distortion_weight: Any = 0.1,
        legacy_flags: bool = False,
        *,
        distortion: str | None = None,
        features_only: bool = False,
        observe_sensitivity: bool = False,
        weight_range: Any = None,
        budget_range: Any = None,
        overshoot_weight: Any = 1.0,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise InputError(
                f"Params needs a coding.Dataset, not {type(dataset).__name__}; "
                "read a file with coding.load"
            )
        distortion = distortion or next(iter(dataset.distortions))
        check_choice("distortion table", distortion, dataset.distortions)
        features = _fixed_features(dataset, legacy_flags)
        if observe_sensitivity:
            if dataset.sensitivity is None:
                raise InputError("observe_sensitivity needs a dataset built with a classifier")
            sensitivity = np.log(dataset.sensitivity + np.float32(_SENSITIVITY_FLOOR))
            features = np.concatenate([features, sensitivity[..., None]], axis=-1)
        tables = (
            None if features_only else _gatherable(dataset.pixels),
            features,
            dataset.bpp.swapaxes(1, 2),
            dataset.distortions[distortion].swapaxes(1, 2),
        )
        self._set(
            data=Tables(*jax.device_put(tables, may_alias=True)),
            distortion_weight=checked_weight("distortion_weight", distortion_weight),
            overshoot_weight=checked_weight("overshoot_weight", overshoot_weight),
            weight_range=_checked_range("weight_range", weight_range),
            budget_range=_checked_range("budget_range", budget_range),
            distortion=distortion,
            grid=dataset.grid,
            legacy_flags=bool(legacy_flags),
        )

    def __repr__(self) -> str:
        weights = {name: getattr(self, name) for name in self._weights}
        if self.budget_range is None:
            del weights["overshoot_weight"]
        shown = ", ".join(f"{k}={v!s}" for k, v in weights.items() if v is not None)
        return (
            f"coding.Params({len(self)} pictures, {self.grid[0]}x{self.grid[1]} CTUs, "
            f"distortion={self.distortion!r}, {shown})"
        )


def _gatherable(pixels: np.ndarray) -> np.ndarray:
    """Accelerators gather the same bytes faster as 32-bit words; a CPU gains nothing."""
    if jax.default_backend() == "cpu":
        return pixels
    return pixels.reshape(*pixels.shape[:2], -1).view(np.uint32)


def _fixed_features(dataset: Dataset, legacy_flags: bool) -> np.ndarray:
    """float32 (pictures, CTUs, 11): the features that no action changes."""

    def neighbors(values: np.ndarray) -> np.ndarray:
        padded = np.pad(values.reshape(-1, *dataset.grid), ((0, 0), (1, 1), (1, 1)))
        sides = padded[:, :-2, 1:-1], padded[:, 2:, 1:-1], padded[:, 1:-1, :-2], padded[:, 1:-1, 2:]
        return np.stack(sides, axis=-1).reshape(*values.shape, 4)

    ratio = dataset._ratio
    around = neighbors(ratio)
    flags = around > 0
    if legacy_flags:
        exists = neighbors(np.ones_like(ratio)) > 0
        flags[:, 1:] = (exists & flags[..., 1:2])[:, 1:]
    own = ratio[..., None]
    whole = np.broadcast_to(own.mean(1, keepdims=True), own.shape)
    return np.concatenate([flags, own > 0, around, whole, own], axis=-1, dtype=np.float32)


def _checked_range(name: str, bounds: Any) -> jax.Array | None:
    if bounds is None:
        return None
    checked = checked_weight(name, bounds)
    if checked.shape != (2,) or not (is_traced(bounds) or 0 < bounds[0] <= bounds[1]):
        raise InputError(f"{name} must be (low, high) with 0 < low <= high, not {bounds!r}")
    return checked
