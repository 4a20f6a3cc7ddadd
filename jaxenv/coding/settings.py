"""The settings of the coding environment, and their best values for a dataset."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self

from jaxenv.coding.dataset import Dataset
from jaxenv.coding.grid import CTU, PAPER_QPS
from jaxenv.core.errors import check_choice
from jaxenv.core.settings import auto, fallbacks, filled
from jaxenv.core.types import Json

Preset = Literal["data", "paper"]
_CALIBRATED_WEIGHTS = (0.005, 1.5)  # from the finest QP that pays to the coarsest


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The keyword arguments of `coding.Params`, and the flags of `jaxenv train coding`."""

    distortion: str | None = None
    """The table to pay for: cam (the paper's), task, calibrated, masked_error or squared_error."""
    distortion_weight: float = auto(0.1)
    """The price of one unit of distortion. Giving it turns off the default weight_range."""
    weight_range: tuple[float, float] | None = None
    """Draw the distortion weight for each episode, so that one policy covers a whole curve."""
    budget_range: tuple[float, float] | None = None
    """Draw a target size for each episode, in bits per pixel."""
    overshoot_weight: float = 1.0
    """The price of overshooting the target by one block's share of it."""
    observe_sensitivity: bool = auto(False)
    """Show the agent how much each block matters to the model."""
    features_only: bool = auto(False)
    """Hide the pixels, and keep them off the device."""
    cues_only: bool = auto(False)
    """Show only the dataset's cues, which mean the same for every model."""
    legacy_flags: bool = False
    """Reproduce the published environment's slip in features 0, 2 and 3."""

    def resolved(self, dataset: Dataset, preset: Preset | None = None) -> Self:
        """A copy with a value for every setting.

        Args:
            dataset: any of its pictures.
            preset: "paper" fills in the paper's observation and reward, and "data" the best that
                the dataset allows. The default is "paper" for the paper's blocks and QPs, unless
                there is a budget: the paper has none, and its reward is too sparse to plan with.
        """
        is_papers = (dataset.block, dataset.qps) == (CTU, PAPER_QPS) and self.budget_range is None
        preset = preset or ("paper" if is_papers else "data")
        check_choice("preset", preset, ("data", "paper"))
        best = self._best_for(dataset) if preset == "data" else {}
        distortion = self.distortion or best.get("distortion") or next(iter(dataset.distortions))
        weights = self.weight_range
        has_price = any(x is not None for x in (weights, self.distortion_weight, self.budget_range))
        if preset == "data" and distortion == "calibrated" and not has_price:
            weights = _CALIBRATED_WEIGHTS
        chosen = filled(self, fallbacks(self) | best)
        return dataclasses.replace(chosen, distortion=distortion, weight_range=weights)

    def _best_for(self, dataset: Dataset) -> Json:
        if dataset.cues is not None and "calibrated" in dataset.distortions:
            shows_cues = self.features_only is None and not self.observe_sensitivity
            return {"distortion": "calibrated", "cues_only": shows_cues}
        can_plan = dataset.sensitivity is not None and "task" in dataset.distortions
        if self.budget_range is not None and can_plan and self.features_only is None:
            return {"distortion": "task", "observe_sensitivity": True, "features_only": True}
        return {}
