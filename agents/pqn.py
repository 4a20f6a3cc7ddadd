"""Parallel Q-learning (Gallici et al., "Simplifying Deep Temporal Difference Learning", 2024).

Many episodes and layer normalization stand in for DQN's replay buffer and target network.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax

from agents.training.actors import OnPolicyAgent
from agents.training.gradients import TrainState, finish_update
from agents.training.learner import Metrics
from agents.training.q_learning import QAgent, chosen
from jaxenv.core.errors import check_fraction

__all__ = ["PQN"]


@dataclass(frozen=True, kw_only=True)
class PQN(QAgent, OnPolicyAgent):
    """Q(lambda) on fresh rollouts, for discrete actions."""

    trace_decay: float = 0.95
    """Lambda: 0 bootstraps after one step, 1 at the end of the rollout."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(trace_decay=self.trace_decay)

    def init(self, key: jax.Array, params: Any) -> TrainState:
        """Fresh weights and episodes."""
        return self._start(
            key,
            lambda key: self._weights(self._q_network(params), key),
            lambda key: self._start_actors(key, params),
        )

    def update(self, state: TrainState, params: Any) -> tuple[TrainState, Metrics]:
        """Play one rollout, then regress the taken actions' values on their lambda returns."""
        key, play_key, learn_key = jax.random.split(state.key, 3)
        actors, steps, metrics = self._explore(state, state.experience, play_key, params)

        def values(policy: Any, stored: Any) -> jax.Array:
            return self._q(policy, self._observations(stored, params), params)

        targets = self._lambda_returns(
            steps,
            steps.extra,
            lambda stored: values(state.policy, stored).max(-1),
            self.discount,
            self.trace_decay,
        )

        def loss(policy: Any, minibatch: Any) -> jax.Array:
            stored, action, target = minibatch
            return ((chosen(values(policy, stored), action) - target) ** 2).mean() / 2

        samples = steps.stored, steps.action, targets
        state, losses = self._learn(state, loss, samples, learn_key, params)
        return finish_update(state, key, actors), metrics | losses
