"""Proximal policy optimization (Schulman et al., 2017), for discrete and continuous actions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.networks.policies import Network
from agents.training.actors import OnPolicyAgent
from agents.training.gradients import TrainState, finish_update
from agents.training.learner import Metrics
from agents.training.q_learning import chosen
from jaxenv.core import Box, Discrete
from jaxenv.core.errors import check_fraction, check_positive

__all__ = ["PPO"]


@dataclass(frozen=True, kw_only=True)
class PPO(OnPolicyAgent):
    """A softmax or Gaussian actor with a separate critic, trained on the clipped objective."""

    hidden: tuple[int, ...] = (64, 64)
    """Widths of the dense layers, in the actor and in the critic."""
    max_gradient_norm: float = 0.5
    """Longer gradients are scaled down to this length."""
    discount: float = 0.99
    """The worth of a reward one step later."""
    trace_decay: float = 0.95
    """Lambda of the advantage estimate."""
    clip: float = 0.2
    """How far an action's probability ratio may move from 1 and still gain."""
    entropy_weight: float = 0.01
    """The bonus for keeping the policy random."""
    value_weight: float = 0.5
    """The weight of the critic's loss."""
    reward_scale: float = 1.0
    """Rewards are multiplied by this for learning; reported returns are not."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(discount=self.discount, trace_decay=self.trace_decay)
        check_positive(clip=self.clip, reward_scale=self.reward_scale)

    def init(self, key: jax.Array, params: Any) -> TrainState:
        """Fresh weights and episodes."""

        def policy(key: jax.Array) -> dict[str, Any]:
            actor, critic = self._actor(params), self._critic(params)
            weights = {
                "actor": self._weights(actor, jax.random.fold_in(key, 0)),
                "critic": self._weights(critic, jax.random.fold_in(key, 1)),
            }
            if isinstance(self.env.action_space(params), Box):
                weights["log_std"] = jnp.zeros(actor.outputs, jnp.float32)
            return weights

        return self._start(key, policy, lambda key: self._start_actors(key, params))

    def update(self, state: TrainState, params: Any) -> tuple[TrainState, Metrics]:
        """Play one rollout, then improve the actor and the critic on it."""
        key, play_key, learn_key = jax.random.split(state.key, 3)

        def value(policy: Any, observations: Any) -> jax.Array:
            return jnp.squeeze(self._critic(params).apply(policy["critic"], observations), -1)  # type: ignore[arg-type]

        def choose(noise: jax.Array, observations: Any) -> tuple[jax.Array, Any]:
            distribution = self._distribution(state.policy, observations, params)
            action = distribution.sample(noise)
            return action, (distribution.log_prob(action), value(state.policy, observations))

        draw = jax.random.normal if "log_std" in state.policy else jax.random.gumbel
        shape = (
            self.rollout_steps,
            len(state.experience.episode_return),
            self._actor(params).outputs,
        )
        noise = draw(play_key, shape, jnp.float32)
        actors, steps, metrics = self._collect(state.experience, choose, noise, params)
        log_probs, values = steps.extra
        targets = self._lambda_returns(
            steps._replace(reward=steps.reward * self.reward_scale),
            values,
            lambda stored: value(state.policy, self._observations(stored, params)),
            self.discount,
            self.trace_decay,
        )

        def loss(policy: Any, minibatch: Any) -> jax.Array:
            stored, action, old_log_prob, advantage, target = minibatch
            observations = self._observations(stored, params)
            distribution = self._distribution(policy, observations, params)
            advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
            ratio = jnp.exp(distribution.log_prob(action) - old_log_prob)
            clipped = jnp.clip(ratio, 1 - self.clip, 1 + self.clip)
            gain = jnp.minimum(ratio * advantage, clipped * advantage)
            gain += self.entropy_weight * distribution.entropy()
            error = value(policy, observations) - target
            return (self.value_weight * error**2 / 2 - gain).mean()

        samples = steps.stored, steps.action, log_probs, targets - values, targets
        state, losses = self._learn(state, loss, samples, learn_key, params)
        return finish_update(state, key, actors), metrics | losses

    def act(self, policy: Any, observation: Any, params: Any) -> jax.Array:
        """The likeliest action, with the observation's leading axes."""
        return self._playable(self._distribution(policy, observation, params).mode(), params)

    def _actor(self, params: Any) -> Network:
        space = self._action_space(params, Discrete, Box)
        outputs = space.n if isinstance(space, Discrete) else int(np.prod(space.shape))
        return self._network(params, outputs, layer_norm=False)

    def _critic(self, params: Any) -> Network:
        return self._network(params, 1, layer_norm=False, output_scale=1.0)

    def _distribution(self, policy: Any, observation: Any, params: Any) -> Any:
        outputs: Any = self._actor(params).apply(policy["actor"], observation)
        if "log_std" in policy:
            return _Gaussian(outputs, policy["log_std"])
        return _Categorical(jax.nn.log_softmax(outputs))

    def _playable(self, action: jax.Array, params: Any) -> jax.Array:
        space = self.env.action_space(params)
        if isinstance(space, Discrete):
            return action
        action = action.reshape((*action.shape[:-1], *space.shape))
        return jnp.clip(action, space.low, space.high).astype(space.dtype)


@dataclass(frozen=True)
class _Categorical:
    log_probs: jax.Array

    def sample(self, gumbel: jax.Array) -> jax.Array:
        return (self.log_probs + gumbel).argmax(-1).astype(jnp.int32)

    def mode(self) -> jax.Array:
        return self.log_probs.argmax(-1).astype(jnp.int32)

    def log_prob(self, action: jax.Array) -> jax.Array:
        return chosen(self.log_probs, action)

    def entropy(self) -> jax.Array:
        return -(jnp.exp(self.log_probs) * self.log_probs).sum(-1)


@dataclass(frozen=True)
class _Gaussian:
    """Independent normals. Log-probability and entropy leave out constants, which cancel."""

    mean: jax.Array
    log_std: jax.Array

    def sample(self, normal: jax.Array) -> jax.Array:
        return self.mean + jnp.exp(self.log_std) * normal

    def mode(self) -> jax.Array:
        return self.mean

    def log_prob(self, action: jax.Array) -> jax.Array:
        return -(((action - self.mean) / jnp.exp(self.log_std)) ** 2 / 2 + self.log_std).sum(-1)

    def entropy(self) -> jax.Array:
        return self.log_std.sum()
