"""Coloring from `reset` and `step` alone."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest

from agents.pixel_a2c import PixelA2C
from agents.pixel_a2c.places import pair_loss
from agents.segmentation import segment
from agents.training import fit
from jaxenv import coloring


@jax.tree_util.register_pytree_node_class
class Sealed:
    """A state with nothing to read."""

    def __init__(self, *leaves):
        (self.__state,) = leaves

    def tree_flatten(self):
        return (self.__state,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


@dataclass(frozen=True)
class Bare:
    """The five functions, with no info."""

    def reset(self, key, params):
        return self._sealed(*coloring.reset(key, params))

    def step(self, state, action, params):
        return self._sealed(*coloring.step(state.tree_flatten()[0][0], action, params))

    def _sealed(self, state, timestep):
        return Sealed(state), timestep._replace(info={})

    observation_space = staticmethod(coloring.observation_space)
    action_space = staticmethod(coloring.action_space)
    max_steps = staticmethod(coloring.max_steps)


def test_it_parts_touching_cells_in_an_environment_that_offers_only_step(optimized):
    params = coloring.Params(coloring.touching_cells(64, (32, 32), 4), 32, ("flip", "turn"))
    run = fit(PixelA2C(Bare(), total_steps=10_000, widths=(16, 24, 32), num_envs=4), params)
    assert run.config["track"] == "rewards only"
    unseen = coloring.touching_cells(2, (64, 96), 24, seed=9)
    ours = run.config | {"environment": "coloring"}
    found = [
        segment(image, type(run)(run.agent, ours, None, None, run.outcome))
        for image in unseen.images
    ]
    assert coloring.dataset_scores(unseen.labels, found)["accuracy_0.5"] > 0.7


@pytest.mark.parametrize(
    ("given", "settings", "head"),
    [
        ({}, {}, "places"),
        ({"step_widths": (8,)}, {}, "paper"),
        ({"entropy_weight": 0.1}, {}, "paper"),
        ({}, {"half_resolution": True}, "paper"),
    ],
)
def test_a_setting_that_only_the_papers_head_has_chooses_it(given, settings, head):
    params = coloring.Params(coloring.touching_cells(1, (16, 16), 2), **settings)
    assert PixelA2C(coloring, **given).resolved(params).head == head


def test_the_pair_loss_is_the_rule_in_numpy():
    random, offsets = np.random.RandomState(0), ((0, 1), (2, -1))
    bits, advantages = random.rand(4, 5, 6) < 0.5, random.randn(4, 5, 6).astype(np.float32)
    logits, gains = random.randn(5, 6, 2).astype(np.float32), advantages * (2 * bits - 1)
    gains = gains[1:] * (gains[0] > 0)
    gains, total = gains / np.sqrt(np.mean(gains**2)), 0
    for t, y, x, k in np.ndindex(3, 5, 6, 2):
        v, u = np.add((y, x), offsets[k])
        both = gains[t, y, x] * gains[t, v, u] if v < 5 and 0 <= u < 6 else 0
        total += (
            abs(both) * np.logaddexp(0, -np.sign(both) * logits[y, x, k]) * (1 + 5 * (both < 0))
        )
    found = pair_loss(logits, (None, None, bits, advantages), offsets)
    assert found == pytest.approx(2 * total / 180, rel=1e-4)


def test_only_objects_in_pieces_get_far_partners():
    for dataset, reach in (coloring.crossing_worms(4), 8), (coloring.touching_cells(4), 0):
        assert (
            PixelA2C(coloring).resolved(coloring.Params(dataset, ring_radii=(2, 5))).reach == reach
        )


def test_worms_keep_their_pixels_and_some_are_cut_by_others():
    worms = coloring.crossing_worms(20, seed=5)
    assert min(np.bincount(each.ravel())[1:].min() for each in worms.labels) >= 60
    assert all(each.max() == 8 < coloring.instances(each, 1).max() for each in worms.labels)
