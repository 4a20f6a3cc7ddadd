"""The hierarchy in an ordinary Gymnasium environment, which steps on the host."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from agents.hierarchy.bundle import Bundle
from agents.hierarchy.online import OnlineAgent, OnlineSettings, OnlineState
from agents.hierarchy.screen import Screen, studied
from jaxenv.adapters.host import first_value, from_gymnasium_space, make_env
from jaxenv.core import Discrete, InputError, platform
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import values_of
from jaxenv.core.types import PyTree, Tree, Weights
from jaxenv.sequences.sprites import Scene

if TYPE_CHECKING:
    import gymnasium

_INT32 = 2**31 - 1  # the most steps that one compiled loop can count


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
        self,
        env: gymnasium.Env | str,
        seed: int = 0,
        policy: Weights | None = None,
        **settings: PyTree,
    ) -> None:
        self.env = make_env(env) if isinstance(env, str) else env
        self.episodes: list[tuple[float, int]] = []
        self._actions = from_gymnasium_space(self.env.action_space)
        observations = from_gymnasium_space(self.env.observation_space)
        chosen, known = OnlineSettings(**settings), policy and policy.get("scene")
        scene = Scene(**known) if known else None
        if policy is None and chosen.sprites and not chosen.preprocess:
            scene = studied(self.env)
        self._screen = scene and Screen(scene)
        observations = self._screen.space if self._screen else observations
        online = self._online = OnlineAgent(chosen, observations, self._actions)
        key = jax.random.PRNGKey(seed)
        state = online.init(key) if policy is None else online.recall(policy, key)
        if scene:
            state = state._replace(images={"scene": scene._asdict()})
        self._bundle = Bundle(jax.eval_shape(online.interleaved, state))
        think = functools.partial(_think, online, self._bundle)
        options = platform.short_call_options()
        self._think = jax.jit(
            think, static_argnums=(2, 3), donate_argnums=0, compiler_options=options
        )
        # A weak reference, or the compiled program would keep its runner alive.
        loop = functools.partial(_loop, online, self._bundle, weakref.WeakMethod(self._answer))
        self._loop = jax.jit(loop, static_argnums=3, compiler_options=options)
        self._rewards: list[float] = []
        self._errors: list[BaseException] = []
        self._first_observation = first_value(self.env.observation_space)
        self._first_action = first_value(self.env.action_space)
        self._hold(state)
        self.observation = self.env.reset(seed=seed)[0]
        self._feedback = np.array([0, False, True], np.float32)  # as if an episode was cut off
        self._return, self._length = 0.0, 0

    @property
    def state(self) -> OnlineState:
        """The agent, which the next step uses up."""
        return self._online.deinterleaved(self._bundle.unpack(self._state))

    @state.setter
    def state(self, state: OnlineState) -> None:
        self._hold(state)
        if self._screen:
            self._screen = Screen(Scene(**jax.device_get(state.images["scene"])))

    def _hold(self, state: OnlineState) -> None:
        self._state = self._bundle.pack(self._online.interleaved(jax.tree.map(jnp.array, state)))

    @property
    def policy(self) -> Weights:
        """A host copy of everything learned."""
        return jax.tree.map(np.array, self.state.policy)

    @property
    def average_reward(self) -> float:
        """A running average, at rate 0.01, of the reward that the agent learns from."""
        return float(self._bundle.unpack(self._state).average_reward)

    def step(self, learn: bool = True) -> float:
        """Choose an action and play it. Returns the environment's reward."""
        return self._play(self.choose(self.observation, learn))

    def run(self, steps: int, learn: bool = True) -> np.ndarray:
        """So many `step`s in a compiled loop, which is faster. Returns rewards, float64 (steps,).

        Other threads call the environment. Use `step` for one that calls JAX itself, or that
        is bound to a thread, as rendering with OpenGL is.
        """
        check_positive(steps=steps)
        self._checked(self.observation)
        self._rewards, self._errors = [], []

        def loop() -> None:
            while (left := steps - len(self._rewards)) and not self._errors:
                news, count = (self._feedback, self._checked(self.observation)), min(left, _INT32)
                self._state = jax.block_until_ready(self._loop(self._state, news, count, learn))

        with ThreadPoolExecutor(1) as pool:  # so that Ctrl-C arrives here, and not inside JAX
            try:
                pool.submit(loop).result()
            except BaseException as error:
                self._errors.append(error)
        if self._errors:
            raise self._errors[0]
        return np.array(self._rewards)

    def render(self) -> PyTree:
        """What the environment's render mode gives."""
        return self.env.render()

    def choose(self, observation: Tree, learn: bool = True) -> PyTree:
        """The action for an observation, without playing it."""
        observation = self._checked(observation)
        news: tuple[np.ndarray, ...] = self._feedback, observation
        if observation.dtype == np.float32:  # each transfer costs as much as a small layer
            news = (np.append(*news),)
        self._state, action = self._think(self._state, news, observation.shape, learn)
        return self._action(action)

    def _checked(self, observation: Tree) -> np.ndarray:
        if self._screen:
            return self._screen.read(np.asarray(observation))
        observation = np.asarray(observation) - self._first_observation
        if observation.dtype.kind == "f" and np.isnan(observation).any():
            raise InputError("the environment gave a NaN observation; nothing was learned from it")
        return observation

    def _action(self, action: ArrayLike) -> PyTree:
        if isinstance(self._actions, Discrete):
            return np.asarray(action).item() + self._first_action
        return np.array(action)

    def _play(self, action: ArrayLike) -> float:
        observation, reward, terminated, truncated, _ = self.env.step(action)
        self._return, self._length = self._return + float(reward), self._length + 1
        if terminated or truncated:
            self.episodes.append((self._return, self._length))
            self._return, self._length, observation = 0.0, 0, self.env.reset()[0]
        self.observation = observation
        self._feedback = np.array([reward, terminated, truncated], np.float32)
        return float(reward)

    def _answer(self, action: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Play for the compiled loop: the feedback, with whether to stop, and the observation."""
        try:
            self._rewards.append(self._play(self._action(action)))
            fresh = self._checked(self.observation).reshape(seen.shape)
            seen = fresh.astype(seen.dtype, casting="same_kind")
        except BaseException as error:  # JAX would turn it into text, so `run` raises it
            self._errors.append(error)
        return np.append(self._feedback, np.float32(len(self._errors))), seen


def runner_for(
    learner: OnlineSettings, env: gymnasium.Env | str, seed: int, policy: Weights | None = None
) -> Runner:
    """A runner with a `Hierarchy`'s settings and, from its policy, the first member."""
    settings = values_of(learner, OnlineSettings)
    return Runner(env, seed, jax.tree.map(lambda leaf: leaf[0], policy), **settings)


def _think(
    online: OnlineAgent,
    bundle: Bundle,
    packed: PyTree,
    news: PyTree,
    shape: tuple[int, ...],
    learn: bool,
) -> tuple[PyTree, jax.Array]:
    reward, terminated, truncated = news[0][:3]
    observation = news[1] if len(news) > 1 else news[0][3:].reshape(shape)
    feedback = reward, terminated > 0, truncated > 0
    state, action = online.step(bundle.unpack(packed), observation, *feedback, learn)
    return bundle.pack(state), action


def _loop(
    online: OnlineAgent,
    bundle: Bundle,
    answer: Callable[[], PyTree],
    packed: PyTree,
    news: tuple[jax.Array, jax.Array],
    steps: jax.Array,
    learn: bool,
) -> PyTree:
    def step(carry: PyTree) -> PyTree:
        left, state, (feedback, seen) = carry
        state, action = online.step(
            state, seen, feedback[0], feedback[1] > 0, feedback[2] > 0, learn
        )
        # Given the last observation too, the call cannot be moved out of the loop.
        news = platform.on_host(lambda *given: answer()(*given), like, action, seen)
        return left - 1, state, news

    def goes_on(carry: PyTree) -> jax.Array:
        left, _, (feedback, _) = carry
        return (left > 0) & (feedback[3] == 0)

    news = jnp.pad(news[0], (0, 1)), news[1]
    like = jax.eval_shape(lambda: news)
    return bundle.pack(jax.lax.while_loop(goes_on, step, (steps, bundle.unpack(packed), news))[1])
