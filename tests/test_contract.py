"""What every environment promises."""

import functools
import re

import jax
import numpy as np
import pytest
import toys

from agents.world_model import LearnedEnv, LearnedParams, WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import AutoReset, mesh, rollout

KEY = jax.random.key(0)


def learned():
    episodes, model = sequences.Episodes(*toys.paddle_game(64), toys.PLAIN), WorldModel(width=8)
    return LearnedEnv(model, 3), LearnedParams(episodes, jax.jit(model.init)(KEY, episodes).policy)


def cart_pole():
    pytest.importorskip("gymnax")
    from jaxenv.adapters.gymnax import from_gymnax

    return from_gymnax("CartPole-v1")


def cells(size, **settings):
    dataset = coloring.touching_cells(64, size, cells=3)
    return coloring, coloring.Params(dataset, ring_radii=3, steps=3, **settings)


MAKERS = {
    "coding": lambda: (coding, coding.Params(toys.coding_dataset())),
    "coding with ranges": lambda: (
        coding,
        coding.Params(
            toys.coding_dataset(), features_only=True, weight_range=(0.1, 1), budget_range=(0.1, 1)
        ),
    ),
    "coloring": lambda: cells((16, 16), augment=True, reward_parts=True),
    "coloring in 3D": lambda: cells((6, 8, 8), split="instance"),
    "learned": learned,
    "gymnax": cart_pole,
}


@pytest.fixture(scope="module", params=MAKERS)
def task(request):
    return MAKERS[request.param]()


@functools.partial(jax.jit, static_argnums=0)
def episodes(env, keys, params):
    """A batch of random episodes, played one step past their greatest length."""

    def one(key):
        sample, steps = env.action_space(params).sample, env.max_steps(params) + 1
        return rollout(env, lambda k, _: sample(k), key, params, steps, record=lambda _, t: t)[1]

    return jax.vmap(one)(keys)


def test_shapes_and_dtypes_are_stable_and_match_the_spaces(task):
    env, params = task
    first = jax.eval_shape(env.reset, KEY, params)
    action = jax.eval_shape(env.action_space(params).sample, KEY)
    assert jax.eval_shape(env.step, first[0], action, params) == first
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(first))  # or a step would retrace
    described = jax.tree.map(lambda s: (s.shape, np.dtype(s.dtype)), env.observation_space(params))
    assert jax.tree.map(lambda a: (a.shape, a.dtype), first[1].observation) == described
    assert (first[1].reward.dtype, first[1].terminated.dtype) == (np.float32, bool)


def test_the_key_alone_decides_an_episode_and_nothing_retraces(task):
    env, params = task
    keys = jax.random.split(KEY, 3)
    first = episodes(env, keys, params)
    with jax.no_tracing():
        again = episodes(env, keys, params)
    toys.same_trees(first, again)
    other = episodes(env, jax.random.split(jax.random.key(1), 3), params)
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(other), strict=True)
    assert not all(np.array_equal(a, b) for a, b in pairs)


def test_a_step_after_the_end_changes_nothing_and_pays_nothing(task):
    env, params = task
    steps = jax.device_get(episodes(env, jax.random.split(KEY, 3), params))
    assert steps.done[:, -2:].all() and np.isfinite(steps.reward).all()
    assert not steps.reward[:, -1].any()
    for leaf in jax.tree.leaves(steps.observation):
        np.testing.assert_array_equal(leaf[:, -1], leaf[:, -2])
    seen = jax.tree.map(lambda leaf: leaf[0, 0], steps.observation)
    inside = jax.tree.map(lambda space, x: space.contains(x), env.observation_space(params), seen)
    assert all(jax.tree.leaves(inside))


def test_a_bad_action_raises_or_poisons_the_reward(task):
    env, params = task
    state, _ = jax.jit(env.reset)(KEY, params)
    bad = np.full(env.action_space(params).shape, 99, np.int32)
    with pytest.raises(ValueError, match="action"):
        env.step(state, bad, params)
    assert np.isnan(jax.jit(env.step)(state, bad, params)[1].reward).all()


def test_it_lowers_for_tpu_with_no_data_baked_in_and_no_collective(task):
    env, params = task
    batch = AutoReset(env, 2)

    def play(key, params):
        state, _ = batch.reset(key, params)
        actions = jax.vmap(env.action_space(params).sample)(jax.random.split(key, 2))
        return batch.step(state, actions, params)[1]

    def lowered(params):
        sharded = jax.jit(mesh.on_devices(play))
        keys = jax.random.split(KEY, 1)
        return jax.export.export(sharded, platforms=["tpu"])(keys, params).mlir_module()

    text = lowered(params)
    assert not re.search(rf"{toys.UNFIT_FOR_TPU}|stablehlo\.(all_|collective)", text)
    if hasattr(params, "data"):
        larger = params.with_data(jax.tree.map(lambda leaf: leaf.repeat(10, 0), params.data))
        assert len(lowered(larger)) < 1.02 * len(text)
