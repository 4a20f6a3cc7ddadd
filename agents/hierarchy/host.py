"""The hierarchy in an ordinary Gymnasium environment: host steps around one jitted update."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy.mind import Mind, MindSettings
from agents.training.learner import Mean, Metrics
from jaxenv.adapters.host import from_gymnasium_space, make_env
from jaxenv.core import Discrete, InputError


class Runner:
    """One agent in one Gymnasium environment, set up from its spaces alone.

    Args:
        env: the environment, or its id.
        seed: for the agent and the first episode.
        policy: weights to start from, as `runner.policy` gave them.
        **settings: those of `Hierarchy`, such as `epsilon`, `reward_scale` or `preprocess`.

    Attributes:
        env: the Gymnasium environment.
        episodes: the return and length of each finished episode.
    """

    def __init__(self, env: Any, seed: int = 0, policy: Any = None, **settings: Any) -> None:
        self.env = make_env(env) if isinstance(env, str) else env
        self.episodes: list[tuple[float, int]] = []
        self._actions = from_gymnasium_space(self.env.action_space)
        observations = from_gymnasium_space(self.env.observation_space)
        mind, key = (
            Mind(MindSettings(**settings), observations, self._actions),
            jax.random.PRNGKey(seed),
        )
        self._think = jax.jit(functools.partial(_think, mind), static_argnums=3, donate_argnums=0)
        self._state = mind.init(key) if policy is None else mind.recall(policy, key)
        self._state = jax.tree.map(jnp.array, self._state)  # its own buffers, to be used up
        self._observation = self.env.reset(seed=seed)[0]
        self._feedback = np.array([0, False, True], np.float32)  # as if an episode was cut off
        self._return, self._length = 0.0, 0

    @property
    def policy(self) -> Any:
        """A host copy of everything learned."""
        return jax.tree.map(np.array, self._state.policy)

    @property
    def average_reward(self) -> float:
        """A running average, at rate 0.01, of the reward that the agent learns from."""
        return float(self._state.average_reward)

    def step(self, learn: bool = True) -> float:
        """Choose an action and play it. Returns the environment's reward."""
        observation, reward, terminated, truncated, _ = self.env.step(
            self.choose(self._observation, learn)
        )
        self._return, self._length = self._return + float(reward), self._length + 1
        if terminated or truncated:
            self.episodes.append((self._return, self._length))
            self._return, self._length, observation = 0.0, 0, self.env.reset()[0]
        self._observation = observation
        self._feedback = np.array([reward, terminated, truncated], np.float32)
        return float(reward)

    def render(self) -> Any:
        """What the environment's render mode gives."""
        return self.env.render()

    def choose(self, observation: Any, learn: bool = True) -> Any:
        """The action for an observation, without playing it."""
        observation = np.asarray(observation) - getattr(self.env.observation_space, "start", 0)
        if observation.dtype.kind == "f" and np.isnan(observation).any():
            raise InputError("the environment gave a NaN observation; nothing was learned from it")
        self._state, action = self._think(self._state, observation, self._feedback, learn)
        if isinstance(self._actions, Discrete):
            return int(action) + int(self.env.action_space.start)
        return np.asarray(action)


def runner_for(learner: Any, env: Any, seed: int, policy: Any = None) -> Runner:
    """A runner with a `Hierarchy`'s settings and, from its policy, the first member."""
    settings = {name: getattr(learner, name) for name in vars(MindSettings())}
    return Runner(env, seed, jax.tree.map(lambda leaf: leaf[0], policy), **settings)


def _think(mind: Mind, state: Any, observation: Any, feedback: jax.Array, learn: bool) -> Any:
    return mind.step(state, observation, feedback[0], feedback[1] > 0, feedback[2] > 0, learn)


class HostEngine:
    """What the outer loop drives in place of compiled chunks: a runner for each seed.

    A Gymnasium environment cannot be stored, so a resumed run starts a new episode.
    """

    def __init__(self, learner: Any, params: Any, seeds: range) -> None:
        if (learner.population or 1) > 1 or jax.process_count() > 1:
            raise InputError("a gym: environment takes one process and no population; use --seeds")
        self._steps = learner.rollout_steps
        self._runners = [runner_for(learner, learner.env, seed) for seed in seeds]

    def layout(self) -> Any:
        """The state's shapes and dtypes."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding),
            self.init(),
        )

    def check(self) -> None:
        """Building the runners has checked the spaces."""

    def init(self) -> Any:
        """Each runner's agent."""
        return [runner._state for runner in self._runners]

    def advance(self, state: Any, updates: int) -> tuple[Any, Metrics]:
        """Use up a state. The metrics are host arrays (seeds,)."""
        rows = []
        for runner, own in zip(self._runners, state, strict=True):
            runner._state, runner.episodes = own, []
            rewards = [runner.step() for _ in range(updates * self._steps)]
            totals = np.reshape(runner.episodes, (-1, 2)).sum(0)
            rows.append([np.mean(rewards), runner.average_reward, *totals, len(runner.episodes)])
        reward, average, returns, lengths, ended = np.array(rows, float).T
        return self.init(), {
            "reward": Mean(reward, np.ones(len(rows))),
            "average_reward": Mean(average, np.ones(len(rows))),
            "return": Mean(returns, ended),
            "episode_length": Mean(lengths, ended),
        }

    def policies(self, state: Any) -> Any:
        """The weights on the host, with leading axes (seeds, one member)."""
        return jax.tree.map(lambda *each: np.stack(each)[:, None], *(own.policy for own in state))
