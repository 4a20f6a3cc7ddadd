"""Evolution strategies (Salimans et al., 2017), for discrete actions.

It tries whole episodes with changed weights, so it needs no critic and no discount. That suits long
episodes in which each action matters little, and the draw of the episode matters much.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from agents.networks.policies import Network
from agents.training import gradients
from agents.training.gradients import GradientSettings, TrainState
from agents.training.learner import Agent, Mean, Metrics, Pace
from jaxenv.core import Discrete, mesh
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Tree, Weights

__all__ = ["ES"]


def return_gradient(returns: jax.Array, noise: jax.Array, sigma: float) -> jax.Array:
    """The mean of (R(w + sigma * e) - R(w - sigma * e)) * e / (2 * sigma), over directions e.

    The returns are (directions, 2), and the noise is (directions, weights).
    """
    return ((returns[:, 0] - returns[:, 1])[:, None] * noise).mean(0) / (2 * sigma)


@dataclass(frozen=True, kw_only=True)
class ES(Agent[object, TrainState], GradientSettings):
    """Each direction is tried forward and backward on the same episodes, so their luck cancels."""

    total_steps: int = auto(100_000_000)
    """Environment steps to train for, over all episodes and devices."""
    num_envs: int = auto(256)
    """Episodes in each update, over all devices."""
    repeats: int = 1
    """Episodes that each changed policy plays."""
    sigma: float = 0.03
    """The standard deviation of the changes to the weights."""
    hidden: tuple[int, ...] = (16,)
    """Widths of the dense layers."""
    learning_rate: float = 0.02
    """The optimizer's step size at the start."""

    agent_name: ClassVar[str] = "es"
    families = ("coding", "jax")

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(num_envs=self.num_envs, repeats=self.repeats, sigma=self.sigma)
        check_positive(hidden=min(self.hidden or (1,)))

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        return gradients.start(self, key, self._actor(params).init, lambda _: ())

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes with changed weights, and step toward the better ones."""
        key, noise_key, play_key = jax.random.split(state.key, 3)
        directions = mesh.share("num_envs", self.num_envs) // (2 * self.repeats)
        flat, as_weights = ravel_pytree(state.policy)
        noise = jax.random.normal(noise_key, (directions, len(flat)), jnp.float32)

        def both_ways(change: jax.Array, keys: jax.Array) -> jax.Array:
            def mean_return(sign: jax.Array) -> jax.Array:
                policy = as_weights(flat + sign * self.sigma * change)
                return jax.vmap(lambda key: self.validation_score(policy, key, params))(keys).mean()

            return jax.vmap(mean_return)(jnp.array([1, -1], jnp.float32))

        returns = jax.vmap(both_ways)(noise, jax.random.split(play_key, (directions, self.repeats)))
        uphill = as_weights(return_gradient(returns, noise, self.sigma))

        def loss(policy: Weights) -> tuple[jax.Array, None]:
            return -optax.tree.vdot(uphill, policy), None

        state = gradients.step(self, state, loss, self.share_done(state.updates, params), params)[0]
        mean = returns.mean()
        metrics = {"return": Mean(mean), "reward": Mean(mean / self.env.max_steps(params))}
        return gradients.finish_update(state, key, ()), metrics

    def act(self, policy: Weights, observation: Tree, params: object) -> jax.Array:
        """The action with the highest output, int32 with the observation's leading axes."""
        return self._actor(params).apply(policy, observation).argmax(-1).astype(jnp.int32)

    def steps_per_update(self, params: object) -> int:
        """Environment steps in one update, over all devices."""
        return self.num_envs * self.env.max_steps(params)

    def episode_pace(self, params: object) -> Pace:
        """Each update plays whole episodes, each of them twice."""
        return Pace(self.num_envs // 2, 1)

    def rounded_for(self, devices: int) -> Self:
        """A copy whose episodes make whole directions on each device."""
        return super().rounded_for(2 * self.repeats * devices)

    def _actor(self, params: object) -> Network:
        space, actions = self.env.observation_space(params), self._action_space(params, Discrete).n
        return Network(space, actions, self.hidden, "small", self.dtype, self.network, False)
