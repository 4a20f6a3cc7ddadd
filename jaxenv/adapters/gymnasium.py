"""Our environments as Gymnasium's `Env` and `VectorEnv`.

Importing this module registers `jaxenv/Coding-v0` and `jaxenv/Coloring-v0`, for both `make` and
`make_vec`. They take `dataset=` (a `Dataset` or a path), `flatten=`, and the settings of `Params`.
"""

from __future__ import annotations

import copy
import functools
import importlib
import os
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxenv.adapters.observations import as_dict, as_vector, vector_space
from jaxenv.core import AutoReset, Box, Discrete, Env, InputError, MultiBinary
from jaxenv.core.checks import checked_integers
from jaxenv.core.errors import check_positive, import_extra

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_extra("gymnasium", "gym")

__all__ = ["GymnasiumEnv", "GymnasiumVectorEnv"]


class _Copyable:
    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Share what never changes: the dataset, and a module, which cannot be copied."""
        shared = ("_env", "_params", "_state", "_step", "_reset", "_view")
        twin = memo[id(self)] = copy.copy(self)
        own = {name: value for name, value in vars(self).items() if name not in shared}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin


class GymnasiumEnv(_Copyable, gymnasium.Env):
    """One episode at a time. `reset(options=...)` passes options such as `index` to ours.

    Args:
        env: one of our environments.
        params: its parameters.
        flatten: give observations as one float32 vector; otherwise a structured one is a dict.
    """

    def __init__(self, env: Env, params: Any, flatten: bool = False) -> None:
        self._env, self._params = env, params
        self._view, self.observation_space, self.action_space = _interface(env, params, flatten)
        self._step = jax.jit(functools.partial(_step, env, self._view))
        self._state = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start an episode."""
        super().reset(seed=seed)
        self._state, timestep = self._env.reset(_key(self), self._params, **(options or {}))
        return _to_host((self._view(timestep.observation), timestep.info))

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Play one action. A reward map is averaged, and kept whole in `info["reward_map"]`."""
        action = _checked_action(self, action, ())
        self._state, results = self._step(self._state, action, self._params)
        observation, reward, terminated, truncated, info = _to_host(results)
        return observation, float(reward), bool(terminated), bool(truncated), info


class GymnasiumVectorEnv(_Copyable, gymnasium.vector.VectorEnv):
    """`num_envs` episodes in one compiled step. Takes the arguments of `GymnasiumEnv` too.

    The auto-reset mode is `SAME_STEP`: an ended episode's last observation and info are in
    `info["final_obs"]` and `info["final_info"]`.
    """

    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, env: Env, params: Any, num_envs: int, flatten: bool = False) -> None:
        check_positive(num_envs=num_envs)
        self.num_envs, self._env, self._params = num_envs, env, params
        view, observations, actions = _interface(env, params, flatten)
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = gymnasium.vector.utils.batch_space(observations, num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(actions, num_envs)
        batch, self._view = AutoReset(env, num_envs), jax.vmap(view)
        self._reset = jax.jit(batch.reset)
        self._step = jax.jit(functools.partial(_step, batch, self._view))
        self._state = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Start every episode."""
        if options:
            raise InputError("the vector environment takes no reset options")
        super().reset(seed=seed)
        self._state, timestep = self._reset(_key(self), self._params)
        del timestep.info["final_observation"]
        observation, info = _to_host((self._view(timestep.observation), timestep.info))
        return observation, _masked(info, np.ones(self.num_envs, bool))

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Play one action in each episode."""
        actions = _checked_action(self, actions, (self.num_envs,))
        self._state, (*results, info) = self._step(self._state, actions, self._params)
        final = info.pop("final_observation")  # stays on the device unless an episode has ended
        observation, reward, terminated, truncated, values = _to_host((*results, info))
        done = terminated | truncated
        info = _masked(values, ~done)
        if done.any():
            final, finals = _to_host(final), np.full(self.num_envs, None, object)
            for i in np.flatnonzero(done):
                finals[i] = jax.tree.map(lambda leaf, i=i: leaf[i], final)
            info |= _masked({"final_obs": finals, "final_info": _masked(values, done)}, done)
        return observation, reward, terminated, truncated, info


def _step(env: Env, view: Any, state: Any, action: Any, params: Any) -> tuple[Any, Any]:
    state, (observation, reward, terminated, truncated, info) = env.step(state, action, params)
    if "final_observation" in info:
        info = info | {"final_observation": view(info["final_observation"])}
    if reward.ndim > terminated.ndim:
        info = info | {"reward_map": reward}
        reward = reward.reshape(*terminated.shape, -1).mean(-1)
    return state, (view(observation), reward, terminated, truncated, info)


def _interface(env: Env, params: Any, flatten: bool) -> tuple[Any, Any, Any]:
    """The function that presents an observation, then the observation and action spaces."""
    observations = env.observation_space(params)
    observations = vector_space(observations) if flatten else as_dict(observations)
    view = as_vector if flatten else as_dict
    return view, _convert(observations), _convert(env.action_space(params))


def _convert(space: Any) -> Any:
    if isinstance(space, dict):
        return gymnasium.spaces.Dict({name: _convert(part) for name, part in space.items()})
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.n)
    if isinstance(space, MultiBinary):
        return gymnasium.spaces.MultiBinary(space.shape)
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high, dtype=space.dtype)


def _checked_action(adapter: Any, action: Any, batch: tuple[int, ...]) -> Any:
    """The compiled step cannot raise, so a bad action is caught here."""
    if adapter._state is None:
        raise gymnasium.error.ResetNeeded("call reset before step")
    space = adapter._env.action_space(adapter._params)
    if isinstance(space, Box):
        return np.asarray(action, space.dtype)
    return checked_integers("action", action, getattr(space, "n", 2), (*batch, *space.shape))


def _key(adapter: Any) -> jax.Array:
    return jax.random.key(adapter.np_random.integers(2**31))


def _to_host(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


def _masked(info: dict[str, Any], mask: np.ndarray) -> dict[str, Any]:
    return info | {f"_{name}": mask.copy() for name in info}


def _make(
    task: str,
    dataset: Any = None,
    num_envs: int | None = None,
    flatten: bool = False,
    render_mode: str | None = None,
    **settings: Any,
) -> Any:
    if render_mode is not None:
        raise InputError(f"there are no render modes; draw episodes with jaxenv.{task}.render")
    env: Any = importlib.import_module(f"jaxenv.{task}")
    if isinstance(dataset, str | os.PathLike):
        dataset = env.load(dataset)
    params = env.Params(env.sample_dataset() if dataset is None else dataset, **settings)
    if num_envs is None:
        return GymnasiumEnv(env, params, flatten)
    return GymnasiumVectorEnv(env, params, num_envs, flatten)


for _task in ("coding", "coloring"):
    gymnasium.register(
        f"jaxenv/{_task.title()}-v0",
        entry_point=f"{__name__}:_make",
        vector_entry_point=f"{__name__}:_make",
        kwargs={"task": _task},
    )
