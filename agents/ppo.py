"""Proximal policy optimization (Schulman et al., 2017), for discrete and continuous actions."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from agents.common import gradients
from agents.common.actors import Collector
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.common.returns import chosen, targets_of
from agents.networks.policies import Network
from agents.rollout_agent import MemoryKind, RolloutAgent, minibatch_defaults
from jaxenv.core import Box, Discrete, threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of

__all__ = ["PPO"]

_UNBOUNDED = 1e30  # libraries write float32's largest number for infinity


def clipped_objective(log_ratio: jax.Array, advantage: jax.Array, clip: float) -> jax.Array:
    """min(rho * A, clip(rho, 1 - epsilon, 1 + epsilon) * A) for each sample, to be maximized.

    rho is the action's probability now over its probability when played, and A is its advantage,
    normalized over the batch.
    """
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    ratio = jnp.exp(log_ratio)
    return jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)


def value_loss(values: jax.Array, targets: jax.Array) -> jax.Array:
    """(V(s) - G) ** 2 / 2 for each sample."""
    return (values - targets) ** 2 / 2


@dataclass(frozen=True, kw_only=True)
class PPO(RolloutAgent):
    """A softmax or Gaussian actor with a separate critic, trained on the clipped objective."""

    hidden: tuple[int, ...] = auto((64, 64))
    """Widths of the dense layers, in the actor and in the critic."""
    epochs: int = auto(4)
    """Passes over each rollout."""
    minibatches: int = auto(4)
    """Gradient steps in each pass."""
    pixel_bands: int = auto(1)
    """On coding, a gradient step convolves one of so many bands of a block; 1 is exact."""
    memory: MemoryKind = "none"
    """gru lets the network remember earlier steps of an episode."""
    max_gradient_norm: float = 0.5
    """Longer gradients are scaled down to this length."""
    discount: float = auto(0.99)
    """Gamma: the worth of a reward one step later."""
    gae_lambda: float = auto(0.95)
    """Lambda of GAE, the advantage estimate."""
    clip: float = 0.2
    """How far an action's probability ratio may move from 1 and still gain."""
    entropy_weight: float = auto(0.01)
    """The bonus for keeping the policy random."""
    value_weight: float = 0.5
    """The weight of the critic's loss."""
    reward_scale: float = auto(1.0)
    """Rewards are multiplied by this for learning; reported returns are not."""
    rescale_actions: bool = True
    """The Gaussian's -1 and 1 stand for a continuous action's two bounds."""

    agent_name: ClassVar[str] = "ppo"
    families = ("coding", "jax", "model:")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(clip=self.clip, reward_scale=self.reward_scale)
        check_positive(epochs=self.epochs, minibatches=self.minibatches)
        check_fraction(discount=self.discount, gae_lambda=self.gae_lambda)

    def defaults(self, params: object) -> Json:
        """Continuous control takes more passes over longer rollouts, and explores by its noise."""
        best = super().defaults(params) | minibatch_defaults(self, params) | {"weight_decay": 0.0}
        if isinstance(self.env.action_space(params), Box):
            best |= {"epochs": 10, "rollout_steps": 64, "discount": 0.95}
            best |= {"reward_scale": 0.1, "entropy_weight": 0.0}
        if (traits := traits_of(self.env, params)).budgeted:
            best |= {"reward_scale": 0.05, "gae_lambda": 0.9, "entropy_weight": 0.003}
            best |= {"epochs": 2} if traits.step_budget else {}  # steps are scarce there
        return best

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights and episodes."""
        self = self.resolved(params)

        def policy(key: jax.Array) -> Weights:
            actor, critic = self.network_for(params), self._critic(params)
            weights: Weights = {
                "actor": actor.init(threefry.fold_in(key, 0)),
                "critic": critic.init(threefry.fold_in(key, 1)),
            }
            if isinstance(self.env.action_space(params), Box):
                weights["log_std"] = jnp.zeros(actor.outputs, jnp.float32)
            return weights

        return gradients.start(self, key, policy, self.collector(params).start)

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play one rollout, then improve the actor and the critic on it."""
        self = self.resolved(params)
        key, play_key, learn_key = threefry.split(state.key, 3)
        collector = self.collector(params)
        actor, critic = self.network_for(params), self._critic(params)

        def choose(noise: jax.Array, seen: Tree, memory: PyTree) -> tuple[jax.Array, Tree, Tree]:
            outputs, *acted = actor.play(state.policy["actor"], seen, memory[0])
            value, *judged = critic.play(state.policy["critic"], seen, memory[1])
            distribution, (memos, memory) = (
                _distribution(state.policy, outputs),
                zip(acted, judged, strict=True),
            )
            action = distribution.sample(noise)
            return action, (distribution.log_prob(action), value[:, 0], memos), memory

        def value_of(stored: Tree, memory: PyTree) -> jax.Array:
            seen = collector.observations(stored)
            return critic.step(state.policy["critic"], seen, memory[1])[0][:, 0]

        shape = self.rollout_steps, collector.count, actor.outputs
        actors, steps, metrics = collector.collect(
            state.experience,
            choose,
            _noise(state.policy, play_key, shape),
            self.rollout_steps,
            lambda action: self._playable(action, params),
        )
        log_probs, values, memos = steps.extra
        targets = targets_of(
            steps._replace(reward=steps.reward * self.reward_scale),
            values,
            value_of,
            self.discount,
            self.gae_lambda,
            traits_of(self.env, params).truncates,
        )

        def loss(policy: Weights, minibatch: PyTree, key: jax.Array) -> jax.Array:
            stored, (actor_memo, critic_memo), action, old_log_prob, advantage, target = minibatch
            seen, keys, span = (
                collector.observations(stored),
                threefry.split(key),
                self.rollout_steps,
            )
            outputs = actor.replay(policy["actor"], seen, actor_memo, keys[0], span)
            value = critic.replay(policy["critic"], seen, critic_memo, keys[1], span)[:, 0]
            distribution = _distribution(policy, outputs)
            log_ratio = distribution.log_prob(action) - old_log_prob
            gain = clipped_objective(log_ratio, advantage, self.clip)
            gain += self.entropy_weight * distribution.entropy()
            return (self.value_weight * value_loss(value, target) - gain).mean()

        samples = steps.stored, memos, steps.action, log_probs, targets - values, targets
        orders = gradients.minibatch_rows(learn_key, steps, self.epochs, self.minibatches)
        state, value = gradients.minibatch_steps(
            self, state, loss, samples, orders, self.share_done(state.updates, params), params
        )
        return gradients.finish_update(state, key, actors), metrics | {"loss": Mean(value)}

    def policy(
        self, weights: Weights, key: jax.Array, observation: Tree, memory: PyTree
    ) -> tuple[jax.Array, Tree]:
        """The likeliest action, with the observation's leading axes."""
        outputs, memory = self.network_for(self.outline).step(weights["actor"], observation, memory)
        return self._playable(_distribution(weights, outputs).mode(), self.outline), memory

    def draw(self, policy: Weights, key: jax.Array, observation: Tree, params: object) -> jax.Array:
        """An action drawn from the policy, as in training."""
        self = self.resolved(params)
        outputs = self.network_for(params).apply(policy["actor"], observation)
        noise = _noise(policy, key, outputs.shape)
        return self._playable(_distribution(policy, outputs).sample(noise), params)

    def value(self, policy: Weights, observation: Tree, params: object) -> jax.Array:
        """The critic's estimate, float32 with the observation's leading axes."""
        self = self.resolved(params)
        return self._critic(params).apply(policy["critic"], observation)[..., 0]

    def collector(self, params: object) -> Collector:
        """This device's episodes, with the actor's and the critic's memory."""
        memory = self.network_for(params).first_memory(), self._critic(params).first_memory()
        return Collector(self.env, self.num_envs, params, memory)

    def network_for(self, params: object, outputs: int | None = None) -> Network:
        """By default the actor."""
        space: Discrete | Box = self._action_space(params, Discrete, Box)  # type: ignore[assignment]
        outputs = outputs or (space.n if isinstance(space, Discrete) else math.prod(space.shape))
        return dataclasses.replace(super().network_for(params, outputs), layer_norm=False)

    def _critic(self, params: object) -> Network:
        """It has hidden layers also beside a linear actor."""
        kind = "small" if self.architecture == "linear" else self.architecture
        return dataclasses.replace(self.network_for(params, 1), output_scale=1.0, architecture=kind)

    def _playable(self, action: jax.Array, params: object) -> jax.Array:
        space = self.env.action_space(params)
        if not isinstance(space, Box):
            return action
        action = action.reshape((*action.shape[:-1], *space.shape))
        if self.rescale_actions:
            center, radius = _center_and_radius(space)
            action = center + radius * action
        action = jnp.round(action) if np.issubdtype(space.dtype, np.integer) else action
        return jnp.clip(action, space.low, space.high).astype(space.dtype)


def _center_and_radius(space: Box) -> tuple[np.ndarray, np.ndarray]:
    """float32, for each number of an action. An open range is explored within 1 of its center."""
    low, high = (np.asarray(bound, float) for bound in (space.low, space.high))
    is_closed = (low > -_UNBOUNDED) & (high < _UNBOUNDED)
    nearest_zero = np.clip(0, low + 1, high - 1)
    low, high = (
        np.where(is_closed, low, nearest_zero - 1),
        np.where(is_closed, high, nearest_zero + 1),
    )
    return ((low + high) / 2).astype(np.float32), ((high - low) / 2).astype(np.float32)


def _noise(policy: Weights, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    draw = jax.random.normal if "log_std" in policy else jax.random.gumbel
    return draw(threefry.unrolled(key), shape, jnp.float32)


def _distribution(policy: Weights, outputs: jax.Array) -> _Categorical | _Gaussian:
    if "log_std" in policy:
        return _Gaussian(outputs, policy["log_std"])
    return _Categorical(jax.nn.log_softmax(outputs))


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
