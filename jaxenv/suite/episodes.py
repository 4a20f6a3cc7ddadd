"""Playing fixed episodes: with an agent's policy, with a function, or with given actions."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core import Box, Discrete, InputError, TimeStep, rollout, threefry
from jaxenv.core.checks import checked_integers
from jaxenv.core.errors import first_line
from jaxenv.core.types import AnyEnv, PyTree, Tree, Weights

Options = dict[str, np.ndarray]
Totals = dict[str, np.ndarray]
_NUMBERS_AT_ONCE = 2**20  # of observations, which bounds a network's memory
_POPULATION_EPISODES = 25  # at once, as each holds a copy of its member's weights
_PROBES = (16, 200)  # the fewest and the most calls that look for a policy's own state


class Player(Protocol):
    """An agent of `agents`, or a function in its place."""

    is_population: ClassVar[bool]

    def resolved(self, params: PyTree) -> Self:
        """A copy that knows the spaces."""

    def first_memory(self, weights: Weights, key: jax.Array, observation: PyTree) -> Tree:
        """The memory at an episode's start."""

    def policy(
        self, weights: Weights, key: jax.Array, observation: PyTree, memory: PyTree
    ) -> tuple[PyTree, PyTree]:
        """An action and the next memory."""


class Entry(NamedTuple):
    """What is scored: an agent, with the weights of each seed.

    Attributes:
        label: the name of its row.
        folder: where to leave pictures, if anywhere.
        shown: which of the weights they show.
    """

    agent: PyTree
    weights: Sequence[PyTree]
    label: str = "agent"
    folder: Path | None = None
    shown: int = 0


@dataclass(frozen=True, eq=False)
class Function:
    """A user's policy as a `Player`, whose weights are its first memory.

    Each is traced afresh, as what it closes over may have changed.
    """

    function: Callable[..., PyTree]
    jit: bool = True
    is_population: ClassVar[bool] = False

    def resolved(self, params: PyTree) -> Self:
        """Itself."""
        return self

    def first_memory(self, weights: PyTree, key: jax.Array, observation: PyTree) -> Tree:
        """What it was given."""
        return weights

    def policy(self, weights: PyTree, key: jax.Array, seen: PyTree, memory: PyTree) -> PyTree:
        """The function's action, and its next memory if it has one."""
        if weights is None:
            return self.function(key, seen), None
        return self.function(key, seen, memory)


class Episodes(NamedTuple):
    """Some fixed episodes. The keys, and each of `reset`'s options, have an axis of episodes."""

    env: AnyEnv
    params: PyTree
    keys: jax.Array
    options: Options

    @classmethod
    def of(cls, env: AnyEnv, params: object, options: Options) -> Self:
        """Episodes that their options fix, whatever the key."""
        count = len(jax.tree.leaves(options)[0])
        return cls(env, params, threefry.split(fixed_key(0), count), options)

    def play(self, agent: Player, weights: PyTree) -> Totals:
        """Each episode's "actions", "return" and "length", and the scalars of its last info.

        A reward map counts by its mean. Of a population, a random member plays each episode.
        """
        if isinstance(agent, Function) and not agent.jit:
            return self.replay(self._on_host(agent, weights))
        self._check_playable(agent := agent.resolved(self.params), weights)
        totals = jax.device_get(_played(self.env, agent, weights, *self[1:]))
        self._check_actions(totals["actions"])
        return totals

    def replay(self, actions: PyTree) -> Totals:
        """The same for given actions, (episodes, steps, ...)."""
        self._check_actions(actions := np.asarray(actions))
        actions = actions.astype(np.int32) if actions.dtype.kind in "biu" else actions
        return jax.device_get(_replayed(self.env, actions, *self[1:]))

    def constant_returns(self, count: int) -> np.ndarray:
        """(episodes, count): what each of `count` actions earns if it is played at every step."""
        shape = len(self.keys), self.env.max_steps(self.params)
        tries = [self.replay(np.full(shape, action))["return"] for action in range(count)]
        return np.stack(tries, 1, dtype=float)

    def first(self, episode: int) -> tuple[PyTree, TimeStep]:
        """What `reset` gives in one of them."""
        options = {name: values[episode] for name, values in self.options.items()}
        return _reset(self.env, threefry.split(self.keys[episode])[0], self.params, options)

    def _check_actions(self, actions: np.ndarray) -> None:
        if not isinstance(space := self.env.action_space(self.params), Box):
            count = space.n if isinstance(space, Discrete) else 2
            checked_integers("the policy's action", actions, count, actions.shape)

    def _check_playable(self, agent: Player, weights: PyTree) -> None:
        """Tracing would freeze a policy's own state, and an argmax turns NaN into action 0."""
        held = jax.tree.leaves(weights)
        if isinstance(agent, Function):
            given = weights, self.keys[0], self.first(0)[1].observation, weights
            way = "pass jit=False to play it on the host"
            calls = np.clip(2 * self.env.max_steps(self.params), *_PROBES)
            actions = (np.asarray(agent.policy(*given)[0]).tobytes() for _ in range(calls))
            if hasattr(agent.function, "reset") or len(set(actions)) > 1:
                raise InputError(f"the policy has state or random numbers of its own; {way}")
            try:
                with jax.disable_jit():  # so that inner functions show their weights too
                    held += jax.make_jaxpr(agent.policy)(*given).consts
            except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
                raise InputError(f"JAX cannot trace the policy; {way}") from error
        if any(
            jnp.issubdtype(jnp.result_type(x), jnp.floating) and np.isnan(x).any() for x in held
        ):
            raise InputError("the policy's weights hold NaN")
        if not isinstance(agent, Function):
            try:
                _played.trace(self.env, agent, weights, *self[1:])
            except Exception as error:  # each library has its own for a wrong shape
                raise InputError(
                    f"the policy cannot play this task: {first_line(error)}"
                ) from error

    def _on_host(self, agent: Function, memory: object) -> np.ndarray:
        """Its actions, from one episode after another."""
        length, played = self.env.max_steps(self.params), []
        for episode, key in enumerate(self.keys):
            (state, timestep), held, actions = self.first(episode), copy.deepcopy(memory), []
            getattr(agent.function, "reset", tuple)()
            for own in threefry.split(threefry.split(key)[1], length):
                seen = jax.tree.map(np.array, timestep.observation)
                action, held = agent.policy(memory, own, seen, held)
                actions.append(np.array(action))
                state, timestep = step(self.env, state, actions[-1], self.params)
                if np.asarray(timestep.terminated) or np.asarray(timestep.truncated):
                    break
            played.append(actions + actions[-1:] * (length - len(actions)))
        return np.array(played)


