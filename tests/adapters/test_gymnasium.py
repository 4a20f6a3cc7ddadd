import copy
import pickle

import gymnasium
import numpy as np
import pytest
import toys
from gymnasium.utils.env_checker import check_env
from numpy_coding import CodingEpisode

import jaxenv.adapters.gymnasium
from jaxenv import coloring


@pytest.mark.filterwarnings("ignore:.*(infinity|unconventional)")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Coding", {}),
        ("CodingPaper", {"flatten": True}),
        ("CodingStream", {"split": "test", "length": 2}),
        ("Coloring", {"dataset": coloring.touching_cells(4, (16, 16), 3), "ring_radii": 2}),
    ],
)
def test_gymnasiums_own_check(name, options):
    env = gymnasium.make(f"jaxenv/{name}-v0", **options).unwrapped
    check_env(env, skip_render_check=True)
    with pytest.raises(ValueError, match="action"):
        env.step(np.full(env.action_space.shape, 99))


def test_every_task_is_registered_and_renders():
    assert {f"jaxenv/{name}" for name in jaxenv.registered()} <= gymnasium.registry.keys()
    env = gymnasium.make("jaxenv/CodingBudget-v0", render_mode="rgb_array")
    frames = [[env.reset(seed=0), env.step(action), env.render()][-1] for action in (0, 0, 11)]
    assert (frames[0] == frames[1]).all() and (frames[0][:180] != frames[2][:180]).any()


def test_the_vector_env_resets_in_the_same_step():
    dataset = toys.coding_dataset(1, (1, 2))
    envs, episode = (
        gymnasium.make_vec("jaxenv/Coding-v0", 3, dataset=dataset, autoreset_mode="SameStep"),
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


def test_gymnasiums_own_render_modes(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    listed, shown = (
        gymnasium.make("jaxenv/Coding-v0", render_mode=m) for m in ("rgb_array_list", "human")
    )
    for env in (listed, shown):
        env.reset(seed=0)
        env.step(3)
    frames = listed.render()
    assert len(frames) == 2 and shown.window.get_size() == frames[0].shape[1::-1]
    shown.close()
    envs = gymnasium.make_vec("jaxenv/Coding-v0", 2, render_mode="rgb_array")
    envs.reset(seed=[1, 0])
    envs.step([9, 3])
    np.testing.assert_array_equal(envs.render()[1], frames[1])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"autoreset_mode": "SameStep"}, "autoreset_mode"),
        ({"dataset": toys.coding_dataset(), "split": "test"}, "split it yourself"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        gymnasium.make("jaxenv/Coding-v0", **options)


@pytest.mark.parametrize(("context", "status"), [("fork", 1), ("spawn", 0)])
def test_workers_step_or_say_why_they_cannot(context, status, spawn):
    script = f"""import gymnasium, jaxenv.adapters.gymnasium
envs = gymnasium.make_vec("jaxenv/Coding-v0", 1, "async", {{"context": "{context}"}})
envs.reset(seed=0), envs.step([0]), envs.close()"""
    assert ('"spawn"' in toys.finished(spawn("-c", script), status=status)) == bool(status)


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
@pytest.mark.parametrize("name", ["Coding", "CodingStream", "Coloring"])
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_plays_on_by_itself(make, name, copied):
    data = {"Coding": toys.coding_dataset(), "Coloring": coloring.touching_cells(4, (16, 16), 3)}
    env = make(f"jaxenv/{name}-v0", dataset=data.get(name))
    env.reset(seed=0)
    env.step(action := env.action_space.sample())
    twin = copied(env)
    toys.same_trees(env.step(action)[:2], twin.step(action)[:2])
    toys.same_trees(env.reset()[0], twin.reset()[0])


def vector(count=2, **options):
    return gymnasium.make_vec(
        "jaxenv/Coding-v0", count, dataset=toys.coding_dataset(9, (1, 2)), **options
    )


def test_by_default_gymnasiums_wrappers_count_every_episode_rightly():
    dataset = toys.coding_dataset(1, (1, 3))
    envs = gymnasium.make_vec("jaxenv/Coding-v0", 2, dataset=dataset)
    envs, episode = (
        gymnasium.wrappers.vector.RecordEpisodeStatistics(envs),
        CodingEpisode(dataset, 0),
    )
    total, (first, _) = sum(episode.step(9)[1] for _ in range(3)), envs.reset(seed=0)
    for step in range(12):
        seen, reward, terminated, _, info = envs.step(np.full(2, 9))
        assert terminated.all() == ("episode" in info) == (step % 4 == 2)
        if step % 4 == 2:
            assert info["episode"]["l"].tolist() == [3, 3] and not seen["pixels"].any()
            np.testing.assert_allclose(info["episode"]["r"], total, atol=1e-4)
        if step % 4 == 3:
            toys.same_trees(seen, first)
            assert not reward.any() and not info["bits_saved"].any()


def test_with_a_list_of_seeds_each_plays_a_single_environments_episodes():
    envs, single = (
        vector(),
        gymnasium.make("jaxenv/Coding-v0", dataset=toys.coding_dataset(9, (1, 2))),
    )
    seen, alone = envs.reset(seed=[None, 5])[0], single.reset(seed=5)[0]
    pictures = set()
    for _ in range(4):
        np.testing.assert_array_equal(seen["pixels"][1], alone["pixels"])
        pictures.add(alone["pixels"].tobytes())
        seen, alone = [envs.step([0, 0])[0] for _ in range(3)][-1], single.reset()[0]
    assert len(pictures) > 1
    with pytest.raises(ValueError, match="one seed, or 2"):
        envs.reset(seed=[1])


def test_a_reset_mask_restarts_only_some_and_disabled_restarts_none():
    envs = vector(autoreset_mode=gymnasium.vector.AutoresetMode.DISABLED)
    envs.reset(seed=0)
    envs.step([0, 0])
    seen, info = envs.reset(options={"reset_mask": np.array([True, False])})
    assert seen["features"][:, 13].tolist() == [0, 1] and info["_bits_saved"].tolist() == [
        True,
        False,
    ]
    assert [envs.step([0, 0])[2].tolist() for _ in range(3)] == [[0, 1], [1, 1], [1, 1]]
    with pytest.raises(ValueError, match="reset_mask must be bool"):
        envs.reset(options={"reset_mask": [1]})


def test_an_old_atari_id_is_found(spawn):
    script = "from jaxenv.adapters.host import make_env; print(make_env('Pong-v4').action_space)"
    assert "Discrete(6)" in toys.finished(spawn("-c", script))
