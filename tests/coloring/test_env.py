import golden
import jax
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy_coloring import ColoringEpisode, dilation

from jaxenv import coloring
from jaxenv.core import InputError, rollout

KEY = jax.random.key(0)
STEP_EACH = jax.jit(jax.vmap(coloring.step, (None, 0, None)))


def one(image, labels, size=None, **options):
    options = {"preset": "cremi"} | options
    return coloring.Params(
        coloring.Dataset.from_arrays([image], [labels], intensity="range", splitting="keep"),
        size,
        **options,
    )


def scene(shape, seed, cells=6):
    """Random cells with holes. The ids are always 1 to `cells`, so shapes stay the same."""
    image, labels = coloring.touching_cells(1, shape, cells, seed).example(0)
    random = np.random.RandomState(seed)
    labels = labels * (random.rand(*shape) > random.choice([0, 0.02, 0.5]))
    labels.flat[random.choice(labels.size, cells, replace=False)] = range(1, cells + 1)
    return image, labels


@pytest.mark.parametrize("path", golden.COLORING, ids=lambda p: p.stem)
def test_golden_episodes(path, tuned_for):
    golden.check_coloring(path)


@pytest.mark.parametrize(
    ("shape", "size", "options"),
    [
        ((70, 90, 3), (16, 20), {"augment": True, "ring_radii": (4, -1), "scored_seeds": 2}),
        ((20, 30, 1), (24, 22), {"preset": "leaves", "ring_radii": 50, "warm_start_steps": 2}),
        ((9, 30, 12, 1), (6, 10, 16), {"augment": True, "ring_radii": 5, "anisotropy": 1.7}),
    ],
)
def test_matrix_products_give_the_episodes_of_gathers(shape, size, options, monkeypatch):
    random, space = np.random.RandomState(0), shape[:-1]
    labels = coloring.touching_cells(1, space, 12).labels[0] * (random.rand(*space) < 0.9)
    labels.flat[:600:2] = np.arange(300) + 20  # so that labels need two bytes
    image = random.randint(256, size=shape, dtype=np.uint8)

    def played(platform):
        monkeypatch.setenv("JAXENV_TUNE_FOR", platform)
        params = one(image, labels, size, min_size=3, steps=4, **options)
        assert params.settings.products == (platform == "tpu")
        sample = coloring.action_space(params).sample
        play = lambda key, params: rollout(  # noqa: E731
            coloring, lambda key, _: sample(key), key, params, record=lambda _, timestep: timestep
        )
        return jax.jit(jax.vmap(play, (0, None)))(jax.random.split(KEY, 8), params)

    (ours, our_steps), (plain, plain_steps) = played("tpu"), played("cpu")
    toys.same_trees((ours.geometry, ours.loss_mask), (plain.geometry, plain.loss_mask))
    np.testing.assert_allclose(our_steps.reward, plain_steps.reward, atol=1e-6)
    differences = np.abs(ours.image.astype(int) - plain.image)  # sums round in another order
    assert differences.max() <= 1 and differences.mean() < 0.01 and ours.image.std() > 10


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((37, 71), {"ring_radii": (5, -1), "core_ratios": (0.5, 0.8), "min_size": 3}),
        ((33, 19), {"preset": "leaves", "ring_radii": 7, "ring_stride": 3, "min_size": 2}),
        ((7, 9, 11), {"ring_radii": 3, "ring_stride": 1, "observe_colors": True}),
        ((12, 9, 8), {"ring_radii": 4, "ring_stride": 1, "anisotropy": 2.2}),
    ],
)
@settings(max_examples=12)
@given(seed=st.integers(0, 9999))
def test_random_scenes_follow_the_numpy_rules(shape, options, seed):
    (image, labels), random = scene(shape, seed), np.random.RandomState(seed)
    params, scored = one(image, labels, steps=4, **options), random.permutation(6)[:4] + 1
    state, _ = coloring.reset(KEY, params, index=0, scored=scored)
    episode = ColoringEpisode(image, labels, scored, params)
    for _ in range(4):
        action = random.rand(*shape) < random.rand(7)[labels]
        state, timestep = coloring.step(state, action, params)
        observation, reward = episode.step(action)
        np.testing.assert_allclose(timestep.reward, reward, atol=1e-5)
        np.testing.assert_allclose(timestep.observation, observation, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((14, 17), {"ring_radii": (1, -1), "core_ratios": (0.5, 0.8), "min_size": 2}),
        ((15, 12), {"preset": "leaves", "ring_radii": 4, "min_size": 2}),
        ((5, 6, 7), {"ring_radii": 2}),
    ],
)
@settings(max_examples=5)
@given(seed=st.integers(0, 9999))
def test_action_rewards_are_what_step_pays_a_pixel_that_alone_changes(shape, options, seed):
    (image, labels), random = scene(shape, seed), np.random.RandomState(seed)
    params = one(image, labels, steps=3, **options)
    state, _ = coloring.reset(KEY, params, index=0, scored=random.permutation(6)[:4] + 1)
    alone = np.eye(labels.size, dtype=bool).reshape(-1, *shape)
    for _ in range(4):  # the last is after the end
        action = random.rand(*shape) < random.rand(7)[labels]
        either = coloring.action_rewards(state, action, params)
        for bit in (0, 1):
            paid = STEP_EACH(state, np.where(alone, bit, action), params)[1].reward
            np.testing.assert_allclose(either[..., bit].ravel(), np.asarray(paid)[alone], atol=1e-5)
        state, _ = coloring.step(state, action, params)


