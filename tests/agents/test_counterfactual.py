import functools
import json

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents import runs
from agents.common.gradients import GradientSettings
from agents.common.muon import muon
from agents.counterfactual import Counterfactual, Supervised
from agents.grouping import superpixels
from agents.grouping.agent import offsets_of
from agents.grouping.superpixels import Pairs
from agents.segmentation import segment
from agents.tasks.tiling import Reader, Recipe
from jaxenv import coloring
from jaxenv.core import rollout

KEY = jax.random.key(0)


class Sums(nn.Module):
    offsets: tuple

    @nn.compact
    def __call__(self, image):
        pairs = [image + jnp.roll(image, (-y, -x), (1, 2)) for y, x in self.offsets]
        return self.param("scale", nn.initializers.ones, ()) * jnp.concatenate([image, *pairs], -1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def colored(logits, offsets, steps):
    return superpixels.colored(*superpixels.objects(logits, Pairs(offsets), 0.5, 2), steps)


def true_logits(labels, offsets, random):
    logits = np.full((*labels.shape, 1 + len(offsets)), -4, np.float32)
    logits[..., 0] += 8 * (labels > 0)
    for k, offset in enumerate(offsets, 1):
        logits[..., k] += 8 * (labels == superpixels.partners(jnp.int32(labels), offset))
    logits[..., 1:] += random.normal(0, 1.5, logits[..., 1:].shape)
    return logits


@pytest.mark.parametrize("size", [(48, 57), (14, 24, 20)])
@settings(max_examples=8)
@given(seed=st.integers(0, 999))
def test_noisy_but_right_pairs_give_each_cell_a_color_that_its_neighbors_lack(size, seed):
    dataset = coloring.touching_cells(1, size, 7, seed)
    labels, offsets = (
        dataset.labels[0] - 1,
        offsets_of(coloring.Params(dataset, preset="cremi", ring_radii=3).settings),
    )
    colors = colored(true_logits(labels, offsets, np.random.RandomState(seed)), tuple(offsets), 4)
    np.testing.assert_array_equal(colors & 1, labels > 0)
    assert colors.max() < 16
    assert coloring.dataset_scores([labels], [coloring.instances(colors, 5)])["accuracy_0.7"] == 1


@pytest.mark.parametrize(("first", "color"), [(-3, 0), (1, 0), (3, 1)])
@pytest.mark.parametrize("size", [(1, 1), (5, 9)])
def test_an_even_image_is_one_object_if_it_is_sure(first, color, size):
    logits = np.full((*size, 4), first, np.float32)
    assert (colored(logits, ((1, 0), (0, 1), (7, -7)), 3) == color).all()


@pytest.mark.parametrize(("firsts", "kept"), [((5, 5, 5), 0), ((5, 5, 7), 3), ((5, 5, 5, 5), 4)])
def test_a_few_objects_all_alone_need_one_that_is_certain(firsts, kept):
    logits = np.full((3, 12, 3), 9, np.float32)
    logits[..., 0] = -9
    logits[1, 1 : 3 * len(firsts) : 3, 0] = firsts
    found = superpixels.objects(logits, Pairs(((1, 0), (0, 1))), 0.5, 4, 6)[0]
    assert np.count_nonzero(found) == kept


def test_a_faint_gap_parts_two_objects_whatever_their_affinity():
    logits = np.full((6, 11, 4), 2, np.float32)
    logits[..., 0] = 9
    logits[:, 5, 0] = -1
    for gaps, count in (0, 1), (1, 2):
        found = superpixels.objects(logits, Pairs(((1, 0), (0, 1), (0, 2)), gaps), 0.5, 3)[0]
        assert len(np.unique(found)) == 1 + count


def test_the_pieces_of_a_crossed_object_stay_one_on_a_whole_image():
    truth = np.zeros((32, 32), np.uint8)
    truth[14:19, 2:30], truth[2:30, 14:19] = 1, 2
    recipe = Recipe({"ring_radii": (2,)}, min_pixels=1)

    class Knowing(Counterfactual):
        def logits(self, policy, images, settings):
            return true_logits(truth, self.pairs(settings).offsets, np.random.RandomState(0))[None]

    for reach, count in (9, 2), (0, 3):
        agent = Knowing(coloring, reach=reach, gaps=0, join=0.5, sure=3)
        assert Reader(recipe, agent, {}).instances(truth[..., None]).max() == count


def test_padding_changes_no_object_and_a_batch_is_its_members():
    offsets, random = ((1, 0), (0, 1), (3, 0), (2, -2)), np.random.RandomState(0)
    logits = np.stack(
        [
            true_logits(each - 1, offsets, random)
            for each in coloring.touching_cells(2, (30, 41)).labels
        ]
    )
    logits += random.normal(0, 2.5, logits.shape)
    padded = np.pad(logits, [(0, 0), (0, 9), (0, 4), (0, 0)], constant_values=np.nan)
    batch = jax.vmap(lambda each: colored(each, offsets, 5))(padded)
    assert not batch[:, 30:].any() and not batch[..., 41:].any()
    for together, each in zip(batch, logits, strict=True):
        np.testing.assert_array_equal(together[:30, :41], colored(each, offsets, 5))


def test_the_table_of_links_holds_the_sums_of_numpy():
    random = np.random.RandomState(0)
    keys, sums = (
        random.randint(3000, size=20_000).astype(np.uint32) * 65_537,
        random.rand(20_000, 3),
    )
    links = jax.device_get(superpixels._inserted(superpixels._empty(8192), keys, sums))
    order = np.argsort(links.keys)[np.count_nonzero(links.keys == 0) :]
    np.testing.assert_array_equal(links.keys[order], np.unique(keys[keys > 0]))
    expected = [sums[keys == key].sum(0) for key in links.keys[order]]
    np.testing.assert_allclose(links.sums[order], expected, rtol=1e-5)


def test_rewards_alone_teach_what_the_labels_do():
    params = coloring.Params(coloring.touching_cells(4, (32, 32), 4), preset="data", steps=6)
    ours, labeled = (
        jax.jit(jax.vmap(kind(coloring)._targets, (0, None)))(jax.random.split(KEY, 16), params)
        for kind in (Counterfactual, Supervised)
    )
    np.testing.assert_allclose(ours[1], labeled[1], atol=1e-6)
    found = [coloring.instances(colors, 1) for colors in ours[2]]
    assert coloring.dataset_scores(labeled[2], found)["accuracy_0.9"] > 0.9


def test_later_steps_part_the_cells_that_the_first_joins(tmp_path, cli, optimized):
    coloring.touching_cells(24, (32, 32), 4).save(tmp_path / "data")
    small = (
        "--widths",
        16,
        16,
        "--total-steps",
        9000,
        "--augment",
        "flips",
        "--learning-rate",
        0.01,
    )
    cli("train", "coloring", "--data", tmp_path / "data", *small, "-o", tmp_path / "run")
    scores = json.loads((tmp_path / "run/summary.json").read_text())["scores"]
    assert list(scores) == ["Otsu", "watershed", "first step", "agent"]
    assert scores["agent"]["accuracy_0.5"] > 0.9 > 0.5 > scores["first step"]["accuracy_0.5"]

    run, dataset = runs.load(tmp_path / "run"), coloring.touching_cells(1, (32, 32), 4, seed=9)
    task = Recipe.of(runs.values_of(run))
    assert task.diameter == pytest.approx(18, abs=1) and run.config["params"]["size"] == [32, 32]
    params = task.params(dataset)
    played = run.agent.play(run.policy, KEY, params, index=0)[0].colors
    acted = rollout(coloring, lambda _, seen: run.agent.act(run.policy, seen, params), KEY, params)
    np.testing.assert_array_equal(played, acted[0].colors)
    expected = coloring.instances(played, task.min_pixels)
    np.testing.assert_array_equal(segment(dataset.images[0], run), expected)


@pytest.mark.parametrize("given", ["--step-widths 8", "--half-resolution"])
def test_a_flag_never_switches_the_agent(given, refused, tmp_path):
    assert "agent pixel-a2c" in refused("train", "coloring", *given.split(), "-o", tmp_path)


def test_an_episode_calls_no_host_and_lowers_for_a_tpu():
    run = runs.shipped("coloring")
    params = Recipe.of(runs.values_of(run)).params(coloring.touching_cells(1, (32, 32)))
    play = jax.jit(jax.vmap(run.agent.play, (None, 0, None)))
    exported = jax.export.export(play, platforms=["tpu"])(run.policy, jax.random.split(KEY), params)
    assert "stablehlo.while" in exported.mlir_module() and "callback" not in exported.mlir_module()


def test_test_time_augmentation_averages_each_pair_with_itself():
    def shifts(outputs):
        """A pair's logit is the sum of its two pixels, which a half turn does not change."""
        return Sums(tuple(offsets_of(params.settings)))

    params = coloring.Params(coloring.touching_cells(1, (12, 12)), ring_radii=3)
    image = jax.random.uniform(KEY, (1, 12, 12, 1))
    one, both = (
        Counterfactual(coloring, network=shifts, test_time_augmentation=way)
        for way in (False, True)
    )
    policy = shifts(0).init(KEY, image)
    inner = np.s_[:, 3:-3, 3:-3]
    expected = one.logits(policy, image, params.settings)[inner]
    np.testing.assert_allclose(
        both.logits(policy, image, params.settings)[inner], expected, atol=1e-6
    )


@pytest.mark.parametrize("shapes", [[(6, 4), (4,), (6, 4), (2, 7), (5,)], [(9, 3), (2, 2)], [(3,)]])
def test_muon_on_stacks_takes_the_steps_of_muon_on_each_array(shapes, tuned_for):
    random = np.random.RandomState(0)
    weights, *gradients = ([random.randn(*s).astype(np.float32) for s in shapes] for _ in range(3))
    plain = optax.contrib.muon(0.1, ns_steps=3, beta=0.9, weight_decay=0.1, consistent_rms=0.2)
    both = muon(GradientSettings(max_gradient_norm=1e9, weight_decay=0.1), 0.1), plain

    def second_step(optimizer):
        state = optimizer.update(gradients[0], optimizer.init(weights), weights)[1]
        chex.assert_trees_all_equal_shapes(state, optimizer.init(weights))
        return optimizer.update(gradients[1], state, weights)[0]

    steps = jax.jit(lambda: list(map(second_step, both)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), *steps())
