"""Coloring agents that learn which pixels belong together, and then color whole objects.

Which bit an object takes is arbitrary, so a network with a logit for each pixel cannot keep one
across a large object. Whether two pixels should take the same bit is not arbitrary.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from agents.common import gradients
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.grouping import reading, superpixels
from agents.grouping.agent import ColoringAgent, offsets_of
from agents.grouping.losses import cross_entropy
from agents.networks.own import OwnNetwork
from agents.networks.unet import ImageNetwork
from jaxenv import coloring
from jaxenv.coloring.settings import Settings
from jaxenv.core import mesh, threefry
from jaxenv.core.errors import check_not_negative
from jaxenv.core.platform import computed_once
from jaxenv.core.types import Json, PyTree, Weights

__all__ = ["Counterfactual", "Supervised"]

_RARE = 3  # the weight of near pairs that differ, and of far ones that do not
_RIMS = 1.0


@dataclass(frozen=True, kw_only=True)
class Counterfactual(ColoringAgent):
    """Learns from `coloring.action_rewards`, and never reads a label.

    In training, each step tries random bits and then plays every pixel's better one. The network
    learns that episode's first bit, and which pixels ended in one color. Your own
    `network(outputs)` maps images to (batch, *size, outputs).
    """

    pair_weight: float = 4.0
    """The weight of the later steps' loss against the first's."""

    agent_name: ClassVar[str] = "counterfactual"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_not_negative(pair_weight=self.pair_weight)

    def defaults(self, params: coloring.Params) -> Json:
        """In a plane, its foreground is sharp enough to part more cells than its affinities do."""
        is_flat = len(params.settings.size) == 2 and not params.in_pieces
        own = {"gaps": 1.5, "join": 0.45, "sure": 3.5} if is_flat else {}
        return super().defaults(params) | own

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

    def network_for(self, settings: Settings) -> ImageNetwork | OwnNetwork:
        """From images to a logit for the foreground, and one for each partner."""
        outputs = 1 + len(self.pairs(settings).offsets)
        if self.network is not None:
            return OwnNetwork(self.network, outputs)
        return ImageNetwork(self.widths, self.attention, self.depth, outputs, self.dtype)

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
        own, offsets = colors[..., None], self.pairs(settings).offsets
        logits = reading.outputs(
            self.network_for(settings), policy, images.astype(jnp.float32) / 255, key
        )
        others = jnp.stack([superpixels.partners(colors, offset) for offset in offsets], -1)
        # Scores count objects, so the pixels of small ones and of rims count more.
        rims = 1 + _RIMS * (own > 0)[..., 0] * (others != own).mean(-1)
        is_far = np.arange(len(offsets)) >= len(offsets_of(settings))
        later = jnp.where((others == own) == is_far, _RARE, 1) * ((own > 0) & (others > 0))
        parts = [jnp.abs(gains)[..., None], self.pair_weight / len(offsets) * later]
        wanted, weights = computed_once(
            (
                jnp.concatenate([gains[..., None] > 0, others == own], -1).astype(jnp.float32),
                jnp.concatenate(parts, -1) * rims[..., None],
            )
        )
        return (weights * cross_entropy(logits, wanted)).sum() / gains.size


@dataclass(frozen=True, kw_only=True)
class Supervised(Counterfactual):
    """The baseline: the same network and coloring, trained on the labels directly."""

    agent_name: ClassVar[str] = "supervised"
    privileged = True

    def _targets(self, key: jax.Array, params: coloring.Params) -> tuple[jax.Array, ...]:
        state = self.env.reset(threefry.split(key)[0], params)[0]
        labels = state.geometry.regions.astype(jnp.int32) >> len(params.settings.cores)
        gains = 2 * ((labels > 0) - params.first_background_weight)
        return state.image, jnp.where(state.valid, gains, jnp.nan), labels
