import jax
import numpy as np
import pytest
import toys
from toys import Counter

import jaxenv
from jaxenv import coding
from jaxenv.core import (
    AutoReset,
    Box,
    Discrete,
    InputError,
    MultiBinary,
    Observable,
    add_reward,
    rollout,
)


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_auto_reset_keeps_the_final_observation_and_the_kind_of_end(truncates, num_envs):
    env, action = AutoReset(Counter(3, truncates), num_envs), np.zeros(num_envs or (), int)
    steps = rollout(env, lambda *_: action, jax.random.key(0), None, 7, record=lambda _, t: t)[1]
    steps = jax.tree.map(lambda leaf: leaf.reshape(7, -1)[:, 0].tolist(), steps)
    assert steps.observation == [1, 2, 0, 1, 2, 0, 1]
    assert steps.info["final_observation"] == [1, 2, 3, 1, 2, 3, 1]
    assert (steps.truncated if truncates else steps.terminated) == [0, 0, 1, 0, 0, 1, 0]
    assert not any(steps.terminated if truncates else steps.truncated)
    assert steps.reward == [1] * 7


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3),
        MultiBinary((2, 3)),
        Box(0, 255, (4,), np.uint8),
        Box(np.array([-1, -np.inf]), np.array([2, np.inf]), (2,)),
    ],
)
def test_samples_lie_in_their_space(space):
    samples = jax.vmap(space.sample)(jax.random.split(jax.random.key(0), 50))
    assert samples.dtype == space.dtype and len(np.unique(samples)) > 1
    assert all(map(space.contains, np.asarray(samples)))
    assert not space.contains(np.full(space.shape, 300))


def test_auto_reset_plays_the_same_whether_or_not_it_branches(monkeypatch):
    env, keys = AutoReset(coding), jax.random.split(jax.random.key(0), 4)
    dataset = toys.coding_dataset(grid=(1, 2))

    def played(platform):
        monkeypatch.setenv("JAXENV_TUNE_FOR", platform)
        params = coding.Params(dataset, features_only=True)

        def play(key, delay):  # so that the episodes end at different steps
            state = env.reset(key, params)[0]
            state = jax.lax.cond(delay, lambda s: env.step(s, 0, params)[0], lambda s: s, state)
            return jax.lax.scan(lambda s, a: env.step(s, a, params), state, np.arange(7))[1]

        delays = np.array([True, False, True, False])
        alone = jax.jit(lambda *both: jax.lax.map(lambda each: play(*each), both))(keys, delays)
        toys.same_trees(jax.jit(jax.vmap(play))(keys, delays), alone)
        return alone, "cond[" in str(
            jax.make_jaxpr(env.step)(env.reset(keys[0], params)[0], 0, params)
        )

    (plain, branches), (ours, still_branches) = played("cpu"), played("gpu")
    toys.same_trees(ours, plain)
    assert (plain.done[0] != plain.done[1]).all() and branches and not still_branches


def test_auto_reset_outside_jit_compiles_nothing_after_one_episode():
    env, params = AutoReset(coding, 2), coding.Params(toys.coding_dataset(grid=(1, 2)))
    state, _ = env.reset(jax.random.key(0), params)
    compiled, ends = [], []

    def note(event, *_, **__):
        compiled.extend([event] * ("compile" in event))

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for step in range(6):
            if step == 2:
                assert compiled
                compiled.clear()
            state, timestep = env.step(state, np.zeros(2, np.int32), params)
            ends.append(bool(timestep.done.all()))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert ends == [False, True] * 3 and not [event for event in compiled if "backend" in event]


def test_a_reward_term_is_paid_until_the_end_and_priced_for_every_action():
    params, key = coding.Params(toys.coding_dataset(grid=(1, 2))), jax.random.key(0)
    env = add_reward(coding, lambda state, action, timestep, params: action + 100 * state.position)
    ours, plain = (
        rollout(each, lambda *_: 7, key, params, 3, index=1)[1] for each in (env, coding)
    )
    np.testing.assert_allclose(ours.reward - plain.reward, [7, 107, 0], atol=1e-4)
    state, _ = env.reset(key, params)
    extra = env.action_rewards(state, params) - coding.action_rewards(state, params)
    np.testing.assert_allclose(extra, np.arange(30), atol=1e-4)
    assert not isinstance(add_reward(Counter(), lambda *_: 1), Observable)
    with pytest.raises(InputError, match="must be a scalar"):
        add_reward(coding, lambda *_: np.ones(2)).step(state, 0, params)


@pytest.mark.parametrize("wrap", [lambda env: add_reward(env, lambda *_: 0), AutoReset])
def test_a_wrapper_has_everything_of_its_environment(wrap):
    (env, params), key = jaxenv.make("Coding-v0"), jax.random.key(0)
    wrapped = wrap(wrap(env))
    state, first = wrapped.reset(key, params, index=3, weight=0.1)
    own, expected = env.reset(key, params, index=3, weight=0.1)
    assert isinstance(wrapped, Observable) and (wrapped.name, wrapped.version) == (env.name, "v0")
    for seen in (first.observation, wrapped.observe(state, params)):
        toys.same_trees(seen, expected.observation)
    np.testing.assert_array_equal(wrapped.render(state, params), env.render(own, params))
    assert wrapped.animate == env.animate and wrapped.traits(params) == env.traits(params)
    np.testing.assert_allclose(
        AutoReset(env, 2).action_rewards(
            AutoReset(env, 2).reset(key, params, index=3, weight=0.1)[0], params
        ),
        [env.action_rewards(own, params)] * 2,
        rtol=1e-5,
    )
