"""A policy gradient over all actions at once, for environments that can price every action.

Where no action changes a later reward, `env.action_rewards` makes the gradient of the expected
return exact: no critic and no sampling noise. That matters for coding's dense distortions, where
neighboring QPs differ by a thousandth of the reward.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from agents.training.actors import OnPolicyAgent
from agents.training.gradients import TrainState, finish_update
from agents.training.learner import Metrics
from jaxenv.core import Discrete, InputError

__all__ = ["AllActions"]


@dataclass(frozen=True, kw_only=True)
class AllActions(OnPolicyAgent):
    """A softmax policy that minimizes its expected regret against each step's best action."""

    epochs: int = 1
    """Passes over each rollout."""
    entropy_weight: float = 0.02
    """The bonus for keeping the policy random, in units of reward; it falls to zero."""

    def init(self, key: jax.Array, params: Any) -> TrainState:
        """Fresh weights and episodes."""
        if not hasattr(self.env, "action_rewards"):
            raise InputError("AllActions needs an environment with action_rewards, such as coding")
        if getattr(params, "budget_range", None) is not None:
            raise InputError("AllActions looks one step ahead, so it cannot keep a budget; use ppo")
        network = self._network(params, self._action_space(params, Discrete).n)
        return self._start(
            key, lambda key: self._weights(network, key), lambda k: self._start_actors(k, params)
        )

    def update(self, state: TrainState, params: Any) -> tuple[TrainState, Metrics]:
        """Play one rollout, then lower the expected regret in the states that it met."""
        key, learn_key = jax.random.split(state.key)
        actors, steps, metrics = self._collect(
            state.experience,
            lambda _, observations: (self.act(state.policy, observations, params), None),
            None,
            params,
        )
        entropy_weight = self.entropy_weight * (1 - self._progress(state, params)) ** 2

        def loss(policy: Any, stored: Any) -> jax.Array:
            rewards = jax.vmap(self.env.action_rewards, (0, None))(stored, params)
            regret = rewards.max(-1, keepdims=True) - rewards
            logits = self._logits(policy, self._observations(stored, params), params)
            log_probs = jax.nn.log_softmax(logits)
            return (jnp.exp(log_probs) * (regret + entropy_weight * log_probs)).sum(-1).mean()

        state, losses = self._learn(state, loss, steps.stored, learn_key, params)
        return finish_update(state, key, actors), metrics | losses

    def act(self, policy: Any, observation: Any, params: Any) -> jax.Array:
        """The likeliest action, int32 with the observation's leading axes."""
        return self._logits(policy, observation, params).argmax(-1).astype(jnp.int32)

    def _logits(self, policy: Any, observation: Any, params: Any) -> Any:
        return self._network(params, self.env.action_space(params).n).apply(policy, observation)
