"""Evolution strategies (Salimans et al., 2017), for discrete actions.

It tries whole episodes with changed weights, so it needs no critic and no discount. That suits long
episodes in which each action matters little, and the draw of the episode matters much.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from agents.coding_layers import layers_for
from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Mean, Metrics
from agents.networks.policies import Architecture, Network
from agents.training.learner import Agent, Pace
from jaxenv.core import Discrete, mesh, threefry
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of

__all__ = ["ES"]

_STEPS_AN_UPDATE, _UPDATES_IN_A_BUDGET = 100_000, 1000
_FEWEST_EPISODES, _MOST_EPISODES = 32, 2048


def return_gradient(returns: jax.Array, noise: jax.Array, sigma: float) -> jax.Array:
    """The mean of (R(w + sigma * e) - R(w - sigma * e)) * e / (2 * sigma), over directions e.

    The returns are (directions, 2), and the noise is (directions, weights).
    """
    return ((returns[:, 0] - returns[:, 1])[:, None] * noise).mean(0) / (2 * sigma)


@dataclass(frozen=True, kw_only=True)
class ES(Agent[object, TrainState], GradientSettings):
    """Each direction is tried forward and backward on the same episodes, so their luck cancels."""

    total_steps: int = auto(150_000_000)
    """Environment steps to train for, over all episodes and devices."""
    num_envs: int = auto(128)
    """Episodes in each update, over all devices."""
    sigma: float = auto(0.02)
    """The standard deviation of the changes to the weights."""
    hidden: tuple[int, ...] = auto((32,))
    """Widths of the dense layers."""
    architecture: Architecture = "small"
    """As for PPO."""
    learning_rate: float = auto(0.015)
    """The optimizer's step size at the start."""

    agent_name: ClassVar[str] = "es"
    families = ("coding", "jax")

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(num_envs=self.num_envs, sigma=self.sigma)
        check_positive(hidden=min(self.hidden or (1,)))

    def defaults(self, params: object) -> Json:
        """An update plays about so many steps. Each weight adds noise, so the network is small."""
        traits = traits_of(self.env, params)
        if traits.step_budget:
            pairs = traits.step_budget / _UPDATES_IN_A_BUDGET / self.env.max_steps(params) / 2
            few = {"sigma": 0.05, "learning_rate": 0.02} if pairs < 8 else {}
            usual = {"hidden": (8,), "sigma": 0.03, "learning_rate": 0.01}
            return usual | few | {"num_envs": 2 * max(2 ** round(math.log2(pairs)), 2)}
        if traits.pixels or traits.simulated:  # far too slow for more
            return {"num_envs": _FEWEST_EPISODES, "total_steps": 500_000}
        episodes = 2 ** round(math.log2(_STEPS_AN_UPDATE / self.env.max_steps(params)))
        best: Json = {"num_envs": min(max(episodes, _FEWEST_EPISODES), _MOST_EPISODES)}
        best |= {"sigma": 0.04, "learning_rate": 0.04} if 2 * episodes >= _MOST_EPISODES else {}
        return best | ({"hidden": (8,)} if traits.tabulated else {})

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        self = self.resolved(params)
        return gradients.start(self, key, self._actor(params).init, lambda _: ())

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes with changed weights, and step toward the better ones."""
        self = self.resolved(params)
        key, noise_key, play_key = threefry.split(state.key, 3)
        directions = mesh.share("num_envs", self.num_envs) // 2
        flat, as_weights = ravel_pytree(state.policy)
        noise = jax.random.normal(
            threefry.unrolled(noise_key), (directions, len(flat)), jnp.float32
        )

        def played(change: jax.Array, key: jax.Array) -> jax.Array:
            return self.validation_score(as_weights(flat + self.sigma * change), key, params)

        keys = threefry.split(play_key, directions)
        returns = jax.vmap(jax.vmap(played, (0, None)))(jnp.stack([noise, -noise], 1), keys)
        uphill = as_weights(return_gradient(returns, noise, self.sigma))

        def loss(policy: Weights) -> tuple[jax.Array, None]:
            return -optax.tree.vdot(uphill, policy), None

        state = gradients.step(self, state, loss, self.share_done(state.updates, params), params)[0]
        mean = returns.mean()
        metrics = {"return": Mean(mean), "reward": Mean(mean / self.env.max_steps(params))}
        return gradients.finish_update(state, key, ()), metrics

    def policy(
        self, weights: Weights, key: jax.Array, observation: Tree, memory: PyTree
    ) -> tuple[jax.Array, Tree]:
        """The action with the highest output, int32 with the observation's leading axes."""
        return self._actor(self.outline).best(weights, observation, memory)

    def first_memory(self, weights: Weights, key: jax.Array, observation: Tree) -> Tree:
        """Its network's."""
        return self._actor(self.outline).first_memory()

    def steps_per_update(self, params: object) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.env.max_steps(params)

    def episode_pace(self, params: object) -> Pace:
        """Each update plays whole episodes, each of them twice."""
        return Pace(self.num_envs // 2, 1)

    def rounded_for(self, devices: int) -> Self:
        """A copy whose episodes make whole directions on each device."""
        return super().rounded_for(2 * devices)

    def _actor(self, params: object) -> Network:
        space, actions = self.env.observation_space(params), self._action_space(params, Discrete).n
        layers = self.hidden, self.architecture, self.dtype, self.network, layers_for(space)
        return Network(space, actions, *layers, layer_norm=False)
