"""What every environment promises."""

import functools
import random
import re

import jax
import numpy as np
import pytest
import toys

from agents.world_model import LearnedEnv, LearnedParams, WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import AutoReset, Box, add_reward, mesh, rollout
from jaxenv.core.types import Versioned
from jaxenv.testing import check_env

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


def test_it_keeps_every_promise_and_has_a_version(task):
    check_env(*task)
    assert isinstance(task[0], Versioned)


def test_a_reward_term_keeps_them_too():
    env, params = MAKERS["coding"]()
    check_env(add_reward(env, lambda state, action, *_: 1.0 + action), params)


def test_other_keys_give_other_episodes_and_nothing_retraces(task):
    env, params = task
    first = episodes(env, jax.random.split(KEY, 3), params)
    keys = jax.random.split(jax.random.key(1), 3)
    with jax.no_tracing():
        other = episodes(env, keys, params)
    pairs = zip(jax.tree.leaves(first), jax.tree.leaves(other), strict=True)
    assert not all(np.array_equal(a, b) for a, b in pairs)


def changed(**methods):
    return type("Broken", (toys.Counter,), methods)()


def then(change):
    """A counter whose steps' results pass through `change`."""
    return changed(step=lambda self, *given: change(*toys.Counter.step(self, *given)))


@pytest.mark.parametrize(
    ("env", "promise"),
    [
        (object(), "five functions"),
        (then(lambda n, t: (n.astype(np.int16), t)), "keeps the shapes"),
        (then(lambda n, t: (n, t._replace(reward=t.reward + 1))), "pays 0"),
        (then(lambda n, t: (n + 1, t._replace(observation=0 * t.observation))), "changes nothing"),
        (then(lambda n, t: (n, t._replace(reward=t.reward / 0))), "finite"),
        (then(lambda n, t: (n, t._replace(observation=-t.observation))), "within their space"),
        (then(lambda n, t: (n, t._replace(reward=t.reward * random.random()))), "key alone"),
        (
            then(lambda n, t: (n + jax.numpy.asarray(np.zeros(10**6, np.int32))[n], t)),
            "through params",
        ),
        (changed(max_steps=lambda *_: 2), "within max_steps"),
        (changed(observation_space=lambda *_: Box(0, 3, (2,))), "space's shapes"),
        (changed(action_rewards=lambda *_: np.ones(2, np.float32)), "action_rewards"),
        (changed(observe=lambda *_: 0), "named tuple"),
    ],
)
def test_a_broken_promise_is_named(env, promise):
    with pytest.raises(AssertionError, match=promise):
        check_env(env)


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
