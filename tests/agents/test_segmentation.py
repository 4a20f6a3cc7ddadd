import csv
import dataclasses

import numpy as np
import pytest
import roifile
import tifffile
import toys
from PIL import Image
from scipy import ndimage
from skimage import draw

from agents import runs
from agents.segmentation import measure, segment, segmenter
from agents.tasks.tiling import tiled_instances
from jaxenv import coloring
from jaxenv.core import InputError
from jaxenv.io.calibration import Calibration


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


def nuclei(labels):
    glow = ndimage.gaussian_filter(900.0 * (labels > 0), 1, axes=(-2, -1))
    return np.uint16(100 + glow + np.random.RandomState(0).normal(0, 15, labels.shape))


def test_the_shipped_policy_parts_nuclei_that_touch_and_tiles_agree():
    y, x = np.indices((150, 230))
    centers = np.array(
        [(20 + 36 * i, 25 + 60 * j + k) for i in range(4) for j in range(4) for k in (0, 18)]
    )
    distances = np.hypot(y[..., None] - centers[:, 0], x[..., None] - centers[:, 1])
    truth = (distances.argmin(-1) + 1) * (distances.min(-1) <= 10)
    image = nuclei(truth) * (1 - 0.4 * np.clip(distances.min(-1) / 10, 0, 1) ** 2)
    whole, tiled = segment(image), segment(image, tile=128)
    assert coloring.dataset_scores([truth], [whole])["accuracy_0.7"] == 1
    assert coloring.dataset_scores([whole], [tiled])["accuracy_0.9"] == 1
    assert sum(f.stat().st_size for f in runs.shipped("coloring").folder.rglob("*")) < 3e6


def test_a_diameter_rescales_the_image_and_the_labels_back():
    truth = toys.discs(400, 70, 200)
    labels = segment(nuclei(truth), diameter=140)
    assert coloring.dataset_scores([truth], [labels])["accuracy_0.8"] == 1
    with pytest.raises(InputError, match="diameter must be at least"):
        segment(truth, diameter=0.5)


def test_a_volume_is_seen_in_the_proportions_of_training(monkeypatch):
    shipped, seen = runs.shipped("coloring"), []
    task = shipped.config["task"] | {"image_axes": 3, "anisotropy": 2}
    run = dataclasses.replace(shipped, config=shipped.config | {"task": task})
    monkeypatch.setattr(
        segmenter, "tiled_instances", lambda p, *_: seen.append(p.shape) or p[..., 0] // 128
    )
    volume = np.stack([nuclei(toys.discs())] * 6)[..., None]
    stack = coloring.Stack(volume, "ZYX", calibration=Calibration(0.5, 0.5, 3, "um"))
    for options in ({}, {"anisotropy": 1}, {"anisotropy": 2.1}):
        assert segment(stack, run, **options).shape == (6, 64, 64)
    assert [shape[0] for shape in seen] == [18, 3, 6]


def test_a_volume_is_measured_in_its_own_units():
    labels = np.zeros((4, 5, 6), int)
    labels[1:3, 2, 1:4] = 7
    size = Calibration(0.5, 0.25, 2, "um")
    (row,) = measure(coloring.Stack(labels[..., None] * [1, 3], "ZYX", calibration=size), labels)
    expected = {"label": 7, "pixels": 6, "volume": 1.5, "x": 1, "y": 0.5, "z": 3, "unit": "um"}
    assert row == expected | {"position": 0, "frame": 0, "mean_0": 7, "mean_1": 21}


def test_a_time_lapse_gives_a_table_rois_and_outlines(tmp_path, cli):
    truth = np.stack([toys.discs(), np.roll(toys.discs(), 3, 1) * (toys.discs(64, 16) != 1)])
    stack = np.stack([nuclei(truth), 5 * truth], 1)
    notes = {"axes": "TCYX", "unit": "um"}
    tifffile.imwrite(tmp_path / "=1+é.tif", stack, imagej=True, resolution=(2, 2), metadata=notes)
    cli(
        "segment",
        tmp_path,
        "-o",
        out := tmp_path / "out",
        "--channels",
        0,
        "--csv",
        "--rois",
        "--outlines",
    )
    labels = tifffile.imread(out / "=1+é_labels.tif")
    with (out / "=1+é_objects.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["frame"] for row in rows] == [*"0000111"]
    for row, roi in zip(rows, roifile.roiread(out / "=1+é_rois.zip"), strict=True):
        inside = labels[frame := int(row["frame"])] == int(row["label"])
        assert (row["file"], row["unit"], float(row["area"])) == (
            "'=1+é.tif",
            "um",
            inside.sum() / 4,
        )
        assert float(row["x"]) == pytest.approx(np.nonzero(inside)[1].mean() / 2)
        assert float(row["mean_1"]) == pytest.approx(stack[frame, 1][inside].mean())
        filled = draw.polygon2mask(inside.shape, roi.coordinates()[:, ::-1] - 0.5)
        assert roi.t_position == frame + 1 and (filled == inside).all()
    drawn = np.ptp(np.asarray(Image.open(out / "=1+é_outlines.png")), axis=-1) > 0
    np.testing.assert_array_equal(drawn, (labels[0] > 0) & ~ndimage.binary_erosion(labels[0] > 0))


@pytest.mark.filterwarnings("ignore:total_steps")
def test_fine_tuning_shows_larger_nuclei_at_the_policys_size_and_picks_by_accuracy(tmp_path, cli):
    truths = [np.roll(toys.discs(192, 30, 96), 2 * i, 0) for i in range(8)]
    coloring.Dataset.from_arrays(list(map(nuclei, truths)), truths).save(tmp_path / "data")
    flags = ("--init-from", "shipped", "--total-steps", 20, "--learning-rate", 1e-4)
    printed = cli("train", "coloring", "--data", tmp_path / "data", *flags, "-o", tmp_path / "run")
    run = runs.load(tmp_path / "run")
    assert "rescaled by 0.32" in printed and runs.task_of(run).diameter == pytest.approx(60, abs=1)
    assert run.scores == [1] and run.metrics[-1]["validation"] == 1
    assert coloring.dataset_scores(truths[:1], [segment(nuclei(truths[0]), run)])["f1_0.8"] == 1
