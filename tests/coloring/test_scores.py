import json

import numpy as np
import pytest
import tifffile
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from scipy.optimize import linear_sum_assignment

from jaxenv import coloring
from jaxenv.coloring.baselines import tuned_baselines
from jaxenv.core.errors import InputWarning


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


def by_assignment(truth, predicted, threshold):
    """StarDist's rule: the most one-to-one pairs with at least that IoU."""
    a, b = (x.ravel() == np.setdiff1d(x, [0])[:, None] for x in (truth, predicted))
    good = (a[:, None] & b).sum(-1) / (a[:, None] | b).sum(-1) >= threshold
    return good[linear_sum_assignment(-1.0 * good)].sum(), len(a), len(b)


@settings(max_examples=60)
@given(arrays(int, (2, 2, 1, 6), elements=st.integers(0, 3), fill=st.nothing()))
def test_accuracy_and_f1_follow_the_best_assignment_over_all_images(labels):
    scores = coloring.dataset_scores(*labels)
    for iou in (0.5, 0.6, 0.7, 0.8, 0.9):
        n, *both = np.sum([by_assignment(*pair, iou) for pair in labels.swapaxes(0, 1)], 0)
        total = sum(both)
        assert scores[f"accuracy_{iou}"] == pytest.approx(n / (total - n) if total else 1)
        assert scores[f"f1_{iou}"] == pytest.approx(2 * n / total if total else 1)


def test_splits_and_merges_are_shares_of_the_true_objects():
    truth = np.array([[1, 1, 1, 1, 2, 2, 3, 3, 4, 4]])
    scores = coloring.dataset_scores([truth], [[[1, 1, 2, 2, 3, 3, 3, 3, 4, 4]]])
    assert (scores["splits"], scores["merges"]) == (0.25, 0.5)


def test_the_baselines_leave_background_unlabeled_and_the_watershed_parts_discs():
    y, x = np.indices((48, 80))
    centers = np.array([(12, 14), (12, 28), (34, 20), (30, 60)])
    distances = np.hypot(y[..., None] - centers[:, 0], x[..., None] - centers[:, 1])
    truth = (distances.argmin(-1) + 1) * (distances.min(-1) <= 8)
    image = np.uint8(200 - 150 * (truth > 0) + np.random.RandomState(0).normal(0, 4, y.shape))
    dataset = coloring.Dataset.from_arrays([image], [truth])
    objects, example = coloring.measure_objects(dataset), dataset.example(0)
    found = {
        name: coloring.dataset_scores([truth], [method.label(example[0], objects)])
        for name, method in tuned_baselines([example], objects, 10).items()
    }
    assert found["watershed"]["accuracy_0.8"] == 1 and found["Otsu"]["merges"] == 0.5


def test_any_tools_labels_are_scored_by_name(tmp_path, cli, refused):
    truth, (ours, theirs) = toys.discs(), (tmp_path / name for name in ("ours", "true"))
    for folder in (ours, theirs):
        folder.mkdir()
    for name, found in (("a", 7 * truth), ("b", truth * (truth > 1))):
        Image.fromarray(np.uint8(255 * (truth > 0))).save(theirs / f"{name}_mask.png")
        tifffile.imwrite(ours / f"{name}_cp_masks.tif", found)
        Image.new("RGB", (4, 4)).save(ours / f"{name}_overlay.png")
    assert "2 images" in cli("score", ours, theirs, "-o", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["scores"]["accuracy_0.9"] == 7 / 8
    tifffile.imwrite(ours / "b_cp_masks.tif", truth[1:])
    assert "b_cp_masks.tif has shape (63, 64), but" in refused("score", ours, theirs)
    (ours / "b_cp_masks.tif").unlink()
    assert "b_mask.png has no partner" in refused("score", ours, theirs)
    assert "two files, or two folders" in refused("score", ours, theirs / "a_mask.png")


def test_a_time_lapse_is_scored_frame_by_frame(tmp_path):
    truth = np.stack([toys.discs()] * 5)
    tifffile.imwrite(tmp_path / "true.tif", truth, metadata={"axes": "TYX"})
    tifffile.imwrite(
        tmp_path / "ours.tif", truth * (np.arange(5) > 0)[:, None, None], metadata=None
    )
    with pytest.warns(InputWarning, match="ZYX"):
        scores, count = coloring.score_files(tmp_path / "ours.tif", tmp_path / "true.tif")
    assert (count, scores["accuracy_0.5"]) == (5, 0.8)
