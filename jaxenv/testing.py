"""Checks that an environment keeps the promises that agents and adapters rely on."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core import Discrete, Env, HasActionRewards, Observable, TimeStep
from jaxenv.core.errors import first_line
from jaxenv.core.types import AnyEnv, PyTree, Tree

__all__ = ["check_env"]

_MOST_CONSTANT_BYTES = 2**20


def check_env(env: AnyEnv, params: object = None, *, episodes: int = 4, seed: int = 0) -> None:
    """Play random episodes under `jit` and `vmap`, and raise `AssertionError` at a broken promise.

    - Shapes and dtypes are the same from `reset` to `step`, and match the spaces.
    - Rewards are finite float32, 0 after `reset`, and the two flags are bool scalars.
    - The key alone decides an episode.
    - An episode ends within `max_steps`. A step after that changes nothing and pays 0.
    - No large array is compiled in: data comes through `params`.
    - `observe` and `action_rewards`, if it has them, agree with `step`.
    """
    with _promise("an environment is hashable, and has five functions"):
        assert isinstance(env, Env), "it needs reset, step, both spaces and max_steps"
        hash(env)
    key = jax.random.key(seed)
    _check_shapes(env, params, key)
    keys = jax.random.split(key, episodes)
    # Two functions are traced apart, which shows randomness or counters outside of JAX.
    states, actions, steps = _player(env)(keys, params)
    with _promise("the key alone decides an episode"):
        chex.assert_trees_all_equal(*map(_plain, (steps, _player(env)(keys, params)[2])))
    with _promise("rewards are finite, and 0 after reset"):
        chex.assert_tree_all_finite(steps.reward)
        assert not steps.reward[:, 0].any(), "reset paid a reward"
    with _promise("observations lie within their space"):
        for space, leaf in zip(
            *map(jax.tree.leaves, (env.observation_space(params), steps.observation)), strict=True
        ):
            for value in np.asarray(leaf).reshape(-1, *space.shape):
                assert space.contains(value), f"{value} is outside {space}"
    with _promise("an episode ends within max_steps"):
        assert steps.done[:, -2].all(), f"one went on after {env.max_steps(params)} steps"
    with _promise("a step after the end changes nothing and pays 0"):
        over = np.asarray(steps.done[:, :-1])
        assert not np.asarray(steps.reward)[:, 1:][over].any(), "it paid a reward"
        kept = _plain((states, steps.observation, steps.terminated, steps.truncated))
        chex.assert_trees_all_equal(
            jax.tree.map(lambda leaf: leaf[:, 1:][over], kept),
            jax.tree.map(lambda leaf: leaf[:, :-1][over], kept),
        )
    _check_extras(env, params, states, actions, steps)


def _check_shapes(env: AnyEnv, params: object, key: jax.Array) -> None:
    traced = jax.jit(lambda key, params: env.reset(key, params)).trace(key, params)
    with _promise("reset returns a state and a TimeStep"):
        state, timestep = traced.out_info
        assert isinstance(timestep, TimeStep), f"it returned a {type(timestep).__name__}"
    with _promise("the reward is float32, and the flags are bool scalars"):
        assert timestep.reward.dtype == np.float32, f"the reward is {timestep.reward.dtype}"
        chex.assert_type([timestep.terminated, timestep.truncated], bool)
        chex.assert_shape([timestep.terminated, timestep.truncated], ())
    with _promise("the observation has its space's shapes and dtypes"):
        spaces = env.observation_space(params)
        described = jax.tree.map(lambda s: jax.ShapeDtypeStruct(s.shape, s.dtype), spaces)
        chex.assert_trees_all_equal_shapes_and_dtypes(timestep.observation, described)
    action = jax.eval_shape(env.action_space(params).sample, key)
    stepped = jax.jit(lambda *given: env.step(*given)).trace(state, action, params)
    with _promise("step keeps the shapes and dtypes of reset"):
        chex.assert_trees_all_equal_shapes_and_dtypes(traced.out_info, stepped.out_info)
        weak = [
            [leaf.weak_type for leaf in jax.tree.leaves(t.out_info[0])] for t in (traced, stepped)
        ]
        assert weak[0] == weak[1], (
            "a Python number in the state makes it compile twice; give a dtype"
        )
    with _promise("data comes through params"):
        sizes = [np.asarray(_plain(c)).nbytes for t in (traced, stepped) for c in t.jaxpr.consts]
        assert sum(sizes) < _MOST_CONSTANT_BYTES, f"{sum(sizes):,} bytes are compiled in"


def _check_extras(
    env: AnyEnv, params: object, states: PyTree, actions: jax.Array, steps: TimeStep
) -> None:
    def over_all(function: PyTree) -> PyTree:
        return jax.jit(jax.vmap(jax.vmap(function, (0, None)), (0, None)))

    if isinstance(env, Observable):
        with _promise("observe gives the observation, from a named tuple without its key"):
            assert "key" in getattr(states, "_fields", ()), "the state has no field named key"
            seen = over_all(env.observe)(states._replace(key=None), params)
            chex.assert_trees_all_close(seen, steps.observation, atol=1e-5)
    if isinstance(env, HasActionRewards) and isinstance(env.action_space(params), Discrete):
        with _promise("action_rewards gives what step pays"):
            every = over_all(env.action_rewards)(states, params)[:, :-1]
            taken = jnp.take_along_axis(every, actions[..., None], -1)[..., 0]
            rounding = 1e-5 * max(float(np.abs(steps.reward).max()), 1)
            chex.assert_trees_all_close(taken, steps.reward[:, 1:], atol=rounding)


def _player(env: AnyEnv) -> jax.stages.Wrapped:
    """States, actions and timesteps (episodes, time), from the reset until past the end."""

    @functools.partial(jax.vmap, in_axes=(0, None))
    def play(key: jax.Array, params: object) -> PyTree:
        def advance(state: object, key: jax.Array) -> tuple[PyTree, PyTree]:
            action = env.action_space(params).sample(key)
            state, timestep = env.step(state, action, params)
            return state, (action, (state, timestep))

        keys = jax.random.split(key, env.max_steps(params) + 2)
        first = env.reset(keys[0], params)
        actions, rest = jax.lax.scan(advance, first[0], keys[1:])[1]
        states, steps = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)
        return states, actions, steps

    return jax.jit(play)


def _plain(tree: Tree) -> Tree:
    def plain(leaf: jax.Array) -> np.ndarray:
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return jax.tree.map(plain, tree)


@contextlib.contextmanager
def _promise(words: str) -> Iterator[None]:
    try:
        yield
    except (AssertionError, TypeError, ValueError) as error:
        raise AssertionError(f"broken promise: {words} ({first_line(error)[:300]})") from error
