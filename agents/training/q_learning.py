"""What PQN and DQN share: a Q-network and epsilon-greedy exploration."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from agents.networks.policies import Network
from agents.training.actors import Actors, BatchAgent, Experience
from agents.training.gradients import TrainState
from agents.training.learner import Metrics
from jaxenv.core import Discrete
from jaxenv.core.errors import check_fraction, check_positive


@dataclass(frozen=True, kw_only=True)
class QAgent(BatchAgent):
    """An agent that learns the value of each discrete action."""

    discount: float = 0.99
    """The worth of a reward one step later."""
    final_epsilon: float = 0.05
    """The chance of a random action once exploration has wound down from 1."""
    exploration_fraction: float = 0.3
    """The share of training over which exploration winds down."""
    dueling: bool = False
    """Learn a state's value apart from its actions' advantages."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_fraction(discount=self.discount, final_epsilon=self.final_epsilon)
        check_positive(exploration_fraction=self.exploration_fraction)

    def act(self, policy: Any, observation: Any, params: Any) -> jax.Array:
        """The action of highest value, int32 with the observation's leading axes."""
        return self._q(policy, observation, params).argmax(-1).astype(jnp.int32)

    def _q_network(self, params: Any) -> Network:
        return self._network(params, self._action_space(params, Discrete).n, dueling=self.dueling)

    def _q(self, policy: Any, observation: Any, params: Any, dropout_key: Any = None) -> Any:
        return self._q_network(params).apply(policy, observation, dropout_key)

    def _explore(
        self, state: TrainState, actors: Actors, key: jax.Array, params: Any
    ) -> tuple[Actors, Experience, Metrics]:
        """One epsilon-greedy rollout, keeping each observation's best value as `extra`."""
        wound_down = jnp.minimum(self._progress(state, params) / self.exploration_fraction, 1)
        epsilon = 1 + (self.final_epsilon - 1) * wound_down

        def choose(lots: jax.Array, observations: Any) -> tuple[jax.Array, jax.Array]:
            values = self._q(state.policy, observations, params)
            coin, pick = lots
            action = jnp.where(coin < epsilon, pick * values.shape[-1], values.argmax(-1))
            return action.astype(jnp.int32), values.max(-1)

        lots = jax.random.uniform(
            key, (self.rollout_steps, 2, len(actors.episode_return)), jnp.float32
        )
        return self._collect(actors, choose, lots, params)


def chosen(values: jax.Array, action: jax.Array) -> jax.Array:
    """The entry of (..., actions) at each action; a mask, as its gradient needs no scatter."""
    return jnp.where(action[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)
