"""Our environments as gymnax's, and gymnax's as ours."""

from __future__ import annotations

import functools
import importlib.metadata
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from jaxenv.adapters.observations import as_vector, vector_space
from jaxenv.core import Box, Discrete, InputError, MultiBinary, TimeStep, threefry
from jaxenv.core.checks import checked_integers, is_traced
from jaxenv.core.errors import check_choice, import_extra
from jaxenv.core.spaces import Space
from jaxenv.core.types import AnyEnv, Json, PyTree, Spaces, Tree, select

if TYPE_CHECKING:
    import gymnax
    from gymnax.environments.environment import Environment
else:
    gymnax = import_extra("gymnax", "gymnax")

__all__ = ["from_gymnax", "to_gymnax", "with_one_done_flag"]
_GYMNAX_INFO = ("final_observation", "terminated", "truncated")


def from_gymnax(env: Environment | str, params: PyTree = None) -> tuple[AnyEnv, object]:
    """A gymnax environment with any wrappers, or its name, as one of ours and its parameters."""
    if isinstance(env, str):
        check_choice("gymnax environment", env, gymnax.registered_envs)
    made = gymnax.make(env)[0] if isinstance(env, str) else env
    params = made.default_params if params is None else params
    spaces = _from_space(made.observation_space(params)), _from_space(made.action_space(params))
    parts = made, *spaces, int(params.max_steps_in_episode)
    if isinstance(env, str):
        return _Registered(*parts, f"gymnax:{env}"), params
    plain = gymnax.environments.environment.Environment
    if all(getattr(type(env), name, None) is getattr(plain, name) for name in ("reset", "step")):
        return _FromGymnax(*parts), params
    _check_wrapped(made, params)
    return _Wrapped(*parts), params


def to_gymnax(env: AnyEnv, params: object) -> tuple[Environment, PyTree]:
    """One of our environments as a gymnax environment and its parameters.

    gymnax's learners expect one array and one reward, so a structured observation becomes a
    float32 vector, and a reward map is averaged and kept whole in `info["reward_map"]`.
    """
    wrapped = _ToGymnaxParams(params, env.max_steps(params))
    return _ToGymnax(env, wrapped), wrapped


def with_one_done_flag(env: Environment) -> Environment:
    """A gymnax environment whose `step` gives `done` in place of terminated and truncated.

    That was gymnax's earlier form, and learners such as Rejax 0.1 expect it.
    """
    return _OneDoneFlag(env)


class _OneDoneFlag:
    def __init__(self, env: Environment) -> None:
        self._env = env

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):  # copying asks for these before `_env` exists
            raise AttributeError(name)
        return getattr(self._env, name)

    def step(
        self, key: jax.Array, state: object, action: jax.Array, params: object = None
    ) -> PyTree:
        *results, terminated, truncated, info = self._env.step(key, state, action, params)
        return *results, terminated | truncated, info


class _State(NamedTuple):
    key: jax.Array
    inner: Tree
    observation: Tree
    terminated: jax.Array
    truncated: jax.Array


