"""A policy gradient over all actions at once, for environments that can price every action.

Where no action changes a later reward, `env.action_rewards` makes the gradient of the expected
return exact: no critic and no sampling noise. That matters for coding's dense distortions, where
neighboring QPs differ by a thousandth of the reward.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import jax
import jax.numpy as jnp

from agents.common import gradients
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.rollout_agent import RolloutAgent, minibatch_defaults
from jaxenv.core import HasActionRewards, InputError, Observable, threefry
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of

__all__ = ["AllActions"]


def regret_loss(logits: jax.Array, rewards: jax.Array, entropy_weight: jax.Array) -> jax.Array:
    """The mean of sum_a pi(a) * (max r - r(a)) - beta * H(pi), for arrays (batch, actions)."""
    regret, log_probs = rewards.max(-1, keepdims=True) - rewards, jax.nn.log_softmax(logits)
    return (jnp.exp(log_probs) * (regret + entropy_weight * log_probs)).sum(-1).mean()


@dataclass(frozen=True, kw_only=True)
class AllActions(RolloutAgent):
    """A softmax policy that minimizes its expected regret against each step's best action."""

    epochs: int = 1
    """Passes over each rollout."""
    minibatches: int = auto(4)
    """Gradient steps in each pass."""
    pixel_bands: int = auto(1)
    """On coding, a gradient step convolves one of so many bands of a block; 1 is exact."""
    entropy_weight: float = 0.02
    """The bonus for keeping the policy random, in units of reward; it falls to zero."""

    agent_name: ClassVar[str] = "all-actions"
    families = ("coding", "jax")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(epochs=self.epochs, minibatches=self.minibatches)

    def defaults(self, params: object) -> Json:
        """A few features need only a small network."""
        traits = traits_of(self.env, params)
        small = {"hidden": (32, 32), "weight_decay": 0.5}
        is_small = traits.tabulated and not traits.pixels
        return (
            super().defaults(params)
            | minibatch_defaults(self, params)
            | (small if is_small else {})
        )

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights and episodes."""
        self = self.resolved(params)
        if not all(isinstance(self.env, kind) for kind in (HasActionRewards, Observable)):
            raise InputError("AllActions needs an environment with action_rewards, such as coding")
        if (traits := traits_of(self.env, params)).tabulated and traits.linked:
            raise InputError(
                "AllActions looks one step ahead, so it cannot plan where steps are linked, as by "
                "a budget; use es or ppo"
            )
        if (collector := self.collector(params)).first_memory is not None:
            raise InputError("AllActions needs no memory, as no action changes a later reward")
        return gradients.start(self, key, self.network_for(params).init, collector.start)

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play one rollout, then lower the expected regret in the states that it met."""
        self = self.resolved(params)
        key, learn_key = threefry.split(state.key)
        collector, actor = self.collector(params), self.network_for(params)
        done = self.share_done(state.updates, params)

        def choose(noise: None, observations: Tree, memory: None) -> tuple[jax.Array, Tree, None]:
            logits, memo, _ = actor.play(state.policy, observations)
            return logits.argmax(-1).astype(jnp.int32), memo, memory

        actors, steps, metrics = collector.collect(
            state.experience, choose, None, self.rollout_steps
        )

        def loss(policy: Weights, minibatch: PyTree, key: jax.Array) -> jax.Array:
            assert isinstance(self.env, HasActionRewards)
            stored, memo = minibatch
            rewards = jax.vmap(self.env.action_rewards, (0, None))(stored, params)
            logits = actor.replay(policy, collector.observations(stored), memo, key)
            return regret_loss(logits, rewards, self.entropy_weight * (1 - done) ** 2)

        orders = gradients.shuffled(learn_key, steps.reward.size, self.epochs, self.minibatches)
        state, value = gradients.minibatch_steps(
            self, state, loss, (steps.stored, steps.extra), orders, done, params
        )
        return gradients.finish_update(state, key, actors), metrics | {"loss": Mean(value)}
