"""What PQN and DQN share: exploring epsilon-greedily, and acting on values."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from agents.networks.policies import Network
from agents.training.rollout_agents import RolloutAgent
from jaxenv.core import Discrete
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of


@dataclass(frozen=True, kw_only=True)
class QAgent(RolloutAgent):
    """An agent that learns the values of discrete actions, and explores epsilon-greedily."""

    dueling: bool = auto(False)
    """Learn a state's value apart from its actions' advantages."""
    discount: float = auto(0.99)
    """Gamma: the worth of a reward one step later."""
    final_epsilon: float = auto(0.05)
    """The chance of a random action once exploration has wound down from 1."""
    exploration_fraction: float = auto(0.3)
    """The share of training over which exploration winds down."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(exploration_fraction=self.exploration_fraction)
        check_fraction(discount=self.discount, final_epsilon=self.final_epsilon)

    def defaults(self, params: object) -> Json:
        """Tabulated actions are nearly alike, so all keep being tried, unless one can overspend."""
        traits, best = traits_of(self.env, params), dict[str, float]()
        if traits.tabulated:
            # Dueling would shift a user's outputs by one, and with them any mask of actions.
            best = {"dueling": self.network is None, "final_epsilon": 0.3}
            best |= {"final_epsilon": 0.03, "exploration_fraction": 0.1} if traits.budgeted else {}
        return super().defaults(params) | best

    def policy(
        self, weights: Weights, key: jax.Array, observation: Tree, memory: PyTree
    ) -> tuple[jax.Array, Tree]:
        """The action of highest value, int32 with the observation's leading axes."""
        outputs, memory = self.q_network(self.outline).step(weights, observation, memory)
        return outputs.argmax(-1).astype(jnp.int32), memory

    def first_memory(self, weights: Weights, key: jax.Array, observation: Tree) -> Tree:
        """Its network's."""
        return self.q_network(self.outline).first_memory()

    def q_network(self, params: object) -> Network:
        """Its `apply(policy, observation)` gives float32 (..., actions) values."""
        self = self.resolved(params)
        space, actions = self.env.observation_space(params), self._action_space(params, Discrete).n
        layers = self.hidden, self.architecture, self.dtype, self.network
        return Network(space, actions, *layers, dueling=self.dueling)
