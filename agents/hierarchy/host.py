"""The hierarchy in an ordinary Gymnasium environment: host steps around one jitted update."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy.bundle import Bundle
from agents.hierarchy.mind import Mind, MindSettings, MindState
from agents.training.engine import Place, Snapshot
from agents.training.learner import Mean, Metrics
from agents.training.trees import check_fits, named, with_named
from jaxenv.adapters.host import first_value, from_gymnasium_space, make_env
from jaxenv.core import Discrete, InputError, platform
from jaxenv.core.types import PyTree

if TYPE_CHECKING:
    import gymnasium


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
        observation: what it sees now.
    """

    def __init__(
        self, env: gymnasium.Env | str, seed: int = 0, policy: PyTree = None, **settings: PyTree
    ) -> None:
        self.env = make_env(env) if isinstance(env, str) else env
        self.episodes: list[tuple[float, int]] = []
        self._actions = from_gymnasium_space(self.env.action_space)
        observations = from_gymnasium_space(self.env.observation_space)
        mind = self._mind = Mind(MindSettings(**settings), observations, self._actions)
        key = jax.random.PRNGKey(seed)
        state = mind.init(key) if policy is None else mind.recall(policy, key)
        self._bundle = Bundle(jax.eval_shape(mind.woven, state))
        think = functools.partial(_think, mind, self._bundle)
        options = platform.short_call_options()
        self._think = jax.jit(
            think, static_argnums=(2, 3), donate_argnums=0, compiler_options=options
        )
        self.state = state
        self.observation = self.env.reset(seed=seed)[0]
        self._feedback = np.array([0, False, True], np.float32)  # as if an episode was cut off
        self._return, self._length = 0.0, 0

    @property
    def state(self) -> MindState:
        """The agent, which the next step uses up."""
        return self._mind.unwoven(self._bundle.unpack(self._state))

    @state.setter
    def state(self, state: MindState) -> None:
        self._state = self._bundle.pack(self._mind.woven(jax.tree.map(jnp.array, state)))

    @property
    def policy(self) -> PyTree:
        """A host copy of everything learned."""
        return jax.tree.map(np.array, self.state.policy)

    @property
    def average_reward(self) -> float:
        """A running average, at rate 0.01, of the reward that the agent learns from."""
        return float(self._bundle.unpack(self._state).average_reward)

    def step(self, learn: bool = True) -> float:
        """Choose an action and play it. Returns the environment's reward."""
        observation, reward, terminated, truncated, _ = self.env.step(
            self.choose(self.observation, learn)
        )
        self._return, self._length = self._return + float(reward), self._length + 1
        if terminated or truncated:
            self.episodes.append((self._return, self._length))
            self._return, self._length, observation = 0.0, 0, self.env.reset()[0]
        self.observation = observation
        self._feedback = np.array([reward, terminated, truncated], np.float32)
        return float(reward)

    def render(self) -> PyTree:
        """What the environment's render mode gives."""
        return self.env.render()

    def choose(self, observation: PyTree, learn: bool = True) -> PyTree:
        """The action for an observation, without playing it."""
        observation = np.asarray(observation) - first_value(self.env.observation_space)
        if observation.dtype.kind == "f" and np.isnan(observation).any():
            raise InputError("the environment gave a NaN observation; nothing was learned from it")
        news: tuple[np.ndarray, ...] = self._feedback, observation
        if observation.dtype == np.float32:  # each transfer costs as much as a small layer
            news = (np.append(*news),)
        self._state, action = self._think(self._state, news, observation.shape, learn)
        if isinstance(self._actions, Discrete):
            return np.asarray(action).item() + first_value(self.env.action_space)
        return np.asarray(action)


def runner_for(
    learner: MindSettings, env: gymnasium.Env | str, seed: int, policy: PyTree = None
) -> Runner:
    """A runner with a `Hierarchy`'s settings and, from its policy, the first member."""
    settings = {name: vars(learner)[name] for name in vars(MindSettings())}
    return Runner(env, seed, jax.tree.map(lambda leaf: leaf[0], policy), **settings)


