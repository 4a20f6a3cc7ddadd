"""The static settings of the coloring environment, and its two presets."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from jaxenv.core.errors import InputError, check_choice, check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json

MOST_STEPS = 12
MOST_CORES = 4


@dataclass(frozen=True, kw_only=True)
class Augment:
    """Which random changes `reset` makes. Turns and rotations stay within a volume's slices.

    Attributes:
        mirror: flip left to right.
        flip: flip along the other axes. Turn it off for street scenes.
        turn: transpose, which with the flips gives every quarter turn. Off for street scenes.
        affine: shift, scale and rotate.
        distort: elastic, grid and optical distortion.
        intensity: brightness, contrast, gamma and uneven light.
        noise: add noise.
        blur: blur.
        equalize: local contrast equalization, for RGB pictures in 2D.
        crowd: lay a second crop of the image over some, so that more objects touch and overlap.
            It suits only objects that glow on a dark ground, so it is off unless asked for.
    """

    mirror: bool = True
    flip: bool = True
    turn: bool = True
    affine: bool = True
    distort: bool = True
    intensity: bool = True
    noise: bool = True
    blur: bool = True
    equalize: bool = True
    crowd: bool = False


@dataclass(frozen=True, kw_only=True)
class Weights:
    """The reward's weights. Their defaults come from the preset; the fallbacks are CREMI's."""

    split_weight: float = auto(1.5)
    """The reward for differing from neighbors."""
    merge_weight: float = auto(1.0)
    """The reward for matching one's own instance."""
    first_background_weight: float = auto(0.5)
    """The background's share of the first step's reward."""
    background_weight: float = auto(0.5)
    """The price of coloring background later."""


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The static settings of `Params` and `jaxenv train coloring`, with defaults likewise."""

    steps: int = auto(6)
    """Bits in a color."""
    max_steps: int | None = None
    """End episodes after this many steps."""
    split: Literal["proximity", "instance"] = auto("proximity")
    """Which split reward."""
    ring_radii: tuple[int, ...] = auto((12, 18))
    """How far neighbors may lie."""
    ring_stride: int = auto(2)
    """Rings are dilated on every n-th pixel."""
    core_ratios: tuple[float, ...] = auto((1.1,))
    """Each core's width over its instance's."""
    min_size: int = auto(20)
    """Cores are not eroded below this width."""
    score_all: bool = auto(False)
    """Reward every instance of a crop, not a sample of them."""
    scored_seeds: int = auto(8)
    """Instances drawn for scoring, where not all are scored."""
    scored_neighbors: int = auto(8)
    """Neighbors scored with each drawn instance."""
    observe_colors: bool = False
    """Show the colors as one plane."""
    observe_actions: bool = True
    """Show each past action as a plane."""
    half_resolution: bool = False
    """Act on blocks of 2x2 pixels."""
    warm_start_steps: int = 0
    """In training, play this many steps from the labels first."""
    max_instances: int | None = None
    """The most instances in a crop; by default worked out from the data."""
    anisotropy: float = auto(1.0)
    """A voxel's depth over its width, which flattens the rings."""
    object_share: float = auto(0.0)
    """The share of crops that are aimed at an object; those favor images with many."""


@dataclass(frozen=True, kw_only=True)
class Settings(Rules):
    """What shapes the compiled program, all of it resolved."""

    size: tuple[int, ...]
    max_instances: int
    max_steps: int
    augment: Augment | None = None
    fit: str = "crop"
    reward_parts: bool = False
    products: bool = field(default=False, repr=False)  # the platform's choice, not the user's

    def __post_init__(self) -> None:
        check_choice("split", self.split, ("proximity", "instance"))
        check_choice("fit", self.fit, ("crop", "resize"))
        check_positive(size=min(self.size), steps=self.steps, max_steps=self.max_steps)
        check_positive(ring_stride=self.ring_stride, scored_seeds=self.scored_seeds)
        check_positive(max_instances=self.max_instances, anisotropy=self.anisotropy)
        check_fraction(object_share=self.object_share)
        for name in ("min_size", "scored_neighbors", "warm_start_steps"):
            if getattr(self, name) < 0:
                raise InputError(f"{name} must be 0 or above, not {getattr(self, name)}")
        if self.steps > MOST_STEPS:
            raise InputError(f"steps must be at most {MOST_STEPS}, not {self.steps}")
        if not self.ring_radii:
            raise InputError("ring_radii needs at least one radius")
        if not 1 <= len(self.core_ratios) <= MOST_CORES or not min(self.core_ratios) >= 0:
            raise InputError(f"core_ratios must be 1 to {MOST_CORES} numbers, none negative")
        if self.warm_start_steps >= self.last_step:
            raise InputError(f"warm_start_steps must be below the episode's {self.last_step} steps")
        if self.half_resolution and (len(self.size) != 2 or any(side % 2 for side in self.size)):
            raise InputError(f"half_resolution needs a 2D size with even sides, not {self.size}")

    @property
    def last_step(self) -> int:
        """The episode ends once this many steps are played, warm start included."""
        return min(self.steps, self.max_steps)

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of an action, a reward and the loss mask."""
        return tuple(side // 2 for side in self.size) if self.half_resolution else self.size

    @property
    def layers(self) -> int:
        """How many crops of an image an episode may show at once."""
        return 2 if self.augment and self.augment.crowd else 1

    @property
    def spacing(self) -> tuple[float, ...]:
        """A pixel's side along each axis, in pixel widths."""
        return (self.anisotropy, 1.0, 1.0)[-len(self.size) :]

    @property
    def cores(self) -> tuple[float, ...]:
        """The core ratios in force: a volume has one core, the body."""
        return self.core_ratios if len(self.size) == 2 else (1.0,)


PRESETS: dict[str, Json] = {
    "cremi": {},
    "leaves": {
        "split": "instance",
        "split_weight": 3.0,
        "first_background_weight": 0.3,
        "background_weight": 0.3,
        "ring_radii": (16,),
        "core_ratios": (0.8,),
        "min_size": 12,
        "scored_seeds": 20,
        "scored_neighbors": 1,
    },
}
