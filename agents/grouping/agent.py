"""What the coloring agents share: a U-Net that reads an image once, and its objects' colors."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.muon import muon
from agents.grouping import reading, superpixels
from agents.grouping.reading import Offsets
from agents.networks.own import OwnNetwork
from agents.training.learner import Agent, Pace
from jaxenv import coloring
from jaxenv.coloring import validation
from jaxenv.coloring.settings import Settings
from jaxenv.core import InputError, MultiBinary, threefry
from jaxenv.core.errors import check_fraction, check_not_negative, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, Weights

_PIXELS_AN_UPDATE = 16_384
_MOST_EPISODES, _BUDGET_EPISODES = 8, 4
_PASSES = 60
_FAR = 8
_PIXELS_SEEN = {2: (40e6, 240e6), 3: (40e6, 120e6)}  # a voxel takes twice a pixel's time


def offsets_of(settings: Settings, reach: int = 0) -> Offsets:
    """A pixel's partners: a step along each axis, then at each ring's radius in every direction.

    With a `reach`, eight more lie that far away in the plane.
    """
    axes = np.eye(len(settings.size), dtype=int)
    diagonals = (axes[-2] + axes[-1]) * 0.5**0.5, (axes[-2] - axes[-1]) * 0.5**0.5
    found = axes.tolist()
    for radius, direction in itertools.product(settings.ring_radii, (*axes, *diagonals)):
        found.append(np.rint(max(radius, 0) * direction / settings.spacing).astype(int).tolist())
    for angle in np.arange(_FAR) * np.pi / _FAR:
        direction = np.sin(angle) * axes[-2] + np.cos(angle) * axes[-1]
        found.append(np.rint(reach * direction).astype(int).tolist())
    return tuple(offset for offset in dict.fromkeys(map(tuple, found)) if any(offset))


@dataclass(frozen=True, kw_only=True)
class ColoringAgent(Agent[coloring.Params, TrainState], GradientSettings):
    """Its network gives the foreground and the affinities, from which it groups the pixels."""

    total_steps: int = auto(200_000)
    """Environment steps to train for; by default enough for the data."""
    learning_rate: float = auto(8e-3)
    """The step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    num_envs: int = auto(4)
    """Episodes in each update, over all devices; by default fewer for large crops."""
    widths: tuple[int, ...] = auto((24, 32, 48, 64))
    """Channels at each scale of the U-Net."""
    depth: int = auto(1)
    """Residual blocks at each scale of the U-Net but the finest."""
    attention: bool = False
    """Put attention gates on the skip connections."""
    reach: int = auto(0)
    """For objects that others cut in pieces: how far away a pixel has eight more partners."""
    gaps: float = auto(1.0)
    """How strongly a faint gap in the foreground parts two pixels; 0 ignores it."""
    join: float = auto(0.5)
    """Two superpixels take one color above this mean chance; higher splits more."""
    sure: float = auto(3.0)
    """An object needs one pixel whose first logit is above this."""
    certain: float = 0.0
    """Up to three objects in an otherwise empty image need one pixel's first logit above this."""
    test_time_augmentation: bool = auto(False)
    """Play by the mean over the image and its half turn; by default if training flips images."""

    families = ("coloring",)
    reads_crops = True

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(
            num_envs=self.num_envs, widths=min(self.widths or (), default=self.widths is None)
        )
        check_positive(depth=self.depth)
        check_not_negative(sure=self.sure, certain=self.certain, reach=self.reach, gaps=self.gaps)
        check_fraction(join=self.join)

    @property
    def groups(self) -> bool:
        """Whether it plays the colors of `objects`."""
        return True

    @abstractmethod
    def network_for(self, settings: Settings) -> nn.Module | OwnNetwork:
        """From images to `logits`."""

    def pairs(self, settings: Settings) -> superpixels.Pairs:
        """The pairs of pixels that its affinities are of."""
        return superpixels.Pairs(offsets_of(settings, self.reach or 0), self.gaps, bool(self.reach))

    def defaults(self, params: coloring.Params) -> Json:
        """An update sees about so many pixels whatever the crop, and more data trains longer."""
        self._action_space(params, MultiBinary)
        s, crop = params.settings, math.prod(params.settings.size)
        pixels = params.nbytes / (params.row.images.shape[-1] + 2)
        seen = np.clip(_PASSES * pixels, *_PIXELS_SEEN[len(s.size)])
        episodes = int(np.clip(round(_PIXELS_AN_UPDATE / crop), 1, _MOST_EPISODES))
        crops = math.ceil(seen / max(crop, _PIXELS_AN_UPDATE / episodes))
        best: Json = {"gaps": 2.0} if len(s.size) == 3 else {}
        if params.in_pieces:  # matching the pieces takes a longer view, and far pairs are unsure
            best = {"reach": round(1.7 * max(s.ring_radii)), "gaps": 0.0, "join": 0.22}
            best |= {"widths": (32, 64, 96), "depth": 3}
        if self.step_budget(params):
            episodes = 2 if params.in_pieces else max(episodes, _BUDGET_EPISODES)
        return best | {
            "num_envs": episodes,
            "total_steps": crops * coloring.max_steps(params),
            "test_time_augmentation": bool(s.augment and s.augment.flip and s.augment.mirror),
        }

    def init(self, key: jax.Array, params: coloring.Params) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        self = self.resolved(params)
        self._action_space(params, MultiBinary)
        s = params.settings
        if params.row.labels is None:
            raise InputError("training needs a dataset with labels")
        if s.half_resolution or s.warm_start_steps or not s.observe_actions:
            raise InputError(
                "half_resolution, warm_start_steps and hidden actions need the agent pixel-a2c, "
                "with its paper head"
            )
        image = jnp.zeros((1, *s.size, params.row.images.shape[-1]), jnp.float32)

        def policy(key: jax.Array) -> Weights:
            key = key if self.network else threefry.unrolled(key)
            return dict(self.network_for(s).init(key, image))

        return gradients.start(self._gradient_settings(), key, policy, lambda _: ())

    def first_memory(self, weights: Weights, key: jax.Array, observation: jax.Array) -> jax.Array:
        """int32 (..., *space): the colors that the episode will end with, from one reading."""
        s, images = self.outline.settings, observation[..., : self.outline.row.images.shape[-1]]
        colors = self._planned(weights, images.reshape(-1, *images.shape[-len(s.size) - 1 :]), s)
        return colors.reshape(images.shape[:-1])

    def policy(
        self, weights: Weights, key: jax.Array, observation: jax.Array, memory: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Each pixel's next bit of those colors, uint8, with the observation's leading axes."""
        played = jnp.count_nonzero(observation[..., -self.outline.settings.steps :], axis=-1)
        return (memory >> played & 1).astype(jnp.uint8), memory

    def logits(self, policy: Weights, images: ArrayLike, settings: Settings) -> jax.Array:
        """float32 (batch, *space, 1 + offsets), from float32 (batch, *space, channels) in 0..1."""
        offsets = self.pairs(settings).offsets
        if self.test_time_augmentation:
            return reading.both_ways(self.network_for(settings), offsets, policy, images)
        return reading.outputs(self.network_for(settings), policy, images)

    def objects(self, logits: np.ndarray, settings: Settings) -> np.ndarray:
        """int32 (*space): a number for each object that an episode colors, from its logits."""
        return reading.objects(logits, self.pairs(settings), self.join, self.sure, self.certain)

    def task_score(self, policy: Weights, params: coloring.Params) -> float:
        """The accuracy at IoU 0.5; where cells fill the image, 1 less the adapted Rand error."""
        self = self.resolved(params)

        def colors(picture: np.ndarray, alone: coloring.Params) -> np.ndarray:
            logits = self.logits(policy, picture[None] / np.float32(255), alone.settings)
            return self.objects(np.asarray(logits)[0], alone.settings)

        return validation.score(params, colors, self.reach > 0)

    def steps_per_update(self, params: coloring.Params) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.env.max_steps(params)

    def episode_pace(self, params: coloring.Params) -> Pace:
        """Each update plays whole episodes."""
        return Pace(self.num_envs, 1)

    def _planned(self, policy: Weights, images: jax.Array, settings: Settings) -> jax.Array:
        """int32 (batch, *space): the colors that the episodes will end with."""

        def colors(logits: jax.Array) -> jax.Array:
            found = superpixels.objects(
                logits, self.pairs(settings), self.join, self.sure, self.certain
            )
            return superpixels.colored(*found, settings.last_step)

        return jax.vmap(colors)(self.logits(policy, images, settings))

    def _gradient_settings(self) -> GradientSettings:
        """Muon takes a U-Net further than Adam does in the same time."""
        own = self.optimizer or functools.partial(muon, self)
        return GradientSettings(learning_rate=self.learning_rate, anneal=self.anneal, optimizer=own)
