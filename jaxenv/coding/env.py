"""The rules of semantic coding, as traced functions."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.coding.params import Params
from jaxenv.core import threefry
from jaxenv.core.checks import checked_integers, checked_weight, is_traced
from jaxenv.core.errors import InputError
from jaxenv.core.spaces import Box, Discrete
from jaxenv.core.tracks import note_privileged
from jaxenv.core.types import PyTree, TimeStep, Traits, select

_FIXED_FEATURES = 11


class Observation(NamedTuple):
    """One block as the agent sees it. All zeros after the last.

    Attributes:
        pixels: uint8 (side, side, 2), luma and mask; None with `features_only`.
        features: float32 (15,), and more in the modes that add some.
    """

    pixels: PyTree
    features: PyTree


class Cues(Observation):
    """With `cues_only`: no pixels, and as features the cues, then any weight's or budget's."""

    __slots__ = ()


class State(NamedTuple):
    """An episode in progress. Scalars, unless a shape is given.

    Attributes:
        key: what is left of the key given to `reset`.
        index: int32, the picture; -1 after a bad traced index.
        position: int32, the next CTU in raster order.
        recent: float32 (columns,), the bits saved on the last row's worth of CTUs, oldest first.
        bits_saved: float32 running sum.
        distortion: float32 running sum.
        weight: float32, this episode's distortion weight; None without `weight_range`.
        budget: float32, the target in bits per pixel; None without `budget_range`.
        spent: float32, the sum of the coded CTUs' bits per pixel; None without `budget_range`.
    """

    key: jax.Array
    index: jax.Array  # type: ignore[assignment]
    position: jax.Array
    recent: jax.Array
    bits_saved: jax.Array
    distortion: jax.Array
    weight: jax.Array | None
    budget: jax.Array | None
    spent: jax.Array | None


def reset(
    key: jax.Array,
    params: Params,
    index: ArrayLike | None = None,
    *,
    weight: ArrayLike | None = None,
    budget: ArrayLike | None = None,
) -> tuple[State, TimeStep[Observation]]:
    """Start on the first CTU of a picture.

    Args:
        key: draws whichever of the following is not given.
        params: the dataset and settings.
        index: int (), the picture. Out of range, it raises `ValueError`, or gives NaN rewards
            if it is traced.
        weight: float (), the distortion weight, with `weight_range`.
        budget: float (), the target in bits per pixel, with `budget_range`.
    """
    state = initial_state(key, params, index, weight, budget)
    return state, _first_timestep(state, params)


def step(state: State, action: ArrayLike, params: Params) -> tuple[State, TimeStep[Observation]]:
    """Code the current block at `params.qps[action]`, which by default is QP `22 + action`.

    The reward, float32 (), is `saved - distortion_weight * distortion`. An action out of range
    raises `ValueError`, or gives a NaN reward if it is traced. After the last CTU a step changes
    nothing and pays 0.
    """
    return _step(state, checked_integers("action", action, len(params.qps)), params)


def observe(state: State, params: Params) -> Observation:
    """The observation of a state, so that learners can store states instead of pixels."""
    count, columns = params.extent()
    playing = state.position < count
    pixels, fixed = params.data.seen(state.index, state.position)
    left = jnp.where(state.position % columns > 0, state.recent[-1], 0)
    values = [] if params.cues_only else [state.recent[-columns], left, state.position, count]
    if params.observe_sensitivity:
        values.append(fixed[_FIXED_FEATURES])
    if state.weight is not None:
        values.append(jnp.log(jnp.maximum(state.weight, 1e-12)))
    if state.budget is not None and state.spent is not None:
        unspent = count - state.spent / state.budget  # in CTUs' even shares of the budget
        per_ctu = unspent / jnp.maximum(count - state.position, 1)
        values += [jnp.log(state.budget), unspent / count, per_ctu]
    fixed = fixed[: params.num_cues or _FIXED_FEATURES]
    features = jnp.concatenate([fixed, jnp.array(values, jnp.float32)])
    return (Cues if params.cues_only else Observation)(pixels, jnp.where(playing, features, 0))


def action_rewards(state: State, params: Params) -> jax.Array:
    """float32 (QPs,): what each action would pay in this state."""
    note_privileged("action_rewards")
    actions = jnp.arange(len(params.qps), dtype=jnp.int32)
    return jax.vmap(lambda action: _step(state, action, params)[1].reward)(actions)


def flatten(observation: Observation) -> jax.Array:
    """The paper's flat observation, float32 (..., 8207): pixels in C order, then features."""
    if observation.pixels is None:
        return observation.features
    pixels = observation.pixels.reshape(
        *observation.features.shape[:-1], math.prod(observation.pixels.shape[-3:])
    )
    return jnp.concatenate([pixels.astype(jnp.float32), observation.features], axis=-1)


