"""`segment` with no flag: empty fields, polarity and size."""

import io

import numpy as np
import pytest
import tifffile
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from toys import nuclei

from agents.segmentation import segment
from agents.segmentation.views import Evidence, Sizes, Survey, decided
from jaxenv import coloring
from jaxenv.coloring.objects import typical_diameter
from jaxenv.core import InputWarning

pytestmark = pytest.mark.usefixtures("optimized")
Y, X = np.indices((256, 256))
GRID = toys.discs(256, 9, 64)


def accuracy(truth, found):
    return coloring.dataset_scores([truth], [found])["accuracy_0.5"]


def noise(mean, deviation, shape=(256, 256)):
    return np.random.RandomState(1).normal(mean, deviation, shape)


def as_jpeg(values):
    Image.fromarray(np.uint8(values.clip(0))).save(file := io.BytesIO(), "JPEG", quality=75)
    return np.asarray(Image.open(file))


@pytest.mark.parametrize(
    "field",
    [
        np.rint(noise(3, 0.4)),
        np.rint(ndimage.gaussian_filter(noise(500, 30), 1)),
        np.rint(noise(100, 3) + noise(0, 3, (256, 1))),
        np.rint(noise(300, 10) * (1 - np.hypot(Y - 100, X - 140) ** 2 / 1e5)),
        as_jpeg(noise(12, 2)),
    ],
    ids=["under a level", "smoothed", "banded", "uneven light", "JPEG"],
)
def test_an_empty_field_has_no_nuclei(field):
    assert not segment(field).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "light",
    [
        (abs(Y - 128) > 12) & (abs(X - 128) > 12),
        ndimage.gaussian_filter(np.where(np.hypot(Y - 128, X - 128) > 155, 0.1, 1), 3),
        ndimage.gaussian_filter(np.where(np.hypot(Y - 128, X - 128) < 20, 0.1, 1), 2),
    ],
    ids=["a mosaic's gaps", "a well's rim", "dust"],
)
def test_what_is_darker_than_the_ground_hides_no_nucleus(light):
    assert accuracy(GRID, segment(nuclei(GRID, 1000, 450) * light)) == 1


@pytest.mark.filterwarnings("error")
def test_a_crowded_field_is_not_inverted():
    truth = toys.discs(128, 15)
    assert accuracy(truth, segment(nuclei(truth))) == 1


def test_dark_nuclei_are_found_when_alone_or_after_an_empty_frame():
    truth = np.stack([0 * GRID, GRID * (GRID == 6)])
    with pytest.warns(InputWarning, match="dark on a bright ground"):
        empty, sparse = segment(nuclei(truth, 2000, -1200), axes="TYX")
    assert not empty.any() and accuracy(truth[1], sparse) == 1


def test_a_clump_does_not_change_how_nuclei_are_counted():
    truth = GRID * (np.hypot(Y - 64, X - 64) > 75)
    truth *= np.bincount(truth.ravel())[truth] > 240
    clump = np.hypot(Y - 64, X - 64) < 50
    for found in segment(nuclei(np.stack([truth, truth + clump])), axes="TYX"):
        assert accuracy(truth, found * ~ndimage.binary_dilation(clump, iterations=3)) == 1


def test_a_mixed_folder_works(tmp_path, cli):
    large = toys.discs(512, 45, 128)
    truths = {"large": large, "small": toys.discs(512, 9, 64)}
    truths |= {"tiny": toys.discs(64, 3, 16)}
    for name, truth in truths.items():
        tifffile.imwrite(tmp_path / f"{name}.tif", nuclei(truth))
    tifffile.imwrite(tmp_path / "dark.tif", ~nuclei(truths["small"]))
    cli("segment", tmp_path, "-o", tmp_path / "out")
    for name, truth in (truths | {"dark": truths["small"]}).items():
        assert accuracy(truth, tifffile.imread(tmp_path / f"out/{name}_labels.tif")) > 0.9
    zooms = {row["file"]: float(row["zoom"]) for row in toys.table(tmp_path / "out/images.csv")}
    assert (zooms["small.tif"], zooms["dark.tif"], zooms["tiny.tif"]) == (1, 1, 2)
    assert zooms["large.tif"] < 0.4


def survey(diameter, objects, is_dark=False, kind=""):
    found = Evidence(diameter * objects, diameter, objects), Evidence()
    return Survey(kind, *found[:: -1 if is_dark else 1])


def test_an_image_with_little_evidence_follows_those_like_it():
    surveys = [survey(60, 30), survey(70, 9), survey(200, 1), survey(9, 2, True), survey(0, 0)]
    assert decided([*surveys, survey(200, 1, kind="other")]) == [(False, 60)] * 5 + [(False, 200)]


@given(st.lists(st.tuples(st.integers(4, 300), st.integers(4, 99), st.booleans()), max_size=12))
def test_an_image_with_enough_evidence_is_never_overruled(images):
    choices = decided([survey(*image) for image in images])
    for (diameter, _, is_dark), (inverted, chosen) in zip(images, choices, strict=True):
        assert inverted == is_dark and 0.5 < chosen / diameter < 2


def test_sizes_that_training_showed_are_read_as_they_are():
    assert [Sizes(9, 20, 40).zoom_for(d) for d in (0, 3, 13, 50, 78, 82)] == [
        1,
        2,
        1,
        1,
        0.25,
        0.25,
    ]


def test_neither_specks_nor_one_bright_tissue_set_the_size():
    labels = np.hstack([toys.discs(160), np.full((160, 400), 99), np.zeros((160, 9), int)])
    labels[:80:2, -1] = 100 + np.arange(40)
    assert typical_diameter(labels) == pytest.approx(16, abs=1)
