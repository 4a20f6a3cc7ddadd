"""Other libraries' environments: gymnax's inside the scan, and Gymnasium's on the host."""

from __future__ import annotations

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.hierarchy.host import runner_for
from agents.ppo import PPO
from agents.pqn import PQN
from agents.tasks.base import Report, Task, seed_rows
from agents.training import Learner
from jaxenv.adapters.host import from_gymnasium_space, make_env
from jaxenv.core import Discrete, animation, rollout
from jaxenv.core.errors import check_positive

_EVALUATION_SEED = 2**31 - 1
_EPISODES_AT_ONCE = 25
# CartPole pays 1 for every step, which says little; falling is the event to learn from.
_HIERARCHY_SETTINGS: dict[str, Any] = {
    "CartPole-v1": {"reward_scale": 0.0, "terminal_reward": -10.0}
}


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

    def _report(self, random: Any, agents: list[Any]) -> Report:
        """From (episodes, 2) arrays of returns and lengths."""

        def scores(episodes: Any) -> dict[str, float]:
            return dict(zip(("return", "length"), np.mean(episodes, 0).tolist(), strict=True))

        table = {"random": scores(random), **seed_rows("agent", list(map(scores, agents)))}
        return Report(f"Mean of {self.episodes} new episodes", table, {"episodes": self.episodes})

    def _score(self, agent: Any, policies: list[Any], params: Any, folder: Path | None) -> Report:
        """Play a JAX environment."""
        keys = jax.random.split(jax.random.key(_EVALUATION_SEED), self.episodes)
        if folder:
            play = functools.partial(
                agent.play,
                num_steps=min(agent.env.max_steps(params), animation.MOST_FRAMES),
                record=lambda _, timestep: (
                    jax.tree.leaves(timestep.observation)[0],
                    timestep.done,
                ),
            )
            seen, done = jax.device_get(jax.jit(play)(policies[0], keys[0], params)[1])
            space = agent.env.observation_space(params)
            frames = (animation.picture_of(one, space) for one in seen[: (~done).sum() + 1])
            animation.save_gif(frames, folder / "episode.gif")
        played = [_episodes(agent, policy, keys, params) for policy in policies]
        return self._report(_episodes(agent, None, keys, params), played)


@dataclass(frozen=True, kw_only=True)
class GymnaxTask(EpisodicTask):
    """A gymnax environment."""

    def learners(self) -> dict[str, Learner]:
        """PQN comes first for discrete actions, and PPO for continuous ones."""
        env, params = _gymnax(self._member)
        discrete = isinstance(env.action_space(params), Discrete)
        continuous: dict[str, Any] = {"discount": 0.95, "reward_scale": 0.1, "entropy_weight": 0.0}
        ppo = PPO(env) if discrete else PPO(env, epochs=10, rollout_steps=64, **continuous)
        return ({} if discrete else {"ppo": ppo}) | {
            "pqn": PQN(env),
            "dqn": DQN(env, total_steps=200_000, double=True, n_steps=3),
            "ppo": ppo,
            "hierarchy": Hierarchy(env, **_HIERARCHY_SETTINGS.get(self._member, {})),
        }

    def training_params(self) -> Any:
        """The environment's default parameters."""
        return _gymnax(self._member)[1]

    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """Mean return and length, beside random play's."""
        return self._score(learner, policies, self.training_params(), folder)


@dataclass(frozen=True, kw_only=True)
class GymTask(EpisodicTask):
    """A Gymnasium environment."""

    episodes: int = 10
    """How many new episodes to score on."""
    episode_limit: int = 10_000
    """Scoring cuts an episode off after this many steps, unless the environment has a limit."""

    def learners(self) -> dict[str, Learner]:
        """Only the hierarchy learns from single steps on the host."""
        return {"hierarchy": Hierarchy(self._member, **_HIERARCHY_SETTINGS.get(self._member, {}))}

    def training_params(self) -> None:
        """A Gymnasium environment holds its own."""

    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """Mean return and length, beside those of an untrained agent, which plays at random."""
        check_positive(episode_limit=self.episode_limit)
        limit = make_env(self._member).spec.max_episode_steps or self.episode_limit

        def episodes(policy: Any) -> Any:
            env = make_env(self._member, max_episode_steps=limit)
            runner = runner_for(learner, env, _EVALUATION_SEED, policy)
            while len(runner.episodes) < self.episodes:
                runner.step(learn=False)
            return runner.episodes

        if folder:
            animation.save_gif(self._frames(learner, policies[0]), folder / "episode.gif")
        return self._report(episodes(None), list(map(episodes, policies)))

    def _frames(self, learner: Any, policy: Any) -> list[np.ndarray]:
        """The environment's own pictures where pygame can draw them, or else its observations."""
        env = make_env(self._member)
        space = from_gymnasium_space(env.observation_space)
        renders = "rgb_array" in env.metadata.get("render_modes", ()) and len(space.shape) < 2
        if renders := renders and importlib.util.find_spec("pygame") is not None:
            env = make_env(self._member, render_mode="rgb_array")
        runner = runner_for(learner, env, _EVALUATION_SEED, policy)
        frames: list[np.ndarray] = []
        while not runner.episodes and len(frames) < animation.MOST_FRAMES:
            seen = runner._observation
            frames.append(runner.render() if renders else animation.picture_of(seen, space))
            runner.step(learn=False)
        return frames


@functools.cache
def _gymnax(name: str) -> tuple[Any, Any]:
    from jaxenv.adapters.gymnax import from_gymnax  # needs the gymnax extra

    return from_gymnax(name)


@functools.partial(jax.jit, static_argnums=0)
def _episodes(agent: Any, policy: Any, keys: jax.Array, params: Any) -> jax.Array:
    """float32 (episodes, 2): returns and lengths; of random play where the policy is None."""

    def episode(key: jax.Array) -> jax.Array:
        if policy is None:
            sample = agent.env.action_space(params).sample
            steps = rollout(agent.env, lambda key, _: sample(key), key, params)[1]
        elif isinstance(agent, Hierarchy):  # a random member, so the mean is the population's
            member = jax.random.randint(key, (), 0, len(jax.tree.leaves(policy)[0]))
            steps = agent.play(policy, key, params, member=member)[1]
        else:
            steps = agent.play(policy, key, params)[1]
        length = (~(steps.terminated | steps.truncated))[:-1].sum() + 1
        return jax.numpy.stack([steps.reward.sum(), length])

    return jax.lax.map(episode, keys, batch_size=_EPISODES_AT_ONCE)
