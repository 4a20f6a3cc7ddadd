"""A population of hierarchies that act and learn in a JAX environment, inside one scan."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from agents.common.actors import episode_metrics
from agents.common.metrics import Mean, Metrics
from agents.hierarchy import report
from agents.hierarchy.host import runner_for
from agents.hierarchy.host_engine import HostEngine
from agents.hierarchy.online import OnlineAgent, OnlineSettings, OnlineState
from agents.store.config import Member
from agents.training.engine import Engine
from agents.training.host import Player
from agents.training.learner import Agent, Pace
from agents.training.sweeps import applied
from jaxenv.core import AutoReset, InputError, mesh
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, Named, PyTree, Tree, Weights, traits_of
from jaxenv.core.wrappers import AutoResetState
from jaxenv.io import animation
from jaxenv.suite import Evaluation
from jaxenv.suite.episodes import Entry

if TYPE_CHECKING:
    import gymnasium


class Population(NamedTuple):
    """Agents and their episodes, with a leading axis of this device's members."""

    minds: OnlineState
    env_state: AutoResetState
    action: jax.Array
    episode_return: jax.Array
    episode_length: jax.Array

    @property
    def policy(self) -> Weights:
        """Every member's weights."""
        return self.minds.policy


@dataclass(frozen=True, kw_only=True)
class Hierarchy(Agent[object, Population], OnlineSettings):
    """Independent agents, each with its own weights and episode. The devices share them out."""

    total_steps: int = auto(150_000)
    """Environment steps that each member of the population trains for."""
    population: int | None = None
    """How many agents to train; by default one on each device."""
    rollout_steps: int = 100
    """Steps in one update, which only sets how often metrics can be read."""
    units: int = auto(OnlineSettings.units)
    """The actor's rectified units for each action cell, an even number; with 0 it is linear."""
    discount: float = auto(OnlineSettings.discount)
    """Gamma: the worth of a reward one step later."""
    reward_scale: float = auto(OnlineSettings.reward_scale)
    """The agent learns from reward * reward_scale + terminated * terminal_reward."""
    terminal_reward: float = auto(OnlineSettings.terminal_reward)
    """Added when an episode terminates, but not at a time limit."""

    agent_name: ClassVar[str] = "hierarchy"
    families = ("coding", "jax", "model:", "gym:")
    learned_parts = ("minds",)
    is_population = True

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        OnlineSettings.__post_init__(self)
        check_positive(rollout_steps=self.rollout_steps)
        check_positive(population=1 if self.population is None else self.population)

    def defaults(self, params: object) -> Json:
        """CartPole pays 1 for every step, which says little; falling is the event to learn from."""
        name = self.env.task_name if isinstance(self.env, Named) else self.env
        if name in ("CartPole-v1", "gymnax:CartPole-v1"):
            return {"reward_scale": 0.0, "terminal_reward": -10.0}
        if (traits := traits_of(self.env, params)).tabulated:
            best = {"total_steps": 100_000, "discount": float(traits.linked)}
            return best | ({"units": 0} if traits.pixels else {})  # they learn pictures by heart
        return super().defaults(params)

    def steps_per_update(self, params: object) -> int:
        """Each member's steps in one update."""
        return self.rollout_steps

    def init(self, key: jax.Array, params: object) -> Population:
        """New agents, each having seen its first observation."""
        self = self.resolved(params)
        count = mesh.share("population", self.population or mesh.size())
        online, (online_key, env_key) = self._online(params), jax.random.split(mesh.own_key(key))
        env_state, first = AutoReset(self.env, count).reset(env_key, params)
        minds = jax.vmap(online.init)(jax.random.split(online_key, count))
        minds, action = jax.vmap(online.step)(minds, first.observation)
        zeros = jnp.zeros(count, jnp.float32)
        return Population(minds, env_state, action, zeros, zeros)

    def update(self, state: Population, params: object) -> tuple[Population, Metrics]:
        """Act and learn for `rollout_steps` steps."""
        self = self.resolved(params)
        batch, online = AutoReset(self.env, len(state.action)), self._online(params)

        def live(
            state: Population, _: None
        ) -> tuple[Population, tuple[jax.Array, tuple[jax.Array, ...]]]:
            env_state, timestep = batch.step(state.env_state, state.action, params)
            minds, action = jax.vmap(online.step)(state.minds, *timestep[:4])
            totals = state.episode_return + timestep.reward, state.episode_length + 1
            running = (jnp.where(timestep.done, 0, total) for total in totals)
            kept = state.minds.healthy & minds.healthy, (timestep.reward, timestep.done, *totals)
            return Population(minds, env_state, action, *running), kept

        state = state._replace(minds=jax.vmap(online.interleaved)(state.minds))
        state, (healthy, steps) = jax.lax.scan(live, state, length=self.rollout_steps)
        state = state._replace(minds=jax.vmap(online.deinterleaved)(state.minds))
        return state, episode_metrics(*steps) | {
            "average_reward": Mean(state.minds.average_reward.mean()),
            "observation": Mean(jnp.where(healthy.all(), jnp.float32(0), jnp.nan)),
        }

    def first_memory(self, weights: Weights, key: jax.Array, observation: Tree) -> Tree:
        """The first member's short-term state. It holds no weights, so episodes share them."""
        first = jax.tree.map(lambda leaf: leaf[0], weights)
        mind = self._online(self.outline).recall(first, key).holding(None)
        return mind._replace(layers=mind.layers._replace(actors={}))

    def policy(
        self, weights: Weights, key: jax.Array, observation: Tree, memory: PyTree
    ) -> tuple[jax.Array, Tree]:
        """The first member's action, with learning off."""
        mind = memory.holding(jax.tree.map(lambda leaf: leaf[0], weights))
        mind, action = self._online(self.outline).step(mind, observation, learn=False)
        return action, mind.holding(None)

    def play(
        self,
        policy: Weights,
        key: jax.Array,
        params: object,
        *,
        member: ArrayLike = 0,
        **options: PyTree,
    ) -> tuple[PyTree, PyTree]:
        """One member's episode, with learning off. Options and results are `core.rollout`'s."""
        alone = jax.tree.map(lambda leaf: jnp.asarray(leaf)[member][None], policy)
        return super().play(alone, key, params, **options)

    def with_policy(self, state: Population, policy: Weights) -> Population:
        """Fresh short-term memories, with these weights."""
        return state._replace(minds=state.minds.holding(policy))

    def rounded_for(self, devices: int) -> Self:
        """A copy with a population that divides among the devices. A gym: environment has none."""
        if isinstance(self.env, str):
            return self
        return dataclasses.replace(self, population=-(-(self.population or 1) // devices) * devices)

    def episode_pace(self, params: object) -> Pace:
        """Each member plays its own episode."""
        return Pace(self.population or 1, -(-self.env.max_steps(params) // self.rollout_steps))

    def engine(self, members: Sequence[Member]) -> Engine:
        """An environment that is given by its Gymnasium id steps on the host."""
        if (self.population or 1) > 1:
            raise InputError("a gym: environment takes no population; use --seeds")
        variants = [applied(self, None, member.settings)[0] for member in members]
        return HostEngine(variants, str(self.env), [m.seed for m in members], self.rollout_steps)

    def player(self, policy: Weights, seed: int) -> tuple[gymnasium.Env, Player]:
        """That environment, and the first member's moves in it."""
        runner = runner_for(self, str(self.env), seed, policy)
        return runner.env, lambda observation, _: runner.choose(observation, learn=False)

    def report(self, entry: Entry, episodes: int | None, limit: int) -> Evaluation:
        """The scores of new episodes there; by default ten."""
        _, policies, _, folder, shown = entry
        if folder:
            frames = report.frames(self, str(self.env), policies[shown], limit)
            animation.save_gif(frames, folder / "episode.gif")
        return report.report(self, str(self.env), policies, episodes or 10, limit)

    def _online(self, params: object) -> OnlineAgent:
        return OnlineAgent(self, self.env.observation_space(params), self.env.action_space(params))