def test_action_rewards_refuse_what_they_cannot_price():
    image, labels = scene((8, 8), 0)
    blind = coloring.Params(coloring.Dataset.from_arrays([image], intensity="range"))
    for params in (one(image, labels, half_resolution=True), blind):
        with pytest.raises(InputError, match="needs a dataset with labels, and no half"):
            coloring.action_rewards(coloring.reset(KEY, params)[0], labels > 0, params)


def test_scored_instances_are_a_seed_and_its_neighbors_and_set_the_loss_mask():
    image, labels = coloring.touching_cells(1, (64, 64), 30).example(0)
    labels = labels * (np.arange(64) < 48)
    params = one(image, labels, scored_seeds=1, scored_neighbors=2, ring_radii=4, min_size=60)
    drawn = set()
    for key in jax.random.split(KEY, 5):
        mask = np.asarray(coloring.reset(key, params, index=0)[1].info["loss_mask"])
        ids = np.unique(labels[mask & (labels > 0)])
        assert len(ids) == 3 and mask[np.isin(labels, ids)].all()
        assert any(set(ids) <= set(labels[dilation(labels == i, 4, 2)]) for i in ids)
        assert mask[labels == 0].mean() == pytest.approx(np.isin(labels, ids).mean(), abs=0.04)
        drawn.add(tuple(ids))
    assert len(drawn) > 1


def test_a_warm_start_gives_each_instance_one_color_and_the_parts_add_up():
    image, labels = scene((24, 24), 1)
    params = one(image, labels, warm_start_steps=3, score_all=True, reward_parts=True, ring_radii=4)
    state, _ = coloring.reset(KEY, params, index=0)
    np.testing.assert_array_equal(state.colors & 1, labels > 0)
    assert all(len(np.unique(state.colors[labels == i])) == 1 for i in range(7))
    assert coloring.max_steps(params) == 3
    state, timestep = coloring.step(state, labels % 2, params)
    np.testing.assert_allclose(
        timestep.info["split"] + timestep.info["merge"], timestep.reward, 1e-5
    )
    titles = [axis.get_title() for axis in coloring.plot(state, [timestep], params).axes]
    assert "action 3" in titles and any(title.startswith("summed split") for title in titles)


def test_without_labels_colors_change_and_nothing_is_paid():
    params = coloring.Params(coloring.Dataset.from_arrays([toys.photo(8, 8)]), max_steps=1)
    state, timestep = coloring.step(coloring.reset(KEY, params)[0], np.eye(8), params)
    np.testing.assert_array_equal(state.colors, np.eye(8))
    assert timestep.terminated and not timestep.reward.any()


