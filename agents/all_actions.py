"""A policy gradient over all actions at once, for environments that can price every action.

Where no action changes a later reward, `env.action_rewards` makes the gradient of the expected
return exact: no critic and no sampling noise. That matters for coding's dense distortions, where
neighboring QPs differ by a thousandth of the reward.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from agents.networks.policies import Architecture, Network, check_layers
from agents.training import gradients
from agents.training.actors import Collector
from agents.training.gradients import GradientSettings, TrainState
from agents.training.learner import Agent, Mean, Metrics, Pace
from jaxenv import coding
from jaxenv.core import Discrete, HasActionRewards, InputError, Observable
from jaxenv.core.errors import check_positive
from jaxenv.core.types import PyTree

__all__ = ["AllActions"]


def regret_loss(logits: jax.Array, rewards: jax.Array, entropy_weight: jax.Array) -> jax.Array:
    """The mean of sum_a pi(a) * (max r - r(a)) - beta * H(pi), for arrays (batch, actions)."""
    regret, log_probs = rewards.max(-1, keepdims=True) - rewards, jax.nn.log_softmax(logits)
    return (jnp.exp(log_probs) * (regret + entropy_weight * log_probs)).sum(-1).mean()


@dataclass(frozen=True, kw_only=True)
class AllActions(Agent, GradientSettings):
    """A softmax policy that minimizes its expected regret against each step's best action."""

    num_envs: int = 32
    """Episodes played at once, over all devices."""
    rollout_steps: int = 32
    """Steps that each episode plays in one update."""
    epochs: int = 1
    """Passes over each rollout."""
    minibatches: int = 4
    """Gradient steps in each pass."""
    hidden: tuple[int, ...] = (128, 128)
    """Widths of the dense layers."""
    architecture: Architecture = "small"
    """paper is the coding paper's network."""
    entropy_weight: float = 0.02
    """The bonus for keeping the policy random, in units of reward; it falls to zero."""

    agent_name: ClassVar[str] = "all-actions"

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_layers(self.hidden, self.architecture)
        check_positive(num_envs=self.num_envs, rollout_steps=self.rollout_steps)
        check_positive(epochs=self.epochs, minibatches=self.minibatches)

    def init(self, key: jax.Array, params: PyTree) -> TrainState:
        """Fresh weights and episodes."""
        if not all(isinstance(self.env, kind) for kind in (HasActionRewards, Observable)):
            raise InputError("AllActions needs an environment with action_rewards, such as coding")
        if isinstance(params, coding.Params) and params.budget_range is not None:
            raise InputError("AllActions looks one step ahead, so it cannot keep a budget; use ppo")
        collector = Collector(self.env, self.num_envs, params)
        return gradients.start(self, key, self._actor(params).init, collector.start)

    def update(self, state: TrainState, params: PyTree) -> tuple[TrainState, Metrics]:
        """Play one rollout, then lower the expected regret in the states that it met."""
        key, learn_key = jax.random.split(state.key)
        collector = Collector(self.env, self.num_envs, params)
        done = self.share_done(state.updates, params)
        actors, steps, metrics = collector.collect(
            state.experience,
            lambda _, observations: (self.act(state.policy, observations, params), None),
            None,
            self.rollout_steps,
        )

        def loss(policy: PyTree, stored: PyTree, key: jax.Array) -> jax.Array:
            assert isinstance(self.env, HasActionRewards)
            rewards = jax.vmap(self.env.action_rewards, (0, None))(stored, params)
            logits = self._actor(params).replay(
                policy, collector.observations(stored), 1, None, key
            )
            return regret_loss(logits, rewards, self.entropy_weight * (1 - done) ** 2)

        orders = gradients.shuffled(learn_key, steps.reward.size, self.epochs, self.minibatches)
        state, value = gradients.minibatch_steps(
            self, state, loss, steps.stored, orders, done, params
        )
        return gradients.finish_update(state, key, actors), metrics | {"loss": Mean(value)}

    def act(self, policy: PyTree, observation: PyTree, params: PyTree) -> jax.Array:
        """The likeliest action, int32 with the observation's leading axes."""
        return self._actor(params).apply(policy, observation).argmax(-1).astype(jnp.int32)

    def steps_per_update(self, params: PyTree) -> int:
        """Environment steps in one update, over all devices."""
        return self.num_envs * self.rollout_steps

    def episode_pace(self, params: PyTree) -> Pace:
        """The episodes run side by side."""
        return Pace(self.num_envs, -(-self.env.max_steps(params) // self.rollout_steps))

    def rounded_for(self, devices: int) -> Self:
        """A copy whose episodes divide among the devices, and into minibatches on each."""
        sizes = self.num_envs, self.rollout_steps, self.minibatches
        return dataclasses.replace(self, num_envs=gradients.whole_minibatches(*sizes, devices))

    def _actor(self, params: PyTree) -> Network:
        space, actions = self.env.observation_space(params), self._action_space(params, Discrete).n
        return Network(space, actions, self.hidden, self.architecture, self.dtype, self.network)
