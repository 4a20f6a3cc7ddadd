import numpy as np
import pytest

from jaxenv import coloring


def test_instances_are_connected_regions_of_one_color():
    colors = np.array([[3, 3, 5, 3, 3, 0, 0]])
    assert coloring.instances(colors, 2).tolist() == [[1, 1, 0, 2, 2, 0, 0]]


def test_scores_on_worked_examples():
    truth = np.array([[1, 1, 1, 1, 9, 9, 9, 9]])
    perfect = dict.fromkeys(coloring.scores(truth, truth), 0) | {"best_dice": 1, "aji": 1}
    assert coloring.scores(truth, 10 - truth) == pytest.approx(perfect)
    merged = {"adapted_rand_error": 0.4, "voi_split": 0, "voi_merge": 1, "count_difference": 1}
    merged |= {"best_dice": 2 / 3, "aji": 0.5}
    assert coloring.scores(truth, truth > 0) == pytest.approx(merged)
    split = coloring.scores(truth, [[1, 1, 2, 2, 3, 3, 3, 3]])
    assert (split["voi_split"], split["voi_merge"], split["aji"]) == pytest.approx((0.5, 0, 0.6))
