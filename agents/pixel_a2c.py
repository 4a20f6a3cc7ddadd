"""Advantage actor-critic in which every pixel is an agent (Tuan et al., "ColorRL", 2021)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from agents.networks.unet import PixelNetwork
from agents.training.gradients import GradientLearner, TrainState, finish_update
from agents.training.learner import Agent, Mean, Metrics
from jaxenv import coloring
from jaxenv.core import InputError, MultiBinary, mesh, spaces
from jaxenv.core.errors import check_fraction, check_positive

__all__ = ["PixelA2C"]


@dataclass(frozen=True, kw_only=True)
class PixelA2C(Agent, GradientLearner):
    """One gradient step on each batch of whole coloring episodes."""

    total_steps: int = 60_000
    """Environment steps to train for, over all episodes and devices."""
    learning_rate: float = 2e-3
    """Adam's step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    num_envs: int = 2
    """Episodes in each update, over all devices."""
    widths: tuple[int, ...] = (16, 32, 48, 64)
    """Channels at each scale of the U-Net that reads the image."""
    step_widths: tuple[int, ...] = (24, 32)
    """Channels at each scale of the U-Net that runs at every step."""
    attention: bool = False
    """Put attention gates on the skip connections."""
    discount: float = 1.0
    """The worth of a reward one step later."""
    entropy_weight: float = 0.05
    """The bonus for keeping the policy random."""
    value_weight: float = 0.5
    """The weight of the critic's loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(num_envs=self.num_envs, widths=min(self.widths, default=0))
        check_positive(step_widths=min(self.step_widths, default=0))
        check_fraction(discount=self.discount)

    def steps_per_update(self, params: coloring.Params) -> int:
        """Environment steps in one update, over all devices."""
        return self.num_envs * self.env.max_steps(params)

    def init(self, key: jax.Array, params: coloring.Params) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        self._action_space(params, MultiBinary)
        if params.data.labels is None:
            raise InputError("training needs a dataset with labels")
        example = _parts(spaces.zeros(self.env.observation_space(params))[None], params)
        return self._start(key, lambda key: self._network(params).init(key, *example), lambda _: ())

    def update(self, state: TrainState, params: coloring.Params) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes, keeping the activations, and descend their loss."""
        key, reset_key, play_key = jax.random.split(state.key, 3)
        keys = jax.random.split(reset_key, mesh.share("num_envs", self.num_envs))
        start = jax.vmap(self.env.reset, (0, None))(keys, params)
        descend = jax.value_and_grad(self._loss, has_aux=True)
        (loss, metrics), gradients = descend(state.policy, start, play_key, params)
        state = finish_update(self._apply(state, gradients, params), key, ())
        return state, metrics | {"loss": Mean(loss)}

    def act(self, policy: Any, observation: jax.Array, params: coloring.Params) -> jax.Array:
        """Each pixel's likelier bit, uint8, with the observation's leading axes."""
        axes = len(params.settings.size) + 1
        batch = observation.reshape(-1, *observation.shape[-axes:])
        logits: Any = self._network(params).apply(policy, *_parts(batch, params))[0]
        return (logits > 0).astype(jnp.uint8).reshape(*observation.shape[:-axes], *logits.shape[1:])

    def _loss(
        self, policy: Any, start: Any, key: jax.Array, params: coloring.Params
    ) -> tuple[jax.Array, Metrics]:
        network, (episodes, first) = self._network(params), start
        features = network.apply(policy, _parts(first.observation, params)[0], method="see")

        def play(carry: Any, key: jax.Array) -> tuple[Any, Any]:
            episodes, planes = carry
            logits, values = network.apply(policy, features, planes, method="decide")
            action = jax.random.uniform(key, logits.shape, jnp.float32) < jax.nn.sigmoid(logits)
            episodes, timestep = jax.vmap(self.env.step, (0, 0, None))(episodes, action, params)
            carry = episodes, _parts(timestep.observation, params)[1]
            return carry, (logits, values, action, timestep.reward)

        keys = jax.random.split(key, self.env.max_steps(params))
        carry = episodes, _parts(first.observation, params)[1]
        logits, values, actions, rewards = jax.lax.scan(play, carry, keys)[1]
        returns = jax.lax.scan(
            lambda later, reward: (reward + self.discount * later,) * 2,
            jnp.zeros_like(rewards[0]),
            rewards,
            reverse=True,
        )[1]

        advantage, softplus = returns - values, jax.nn.softplus(logits)
        gain = jax.lax.stop_gradient(advantage) * (actions * logits - softplus)
        gain += self.entropy_weight * (softplus - logits * jax.nn.sigmoid(logits))
        mask = first.info["loss_mask"]

        def total(per_pixel: jax.Array) -> jax.Array:
            return (per_pixel * mask).sum() / jnp.maximum(mask.sum(), 1)

        metrics = {"reward": Mean(total(rewards) / len(keys)), "return": Mean(total(rewards))}
        return total(self.value_weight * advantage**2 / 2 - gain) / len(keys), metrics

    def _network(self, params: coloring.Params) -> PixelNetwork:
        s = params.settings
        planes = s.steps * s.observe_actions
        return PixelNetwork(
            self.widths, self.step_widths, self.attention, planes, s.half_resolution, self._dtype
        )


def _parts(observation: jax.Array, params: coloring.Params) -> tuple[jax.Array, jax.Array]:
    """The image, and the planes that change."""
    channels = params.data.images.shape[-1]
    return observation[..., :channels], observation[..., channels:]
