"""Advantage actor-critic in which every pixel is an agent (Tuan et al., "ColorRL", 2021)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Mean, Metrics
from agents.networks.own import OwnNetwork
from agents.networks.unet import PixelNetwork
from agents.training.learner import Agent, Pace
from jaxenv import coloring
from jaxenv.coloring import validation
from jaxenv.core import InputError, MultiBinary, mesh, spaces, threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import PyTree, Weights

__all__ = ["PixelA2C"]


def discounted_returns(rewards: jax.Array, discount: float) -> jax.Array:
    """G[t] = r[t] + gamma * G[t + 1], along the leading axis of a whole episode."""

    def back(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
        return reward + discount * later, reward + discount * later

    return jax.lax.scan(back, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def a2c_loss(
    logits: jax.Array,
    bits: jax.Array,
    advantage: jax.Array,
    entropy_weight: float,
    value_weight: float,
) -> jax.Array:
    """c * A ** 2 / 2 - A * log pi(bit) - beta * H(pi) for each pixel, with A = G - V.

    The policy's term takes A as a constant.
    """
    softplus = jax.nn.softplus(logits)
    gain = jax.lax.stop_gradient(advantage) * (bits * logits - softplus)
    gain += entropy_weight * (softplus - logits * jax.nn.sigmoid(logits))
    return value_weight * advantage**2 / 2 - gain


@dataclass(frozen=True, kw_only=True)
class PixelA2C(Agent[coloring.Params, TrainState], GradientSettings):
    """One gradient step on each batch of whole coloring episodes.

    Your own `network(2)` maps observations to (batch, *action shape, 2): a logit and a value.
    """

    total_steps: int = auto(60_000)
    """Environment steps to train for, over all episodes and devices."""
    learning_rate: float = 2e-3
    """Adam's step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    num_envs: int = auto(2)
    """Episodes in each update, over all devices."""
    widths: tuple[int, ...] = (16, 32, 48, 64)
    """Channels at each scale of the U-Net that reads the image."""
    step_widths: tuple[int, ...] = (24, 32)
    """Channels at each scale of the U-Net that runs at every step."""
    attention: bool = False
    """Put attention gates on the skip connections."""
    discount: float = 1.0
    """Gamma: the worth of a reward one step later."""
    entropy_weight: float = 0.05
    """The bonus for keeping the policy random."""
    value_weight: float = 0.5
    """The weight of the critic's loss."""

    agent_name: ClassVar[str] = "pixel-a2c"
    families = ("coloring",)
    reads_crops = True

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(num_envs=self.num_envs, widths=min(self.widths, default=0))
        check_positive(step_widths=min(self.step_widths, default=0))
        check_fraction(discount=self.discount)

    def init(self, key: jax.Array, params: coloring.Params) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        self = self.resolved(params)
        self._action_space(params, MultiBinary)
        if params.row.labels is None:
            raise InputError("training needs a dataset with labels")
        example = spaces.zeros(self.env.observation_space(params))[None]

        def policy(key: jax.Array) -> Weights:
            if self.network is not None:
                return OwnNetwork(self.network, 2).init(key, example)
            return dict(self.unet(params).init(key, *_parts(example, params)))

        return gradients.start(self, key, policy, lambda _: ())

    def update(self, state: TrainState, params: coloring.Params) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes, keeping the activations, and take one gradient step."""
        self = self.resolved(params)
        key, reset_key, play_key = threefry.split(state.key, 3)
        keys = threefry.split(reset_key, mesh.share("num_envs", self.num_envs))
        start = jax.vmap(self.env.reset, (0, None))(keys, params)
        noise = play_key, gradients.dropout_key(state)
        done = self.share_done(state.updates, params)
        state, loss, metrics = gradients.step(
            self, state, lambda policy: self._played(policy, start, *noise, params), done, params
        )
        return gradients.finish_update(state, key, ()), metrics | {"loss": Mean(loss)}

    def policy(
        self, weights: Weights, key: jax.Array, observation: jax.Array, memory: None
    ) -> tuple[jax.Array, None]:
        """Each pixel's likelier bit, uint8, with the observation's leading axes."""
        params, axes = self.outline, len(self.outline.settings.size) + 1
        batch = observation.reshape(-1, *observation.shape[-axes:])
        logits, _ = self._decider(weights, batch, params)(self._changing(batch, params), None)
        bits = (logits > 0).astype(jnp.uint8)
        return bits.reshape(*observation.shape[:-axes], *logits.shape[1:]), memory

    def task_score(self, policy: Weights, params: coloring.Params) -> float:
        """The accuracy at IoU 0.5; where cells fill the image, 1 less the adapted Rand error."""
        return validation.score(params, lambda _, alone: self._last_colors(policy, alone))

    @functools.partial(jax.jit, static_argnums=0)
    def _last_colors(self, policy: Weights, params: coloring.Params) -> jax.Array:
        return self.play(policy, jax.random.key(0), params, index=0)[0].colors

    def steps_per_update(self, params: coloring.Params) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.env.max_steps(params)

    def episode_pace(self, params: coloring.Params) -> Pace:
        """Each update plays whole episodes."""
        return Pace(self.num_envs, 1)

    def _played(
        self,
        policy: Weights,
        start: PyTree,
        key: jax.Array,
        dropout_key: jax.Array,
        params: coloring.Params,
    ) -> tuple[jax.Array, Metrics]:
        """The loss of the episodes that this policy plays."""
        episodes, first = start
        decide = self._decider(policy, first.observation, params)

        def play(carry: PyTree, keys: PyTree) -> tuple[PyTree, PyTree]:
            (episodes, changing), (key, dropout_key) = carry, keys
            logits, values = decide(changing, dropout_key)
            bits = jax.random.uniform(
                threefry.unrolled(key), logits.shape, jnp.float32
            ) < jax.nn.sigmoid(logits)
            episodes, timestep = jax.vmap(self.env.step, (0, 0, None))(episodes, bits, params)
            carry = episodes, self._changing(timestep.observation, params)
            return carry, (logits, values, bits, timestep.reward)

        keys = threefry.split(key, self.env.max_steps(params))
        carry = episodes, self._changing(first.observation, params)
        logits, values, bits, rewards = jax.lax.scan(
            play, carry, (keys, threefry.split(dropout_key, len(keys)))
        )[1]
        advantage = discounted_returns(rewards, self.discount) - values
        losses = a2c_loss(logits, bits, advantage, self.entropy_weight, self.value_weight)
        mask = first.info["loss_mask"]

        def total(per_pixel: jax.Array) -> jax.Array:
            return (per_pixel * mask).sum() / jnp.maximum(mask.sum(), 1)

        metrics = {"reward": Mean(total(rewards) / len(keys)), "return": Mean(total(rewards))}
        return total(losses) / len(keys), metrics

    def _decider(
        self, policy: Weights, first: jax.Array, params: coloring.Params
    ) -> Callable[[jax.Array, jax.Array | None], PyTree]:
        """From `_changing` and a dropout key to logits and values. Ours reads the image once."""
        if self.network is not None:
            own, shape = OwnNetwork(self.network, 2), (len(first), *params.settings.action_shape, 2)
            return lambda seen, key: jnp.unstack(own.expecting(shape, policy, seen, key), axis=-1)
        network = self.unet(params)
        features = network.apply(policy, _parts(first, params)[0], method="see")
        return lambda planes, _: network.apply(policy, features, planes, method="decide")

    def _changing(self, observation: jax.Array, params: coloring.Params) -> jax.Array:
        """What the network reads at every step."""
        return _parts(observation, params)[1] if self.network is None else observation

    def unet(self, params: coloring.Params) -> PixelNetwork:
        """The network that it uses unless it is given one."""
        s = params.settings
        planes = s.steps * s.observe_actions
        return PixelNetwork(
            self.widths, self.step_widths, self.attention, planes, s.half_resolution, self.dtype
        )


def _parts(observation: jax.Array, params: coloring.Params) -> tuple[jax.Array, jax.Array]:
    """The image, and the planes that change."""
    channels = params.row.images.shape[-1]
    return observation[..., :channels], observation[..., channels:]
