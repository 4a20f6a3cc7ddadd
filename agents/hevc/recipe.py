"""What a coding policy was trained on, so that a photo can be shown to it in the same way."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Self

from jaxenv import coding
from jaxenv.coding.grid import PAPER_SIZE, grid_of
from jaxenv.core.settings import among, values_of
from jaxenv.core.types import Json


@dataclass(frozen=True, kw_only=True)
class Recipe(coding.Settings):
    """Its settings, and what `coding.Params` says of its data."""

    block: int
    qps: tuple[int, ...]
    grid: tuple[int, int] = grid_of(PAPER_SIZE, PAPER_SIZE)
    num_cues: int = 0
    guide_model: str | None = None
    guide_input: tuple[int, int] | None = None

    @classmethod
    def of(cls, values: Json) -> Self:
        """From what a run stores."""
        return cls(**among(values, cls))

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The bounds of each option of `reset` that episodes draw."""
        bounds = {"weight": self.weight_range, "budget": self.budget_range}
        return {name: pair for name, pair in bounds.items() if pair}

    @property
    def picture_size(self) -> tuple[int, int]:
        """The (height, width) of the training pictures."""
        return self.grid[0] * self.block, self.grid[1] * self.block

    def params(self, picture: coding.Dataset) -> coding.Params:
        """The parameters in which the policy plays a picture, whatever table that has."""
        own = dataclasses.replace(self, distortion=next(iter(picture.distortions)))
        return coding.Params(picture, preset="paper", **values_of(own, coding.Settings))