@dataclass(frozen=True, eq=False)
class _FromGymnax:
    """Spaces and length are fixed when it is made, as traced parameters cannot give them."""

    env: Environment
    observations: PyTree
    actions: Space
    length: int

    @property
    def version(self) -> str:
        return f"gymnax {importlib.metadata.version('gymnax').rpartition('.')[0]}"

    def reset(self, key: jax.Array, params: object) -> tuple[_State, TimeStep]:
        key, reset_key = threefry.split(key)
        observation, inner, info = self._started(reset_key, params)
        no = jnp.zeros((), bool)
        state = _State(key, _strong(inner), self._cast(observation), no, no)
        return state, TimeStep(state.observation, jnp.zeros((), jnp.float32), no, no, info)

    def step(self, state: _State, action: jax.Array, params: object) -> tuple[_State, TimeStep]:
        poison: jax.Array | int = 0
        if isinstance(self.actions, Discrete):
            action = checked_integers("action", action, self.actions.n)
            poison = jnp.where(action < 0, jnp.nan, 0)
        key, step_key = threefry.split(state.key)
        observation, inner, reward, *ends, info = self._stepped(
            step_key, state.inner, action, params
        )
        inner = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), inner, state.inner)
        advanced = _State(key, inner, self._cast(observation), *map(jnp.asarray, ends))
        over = state.terminated | state.truncated
        state = select(over, state, advanced)
        reward = jnp.where(over, 0, jnp.reshape(reward, ()) + poison).astype(jnp.float32)
        return state, TimeStep(state.observation, reward, state.terminated, state.truncated, info)

    def observation_space(self, params: object) -> Spaces:
        return self.observations

    def action_space(self, params: object) -> Space:
        return self.actions

    def max_steps(self, params: object) -> int:
        asked = getattr(params, "max_steps_in_episode", 0)
        if isinstance(asked, int) and asked > self.length:
            raise InputError(
                f"max_steps_in_episode was {self.length} and is now {asked}; give the longer "
                "episodes' parameters to from_gymnax"
            )
        return self.length

    def _started(self, key: jax.Array, params: object) -> tuple[Tree, Tree, Json]:
        observation, inner = self.env.reset_env(key, params)
        return observation, inner, {}

    def _stepped(self, key: jax.Array, inner: Tree, action: jax.Array, params: object) -> PyTree:
        """As gymnax's `step`, without the cost of its reset."""
        observation, inner, *results, _ = self.env.step_env(key, inner, action, params)
        return observation, inner, *results, self.env.is_truncated(inner, params), {}

    def _cast(self, observation: Tree) -> Tree:
        return jax.tree.map(
            lambda space, leaf: jnp.reshape(leaf, space.shape).astype(space.dtype),
            self.observations,
            observation,
        )


class _Wrapped(_FromGymnax):
    """A wrapper acts in `reset` and `step`, so those are called. It begins anew in each episode."""

    def _started(self, key: jax.Array, params: object) -> tuple[Tree, Tree, Json]:
        observation, inner = self.env.reset(key, params)
        action = self.actions.sample(key)
        info = jax.eval_shape(lambda: self._stepped(key, inner, action, params)[-1])
        return observation, inner, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), info)

    def _stepped(self, key: jax.Array, inner: Tree, action: jax.Array, params: object) -> PyTree:
        _, *results, info = self.env.step(key, inner, action, params)
        own = {name: value for name, value in info.items() if name not in _GYMNAX_INFO}
        return info["final_observation"], *results, _strong(own)


def _check_wrapped(env: Environment, params: object) -> None:
    """Its `step` resets, so an episode's last observation has to come from `info`."""
    key = jax.random.key(0)
    action = env.action_space(params).sample(key)
    seen, *results, info = env.step(key, env.reset(key, params)[1], action, params)
    if len(results) != 4 or "final_observation" not in info:
        cause = 'must give terminated, truncated and info["final_observation"]'
    elif not any(results[2:]) and not jax.tree.all(
        jax.tree.map(np.array_equal, seen, info["final_observation"])
    ):
        cause = 'changes the observation, so it must change info["final_observation"] too'
    else:
        return
    raise InputError(f"{type(env).__name__}.step {cause}")


@dataclass(frozen=True, eq=False)
class _Registered(_FromGymnax):
    """One that a stored run can make again from its name."""

    task_name: str


@struct.dataclass
class _ToGymnaxParams:
    inner: object
    max_steps_in_episode: int = struct.field(pytree_node=False)


