"""The named tasks: their data, their fixed returns, and the one score."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import jaxenv
from jaxenv import coding
from jaxenv.coding import packaged
from jaxenv.core import InputError
from jaxenv.testing import check_env

KEY = jax.random.key(0)
# Of `simple`, then of random play and each baseline. A change to any of them needs a new version.
RETURNS = {
    "Coding-v0": [-54.6114, -74.1106, 17.6902, 52.3673],
    "CodingBudget-v0": [-2614.37, -19879.2, -122.899, -24.8022],
    "CodingStream-v0": [-26.124, -60.3456, -16.7027, -10.8852, -9.69307, -9.25428, -6.91315],
    "CodingPaper-v0": [-33.2571, -40.3293, 7.92643, 22.6597],
    "Coloring-v0": [1.35321, -0.0821035, 1.11763, 2.55274],
    "Coloring3D-v0": [1.07988, -0.0804399, 1.11672, 2.54788],
    "ColoringWorms-v0": [0.39946, -0.173492, 0.436078, 1.08495],
}


def simple(key, observation):
    """A policy that reads its observation, so that the pinned returns hold that too."""
    if isinstance(observation, coding.Cues):
        return jnp.int32(jnp.clip(8 - observation.features.mean() * 4, 0, 11))
    if isinstance(observation, coding.Observation):
        return jnp.int32(observation.pixels.mean() / 10)
    return observation[..., 0] > 0.3 + 0.1 * jnp.count_nonzero(observation[..., 2:], axis=-1)


@pytest.mark.parametrize("name", jaxenv.registered())
def test_a_task_keeps_every_promise_and_its_returns_and_draws(name, tmp_path):
    env, params = jaxenv.make(name, "test")
    check_env(env, params, episodes=2)
    found = jaxenv.evaluate(name, simple)
    assert [row["return"] for row in found.table.values()] == pytest.approx(RETURNS[name], 2e-4)
    scores = [row["score"] for row in found.table.values()]
    assert (scores[2], scores[-1]) == (0, pytest.approx(1)) and max(scores) == scores[-1]
    assert found.is_standard and found.score_interval[0] < found.score < found.score_interval[1]

    frames = env.animate(simple, KEY, params, tmp_path / "episode.gif")
    first = env.render(env.reset(jax.random.split(KEY)[0], params)[0], params)
    assert frames.dtype == np.uint8 and (frames[0] == first).all() and (frames[-1] != first).any()
    with Image.open(tmp_path / "episode.gif") as gif:
        assert gif.n_frames == len(frames)


def test_the_packaged_tables_are_small_hold_no_pixels_and_share_no_photo(tmp_path):
    train, test = map(coding.cid22_dataset, ("train", "test"))
    assert sum(file.stat().st_size for file in packaged.FOLDER.glob("cid22-*")) < 5e6
    assert (len({*train.sources}), len({*test.sources})) == (209, 41)
    assert not {*train.sources} & {*test.sources} and not {*train.hashes()} & {*test.hashes()}
    assert not train.pixels.size and "no pixels" in repr(train) and train.bpp.dtype == np.float32
    test.subset([3, 1]).save(tmp_path / "two")
    np.testing.assert_array_equal(coding.load(tmp_path / "two").cues, test.cues[[3, 1]])
    assert coding.plot(test, 0, np.zeros(49, int)).axes
    with pytest.raises(InputError, match="no pixels"):
        coding.Params(test, preset="paper")


def test_the_splits_of_generated_scenes_differ_and_only_training_flips_them():
    train, test = (jaxenv.make("Coloring-v0", split)[1] for split in ("train", "test"))
    assert not {*train.source.hashes()} & {*test.source.hashes()}
    assert train.settings.augment.flip and test.settings.augment is None


def test_the_constant_scores_0_and_the_optimum_is_that_of_the_tables():
    found, test = jaxenv.evaluate("Coding-v0", lambda *_: 3), coding.cid22_dataset("test")
    assert found.score == 0 and "constant QP 27" in str(found) and found.within_budget is None
    fixed = jaxenv.evaluate("Coding-v0", simple, distortion_weight=0.1)
    rewards = test.bpp[:, :1] - test.bpp - 0.1 * test.distortions["calibrated"]
    assert fixed.table["optimum"]["return"] == pytest.approx(rewards.max(1).sum(1).mean(), 1e-5)


def test_changed_settings_are_said_and_come_with_the_environment():
    env, params = jaxenv.make("CodingBudget-v0", budget_range=(0.3, 0.3))
    found = jaxenv.evaluate(env, lambda *_: 7)
    assert not found.is_standard and "not the standard task: budget_range=(0.3, 0.3)" in str(found)
    sizes = coding.cid22_dataset("test").bpp[:, 7].mean(1)
    assert found.within_budget == pytest.approx((sizes <= 0.3).mean())
    assert params.budget_range[0] == np.float32(0.3) and env.changes


def test_views_of_one_photo_count_as_one_sample():
    found = jaxenv.evaluate("Coding-v0", lambda *_: 3)
    photos = found.returns.reshape(41, -1).mean(1, float)
    half = 2.0211 * photos.std(ddof=1) / 41**0.5
    assert found.return_interval == pytest.approx(
        (photos.mean() - half, photos.mean() + half), 1e-3
    )


def test_a_policy_may_draw_remember_or_change_between_calls():
    score = functools.partial(jaxenv.evaluate, "Coding-v0")
    drawn = [score(lambda key, _: jax.random.randint(key, (), 2, 5)).score for _ in range(2)]
    assert drawn[0] == drawn[1] != 0
    counting = score(lambda _, seen, t: (jnp.where(t < 49, 3, 0), t + 1), memory=jnp.int32(0))
    assert counting.score == 0
    assert score(lambda _, seen, t: (jnp.where(t < 48, 3, 0), t + 1), memory=0).score != 0

    def policy(*_):
        return action

    action = 3
    before = score(policy).score
    action = 4
    assert before == 0 != score(policy).score


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: jaxenv.make("CodingBudget"), "did you mean 'CodingBudget-v0'"),
        (lambda: jaxenv.make("Coding-v0", "valid"), "unknown split"),
        (lambda: jaxenv.make("Coding-v0", weight=1), "unknown setting"),
        (lambda: jaxenv.make("Coding-v0", indices=[0]), "whole"),
        (lambda: jaxenv.evaluate("Coding-v0", "runs/first"), r"agents\.runs\.load"),
        (lambda: jaxenv.evaluate("Coding-v0", 3), "a policy is a function"),
        (lambda: jaxenv.evaluate("Coding-v0", lambda *_: jnp.int32(12)), "must be one of 0..11"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InputError, match=words):
        call()
