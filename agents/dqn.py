"""Deep Q-learning from replay (Mnih et al., 2015), with double, dueling and n-step options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.replay import EpisodeBuffer
from agents.replay.episodes import BufferState
from agents.training.actors import Actors, Experience
from agents.training.gradients import TrainState, finish_update
from agents.training.learner import Mean, Metrics
from agents.training.q_learning import QAgent, chosen
from jaxenv.core import TimeStep, mesh
from jaxenv.core.errors import check_positive
from jaxenv.core.types import select

__all__ = ["DQN"]


class _Memory(NamedTuple):
    actors: Actors
    buffer: BufferState
    target: Any


@dataclass(frozen=True, kw_only=True)
class DQN(QAgent):
    """One gradient step on a replayed batch after every `num_envs * rollout_steps` steps.

    Where the environment can rebuild an observation from its state, as coding can, the buffer
    stores that state and no pixels.
    """

    num_envs: int = 8
    """Episodes played at once, over all devices."""
    rollout_steps: int = 1
    """Steps that each episode plays in one update."""
    capacity: int = 100_000
    """Steps that the replay buffer holds, over all devices."""
    batch_size: int = 128
    """Transitions in each gradient step, over all devices."""
    learning_starts: int = 1000
    """Steps played before the first gradient step."""
    target_period: int = 200
    """Updates between copies of the network to the target."""
    n_steps: int = 1
    """Rewards summed before bootstrapping."""
    double: bool = False
    """Let the network choose the next action and the target value it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(batch_size=self.batch_size, target_period=self.target_period)
        check_positive(capacity=self.capacity, n_steps=self.n_steps)

    @classmethod
    def paper(cls, env: Any, **changes: Any) -> DQN:
        """The network and settings of the semantic coding paper (Li, Shi and Chen, 2021)."""
        settings: dict[str, Any] = {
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
        return cls(env, **settings | changes)

    def init(self, key: jax.Array, params: Any) -> TrainState:
        """Fresh weights and episodes, and a buffer that holds their first observations."""
        state = self._start(
            key,
            lambda key: self._weights(self._q_network(params), key),
            lambda key: self._start_actors(key, params),
        )
        stored = state.experience.stored
        buffer = self._buffer.init(jax.tree.map(lambda leaf: leaf[0], stored), jnp.int32(0))
        buffer = self._buffer.add_step(buffer, stored)
        target = jax.tree.map(jnp.copy, state.policy)
        return state._replace(experience=_Memory(state.experience, buffer, target))

    def update(self, state: TrainState, params: Any) -> tuple[TrainState, Metrics]:
        """Play and store a few steps, then learn from one sampled batch."""
        key, play_key, sample_key, dropout_key = jax.random.split(state.key, 4)
        actors, buffer, target = state.experience
        actors, steps, metrics = self._explore(state, actors, play_key, params)
        buffer, _ = jax.lax.scan(self._remember, buffer, steps)
        batch = self._buffer.sample(buffer, sample_key, mesh.share("batch_size", self.batch_size))

        returns = batch.reward
        if self.discount:
            successor = self._observations(batch.successor, params)
            values = self._q(target, successor, params)
            chooser = self._q(state.policy, successor, params) if self.double else values
            returns += batch.discount * chosen(values, chooser.argmax(-1))

        def loss(policy: Any) -> jax.Array:
            observations = self._observations(batch.observation, params)
            values = chosen(self._q(policy, observations, params, dropout_key), batch.action)
            return jnp.where(batch.valid, (values - returns) ** 2, 0).mean() / 2

        value, gradients = jax.value_and_grad(loss)(state.policy)
        started = state.updates + 1 >= self.learning_starts / self.steps_per_update(params)
        state = select(started, self._apply(state, gradients, params), state)
        target = select((state.updates + 1) % self.target_period == 0, state.policy, target)
        state = finish_update(state, key, _Memory(actors, buffer, target))
        return state, metrics | {"loss": Mean(value)}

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
