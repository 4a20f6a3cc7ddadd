import itertools

import golden
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_coding import CodingEpisode

from jaxenv import coding
from jaxenv.coding.params import Padded
from jaxenv.core import InputError, rollout

KEY = jax.random.key(0)


@jax.jit
def replay(params, actions, options):
    state, first = coding.reset(KEY, params, **options)
    return first, jax.lax.scan(lambda s, a: coding.step(s, a, params), state, actions)[1]


def test_golden_episodes(tuned_for):
    golden.check_coding(golden.coding_dataset())


def test_the_golden_dataset_is_the_import_of_the_papers_layout():
    ours, theirs = (
        golden.coding_dataset(),
        coding.import_legacy(toys.GOLDEN / "coding/original_layout"),
    )
    assert ours.fingerprint() == theirs.fingerprint()


def test_each_platform_has_its_own_layout_and_the_same_episodes(tuned_for, monkeypatch):
    dataset = coding.sample_dataset().subset([0, 1])
    options = {"preset": "paper", "observe_sensitivity": True, "budget_range": (0.1, 1)}
    params = coding.Params(dataset, **options)
    tile = {"cpu": (64, 64, 2), "gpu": (2048,), "tpu": (64, 128)}[tuned_for]
    assert params.data.pixels.shape[2:] == tile
    monkeypatch.setenv("JAXENV_TUNE_FOR", "cpu")
    plain, start = coding.Params(dataset, **options), {"index": 1, "budget": 0.2}
    actions = np.random.RandomState(0).randint(30, size=83)  # two steps past the end
    toys.same_trees(replay(params, actions, start), replay(plain, actions, start))
    toys.same_trees(*((each.data.bpp, each.data.distortion) for each in (params, plain)))
    toys.same_trees(*(coding.optimal_actions(each, **start) for each in (params, plain)))


def test_an_unknown_platform_is_named(monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "tpus")
    with pytest.raises(InputError, match="JAXENV_TUNE_FOR 'tpus'; did you mean 'tpu'"):
        coding.Params(toys.coding_dataset())


@settings(max_examples=20)
@given(st.sampled_from([(1, 1), (1, 3), (3, 1), (2, 3)]), st.integers(0, 999), st.floats(0, 2))
def test_any_grid_follows_the_numpy_rules(grid, seed, weight):
    dataset = toys.coding_dataset(2, grid, seed)
    actions = np.random.RandomState(seed).randint(30, size=grid[0] * grid[1])
    first, steps = jax.device_get(replay(coding.Params(dataset, weight), actions, {"index": 1}))
    episode = CodingEpisode(dataset, 1, weight)
    np.testing.assert_allclose(first.observation.features, episode.observe()[1], atol=1e-5)
    for t, action in enumerate(actions):
        (pixels, features), reward = episode.step(action)
        np.testing.assert_array_equal(steps.observation.pixels[t], pixels)
        np.testing.assert_allclose(steps.observation.features[t], features, atol=1e-5)
        assert steps.reward[t] == pytest.approx(reward, abs=1e-4)


def every_return(params, **options):
    plans = np.array(list(itertools.product(range(30), repeat=2)))
    return jax.vmap(lambda plan: replay(params, plan, options)[1].reward.sum())(plans)


def test_no_plan_beats_the_optimum():
    params = coding.Params(toys.coding_dataset(grid=(1, 2)), features_only=True)
    best = replay(params, coding.optimal_actions(params, 2), {"index": 2})[1].reward.sum()
    assert best == pytest.approx(every_return(params, index=2).max())


def test_the_lagrangian_search_meets_a_budget_and_nears_the_best_plan():
    dataset = toys.coding_dataset(grid=(1, 2), seed=3)
    params = coding.Params(dataset, features_only=True, budget_range=(0.1, 1), overshoot_weight=50)
    options = {"index": 0, "budget": 0.3}
    steps = replay(params, coding.optimal_actions(params, **options), options)[1]
    assert 0.85 < steps.info["budget_used"][-1] <= 1
    assert steps.reward.sum() == pytest.approx(
        float(every_return(params, **options).max()), rel=0.15
    )


def test_only_overshoot_costs_bits_and_the_rest_of_the_budget_is_observed():
    dataset = toys.coding_dataset()
    params = coding.Params(dataset, 0, budget_range=(0.1, 1), overshoot_weight=2)
    steps = replay(params, np.zeros(6, int), {"index": 0, "budget": 0.5})[1]
    spent = np.cumsum(dataset.bpp[0, 0])
    np.testing.assert_allclose(np.cumsum(steps.reward), -4 * np.maximum(spent - 3, 0), atol=1e-4)
    np.testing.assert_allclose(steps.observation.features[:-1, 16], 1 - spent[:-1] / 3, atol=1e-5)