@struct.dataclass
class _ToGymnaxState:
    inner: object
    time: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class _ToGymnax(gymnax.environments.environment.Environment):
    def __init__(self, env: AnyEnv, params: _ToGymnaxParams) -> None:
        super().__init__()
        self._env, self._params = env, params
        self._is_structured = not isinstance(env.observation_space(params.inner), Box)

    def __deepcopy__(self, memo: object) -> _ToGymnax:
        return self  # it never changes, and a module cannot be copied

    @property
    def default_params(self) -> object:
        return self._params

    @property
    def num_actions(self) -> int:
        space = self._env.action_space(self._params.inner)
        return space.n if isinstance(space, Discrete) else int(np.prod(space.shape))

    def reset(self, key: jax.Array, params: _ToGymnaxParams | None = None) -> PyTree:
        return super().reset(key, self._or_default(params, key))

    def step(
        self,
        key: jax.Array,
        state: _ToGymnaxState,
        action: jax.Array,
        params: _ToGymnaxParams | None = None,
    ) -> PyTree:
        return super().step(key, state, action, self._or_default(params, key, state, action))

    def _or_default(self, params: _ToGymnaxParams | None, *others: PyTree) -> _ToGymnaxParams:
        """`jit` compiles in any array that a function closes over, but not a `Ref`."""
        if params is not None or not is_traced(others):
            return params or self._params
        return jax.tree.map(lambda ref: ref[...], self._refs)

    @functools.cached_property
    def _refs(self) -> _ToGymnaxParams:
        with jax.ensure_compile_time_eval():
            return jax.tree.map(jax.new_ref, self._params)

    def reset_env(
        self, key: jax.Array, params: _ToGymnaxParams
    ) -> tuple[jax.Array, _ToGymnaxState]:
        # gymnax selects between states with lax.select, which takes no typed keys.
        inner, timestep = self._env.reset(jax.random.key_data(key), params.inner)
        return self._present(inner, timestep, jnp.zeros((), jnp.int32))

    def step_env(
        self, key: jax.Array, state: _ToGymnaxState, action: jax.Array, params: _ToGymnaxParams
    ) -> PyTree:
        inner, timestep = self._env.step(state.inner, action, params.inner)
        observation, state = self._present(inner, timestep, state.time + 1)
        info = timestep.info | {"discount": jnp.float32(~timestep.terminated)}
        if timestep.reward.ndim:
            info["reward_map"] = timestep.reward
        return observation, state, timestep.reward.mean(), timestep.terminated, info

    def is_terminated(self, state: _ToGymnaxState, params: _ToGymnaxParams) -> jax.Array:
        return state.terminated

    def is_truncated(self, state: _ToGymnaxState, params: _ToGymnaxParams) -> jax.Array:
        return state.truncated | (state.time >= params.max_steps_in_episode) & ~state.terminated

    def observation_space(
        self, params: _ToGymnaxParams | None = None
    ) -> gymnax.environments.spaces.Space:
        space: PyTree = self._env.observation_space((params or self._params).inner)
        return _to_space(vector_space(space) if self._is_structured else space)

    def action_space(self, params: _ToGymnaxParams | None = None) -> PyTree:
        return _to_space(self._env.action_space((params or self._params).inner))

    def _present(
        self, inner: object, timestep: TimeStep, time: jax.Array
    ) -> tuple[jax.Array, _ToGymnaxState]:
        observation = timestep.observation
        state = _ToGymnaxState(inner, time, timestep.terminated, timestep.truncated)
        return as_vector(observation) if self._is_structured else observation, state


def _strong(tree: Tree) -> Tree:
    """Arrays with fixed dtypes in place of Python numbers, so that a step never retraces."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)


def _from_space(space: gymnax.environments.spaces.Space) -> PyTree:
    kinds = gymnax.environments.spaces
    if isinstance(space, kinds.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, kinds.Box):
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        dtype = np.float32 if np.dtype(space.dtype).kind == "f" else np.dtype(space.dtype).type
        return Box(np.asarray(space.low), np.asarray(space.high), shape, dtype)
    if isinstance(space, kinds.Dict):
        return {name: _from_space(part) for name, part in space.spaces.items()}
    raise InputError(f"gymnax's {type(space).__name__} space is not supported")


def _to_space(space: Space) -> gymnax.environments.spaces.Space:
    kinds = gymnax.environments.spaces
    if isinstance(space, Discrete):
        return kinds.Discrete(space.n)
    if isinstance(space, MultiBinary):
        return kinds.Box(0, 1, space.shape, space.dtype)
    return kinds.Box(space.low, space.high, space.shape, space.dtype)
