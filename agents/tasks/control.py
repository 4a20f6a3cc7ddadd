"""Environments that are scored on new episodes: a user's own, gymnax's and Gymnasium's."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, cast

import jax
import numpy as np

from agents.tasks.base import NOT_STORED, Task, agents_for
from agents.training import Agent, Learner
from agents.training.host import HostAgent
from agents.training.scores import EVALUATION_SEED, Report, episodes_report
from jaxenv.adapters.host import is_atari_screen, make_env
from jaxenv.core import Discrete, rollout, sharding
from jaxenv.core.errors import check_positive
from jaxenv.core.types import AnyEnv, HasDefaultParams, Weights
from jaxenv.io import animation

_EPISODES_AT_ONCE = 25


@dataclass(frozen=True, kw_only=True)
class EpisodicTask(Task):
    """A task that is scored by playing new episodes."""

    episodes: int = 100
    """How many new episodes to score on."""

    def __post_init__(self) -> None:
        check_positive(episodes=self.episodes)

    @property
    def _member(self) -> str:
        return self.name.partition(":")[2]

    def _score(
        self, agent: Agent, policies: list[Weights], params: object, folder: Path | None, shown: int
    ) -> Report:
        """Play a JAX environment."""
        keys = jax.random.split(jax.random.key(EVALUATION_SEED), self.episodes)
        if folder:
            play = functools.partial(
                agent.play,
                num_steps=min(agent.env.max_steps(params), animation.MOST_FRAMES),
                record=lambda _, timestep: (
                    jax.tree.leaves(timestep.observation)[0],
                    timestep.done,
                ),
            )
            seen, done = jax.device_get(jax.jit(play)(policies[shown], keys[0], params)[1])
            space = agent.env.observation_space(params)
            frames = (animation.picture_of(one, space) for one in seen[: (~done).sum() + 1])
            animation.save_gif(frames, folder / "episode.gif")

        def played(rows: np.ndarray) -> np.ndarray:
            return np.stack([_episodes(agent, p, keys[rows], params) for p in (None, *policies)], 1)

        return episodes_report(sharding.among_processes(played, np.arange(self.episodes)))


@dataclass(frozen=True, kw_only=True)
class JaxTask(EpisodicTask):
    """Any environment of pure functions, with its parameters."""

    env: AnyEnv | None = field(default=None, metadata=NOT_STORED)
    params: object = field(default=None, compare=False, metadata=NOT_STORED)

    @classmethod
    def of(cls, name: str, env: AnyEnv, params: object = None) -> Self:
        """By default with the environment's own parameters."""
        if params is None and isinstance(env, HasDefaultParams):
            params = env.default_params()
        return cls(name=name, env=env, params=params)

    def learners(self) -> dict[str, Learner]:
        """PQN comes first for discrete actions, and PPO for continuous ones."""
        env, params = self._made()
        is_discrete = isinstance(env.action_space(params), Discrete)
        return agents_for("jax", env, "pqn" if is_discrete else "ppo")

    def training_params(self) -> object:
        """The environment's parameters."""
        return self._made()[1]

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Mean return and length, beside random play's."""
        assert isinstance(learner, Agent)
        return self._score(learner, policies, self.training_params(), folder, shown)

    def _made(self) -> tuple[AnyEnv, object]:
        assert self.env is not None
        return self.env, self.params


@dataclass(frozen=True, kw_only=True)
class GymnaxTask(JaxTask):
    """A gymnax environment, with its default parameters."""

    def _made(self) -> tuple[AnyEnv, object]:
        return _gymnax(self._member)


@dataclass(frozen=True, kw_only=True)
class GymTask(EpisodicTask):
    """A Gymnasium environment."""

    episodes: int | None = None  # type: ignore[assignment]
    """How many new episodes to score on; by default 10, and 20 for model-based."""
    episode_limit: int = 10_000
    """Scoring cuts an episode off after this many steps, unless the environment has a limit."""

    def __post_init__(self) -> None:
        check_positive(episodes=1 if self.episodes is None else self.episodes)

    def learners(self) -> dict[str, Learner]:
        """Those that play on the host. An Atari game's screen suits the model of sprites."""
        default = "model-based" if is_atari_screen(self._member) else "hierarchy"
        return agents_for("gym:", cast(AnyEnv, self._member), default)

    def training_params(self) -> None:
        """A Gymnasium environment holds its own."""

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Mean return and length, beside random play's."""
        assert isinstance(learner, HostAgent)
        check_positive(episode_limit=self.episode_limit)
        spec = make_env(self._member).spec
        limit = (spec.max_episode_steps if spec else None) or self.episode_limit
        return learner.report(policies, self.episodes, limit, folder, shown)


@functools.cache
def _gymnax(name: str) -> tuple[AnyEnv, object]:
    from jaxenv.adapters.gymnax import from_gymnax  # needs the gymnax extra

    return from_gymnax(name)


@functools.partial(jax.jit, static_argnums=0)
def _episodes(agent: Agent, policy: Weights, keys: jax.Array, params: object) -> jax.Array:
    """float32 (episodes, 2): returns and lengths; of random play where the policy is None."""

    def episode(key: jax.Array) -> jax.Array:
        if policy is None:
            sample = agent.env.action_space(params).sample
            steps = rollout(agent.env, lambda key, _: sample(key), key, params)[1]
        elif agent.is_population:  # a random member, so the mean is the population's
            member = jax.random.randint(key, (), 0, len(jax.tree.leaves(policy)[0]))
            steps = agent.play(policy, key, params, member=member)[1]
        else:
            steps = agent.play(policy, key, params)[1]
        length = (~(steps.terminated | steps.truncated))[:-1].sum() + 1
        return jax.numpy.stack([steps.reward.reshape(len(steps.reward), -1).mean(1).sum(), length])

    return jax.lax.map(episode, keys, batch_size=_EPISODES_AT_ONCE)
