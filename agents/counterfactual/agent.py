"""Coloring agents that learn which pixels belong together, and then color whole objects.

Which bit an object takes is arbitrary, so a network with a logit for each pixel cannot keep one
across a large object. Whether two pixels should take the same bit is not arbitrary.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Mean, Metrics
from agents.common.muon import muon
from agents.counterfactual import reading, superpixels
from agents.counterfactual.reading import Offsets
from agents.networks.own import OwnNetwork
from agents.networks.unet import ImageNetwork
from agents.training.learner import Agent, Pace
from jaxenv import coloring
from jaxenv.coloring import validation
from jaxenv.coloring.settings import Settings
from jaxenv.core import InputError, MultiBinary, mesh, threefry
from jaxenv.core.errors import check_fraction, check_not_negative, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Weights

_APART = 3  # the weight of the rare pairs that differ
_RIMS = 1.0
_PIXELS_AN_UPDATE = 16_384
_MOST_EPISODES = 8
_PASSES = 60
_PIXELS_SEEN = (40e6, 240e6)
_COSTS = {2: 1, 3: 2}  # a voxel's time over a pixel's


def offsets_of(settings: Settings) -> Offsets:
    """A pixel's partners: a step along each axis, then at each ring's radius in every direction."""
    axes = np.eye(len(settings.size), dtype=int)
    diagonals = (axes[-2] + axes[-1]) * 0.5**0.5, (axes[-2] - axes[-1]) * 0.5**0.5
    found = axes.tolist()
    for radius, direction in itertools.product(settings.ring_radii, (*axes, *diagonals)):
        found.append(np.rint(max(radius, 0) * direction / settings.spacing).astype(int).tolist())
    return tuple(offset for offset in dict.fromkeys(map(tuple, found)) if any(offset))


@dataclass(frozen=True, kw_only=True)
class Counterfactual(Agent[coloring.Params, TrainState], GradientSettings):
    """Learns from `coloring.action_rewards`, and never reads a label.

    In training, each step tries random bits and then plays every pixel's better one. The network
    learns that episode's first bit, and which pixels ended in one color. Your own
    `network(outputs)` maps images to (batch, *size, outputs).
    """

    total_steps: int = auto(200_000)
    """Environment steps to train for; by default enough for the data."""
    learning_rate: float = 8e-3
    """The step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    num_envs: int = auto(4)
    """Episodes in each update, over all devices; by default fewer for large crops."""
    widths: tuple[int, ...] = (24, 32, 48, 64)
    """Channels at each scale of the U-Net."""
    attention: bool = False
    """Put attention gates on the skip connections."""
    pair_weight: float = 4.0
    """The weight of the later steps' loss against the first's."""
    join: float = 0.5
    """Two superpixels take one color above this mean chance; higher splits more."""
    sure: float = 3.0
    """An object needs one pixel whose first logit is above this."""
    certain: float = 0.0
    """Up to three objects in an otherwise empty image need one pixel's first logit above this."""
    test_time_augmentation: bool = auto(False)
    """Play by the mean over the image and its half turn; by default if training flips images."""

    agent_name: ClassVar[str] = "counterfactual"
    families = ("coloring",)
    reads_crops = True

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(num_envs=self.num_envs, widths=min(self.widths, default=0))
        check_not_negative(pair_weight=self.pair_weight, sure=self.sure, certain=self.certain)
        check_fraction(join=self.join)

    def defaults(self, params: coloring.Params) -> Json:
        """An update sees about so many pixels whatever the crop, and more data trains longer."""
        self._action_space(params, MultiBinary)
        s, crop = params.settings, math.prod(params.settings.size)
        pixels = params.nbytes / (params.row.images.shape[-1] + 2)
        seen = np.clip(_PASSES * pixels, *_PIXELS_SEEN) / _COSTS[len(s.size)]
        episodes = int(np.clip(round(_PIXELS_AN_UPDATE / crop), 1, _MOST_EPISODES))
        crops = math.ceil(seen / max(crop, _PIXELS_AN_UPDATE / episodes))
        return {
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
                "half_resolution, warm_start_steps and hidden actions need the agent pixel-a2c"
            )
        image = jnp.zeros((1, *s.size, params.row.images.shape[-1]), jnp.float32)

        def policy(key: jax.Array) -> Weights:
            key = key if self.network else threefry.unrolled(key)
            return dict(self._network(offsets_of(s)).init(key, image))

        return gradients.start(self._gradient_settings(), key, policy, lambda _: ())

    def update(self, state: TrainState, params: coloring.Params) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes, and take one gradient step."""
        self = self.resolved(params)
        key, play_key = threefry.split(state.key)
        keys = threefry.split(play_key, mesh.share("num_envs", self.num_envs))
        targets = jax.vmap(self._targets, (0, None))(keys, params)
        done, dropout = self.share_done(state.updates, params), gradients.dropout_key(state)

        def loss_of(policy: Weights) -> tuple[jax.Array, None]:
            return self._loss(policy, targets, params.settings, dropout), None

        state, loss, _ = gradients.step(self._gradient_settings(), state, loss_of, done, params)
        return gradients.finish_update(state, key, ()), {"loss": Mean(loss)}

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
        offsets = offsets_of(settings)
        if self.test_time_augmentation:
            return reading.both_ways(self._network(offsets), offsets, policy, images)
        return reading.outputs(self._network(offsets), policy, images)

    def objects(self, logits: np.ndarray, settings: Settings) -> np.ndarray:
        """int32 (*space): a number for each object that an episode colors, from its logits."""
        return reading.objects(logits, offsets_of(settings), self.join, self.sure, self.certain)

    def task_score(self, policy: Weights, params: coloring.Params) -> float:
        """The accuracy at IoU 0.5; where cells fill the image, 1 less the adapted Rand error."""
        self = self.resolved(params)

        def colors(picture: np.ndarray, alone: coloring.Params) -> np.ndarray:
            logits = self.logits(policy, picture[None] / np.float32(255), alone.settings)
            return self.objects(np.asarray(logits)[0], alone.settings)

        return validation.score(params, colors)

    def steps_per_update(self, params: coloring.Params) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.env.max_steps(params)

    def episode_pace(self, params: coloring.Params) -> Pace:
        """Each update plays whole episodes."""
        return Pace(self.num_envs, 1)

    def _targets(self, key: jax.Array, params: coloring.Params) -> tuple[jax.Array, ...]:
        """A crop's image, what each pixel gains by a first bit of 1, and its color at the end."""
        s, (reset_key, try_key) = params.settings, threefry.split(key)
        state = self.env.reset(reset_key, params)[0]
        # In blocks, so that an object's mean bit is far from a tie.
        block = max(s.ring_radii[0], 2)
        tries = jax.random.bits(
            threefry.unrolled(try_key), [-(-side // block) for side in s.size], jnp.uint32
        )
        for axis, side in enumerate(s.size):
            tries = jax.lax.slice_in_dim(tries.repeat(block, axis), 0, side, axis=axis)

        def improve(state: coloring.State, _: None) -> tuple[coloring.State, jax.Array]:
            first, second = (
                tries >> (state.played + k).astype(jnp.uint32) & 1 == 1 for k in (0, 16)
            )

            def attempt(_: int, tried: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                gains = jnp.diff(self.env.action_rewards(state, tried[0], params))[..., 0]  # type: ignore[attr-defined]
                # In a tie every pixel would change sides, so those that want to change try again.
                return jnp.where((gains > 0) == first, first, second), gains

            gains = jax.lax.fori_loop(0, 2, attempt, (first, jnp.zeros(s.size, jnp.float32)))[1]
            return self.env.step(state, gains > 0, params)[0], gains

        last, gains = jax.lax.scan(improve, state, length=s.last_step)
        return state.image, gains[0], jnp.where(gains[0] > 0, last.colors.astype(jnp.int32), 0)

    def _loss(
        self, policy: Weights, targets: PyTree, settings: Settings, key: jax.Array
    ) -> jax.Array:
        images, gains, colors = targets
        own, offsets = colors[..., None], offsets_of(settings)
        logits = reading.outputs(
            self._network(offsets), policy, images.astype(jnp.float32) / 255, key
        )
        others = jnp.stack([superpixels.partners(colors, offset) for offset in offsets], -1)
        # Scores count objects, so the pixels of small ones and of rims count more.
        rims = 1 + _RIMS * (own > 0)[..., 0] * (others != own).mean(-1)
        first = jnp.abs(gains) * optax.sigmoid_binary_cross_entropy(logits[..., 0], gains > 0)
        later = optax.sigmoid_binary_cross_entropy(logits[..., 1:], others == own)
        weights = jnp.where(others == own, 1, _APART) * ((own > 0) & (others > 0))
        return (rims * (first + self.pair_weight * (weights * later).mean(-1))).mean()

    def _planned(self, policy: Weights, images: jax.Array, settings: Settings) -> jax.Array:
        """int32 (batch, *space): the colors that the episodes will end with."""

        def colors(logits: jax.Array) -> jax.Array:
            found = superpixels.objects(
                logits, offsets_of(settings), self.join, self.sure, self.certain
            )
            return superpixels.colored(*found, settings.last_step)

        return jax.vmap(colors)(self.logits(policy, images, settings))

    def _gradient_settings(self) -> GradientSettings:
        """Muon takes a U-Net further than Adam does in the same time."""
        own = self.optimizer or functools.partial(muon, self)
        return GradientSettings(learning_rate=self.learning_rate, anneal=self.anneal, optimizer=own)

    def _network(self, offsets: Offsets) -> ImageNetwork | OwnNetwork:
        outputs = 1 + len(offsets)
        if self.network is not None:
            return OwnNetwork(self.network, outputs)
        return ImageNetwork(self.widths, self.attention, outputs, self.dtype)


@dataclass(frozen=True, kw_only=True)
class Supervised(Counterfactual):
    """The baseline: the same network and coloring, trained on the labels directly."""

    agent_name: ClassVar[str] = "supervised"

    def _targets(self, key: jax.Array, params: coloring.Params) -> tuple[jax.Array, ...]:
        state = self.env.reset(threefry.split(key)[0], params)[0]
        labels = state.geometry.regions.astype(jnp.int32) >> len(params.settings.cores)
        gains = 2 * ((labels > 0) - params.first_background_weight)
        return state.image, jnp.where(state.valid, gains, jnp.nan), labels