def test_a_drawn_weight_is_shown_and_paid():
    dataset = toys.coding_dataset()
    first, steps = replay(coding.Params(dataset, weight_range=(1, 9)), np.full(6, 9), {"index": 0})
    weight = np.exp(first.observation.features[15])
    fixed = replay(coding.Params(dataset, weight), np.full(6, 9), {"index": 0})[1]
    assert 1 < weight < 9
    np.testing.assert_allclose(steps.reward, fixed.reward, rtol=1e-4)


def test_weights_sweep_under_vmap():
    params, weights = coding.Params(toys.coding_dataset()), np.float32([0, 0.1, 100])
    best = jax.vmap(lambda w: coding.optimal_actions(params.replace(distortion_weight=w), 0))(
        weights
    )
    assert best[0].mean() > best[1].mean() > best[2].mean()
    with pytest.raises(InputError, match="not a weight"):
        params.replace(legacy_flags=True)


@pytest.mark.parametrize("name", ["weight_range", "budget_range"])
@pytest.mark.parametrize("bounds", [(0, 1), (2, 1), 0.5, (1, 2, 3)])
def test_replace_checks_a_range_as_the_constructor_does(name, bounds):
    params = coding.Params(toys.coding_dataset(), **{name: (0.1, 1)})
    with pytest.raises(InputError, match=f"{name} must be"):
        params.replace(**{name: bounds})
    assert params.replace(**{name: (1, 2)}).weights[name].tolist() == [1, 2]


@pytest.mark.parametrize("index", [-1, 4])
def test_a_bad_index_raises_or_poisons_the_rewards(index):
    params = coding.Params(toys.coding_dataset())
    with pytest.raises(ValueError, match="index"):
        coding.reset(KEY, params, index=index)
    assert np.isnan(replay(params, np.zeros(6, int), {"index": index})[1].reward).all()


def test_the_state_is_small_and_the_pixels_are_held_once():
    dataset = coding.sample_dataset()
    params = coding.Params(dataset)
    state, _ = coding.reset(jax.random.PRNGKey(0), params)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1024
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / len(dataset) * 2400 < 1.8e9
    if jax.default_backend() == "cpu":
        assert params.data.pixels.unsafe_buffer_pointer() == dataset.pixels.ctypes.data
    assert len(repr(params)) < 120 and len(repr(dataset)) < 120


@pytest.mark.parametrize("options", [{}, {"budget_range": (0.1, 0.1)}])
def test_padding_changes_no_step_and_grids_share_a_shape(tuned_for, options):
    def made(rows, columns):
        random = np.random.default_rng(0)
        luma = random.integers(256, size=(1, 64 * rows, 64 * columns), dtype=np.uint8)
        table = np.sort(random.random((1, 30, rows * columns)), 1)
        return coding.Params(
            coding.Dataset.from_arrays(luma, luma, table[:, ::-1], table), **options
        )

    def played(params):
        def choose(_, seen):
            return (seen.features[13] * 7 % 30).astype(jnp.int32)

        return rollout(coding, choose, KEY, params, num_steps=6, record=lambda _, step: step)[1]

    plain, padded = (jax.jit(played)(each(made(2, 3))) for each in (lambda p: p, Padded))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, 1e-6), plain, padded)
    shapes = [jax.eval_shape(lambda p: p, Padded(made(*grid))) for grid in ((2, 3), (5, 1))]
    assert jax.tree.flatten(shapes[0]) == jax.tree.flatten(shapes[1])


@pytest.mark.parametrize("episodes", [2, 16, 600])
def test_any_batch_and_any_nesting_read_the_same_numbers(episodes):
    dataset = coding.sample_dataset().subset([0, 1, 2])
    params, rows = coding.Params(dataset, features_only=True), np.arange(episodes) % 3
    states, _ = jax.vmap(lambda index: coding.reset(KEY, params, index))(rows)
    paid = jax.vmap(coding.action_rewards, (0, None))(states, params)
    wanted = [[CodingEpisode(dataset, row).step(a)[1] for a in range(30)] for row in range(3)]
    np.testing.assert_allclose(paid, np.array(wanted)[rows], atol=1e-5)


def test_a_small_batch_wakes_no_threads_and_still_has_gradients():
    params = coding.Params(coding.sample_dataset(), features_only=True)
    states, _ = jax.vmap(coding.reset, (0, None))(jax.random.split(KEY, 16), params)
    step = jax.jit(
        lambda params: jax.vmap(coding.step, (0, 0, None))(states, np.arange(16), params)
    )
    assert "gather(" not in step.lower(params).compile().as_text()
    slopes = jax.grad(lambda params: step(params)[1].reward.sum(), allow_int=True)(params)
    np.testing.assert_allclose(slopes.distortion_weight, -step(params)[0].distortion.sum(), 1e-5)