def fixed_key(seed: int) -> jax.Array:
    """A key that does not depend on JAX's default generator."""
    return jax.random.key(seed, impl="threefry2x32")


@functools.partial(jax.jit, static_argnums=0)
def step(env: AnyEnv, state: PyTree, action: PyTree, params: object) -> tuple[PyTree, TimeStep]:
    """One compiled step."""
    return env.step(state, action, params)


@functools.partial(jax.jit, static_argnums=0)
def _reset(env: AnyEnv, key: jax.Array, params: object, options: Options) -> PyTree:
    return env.reset(key, params, **options)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _played(
    env: AnyEnv, agent: Player, weights: PyTree, params: object, keys: jax.Array, options: Options
) -> Totals:
    members = len(jax.tree.leaves(weights)[0]) if agent.is_population else 1

    def one(key: jax.Array, options: Options) -> Totals:
        own = weights
        if members > 1:
            member = jax.random.randint(key, (1,), 0, members)
            own = jax.tree.map(lambda leaf: leaf[member], weights)
        first = functools.partial(agent.first_memory, own, threefry.split(key)[1])
        return _totals(env, functools.partial(agent.policy, own), first, key, params, options)

    most = _POPULATION_EPISODES if members > 1 else len(keys)
    return _in_batches(env, params, one, (keys, options), most)


@functools.partial(jax.jit, static_argnums=0)
def _replayed(
    env: AnyEnv, actions: jax.Array, params: object, keys: jax.Array, options: Options
) -> Totals:
    def one(key: jax.Array, options: Options, actions: jax.Array) -> Totals:
        return _totals(env, lambda _, __, t: (actions[t], t + 1), 0, key, params, options)

    return _in_batches(env, params, one, (keys, options, actions), len(keys))


def _totals(
    env: AnyEnv, policy: PyTree, memory: PyTree, key: jax.Array, params: object, options: PyTree
) -> PyTree:
    def record(action: PyTree, timestep: TimeStep) -> PyTree:
        info = {k: v for k, v in timestep.info.items() if getattr(v, "ndim", None) == 0}
        return jnp.asarray(action), timestep.reward.mean(), timestep.done, info

    played = rollout(env, policy, key, params, record=record, memory=memory, **options)[1]
    actions, rewards, done, info = played
    totals = {"actions": actions, "return": rewards.sum(), "length": (~done)[:-1].sum() + 1}
    return {name: values[-1] for name, values in info.items()} | totals


def _in_batches(
    env: AnyEnv, params: object, one: Callable[..., Totals], each: PyTree, most: int
) -> Totals:
    """`vmap(one)`, a batch at a time. The batches are equal, so that one is compiled."""
    count = len(each[0])
    size = sum(np.prod(space.shape) for space in jax.tree.leaves(env.observation_space(params)))
    most = min(max(int(_NUMBERS_AT_ONCE // size), 1), most, count)
    batch = max(n for n in range(1, most + 1) if not count % n)
    return jax.lax.map(lambda given: one(*given), each, batch_size=batch)
