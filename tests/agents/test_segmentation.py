import dataclasses

import numpy as np
import pytest
import roifile
import tifffile
import toys
from PIL import Image
from scipy import ndimage
from skimage import draw
from toys import nuclei

from agents import runs
from agents.segmentation import measure, segment, segmenter
from agents.tasks.tiling import joined_slices, tiled_instances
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


@pytest.mark.parametrize("side", [513, 696, 1000, 2048])
def test_tiles_cover_an_image_and_read_little_of_it_twice(side):
    shapes = []
    found = tiled_instances(
        np.ones((side, side, 1), np.uint8), lambda tile: shapes.append(tile.shape) or tile[..., 0]
    )
    assert found.min() == found.max() > 0
    assert np.prod(shapes, 1).sum() < 1.8 * side**2 and np.max(shapes) <= 512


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
    task = shipped.config["task"] | {"image_axes": 3, "anisotropy": 2, "image_diameters": None}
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
    expected |= {"mean_0": 7, "mean_1": 21, "sum_0": 42, "sum_1": 126, "max_0": 7, "max_1": 21}
    assert row == expected | {"position": 0, "frame": 0, "on_border": 0}


def test_shapes_are_measured_in_real_space():
    labels = np.zeros((90, 200), int)
    labels[draw.ellipse(45, 60, 20, 40)], labels[:10, 180:], labels[3:10, 185:195] = 1, 2, 0
    size = Calibration(0.5, 1, 0, "um")
    disc, arch = measure(coloring.Stack(labels[..., None], "YX", calibration=size), labels)
    assert disc["perimeter"] == pytest.approx(40 * np.pi, rel=0.1) and disc["eccentricity"] < 0.15
    assert disc["solidity"] > 0.95 and arch["solidity"] == pytest.approx(0.65)
    assert (disc["on_border"], arch["on_border"]) == (0, 1)


def test_the_2d_policy_takes_a_volume_slice_by_slice():
    z, y, x = np.indices((16, 48, 64))
    centers = (4, 20, 16), (11, 26, 30), (8, 22, 51)
    inside = [np.hypot(np.hypot(3 * (z - a), y - b), x - c) < 10 for a, b, c in centers]
    truth = sum(k * each for k, each in enumerate(inside, 1))
    labels = segment(nuclei(truth), axes="ZYX")
    assert coloring.dataset_scores([truth], [labels])["accuracy_0.7"] == 1


def test_a_slice_that_merges_two_objects_does_not_join_them():
    two, one = np.array([[1, 1, 1, 2, 2]]), np.ones((1, 5), int)
    joined = joined_slices([two, one, two, 0 * one, one])[:, 0]
    assert joined[0, 0] == joined[1, 0] == joined[2, 0] != joined[0, 4] and not joined[3].any()
    assert joined[4, 0] not in joined[:3]


def test_the_whole_runs_tables_and_sheet_follow_the_folder(tmp_path, cli):
    def table(name):
        return toys.table(out / name)

    (folder := tmp_path / "images").mkdir()
    tifffile.imwrite(folder / "=b.tif", nuclei(toys.discs()))
    tifffile.imwrite(folder / "empty.tif", nuclei(0 * toys.discs()))
    command = "segment", folder, "-o", (out := tmp_path / "out")
    assert "4 instances, about 16 pixels wide" in cli(*command, "--csv")
    tifffile.imwrite(folder / "c.tif", nuclei(toys.discs()[:32]))
    cli(*command)
    assert [row["file"] for row in table("objects.csv")] == ["'=b.tif"] * 4 + ["c.tif"] * 2
    assert table("objects.csv")[:4] == table("=b_objects.csv")
    earlier = "file position frame label pixels area x y unit mean_0"
    assert " ".join(table("objects.csv")[0]).startswith(earlier)
    counts = [(row["count"], row["warnings"]) for row in table("images.csv")]
    assert counts == [("4", ""), ("2", ""), ("0", "no objects were found")]
    sheet = np.asarray(Image.open(out / "contact_sheet.png"))
    yellow = (sheet == (255, 220, 0)).all(-1)
    assert yellow[:276, :260].any() and yellow[:276, 260:].any() and not yellow[276:].any()

    (out / "objects.csv").write_text("my own notes")
    assert "objects.csv is not as jaxenv wrote it" in cli(*command, status=2)
    assert (out / "objects.csv").read_text() == "my own notes"
    scores = [line for line in cli("score", out, out).splitlines() if "│" in line]
    assert len(scores) == 18 and max(map(len, scores)) <= 80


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
    rows = toys.table(out / "=1+é_objects.csv")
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
    assert "rescaled by 0.32" in printed and runs.values_of(run)["diameter"] == pytest.approx(
        60, abs=1
    )
    assert run.scores == [1] and run.metrics[-1]["validation"] == 1
    assert coloring.dataset_scores(truths[:1], [segment(nuclei(truths[0]), run)])["f1_0.8"] == 1
