import copy

import jax
import numpy as np
import pytest
import toys
from numpy_coding import CodingEpisode

from jaxenv import coding, coloring
from jaxenv.core import InputError, rollout

pytest.importorskip("gymnax")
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
