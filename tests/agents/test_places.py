"""Coloring from `reset` and `step` alone."""

from dataclasses import dataclass

import jax
import numpy as np
import pytest

from agents.pixel_a2c import PixelA2C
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


def test_worms_keep_their_pixels_and_some_are_cut_by_others():
    worms = coloring.crossing_worms(20, seed=5)
    assert min(np.bincount(each.ravel())[1:].min() for each in worms.labels) >= 60
    assert all(each.max() == 8 < coloring.instances(each, 1).max() for each in worms.labels)