def _think(
    mind: Mind, bundle: Bundle, packed: PyTree, news: PyTree, shape: tuple[int, ...], learn: bool
) -> tuple[PyTree, jax.Array]:
    reward, terminated, truncated = news[0][:3]
    observation = news[1] if len(news) > 1 else news[0][3:].reshape(shape)
    feedback = reward, terminated > 0, truncated > 0
    state, action = mind.step(bundle.unpack(packed), observation, *feedback, learn)
    return bundle.pack(state), action


class HostEngine:
    """The `Engine` of a Gymnasium environment: a runner for each member.

    Such an environment cannot be stored, so a resumed run starts a new episode.
    """

    def __init__(
        self, variants: Sequence[MindSettings], env: str, seeds: Sequence[int], steps: int
    ) -> None:
        self._steps = steps
        pairs = zip(variants, seeds, strict=True)
        self._runners = [runner_for(settings, env, seed) for settings, seed in pairs]

    def compile(self) -> None:
        """Each runner compiles at its first step."""

    def place(self, updates: int) -> Place:
        """Always the same."""
        return Place(1, 0, 0, self._steps)

    def span(self, updates: int) -> int:
        """There is no data to change."""
        return 2**31

    def layout(self) -> Snapshot:
        """The state itself, which is small."""
        return self.snapshot()

    def start(self, policy: PyTree) -> None:
        """Give any policy's first member to every runner."""
        if policy is None:
            return
        first = jax.tree.map(lambda leaf: leaf[0], policy)
        shapes = {name: leaf.shape for name, leaf in named(self._runners[0].policy).items()}
        check_fits("the policy to start from", named(first), shapes)
        for runner in self._runners:
            runner.state = runner.state.holding(first)

    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Give each runner its agent."""
        shapes = {name: leaf.shape for name, leaf in self.snapshot().learned.items()}
        check_fits("the checkpoint", snapshot.learned, shapes)
        for i, runner in enumerate(self._runners):
            own = {name: jnp.array(leaf[i]) for name, leaf in snapshot.learned.items()}
            runner.state = with_named(runner.state, own)

    def from_leaves(self, leaves: Sequence[np.ndarray]) -> Snapshot:
        """From one runner's leaves after another's."""
        names = list(named(self._runners[0].state))
        return Snapshot({k: np.stack(leaves[i :: len(names)]) for i, k in enumerate(names)}, {})

    def advance(self, done: int, updates: int) -> Metrics:
        """Train. The metrics are host arrays (members,)."""
        rows = []
        for runner in self._runners:
            runner.episodes = []
            rewards = [runner.step() for _ in range(updates * self._steps)]
            totals = np.reshape(runner.episodes, (-1, 2)).sum(0)
            rows.append([np.mean(rewards), runner.average_reward, *totals, len(runner.episodes)])
        reward, average, returns, lengths, ended = np.array(rows, float).T
        return {
            "reward": Mean(reward, np.ones(len(rows))),
            "average_reward": Mean(average, np.ones(len(rows))),
            "return": Mean(returns, ended),
            "episode_length": Mean(lengths, ended),
        }

    def snapshot(self) -> Snapshot:
        """Every runner's agent."""
        states = (runner.state for runner in self._runners)
        return Snapshot(named(jax.tree.map(lambda *each: np.stack(each), *states)), {})

    def policies(self) -> PyTree:
        """The weights on the host, with leading axes (members, a population of one)."""
        policies = (runner.policy for runner in self._runners)
        return jax.tree.map(lambda *each: np.stack(each)[:, None], *policies)

    def validate(self) -> np.ndarray:
        """There is no held-out data."""
        raise InputError("a gym: environment takes no validation data")

    def close(self) -> None:
        """Close the environments."""
        for runner in self._runners:
            runner.env.close()
