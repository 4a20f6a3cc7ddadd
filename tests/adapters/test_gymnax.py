import copy

import jax
import numpy as np
import pytest
import toys
from numpy_coding import CodingEpisode

from jaxenv import coding, coloring
from jaxenv.core import InputError, rollout

pytest.importorskip("gymnax")
import gymnax
from gymnax import wrappers

from jaxenv.adapters.gymnax import from_gymnax, to_gymnax, with_one_done_flag

KEY = jax.random.key(0)


def test_coding_as_a_gymnax_environment():
    dataset = toys.coding_dataset(1, (1, 2))
    (env, params), episode = to_gymnax(coding, coding.Params(dataset)), CodingEpisode(dataset, 0)
    first, state = env.reset(KEY, params)
    assert first.shape == env.observation_space(params).shape == (8207,) and env.num_actions == 30
    for last in (False, True):
        seen, state, reward, done, _ = copy.deepcopy(with_one_done_flag(env)).step(
            KEY, state, 9, params
        )
        assert done == last and reward == pytest.approx(episode.step(9)[1], abs=1e-5)
    np.testing.assert_array_equal(seen, first)


def test_coloring_pays_the_mean_of_its_reward_map():
    cells = coloring.Params(coloring.touching_cells(4, (16, 16), 3), preset="cremi", ring_radii=2)
    env, params = to_gymnax(coloring, cells)
    results = env.step(KEY, env.reset(KEY, params)[1], np.ones((16, 16), np.uint8), params)
    assert results[2] == 0.5 and results[-1]["reward_map"].shape == (16, 16)


@pytest.mark.parametrize(("name", "truncates"), [("CartPole-v1", False), ("Pendulum-v1", True)])
def test_a_time_limit_is_not_a_termination(name, truncates):
    env, params = from_gymnax(name)
    steps = rollout(env, lambda key, _: env.action_space(params).sample(key), KEY, params)[1]
    assert (steps.truncated[-1], steps.terminated[-1]) == (truncates, not truncates)
    assert not steps.truncated[:-1].any()


def test_wrappers_are_played_and_keep_their_info():
    inner, params = gymnax.make("CartPole-v1")
    env, params = from_gymnax(wrappers.LogWrapper(wrappers.StickyActionWrapper(inner, 1.0)), params)
    left, right = (
        rollout(env, lambda *_, a=a: a, KEY, params, record=lambda _, step: step)[1] for a in (0, 1)
    )
    toys.same_trees(left.observation, right.observation)
    end = left.terminated.argmax()
    assert abs(left.observation[end, 2]) > params.theta_threshold_radians  # not the next episode's
    assert left.info["returned_episode_returns"][end] == left.reward.sum() > 0


def test_a_wrapper_that_hides_the_last_observation_is_refused():
    class Doubled(wrappers.purerl.GymnaxWrapper):
        def step(self, *given):
            seen, *rest = self._env.step(*given)
            return 2 * seen, *rest

    inner, params = gymnax.make("CartPole-v1")
    for wrapped in (Doubled(inner), with_one_done_flag(inner)):
        with pytest.raises(InputError, match="final_observation"):
            from_gymnax(wrapped, params)


def test_a_changed_time_limit_is_never_ignored():
    env, params = to_gymnax(coding, coding.Params(toys.coding_dataset(1, (1, 2))))
    state = env.reset(KEY, params)[1]
    limits = (params.replace(max_steps_in_episode=n) for n in (1, 2))
    assert [env.step(KEY, state, 9, limit)[4] for limit in limits] == [True, False]
    env, params = from_gymnax("CartPole-v1")
    with pytest.raises(InputError, match="was 500 and is now 900"):
        env.max_steps(params.replace(max_steps_in_episode=900))


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(InputError, match="did you mean 'CartPole-v1'"):
        from_gymnax("Cartpole-v1")


def test_the_default_params_are_not_compiled_in():
    env, params = to_gymnax(coding, coding.Params(toys.coding_dataset(16)))

    def play(key, *given):
        return env.step(key, env.reset(key, *given)[1], 20, *given)[:3]

    usual, default = (len(jax.jit(play).lower(KEY, *given).as_text()) for given in ([params], []))
    assert default < 1.2 * usual
    keys = jax.random.split(KEY, 2)
    toys.same_trees(jax.jit(jax.vmap(play))(keys), jax.vmap(play, (0, None))(keys, params))
    toys.same_trees(play(KEY), play(KEY, params))
