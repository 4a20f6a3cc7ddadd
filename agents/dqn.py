"""Deep Q-learning from replay (Mnih et al., 2015), with double, dueling and n-step options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from agents.common import gradients
from agents.common.actors import Actors, Experience
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.common.returns import chosen, is_myopic
from agents.replay import EpisodeBuffer
from agents.replay.episodes import BufferState
from agents.rollout_agent import RolloutAgent, batch_for, exploration_defaults, explored
from agents.training.learner import Agent
from jaxenv.core import InputError, TimeStep, mesh, threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto, fallbacks, filled
from jaxenv.core.types import AnyEnv, Json, PyTree, Tree, Weights, select, traits_of

__all__ = ["DQN"]


def td_targets(
    reward: jax.Array, discount: jax.Array, target_values: jax.Array, choosing_values: jax.Array
) -> jax.Array:
    """r + gamma * Q_target(s', argmax Q(s', a')), for successors' values (batch, actions).

    The target network chooses too in plain DQN, and the online one in double DQN.
    """
    return reward + discount * chosen(target_values, choosing_values.argmax(-1))


def td_loss(
    q_values: jax.Array, actions: jax.Array, targets: jax.Array, weights: jax.Array
) -> jax.Array:
    """Half the weighted mean squared TD error, mean(w * (Q(s, a) - y) ** 2) / 2."""
    return (
        jnp.where(weights != 0, weights * (chosen(q_values, actions) - targets) ** 2, 0).mean() / 2
    )


class Memory(NamedTuple):
    """DQN's own part of the state."""

    actors: Actors
    buffer: BufferState
    target: Weights


@dataclass(frozen=True, kw_only=True)
class DQN(RolloutAgent):
    """One gradient step on a replayed batch after every `num_envs * rollout_steps` steps.

    Where the environment can rebuild an observation from its state, as coding can, the buffer
    stores that state and no pixels.
    """

    num_envs: int = auto(8)
    """Episodes played at once, over all devices."""
    rollout_steps: int = auto(1)
    """Steps that each episode plays in one update."""
    max_gradient_norm: float = auto(10.0)
    """Longer gradients are scaled down to this length."""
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
    value_damping: float = auto(0.0)
    """A state of value V counts by 1 / (1 + (this * V) ** 2), so that ruined episodes do not drown
    out the others."""
    capacity: int = auto(100_000)
    """Steps that the replay buffer holds, over all devices."""
    batch_size: int = auto(128)
    """Transitions in each gradient step, over all devices."""
    learning_starts: int = auto(1000)
    """Steps played before the first gradient step."""
    target_period: int = auto(200)
    """Updates between copies of the network to the target."""
    n_steps: int = auto(1)
    """Rewards summed before bootstrapping."""
    double: bool = auto(False)
    """Let the network choose the next action and the target value it."""

    agent_name: ClassVar[str] = "dqn"
    families = ("coding", "jax", "model:")
    learned_parts = (*Agent.learned_parts, "experience/target")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(batch_size=self.batch_size, target_period=self.target_period)
        check_positive(capacity=self.capacity, n_steps=self.n_steps)
        check_positive(
            exploration_fraction=self.exploration_fraction, reward_scale=self.reward_scale
        )
        check_fraction(exploration_spread=self.exploration_spread)
        check_fraction(discount=self.discount, final_epsilon=self.final_epsilon)

    @classmethod
    def paper(cls, env: AnyEnv, **changes: PyTree) -> DQN:
        """The network and settings of the semantic coding paper (Li, Shi and Chen, 2021)."""
        settings: Json = {
            "architecture": "paper",
            "total_steps": 100_000 * 81,
            "discount": 0.0,
            "learning_rate": 1e-5,
            "anneal": False,
            "batch_size": 64,
            "num_envs": 4,
            "capacity": 50_000,
            "target_period": 300,
        }
        agent = cls(env, **settings | changes)
        return filled(agent, fallbacks(agent))

    def defaults(self, params: object) -> Json:
        """Control gains from double Q-learning and from longer returns."""
        best, traits = super().defaults(params), traits_of(self.env, params)
        if traits.tabulated:
            best |= {"rollout_steps": 2, "batch_size": 256}
            best |= {"double": True, "n_steps": 5} if traits.linked else {}
            best |= exploration_defaults(self, params) | batch_for(params, 64, 200_000)
            if "exploration_spread" not in best:
                return best
            best |= {"n_steps": 3 if traits.linked else 1, "target_period": 50}
            if traits.budgeted:  # it runs away if it meets the penalty late, or only clipped
                best |= {
                    "learning_starts": 20_000,
                    "max_gradient_norm": 1e6,
                    "value_damping": 0.035,
                }
                best["reward_scale"] *= 0.35
                best["weight_decay"] = 0.1 * traits.reward_size
            return best | {"learning_rate": 7e-4}
        if traits.simulated:
            return best | {"capacity": 20_000}
        return best | {"total_steps": 200_000, "double": True, "n_steps": 3}

    def init(self, key: jax.Array, params: object) -> TrainState:
        """Fresh weights and episodes, and a buffer that holds their first observations."""
        self = self.resolved(params)
        network, collector = self.network_for(params), self.collector(params)
        if collector.first_memory is not None:
            raise InputError("DQN keeps no memory; a recurrent network needs ppo, pqn or es")
        state = gradients.start(self, key, network.init, collector.start)
        stored = state.experience.stored
        buffer = self._buffer.init(jax.tree.map(lambda leaf: leaf[0], stored), jnp.int32(0))
        buffer = self._buffer.add_step(buffer, stored)
        target = jax.tree.map(jnp.copy, state.policy)
        return state._replace(experience=Memory(state.experience, buffer, target))

    def update(self, state: TrainState, params: object) -> tuple[TrainState, Metrics]:
        """Play and store a few steps, then learn from one sampled batch."""
        self = self.resolved(params)
        key, play_key, sample_key, dropout_key = threefry.split(state.key, 4)
        network, collector = self.network_for(params), self.collector(params)
        (actors, buffer, target), done = state.experience, self.share_done(state.updates, params)

        def q_values(seen: Tree, _: None = None) -> tuple[jax.Array, Tree, Tree]:
            return network.apply(state.policy, seen), None, None

        actors, steps, metrics = explored(self, collector, actors, q_values, play_key, done)
        buffer, _ = jax.lax.scan(self._remember, buffer, steps)
        batch = self._buffer.sample(buffer, sample_key, mesh.share("batch_size", self.batch_size))

        targets = batch.reward
        if not is_myopic(self.discount):
            successor = collector.observations(batch.successor)
            values = network.apply(target, successor)
            choosing = q_values(successor)[0] if self.double else values
            targets = td_targets(batch.reward, batch.discount, values, choosing)

        def loss(policy: Weights) -> tuple[jax.Array, None]:
            values = network.apply(policy, collector.observations(batch.observation), dropout_key)
            size = self.value_damping * jax.lax.stop_gradient(values.max(-1))
            return td_loss(values, batch.action, targets, batch.valid / (1 + size**2)), None

        stepped, value, _ = gradients.step(self, state, loss, done, params)
        started = state.updates + 1 >= self.learning_starts / self.steps_per_update(params)
        state = select(started, stepped, state)
        target = select((state.updates + 1) % self.target_period == 0, state.policy, target)
        state = gradients.finish_update(state, key, Memory(actors, buffer, target))
        return state, metrics | {"loss": Mean(value)}

    def with_policy(self, state: TrainState, policy: Weights) -> TrainState:
        """The target starts from the same weights."""
        return state._replace(policy=policy, experience=state.experience._replace(target=policy))

    def _grown_with_batch(self, usual: Json) -> Json:
        factor = max(self.num_envs // usual["num_envs"], 1)
        sizes = {name: factor * usual[name] for name in ("batch_size", "learning_starts")}
        # Beyond a few steps for each update, replay would only fill memory.
        capacity = min(factor * usual["capacity"], 64 * self.num_envs)
        return sizes | {"capacity": max(capacity, usual["capacity"])}

    @property
    def _buffer(self) -> EpisodeBuffer:
        return EpisodeBuffer(
            capacity=self.capacity // mesh.size(),
            num_envs=mesh.share("num_envs", self.num_envs),
            discount=self.discount,
            n_steps=self.n_steps,
        )

    def _remember(self, buffer: BufferState, step: Experience) -> tuple[BufferState, None]:
        info = {"final_observation": step.successor}
        timestep = TimeStep(step.following, step.reward, step.terminated, step.truncated, info)
        return self._buffer.add(buffer, step.action, timestep), None
