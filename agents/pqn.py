"""Parallel Q-learning (Gallici et al., "Simplifying Deep Temporal Difference Learning", 2024).

Many episodes and layer normalization stand in for DQN's replay buffer and target network.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import jax

from agents.common import gradients
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.common.returns import chosen, targets_of
from agents.rollout_agent import (
    MemoryKind,
    RolloutAgent,
    exploration_defaults,
    explored,
    minibatch_defaults,
)
from jaxenv.core import threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of

__all__ = ["PQN"]


def td_loss(q_values: jax.Array, actions: jax.Array, targets: jax.Array) -> jax.Array:
    """Half the mean squared TD error: mean((Q(s, a) - G) ** 2) / 2, for values (batch, actions)."""
    return ((chosen(q_values, actions) - targets) ** 2).mean() / 2


@dataclass(frozen=True, kw_only=True)
class PQN(RolloutAgent):
    """Q(lambda) on fresh rollouts, for discrete actions."""

    epochs: int = auto(4)
    """Passes over each rollout."""
    minibatches: int = auto(4)
    """Gradient steps in each pass."""
    pixel_bands: int = auto(1)
    """On coding, a gradient step convolves one of so many bands of a block; 1 is exact."""
    memory: MemoryKind = "none"
    """gru lets the network remember earlier steps of an episode."""
    dueling: bool = auto(False)
    """Learn a state's value apart from its actions' advantages."""
    discount: float = auto(0.99)
    """Gamma: the worth of a reward one step later."""
    final_epsilon: float = auto(0.05)
    """The chance of a random action once exploration has wound down from 1."""
    exploration_fraction: float = auto(0.3)
    """The share of training over which exploration winds down."""
    exploration_spread: float = auto(0.0)
    """For ordered actions: a random one lies near the best, and deviates by this share of them.
    0 draws any action."""
    reward_scale: float = auto(1.0)
    """Rewards are multiplied by this for learning; reported returns are not."""
    td_lambda: float = auto(0.95)
    """Lambda: 0 bootstraps after one step, 1 at the end of the rollout."""

    agent_name: ClassVar[str] = "pqn"
    families = ("coding", "jax", "model:")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(epochs=self.epochs, minibatches=self.minibatches)
        check_positive(
            exploration_fraction=self.exploration_fraction, reward_scale=self.reward_scale
        )
        check_fraction(exploration_spread=self.exploration_spread)
        check_fraction(discount=self.discount, final_epsilon=self.final_epsilon)
        check_fraction(td_lambda=self.td_lambda)

    def defaults(self, params: object) -> Json:
        """Where a random action can overspend, a long trace would carry mostly that."""
        best = minibatch_defaults(self, params) | exploration_defaults(self, params)
        best |= {"td_lambda": 0.7} if traits_of(self.env, params).budgeted else {}
        best |= {"td_lambda": 0.2, "learning_rate": 4.5e-3} if "exploration_spread" in best else {}
        return super().defaults(params) | best

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights and episodes."""
        self = self.resolved(params)
        return gradients.start(
            self, key, self.network_for(params).init, self.collector(params).start
        )

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play one rollout, then regress the taken actions' values on their lambda returns."""
        self = self.resolved(params)
        key, play_key, learn_key = threefry.split(state.key, 3)
        network, collector = self.network_for(params), self.collector(params)
        done = self.share_done(state.updates, params)

        def q_values(seen: Tree, memory: PyTree) -> tuple[jax.Array, Tree, Tree]:
            return network.play(state.policy, seen, memory)

        def value_of(stored: Tree, memory: PyTree) -> jax.Array:
            return network.step(state.policy, collector.observations(stored), memory)[0].max(-1)

        actors, steps, metrics = explored(
            self, collector, state.experience, q_values, play_key, done
        )
        best, memos = steps.extra
        targets = targets_of(
            steps,
            best,
            value_of,
            self.discount,
            self.td_lambda,
            traits_of(self.env, params).truncates,
        )

        def loss(policy: Weights, minibatch: PyTree, key: jax.Array) -> jax.Array:
            stored, memo, action, target = minibatch
            seen = collector.observations(stored)
            values = network.replay(policy, seen, memo, key, self.rollout_steps)
            return td_loss(values, action, target)

        orders = gradients.minibatch_rows(learn_key, steps, self.epochs, self.minibatches)
        state, value = gradients.minibatch_steps(
            self, state, loss, (steps.stored, memos, steps.action, targets), orders, done, params
        )
        return gradients.finish_update(state, key, actors), metrics | {"loss": Mean(value)}
