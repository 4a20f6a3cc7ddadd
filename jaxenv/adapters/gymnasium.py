"""Our environments as Gymnasium's `Env` and `VectorEnv`.

Importing this module registers each standard task, as in `jaxenv/Coding-v0`, for both `make` and
`make_vec`. They take `split=` or `dataset=` (a `Dataset` or a path), `flatten=`, and the settings
of `Params`. Both also take `render_mode=`, and `make_vec` takes `autoreset_mode=`.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jaxenv.adapters.observations import as_dict, as_vector, vector_space
from jaxenv.adapters.processes import check_not_forked, picklable
from jaxenv.core import Box, Discrete, InputError, MultiBinary
from jaxenv.core.checks import checked_integers
from jaxenv.core.errors import check_choice, check_positive, import_extra
from jaxenv.core.types import AnyEnv, Json, PyTree, Tree, select
from jaxenv.suite import Environment, make, registry
from jaxenv.suite.standard import STANDARD
from jaxenv.suite.task import SPLITS

if TYPE_CHECKING:
    import gymnasium
else:
    gymnasium = import_extra("gymnasium", "gym")

__all__ = ["GymnasiumEnv", "GymnasiumVectorEnv"]

View = Callable[[PyTree], PyTree]
_PROGRAMS = ("_step", "_reset")
_RENDERING: Json = {"render_modes": ["rgb_array"], "render_fps": 10}
_MODES = gymnasium.vector.AutoresetMode
_FOR_ANY_DATASET = ("Coding-v0", "Coloring-v0")  # with `dataset=`, its own defaults hold


class _Adapter:
    """What both kinds share: their parts, pictures and copies."""

    def _adapt(
        self, env: AnyEnv, params: object, flatten: bool, render_mode: str | None
    ) -> tuple[gymnasium.Space, gymnasium.Space]:
        """Returns one episode's observation and action spaces."""
        modes = ["rgb_array"] * hasattr(env, "render")
        if render_mode not in (None, *modes):
            raise InputError(f"render_mode must be in {modes}, not {render_mode!r}")
        self.metadata, self.render_mode = _RENDERING | {"render_modes": modes}, render_mode
        self._env, self._params, self._view = env, params, as_vector if flatten else as_dict
        self._state: PyTree = None
        observations = env.observation_space(params)
        observations = vector_space(observations) if flatten else as_dict(observations)
        return _convert(observations), _convert(env.action_space(params))

    def _picture(self, state: Tree, actions: list[ArrayLike]) -> np.ndarray:
        return cast(Environment, self._env).render(state, self._params, np.array(actions))

    def __getstate__(self) -> dict[str, object]:
        """Programs are compiled again, and the parameters keep only their arrays."""
        own = {name: value for name, value in vars(self).items() if name not in _PROGRAMS}
        params = jax.tree.map(lambda leaf: leaf, self._params)
        return own | {"_env": picklable(self._env), "_params": params}

    def __copy__(self) -> Self:
        vars(twin := object.__new__(type(self))).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Share what never changes: the dataset, the programs, and the arrays of the state."""
        shared = ("_env", "_params", "_state", *_PROGRAMS)
        twin = memo[id(self)] = copy.copy(self)
        own = {name: value for name, value in vars(self).items() if name not in shared}
        vars(twin).update(copy.deepcopy(own, memo))
        return twin


class GymnasiumEnv(_Adapter, gymnasium.Env):
    """One episode at a time. `reset(options=...)` passes options such as `index` to ours.

    Args:
        env: one of our environments.
        params: its parameters.
        flatten: give observations as one float32 vector; otherwise a structured one is a dict.
        render_mode: "rgb_array", for an environment that has `render`.
    """

    def __init__(
        self, env: AnyEnv, params: object, flatten: bool = False, render_mode: str | None = None
    ) -> None:
        self.observation_space, self.action_space = self._adapt(env, params, flatten, render_mode)
        self._actions: list[ArrayLike] = []

    @functools.cached_property
    def _step(self) -> jax.stages.Wrapped:
        return jax.jit(functools.partial(_step, self._env, self._view))

    def reset(self, *, seed: int | None = None, options: Json | None = None) -> tuple[PyTree, Json]:
        """Start an episode."""
        check_not_forked()
        super().reset(seed=seed)
        self._actions = []
        self._state, timestep = self._env.reset(
            _key(self.np_random), self._params, **(options or {})
        )
        return _to_host((self._view(timestep.observation), timestep.info))

    def step(self, action: ArrayLike) -> tuple[PyTree, float, bool, bool, Json]:
        """Play one action. A reward map is averaged, and kept whole in `info["reward_map"]`."""
        action = _checked_action(self._env, self._params, self._state, action, ())
        self._actions += [action] * bool(self.render_mode)
        self._state, results = self._step(self._state, action, self._params)
        observation, reward, terminated, truncated, info = _to_host(results)
        return observation, float(reward), bool(terminated), bool(truncated), info

    def render(self) -> PyTree:
        """The state as uint8 (height, width, 3); None without a `render_mode`."""
        return self._picture(self._state, self._actions) if self.render_mode else None


class GymnasiumVectorEnv(_Adapter, gymnasium.vector.VectorEnv):
    """`num_envs` episodes in one compiled step. Takes the arguments of `GymnasiumEnv` too.

    Args:
        autoreset_mode: an `AutoresetMode`, or its value; by default Gymnasium's `NEXT_STEP`. With
            `SAME_STEP`, an ended episode's last observation and info are in `info["final_obs"]`
            and `info["final_info"]`.
    """

    metadata = {"autoreset_mode": _MODES.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        env: AnyEnv,
        params: object,
        num_envs: int,
        flatten: bool = False,
        autoreset_mode: gymnasium.vector.AutoresetMode | str = _MODES.NEXT_STEP,
        render_mode: str | None = None,
    ) -> None:
        check_positive(num_envs=num_envs)
        if not isinstance(autoreset_mode, _MODES):
            check_choice("autoreset_mode", autoreset_mode, [mode.value for mode in _MODES])
        self.autoreset_mode = _MODES(autoreset_mode)
        observations, actions = self._adapt(env, params, flatten, render_mode)
        self.metadata["autoreset_mode"], self.num_envs = self.autoreset_mode, num_envs
        self.single_observation_space, self.single_action_space = observations, actions
        self.observation_space = gymnasium.vector.utils.batch_space(observations, num_envs)
        self.action_space = gymnasium.vector.utils.batch_space(actions, num_envs)
        self._actions: list[list[ArrayLike]] = [[] for _ in range(num_envs)]
        self._own_seeds: dict[int, np.random.Generator] = {}
        self._ended = np.zeros(num_envs, bool)

    @functools.cached_property
    def _step(self) -> jax.stages.Wrapped:
        return jax.jit(jax.vmap(functools.partial(_step, self._env, self._view), (0, 0, None)))

    @functools.cached_property
    def _reset(self) -> jax.stages.Wrapped:
        return jax.jit(functools.partial(_reset_some, self._env, self._view))

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: Json | None = None
    ) -> tuple[PyTree, Json]:
        """Start every episode, or those in the bool array `options["reset_mask"]`.

        With a list of seeds, each plays the episodes that a `GymnasiumEnv` with its seed would.
        """
        check_not_forked()
        for name in options or {}:
            check_choice("reset option of the vector environment:", name, ["reset_mask"])
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise InputError(
                f"reset_mask must be bool ({self.num_envs},), not {mask.dtype} {mask.shape}"
            )
        if self._state is None and not mask.all():
            raise gymnasium.error.ResetNeeded("the first reset must start every episode")
        if seed is None or isinstance(seed, int | np.integer):
            super().reset(seed=None if seed is None else int(seed))
            own = self._own_seeds.items()
            self._own_seeds = {i: each for i, each in own if seed is None or not mask[i]}
        elif len(seed) != self.num_envs:
            raise InputError(f"give one seed, or {self.num_envs}, not {len(seed)}")
        else:
            seeded = [(i, int(s)) for i, s in enumerate(seed) if mask[i] and s is not None]
            self._own_seeds |= {i: gymnasium.utils.seeding.np_random(s)[0] for i, s in seeded}
        following, key = jax.random.split(_key(self.np_random))
        info = self._restart(mask, key, following)
        return _to_host(self._state[1]), _masked(info, mask)

    def step(self, actions: ArrayLike) -> tuple[PyTree, np.ndarray, np.ndarray, np.ndarray, Json]:
        """Play one action in each episode."""
        actions = _checked_action(self._env, self._params, self._state, actions, (self.num_envs,))
        if self.render_mode:
            for played, action in zip(self._actions, np.asarray(actions), strict=True):
                played.append(action)
        episodes, (seen, *results) = self._step(self._state[0], actions, self._params)
        self._state = episodes, seen, self._state[2]
        reward, terminated, truncated, values = _to_host(results)
        done, info = terminated | truncated, _masked(values, np.ones(self.num_envs, bool))
        if self.autoreset_mode is _MODES.SAME_STEP and done.any():
            final, finals = _to_host(seen), np.full(self.num_envs, None, object)
            for i in np.flatnonzero(done):
                finals[i] = jax.tree.map(lambda leaf, i=i: leaf[i], final)
            info = _masked(values, ~done)
            info |= _masked({"final_obs": finals, "final_info": _masked(values, done)}, done)
            self._restart(done, *jax.random.split(self._state[2]))
        elif self.autoreset_mode is _MODES.NEXT_STEP:
            ended, self._ended = self._ended, done  # their step has changed nothing, and paid 0
            if ended.any():
                terminated, truncated = terminated & ~ended, truncated & ~ended
                first = self._restart(ended, *jax.random.split(self._state[2]))
                info |= _to_host(select(ended, first, {name: values[name] for name in first}))
        return _to_host(self._state[1]), reward, terminated, truncated, info

    def render(self) -> PyTree:
        """A uint8 (height, width, 3) picture of each episode; None without a `render_mode`."""
        if not self.render_mode:
            return None
        return tuple(
            self._picture(jax.tree.map(lambda leaf, i=i: leaf[i], self._state[0]), actions)
            for i, actions in enumerate(self._actions)
        )

    def _restart(self, mask: np.ndarray, key: jax.Array, following: jax.Array) -> Json:
        """Reset some episodes, and give every first info."""
        seeds = np.full(self.num_envs, -1, np.int32)
        for i, random in self._own_seeds.items():
            seeds[i] = random.integers(2**31) if mask[i] else -1
        for ended in np.flatnonzero(mask) if self.render_mode else ():
            self._actions[ended] = []
        # The state is the episodes, their observations, and the key of the next.
        old = self._state and self._state[:2]
        (episodes, seen), info = self._reset(old, mask, key, seeds, self._params)
        self._state, self._ended = (episodes, seen, following), self._ended & ~mask
        return _to_host(info)


def _reset_some(
    env: AnyEnv,
    view: View,
    old: Tree,
    mask: jax.Array,
    key: jax.Array,
    seeds: jax.Array,
    params: object,
) -> tuple[PyTree, Json]:
    keys = select(seeds < 0, jax.random.split(key, len(mask)), jax.vmap(jax.random.key)(seeds))
    episodes, timestep = jax.vmap(env.reset, (0, None))(keys, params)
    fresh = episodes, jax.vmap(view)(timestep.observation)
    return fresh if old is None else select(mask, fresh, old), timestep.info


def _step(
    env: AnyEnv, view: View, state: object, action: jax.Array, params: object
) -> tuple[PyTree, PyTree]:
    state, (observation, reward, terminated, truncated, info) = env.step(state, action, params)
    if reward.ndim:
        info, reward = info | {"reward_map": reward}, reward.mean()
    return state, (view(observation), reward, terminated, truncated, info)


def _convert(space: PyTree) -> gymnasium.Space:
    if isinstance(space, dict):
        return gymnasium.spaces.Dict({name: _convert(part) for name, part in space.items()})
    if isinstance(space, Discrete):
        return gymnasium.spaces.Discrete(space.n)
    if isinstance(space, MultiBinary):
        return gymnasium.spaces.MultiBinary(space.shape)
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gymnasium.spaces.Box(low, high, dtype=space.dtype)


def _checked_action(
    env: AnyEnv, params: object, state: object, action: ArrayLike, batch: tuple[int, ...]
) -> np.ndarray | jax.Array:
    """The compiled step cannot raise, so a bad action is caught here."""
    check_not_forked()
    if state is None:
        raise gymnasium.error.ResetNeeded("call reset before step")
    space = env.action_space(params)
    if isinstance(space, Box):
        return np.asarray(action, space.dtype)
    count = space.n if isinstance(space, Discrete) else 2
    return checked_integers("action", action, count, (*batch, *space.shape))


def _key(random: np.random.Generator) -> jax.Array:
    return jax.random.key(random.integers(2**31))


def _to_host(tree: PyTree) -> PyTree:
    return jax.tree.map(np.array, tree)


def _masked(info: Json, mask: np.ndarray) -> Json:
    return info | {f"_{name}": mask.copy() for name in info}


def _task_over(
    task: str, dataset: object = None, split: str = "train", **settings: object
) -> tuple[Environment, object]:
    if dataset is None:
        return make(task, split, **settings)
    check_choice("split", split, SPLITS)
    if task not in _FOR_ANY_DATASET:
        return make(task, split, over=dataset, **settings)
    if split != "train":
        raise InputError(f"with dataset=, {task} plays all of it; split it yourself")
    env = registry.environment(registry.named(task).changed(settings))
    return env, env.Params(dataset, **settings)


def _make(flatten: bool = False, render_mode: str | None = None, **task: PyTree) -> GymnasiumEnv:
    return GymnasiumEnv(*_task_over(**task), flatten, render_mode)


def _make_vec(
    num_envs: int,
    flatten: bool = False,
    autoreset_mode: gymnasium.vector.AutoresetMode | str = _MODES.NEXT_STEP,
    render_mode: str | None = None,
    **task: PyTree,
) -> GymnasiumVectorEnv:
    if render_mode in ("human", "rgb_array_list"):  # Gymnasium's wrappers, around each episode
        raise InputError(f'render_mode={render_mode!r} needs vectorization_mode="sync"')
    return GymnasiumVectorEnv(*_task_over(**task), num_envs, flatten, autoreset_mode, render_mode)


_make.metadata = _RENDERING  # type: ignore[attr-defined]  # to which Gymnasium adds its own modes
for _task in STANDARD:
    gymnasium.register(
        f"jaxenv/{_task}",
        f"{__name__}:_make",
        vector_entry_point=f"{__name__}:_make_vec",
        kwargs={"task": _task},
    )
