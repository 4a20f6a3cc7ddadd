import copy

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.utils.env_checker import check_env
from numpy_coding import CodingEpisode

import jaxenv.adapters.gymnasium  # noqa: F401
from jaxenv import coloring


@pytest.mark.filterwarnings("ignore:.*(infinity|unconventional)")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Coding", {}),
        ("Coding", {"flatten": True}),
        ("Coloring", {"dataset": coloring.touching_cells(4, (16, 16), 3), "ring_radii": 2}),
    ],
)
def test_gymnasiums_own_check(name, options):
    env = gymnasium.make(f"jaxenv/{name}-v0", **options).unwrapped
    check_env(env, skip_render_check=True)
    with pytest.raises(ValueError, match="action"):
        env.step(np.full(env.action_space.shape, 99))


def test_the_vector_env_resets_in_the_same_step():
    dataset = toys.coding_dataset(1, (1, 2))
    envs, episode = (
        gymnasium.make_vec("jaxenv/Coding-v0", 3, dataset=dataset),
        CodingEpisode(dataset, 0),
    )
    assert envs.metadata["autoreset_mode"] == gymnasium.vector.AutoresetMode.SAME_STEP
    first, _ = envs.reset(seed=0)
    for last in (False, True):
        seen, reward, terminated, truncated, info = envs.step(np.full(3, 9))
        np.testing.assert_allclose(reward, episode.step(9)[1], atol=1e-5)
        assert terminated.tolist() == [last] * 3 and not truncated.any()
        assert ("final_obs" in info) == last and seen in envs.observation_space
    toys.same_trees(seen, first)
    assert not info["final_obs"][0]["pixels"].any() and info["final_info"]["bits_saved"].all()


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_a_copy_plays_on_by_itself(make):
    env = make("jaxenv/Coding-v0", dataset=toys.coding_dataset())
    env.reset(seed=0)
    twin, action = copy.deepcopy(env), env.action_space.sample()
    toys.same_trees(env.step(action)[:2], twin.step(action)[:2])
    toys.same_trees(env.reset()[0], twin.reset()[0])
