import numpy as np
import pytest

from agents.tiling import tiled_instances
from jaxenv import coloring


@pytest.mark.parametrize(("size", "tile"), [((150, 97), 48), ((30, 50, 41), 24), ((20, 20), 48)])
def test_instances_join_across_seams_though_tiles_color_them_differently(size, tile):
    truth = coloring.touching_cells(1, size, 9).labels[0].astype(int) - 1
    random = np.random.RandomState(0)

    def color(picture):
        assert max(picture.shape) <= tile
        return np.append(0, random.permutation(8) + 1)[picture[..., 0]]

    labels = tiled_instances(truth[..., None], color, tile)
    np.testing.assert_array_equal(labels > 0, truth > 0)
    assert coloring.scores(coloring.instances(truth, 1), labels)["aji"] == 1