@pytest.mark.parametrize("label", [0, 7])
def test_a_small_image_with_no_instance_or_no_background(label):
    params = one(np.full((5, 6), 200, np.uint8), np.full((5, 6), label), 8, ring_radii=2)
    state, _ = coloring.reset(KEY, params)
    assert np.count_nonzero(state.image) == 30
    for expected in (0.5 * (60 * (label > 0) - 64), None):
        state, timestep = coloring.step(state, np.ones((8, 8)), params)
        assert np.isfinite(timestep.reward).all() and expected in (None, timestep.reward.sum())


@pytest.mark.parametrize("shape", [(40, 56, 3), (10, 20, 24, 1)])
def test_labels_move_with_the_image(shape):
    labels = coloring.touching_cells(1, shape[:-1], 4).labels[0]
    image = np.broadcast_to(60 * labels[..., None], shape).astype(np.uint8)
    geometric = coloring.Augment(intensity=False, noise=False, blur=False, equalize=False)
    size = (8, 16, 20)[-labels.ndim :]
    params = one(image, labels, size, augment=geometric, ring_radii=2, score_all=True)
    states, _ = jax.vmap(coloring.reset, (0, None))(jax.random.split(KEY, 16), params)
    moved = np.asarray(states.geometry.regions >> 1)
    assert np.mean(np.abs(states.image[..., 0] / 60 - moved) < 0.5) > 0.95
    assert len({crop.tobytes() for crop in moved}) == 16


def test_too_many_instances_are_never_dropped_in_silence():
    labels = np.arange(256).reshape(16, 16) + 1
    with pytest.raises(InputError, match="has 256 instances"):
        one(labels, labels, max_instances=20)
    params = one(labels, labels, 8, max_instances=20, ring_radii=2)
    with pytest.raises(InputError, match="max_instances=20"):
        coloring.reset(KEY, params)
    assert np.isnan(jax.jit(coloring.reset)(KEY, params)[1].reward).all()


def test_a_large_image_numbers_only_its_crops_instances():
    image, labels = coloring.touching_cells(1, (48, 48), 40).example(0)
    labels, action = labels.astype(int) * 1000, np.random.RandomState(0).rand(12, 12) < 0.5
    params = one(image, labels, 12, max_instances=16, score_all=True, ring_radii=4)
    crop = np.s_[18:30, 18:30]
    episode = ColoringEpisode(image[crop], labels[crop], np.unique(labels[crop]), params)
    state, _ = coloring.reset(KEY, params, index=0)
    for played in (action, action.T):
        state, timestep = coloring.step(state, played, params)
        np.testing.assert_allclose(timestep.reward, episode.step(played)[1], atol=1e-5)


def test_an_unknown_setting_names_the_nearest():
    with pytest.raises(InputError, match="did you mean 'split_weight'"):
        coloring.Params(coloring.touching_cells(1), split_wieght=2)


def test_crowding_lays_other_objects_over_some_crops_and_keeps_them_apart():
    labels = toys.discs(96, 6, 32)
    still = dict.fromkeys(vars(coloring.Augment()), False)

    def crops(crowd):
        augment = coloring.Augment(**still | {"crowd": crowd})
        params = one(np.uint8(200 * (labels > 0)), labels, 48, augment=augment, preset="data")
        states, _ = jax.vmap(coloring.reset, (0, None))(jax.random.split(KEY, 64), params)
        return states.image[..., 0], states.geometry.regions >> len(params.settings.cores)

    def touching(found):
        left, right = found[..., :-1], found[..., 1:]
        return ((left != right) & (left > 0) & (right > 0)).any((1, 2)).mean()

    (_, plain), (images, crowded) = crops(False), crops(True)
    assert touching(plain) == 0 and 0.1 < touching(crowded) < 0.55
    np.testing.assert_array_equal(images > 0, crowded > 0)
    assert max(np.bincount(each.ravel())[1:].max() for each in crowded) == (labels == 1).sum()
