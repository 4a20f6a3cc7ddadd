"""Many episodes played at once, inside a scan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from agents.common.metrics import Mean, Metrics
from jaxenv.core import AutoReset, Observable, TimeStep, mesh, threefry
from jaxenv.core.types import AnyEnv, PyTree, Same, Tree, select
from jaxenv.core.wrappers import AutoResetState, Wrapper


class Actors(NamedTuple):
    """The running episodes. `stored` is the observation, or the state that stands for it."""

    env_state: AutoResetState
    stored: Tree
    episode_return: jax.Array
    episode_length: jax.Array
    memory: Tree = None


class Experience(NamedTuple):
    """Steps with leading axes (time, episodes).

    `successor` is from before any reset, and so is `memory`, which the policy had after the step.
    """

    stored: Tree
    action: jax.Array
    extra: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    successor: Tree
    following: Tree
    memory: Tree = None


@dataclass(frozen=True)
class Collector:
    """This device's share of `num_envs` episodes, which restart with the `first_memory`."""

    env: AnyEnv
    num_envs: int
    params: object
    first_memory: Tree = None

    @property
    def count(self) -> int:
        """The episodes on this device."""
        return mesh.share("num_envs", self.num_envs)

    def start(self, key: jax.Array) -> Actors:
        """New episodes."""
        env_state, timestep = self._batch.reset(key, self.params)
        zeros = jnp.zeros(self.count, jnp.float32)
        return Actors(env_state, timestep.observation, zeros, zeros, self._blank)

    def observations(self, stored: Tree) -> Tree:
        """The observations for a batch of what `Actors` stores."""
        if isinstance(self.env, Observable):
            return jax.vmap(self.env.observe, (0, None))(stored, self.params)
        return stored

    def collect(
        self,
        actors: Actors,
        choose: Callable[[Same, Tree, PyTree], tuple[jax.Array, Tree, Tree]],
        noise: Same,
        steps: int,
        playable: Callable[[jax.Array], jax.Array] = lambda action: action,
    ) -> tuple[Actors, Experience, Metrics]:
        """Play `steps` with `choose(noise, observations, memory) -> (actions, extra, memory)`.

        The noise has a leading axis of steps, as one draw costs far less than one at each step.
        `playable` turns an action into what the environment gets.
        """

        def play(actors: Actors, noise: Same) -> tuple[Actors, PyTree]:
            action, extra, memory = choose(noise, self.observations(actors.stored), actors.memory)
            env_state, timestep = self._batch.step(actors.env_state, playable(action), self.params)
            totals = actors.episode_return + timestep.reward, actors.episode_length + 1
            step = Experience(
                actors.stored,
                action,
                extra,
                timestep.reward,
                timestep.terminated,
                timestep.truncated,
                timestep.info["final_observation"],
                timestep.observation,
                memory,
            )
            paid, length = (jnp.where(timestep.done, 0, total) for total in totals)
            memory = select(timestep.done, self._blank, memory)
            return Actors(env_state, timestep.observation, paid, length, memory), (step, totals)

        actors, (played, totals) = jax.lax.scan(play, actors, noise, steps)
        done = played.terminated | played.truncated
        return actors, played, episode_metrics(played.reward, done, *totals)

    def explore(
        self,
        actors: Actors,
        q_values: Callable[[Tree, PyTree], tuple[jax.Array, Tree, Tree]],
        epsilon: jax.Array,
        key: jax.Array,
        steps: int,
        allowed: Callable[[jax.Array], jax.Array] | None = None,
        spread: float = 0.0,
    ) -> tuple[Actors, Experience, Metrics]:
        """`collect` with epsilon-greedy actions. `extra` is the best value, and the memo.

        Random actions are drawn among those that `allowed(values)` marks; by default all. With a
        `spread` they are normal around the best action, and that share of all is their deviation.
        """

        def choose(noise: PyTree, seen: Tree, memory: Tree) -> tuple[jax.Array, Tree, Tree]:
            (values, memo, memory), (coin, pick) = q_values(seen, memory), noise
            best, count = values.argmax(-1), values.shape[-1]
            if spread:
                random = jnp.rint(best + spread * count * pick).clip(0, count - 1)
                if allowed is not None:
                    is_open = (allowed(values) & (random[:, None] == jnp.arange(count))).any(-1)
                    random = jnp.where(is_open, random, best)
            elif allowed is None:
                random = pick * count
            else:
                ranks = allowed(values).cumsum(-1)
                random = (ranks > pick[:, None] * ranks[:, -1:]).argmax(-1)
            action = jnp.where(coin < epsilon, random, best)
            return action.astype(jnp.int32), (values.max(-1), memo), memory

        noise = jax.random.uniform(threefry.unrolled(key), (steps, 2, self.count), jnp.float32)
        coins, picks = noise[:, 0], ndtri(noise[:, 1]) if spread else noise[:, 1]
        return self.collect(actors, choose, (coins, picks), steps)

    @property
    def _blank(self) -> Tree:
        return jax.tree.map(
            lambda x: jnp.broadcast_to(x, (self.count, *x.shape)), self.first_memory
        )

    @property
    def _batch(self) -> AutoReset:
        env = _StatesAsObservations(self.env) if isinstance(self.env, Observable) else self.env
        return AutoReset(env, self.count)


def linear_epsilon(share_done: jax.Array, final: float, fraction: float) -> jax.Array:
    """The chance of a random action: from 1 down to `final` over a `fraction` of training."""
    return 1 + (final - 1) * jnp.minimum(share_done / fraction, 1)


def episode_metrics(
    reward: jax.Array, done: jax.Array, returns: jax.Array, lengths: jax.Array
) -> Metrics:
    """The mean reward, and the return and length of the episodes that ended."""
    return {
        "reward": Mean(reward.mean()),
        "return": Mean(jnp.where(done, returns, 0).sum(), done.sum()),
        "episode_length": Mean(jnp.where(done, lengths, 0).sum(), done.sum()),
    }


@dataclass(frozen=True)
class _StatesAsObservations(Wrapper):
    """Hands out the small state in place of the observation that `env.observe` makes of it."""

    def reset(self, key: jax.Array, params: object, **options: object) -> tuple[object, TimeStep]:
        return self._swap(*self.env.reset(key, params, **options))

    def step(self, state: object, action: jax.Array, params: object) -> tuple[object, TimeStep]:
        return self._swap(*self.env.step(state, action, params))

    @staticmethod
    def _swap(state: PyTree, timestep: TimeStep) -> tuple[object, TimeStep]:
        return state, timestep._replace(observation=state._replace(key=None))
