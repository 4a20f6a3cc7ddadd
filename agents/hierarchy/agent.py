"""A population of hierarchies that act and learn in a JAX environment, inside one scan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from agents.hierarchy.host import HostEngine
from agents.hierarchy.mind import Mind, MindSettings, MindState
from agents.training.actors import episode_metrics
from agents.training.engine import Engine
from agents.training.learner import Agent, Mean, Metrics
from jaxenv.core import AutoReset, mesh
from jaxenv.core.errors import check_positive
from jaxenv.core.rollouts import summarize


class Population(NamedTuple):
    """Agents and their episodes, with a leading axis of this device's members."""

    minds: MindState
    env_state: Any
    action: Any
    episode_return: jax.Array
    episode_length: jax.Array

    @property
    def policy(self) -> Any:
        """Every member's weights."""
        return self.minds.policy


@dataclass(frozen=True, kw_only=True)
class Hierarchy(Agent, MindSettings):
    """Independent agents, each with its own weights and episode. The devices share them out."""

    total_steps: int = 150_000
    """Environment steps that each member of the population trains for."""
    population: int | None = None
    """How many agents to train; by default one on each device."""
    rollout_steps: int = 100
    """Steps in one update, which only sets how often metrics can be read."""

    _has_members: ClassVar[bool] = True

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        MindSettings.__post_init__(self)
        check_positive(rollout_steps=self.rollout_steps)
        check_positive(population=1 if self.population is None else self.population)

    def steps_per_update(self, params: Any) -> int:
        """Each member's steps in one update."""
        return self.rollout_steps

    def init(self, key: jax.Array, params: Any) -> Population:
        """New agents, each having seen its first observation."""
        count = mesh.share("population", self.population or mesh.size())
        mind, (mind_key, env_key) = self._mind(params), jax.random.split(mesh.own_key(key))
        env_state, first = AutoReset(self.env, count).reset(env_key, params)
        minds = jax.vmap(mind.init)(jax.random.split(mind_key, count))
        minds, action = jax.vmap(mind.step)(minds, first.observation)
        zeros = jnp.zeros(count, jnp.float32)
        return Population(minds, env_state, action, zeros, zeros)

    def update(self, state: Population, params: Any) -> tuple[Population, Metrics]:
        """Act and learn for `rollout_steps` steps."""
        batch, think = AutoReset(self.env, len(state.action)), jax.vmap(self._mind(params).step)

        def live(state: Population, _: None) -> tuple[Population, Any]:
            env_state, timestep = batch.step(state.env_state, state.action, params)
            minds, action = think(state.minds, *timestep[:4])
            totals = state.episode_return + timestep.reward, state.episode_length + 1
            running = (jnp.where(timestep.done, 0, total) for total in totals)
            kept = state.minds.healthy & minds.healthy, (timestep.reward, timestep.done, *totals)
            return Population(minds, env_state, action, *running), kept

        state, (healthy, steps) = jax.lax.scan(live, state, length=self.rollout_steps)
        return state, episode_metrics(*steps) | {
            "average_reward": Mean(state.minds.average_reward.mean()),
            "observation": Mean(jnp.where(healthy.all(), jnp.float32(0), jnp.nan)),
        }

    def act(self, policy: Any, observation: Any, params: Any) -> Any:
        """The first member's action with no memory of earlier steps; `play` keeps that memory."""
        mind, first = self._mind(params), jax.tree.map(lambda leaf: leaf[0], policy)
        return mind.step(mind.recall(first, jax.random.key(0)), observation, learn=False)[1]

    def play(
        self,
        policy: Any,
        key: jax.Array,
        params: Any,
        *,
        member: Any = 0,
        num_steps: int | None = None,
        record: Any = summarize,
        **options: Any,
    ) -> tuple[Any, Any]:
        """One member's episode, with learning off. Options and results are `core.rollout`'s."""
        mind, (reset_key, mind_key) = self._mind(params), jax.random.split(key)
        weights = jax.tree.map(lambda leaf: jnp.asarray(leaf)[member], policy)

        def live(carry: Any, _: None) -> tuple[Any, Any]:
            memory, state, observation = carry
            # The weights stay out of the carry, so a vmap over episodes shares them.
            memory, action = mind.step(mind.holding(memory, weights), observation, learn=False)
            state, timestep = self.env.step(state, action, params)
            return (mind.holding(memory, None), state, timestep.observation), record(
                action, timestep
            )

        state, first = self.env.reset(reset_key, params, **options)
        carry = mind.holding(mind.recall(weights, mind_key), None), state, first.observation
        length = self.env.max_steps(params) if num_steps is None else num_steps
        (_, state, _), records = jax.lax.scan(live, carry, length=length)
        return state, records

    def _mind(self, params: Any) -> Mind:
        return Mind(self, self.env.observation_space(params), self.env.action_space(params))

    def _engine(self, learner: Hierarchy, params: Any, seeds: range) -> Any:
        return (HostEngine if isinstance(self.env, str) else Engine)(learner, params, seeds)