def observation_space(params: Params) -> Observation:
    """An `Observation` of spaces."""
    count = params.num_cues or _FIXED_FEATURES + 4 + params.observe_sensitivity
    count += (params.weight_range is not None) + 3 * (params.budget_range is not None)
    pixels = (
        None if params.features_only else Box(0, 255, (params.block, params.block, 2), np.uint8)
    )
    return (Cues if params.cues_only else Observation)(pixels, Box(-np.inf, np.inf, (count,)))


def action_space(params: Params) -> Discrete:
    """An action for each of `params.qps`: by default thirty, for QP 22 to 51."""
    return Discrete(len(params.qps))


def max_steps(params: Params) -> int:
    """The number of blocks, which is the length of every episode."""
    return params.grid[0] * params.grid[1]


def traits(params: Params) -> Traits:
    """Only a budget links one step to the next."""
    linked = params.budget_range is not None
    return Traits(
        linked, tabulated=True, pixels=not params.features_only, truncates=False, budgeted=linked
    )


def initial_state(
    key: jax.Array,
    params: Params,
    index: ArrayLike | None,
    weight: ArrayLike | None,
    budget: ArrayLike | None,
) -> State:
    """The state that `reset` returns."""
    key, index_key, weight_key, budget_key = threefry.split(key, 4)
    if index is None:
        index = params.draw(index_key)
    else:
        index = checked_integers("index", index, len(params))
    if budget is not None and not is_traced(budget) and not np.all(budget):
        raise InputError("budget must be above 0")
    zero = jnp.zeros((), jnp.float32)
    return State(
        key=key,
        index=index,
        position=jnp.zeros((), jnp.int32),
        recent=jnp.zeros(params.grid[1], jnp.float32),
        bits_saved=zero,
        distortion=zero,
        weight=_given_or_drawn("weight", weight, params.weight_range, weight_key),
        budget=_given_or_drawn("budget", budget, params.budget_range, budget_key),
        spent=None if params.budget_range is None else zero,
    )


def distortion_weight(state: State, params: Params) -> jax.Array:
    """The weight in force in this episode."""
    return params.distortion_weight if state.weight is None else state.weight


def _given_or_drawn(
    name: str, given: ArrayLike | None, bounds: jax.Array | None, key: jax.Array
) -> jax.Array | None:
    if bounds is None:
        if given is not None:
            raise InputError(f"{name}= needs Params with a {name}_range")
        return None
    if given is not None:
        return checked_weight(name, given).reshape(())
    return bounds[0] * (bounds[1] / bounds[0]) ** jax.random.uniform(
        threefry.unrolled(key), (), jnp.float32
    )


@jax.jit
def _first_timestep(state: State, params: Params) -> TimeStep[Observation]:
    return _timestep(state, jnp.where(state.index < 0, jnp.nan, jnp.float32(0)), params)


@jax.jit
def _step(state: State, action: jax.Array, params: Params) -> tuple[State, TimeStep[Observation]]:
    count = params.extent()[0]
    finest, bpp, distortion = params.data.costs(state.index, state.position, action)
    saved = finest - bpp
    poison = jnp.where((action < 0) | (state.index < 0), jnp.nan, jnp.float32(0))
    advanced = state._replace(
        position=state.position + 1,
        recent=jnp.append(state.recent[1:], saved),
        bits_saved=state.bits_saved + saved + poison,
        distortion=state.distortion + distortion + poison,
    )
    earned = saved
    if state.budget is not None and state.spent is not None:
        advanced = advanced._replace(spent=(spent := state.spent + bpp))
        overshoot = jnp.clip(spent - count * state.budget, 0, bpp)
        earned = -params.overshoot_weight * overshoot / state.budget
    reward = earned - distortion_weight(state, params) * distortion + poison
    playing = state.position < count
    state = select(playing, advanced, state)
    return state, _timestep(state, jnp.where(playing, reward, 0), params)


def _timestep(state: State, reward: jax.Array, params: Params) -> TimeStep[Observation]:
    info = {"bits_saved": state.bits_saved, "distortion": state.distortion}
    if state.budget is not None and state.spent is not None:
        info["budget_used"] = state.spent / (params.extent()[0] * state.budget)
    terminated = state.position >= params.extent()[0]
    return TimeStep(observe(state, params), reward, terminated, jnp.zeros((), bool), info)
