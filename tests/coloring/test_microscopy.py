"""Artifacts, and the rules of ImageJ and OME-TIFF."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import toys
from PIL import Image
from scipy import ndimage

from agents.segmentation import measure
from jaxenv import coloring
from jaxenv.coloring.intensity import as_bytes
from jaxenv.core import InputError, InputWarning
from jaxenv.io import ome
from jaxenv.io.calibration import Calibration

TRUTH = np.pad(toys.discs(128, 9), ((0, 0), (48, 0)))
NOISE = np.random.RandomState(0).normal(0, 3, TRUTH.shape)
FIELD = np.uint16(500 + ndimage.gaussian_filter(100.0 * (TRUTH > 0), 1) + NOISE)
Y, X = np.indices(TRUTH.shape)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("where", "values"),
    [
        (X < 12, 0),
        (X + Y < 40, 0),
        (X < 30, 65535),
        ((abs(Y - 100) < 4) & (abs(X - 22) < 18), 4095),
        (np.hypot(Y - 60, X - 20) < 12, 3000 + 9 * NOISE),
    ],
    ids=["strip", "corner", "white padding", "scale bar", "debris"],
)
def test_artifacts_do_not_change_how_the_nuclei_look(where, values):
    clean, spoiled = (
        as_bytes(field[..., None], "percentile")[..., 0].astype(int)
        for field in (FIELD, np.where(where, values, FIELD).astype(np.uint16))
    )
    assert np.abs(clean - spoiled)[:, 48:].max() <= 4


def test_white_padding_becomes_background_and_a_cut_background_is_no_padding():
    assert as_bytes(np.where(X < 30, 65535, FIELD)[..., None], "percentile")[:, :30].max() < 40
    masked = as_bytes((FIELD * (TRUTH > 0))[..., None], "percentile")[..., 0]
    assert masked[TRUTH > 0].min() > 200


def test_arrays_and_files_have_one_rule():
    dim = (FIELD - 480).astype(np.uint8)
    Image.fromarray(dim).save("a.png"), Image.fromarray(np.uint8(TRUTH > 0)).save("a_masks.png")
    with pytest.warns(InputWarning, match="connected components"):
        both = coloring.read_folder("."), coloring.Dataset.from_arrays([dim], [np.uint8(TRUTH > 0)])
    toys.same_trees(*(dataset.example(0) for dataset in both))
    assert both[1].images.max() == 255 and both[1].labels.max() == TRUTH.max()


@pytest.mark.parametrize(
    "soften",
    [
        lambda mask: ndimage.gaussian_filter(mask, 1.5),
        lambda mask: ndimage.zoom(mask[::2, ::2], 2, order=1),
        lambda mask: np.dstack([ndimage.gaussian_filter(mask, 0.7), 0 * mask, 0 * mask]),
    ],
)
def test_a_mask_with_soft_edges_is_cut_at_half(soften):
    tifffile.imwrite("true.tif", TRUTH)
    Image.fromarray(soften(np.uint8(TRUTH > 0) * 255)).save("soft.png")
    with pytest.warns(InputWarning) as said:
        assert coloring.score_files("soft.png", "true.tif")[0]["accuracy_0.7"] == 1
    assert any("edges are soft" in str(each.message) for each in said)


def test_blurred_ids_are_refused_and_tiny_objects_are_not_taken_for_them():
    blurred = ndimage.gaussian_filter(np.uint16(TRUTH) * 1000, 0.6)
    with pytest.raises(InputError, match="blurred into false ids"):
        coloring.Dataset.from_arrays([FIELD], [blurred])
    points = np.zeros_like(blurred)
    points[::8, 0], points[20:60, 20:60] = 1 + np.arange(len(points[::8])), 99
    assert coloring.Dataset.from_arrays([FIELD], [points]).labels.max() == len(points[::8]) + 1


@pytest.mark.filterwarnings("ignore::jaxenv.core.InputWarning")
@pytest.mark.parametrize(("inside", "outside"), [(1, 2), (2, 1)])
def test_a_pixel_classifiers_two_values_are_objects_and_background(inside, outside):
    tifffile.imwrite("true.tif", TRUTH)
    tifffile.imwrite("found.tif", np.where(TRUTH > 0, inside, outside).astype(np.uint8))
    assert coloring.score_files("found.tif", "true.tif")[0]["accuracy_0.9"] == 1


def test_classes_are_not_taken_for_instances():
    classes = np.uint8(TRUTH > 0) + ndimage.binary_erosion(TRUTH > 0, iterations=2)
    with pytest.raises(InputError, match="look like classes"):
        coloring.Dataset.from_arrays([FIELD], [classes])
    assert coloring.Dataset.from_arrays([FIELD], [classes], splitting="keep").labels.max() == 2


@pytest.mark.parametrize("how", ["imagej", "inverted", "png"])
def test_a_lookup_table_changes_no_value(how):
    values, ramp = (FIELD - 480).astype(np.uint8), np.arange(256)
    heat = np.clip([3 * ramp, 3 * ramp - 255, 3 * ramp - 510], 0, 255)
    if how == "png":
        (image := Image.fromarray(values)).putpalette(heat.T.ravel().tolist())
        image.save(path := "a.png")
    elif how == "imagej":
        tifffile.imwrite(path := "a.tif", values, imagej=True, colormap=np.uint16(heat * 256))
    else:
        notes = {"description": "ImageJ=1.53t\n", "metadata": None}
        tifffile.imwrite(path := "a.tif", values, photometric="miniswhite", **notes)
    np.testing.assert_array_equal(coloring.read_stacks(path)[0].pixels, values[..., None])


@pytest.mark.parametrize(
    ("notes", "dots", "unit", "expected"),
    [
        ("slices=2\nunit=micron", 4, 1, (0.25, 0.25, 1, "um")),
        ("slices=2\nunit=micron\nzunit=nm\nspacing=500", 4, 1, (0.25, 0.25, 0.5, "um")),
        ("frames=2\nunit=micron\nfinterval=2\ntunit=min", 4, 1, (0.25, 0.25, 0, "um", 120)),
        ("slices=2", 1, 1, ()),
        ("slices=2", 72, 2, ()),
        ("slices=2", 300, 2, ()),
        ("slices=2", 25400, 2, (1 / 25400, 1 / 25400, 0, "inch")),
    ],
)
def test_imagejs_calibration_is_read_and_none_is_invented(notes, dots, unit, expected):
    options = {"description": f"ImageJ=1.53t\nimages=2\n{notes}\n", "metadata": None}
    options |= {"resolution": (dots, dots), "resolutionunit": unit}
    tifffile.imwrite("a.tif", np.stack([FIELD] * 2), **options)
    assert coloring.read_stacks("a.tif")[0].calibration == pytest.approx(Calibration(*expected))


def test_what_is_not_calibrated_is_measured_in_pixels():
    Image.fromarray(FIELD).save("a.png", dpi=(96, 96))
    volume = coloring.Stack(np.ones((2, 2, 2, 1)), "ZYX", calibration=Calibration(3, 3, 0, "um"))
    (row,) = measure(volume, np.ones((2, 2, 2), int))
    assert (row["volume"], row["unit"]) == (8, "pixel")
    assert measure(coloring.read_stacks("a.png")[0], TRUTH)[0]["unit"] == "pixel"


@pytest.mark.parametrize("holder", [None, "t1.ome.tif", "set.companion.ome"])
def test_an_ome_set_is_one_image_and_needs_all_of_its_files(holder):
    start = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"'
    planes = "".join(
        f'<TiffData FirstT="{t}" IFD="0" PlaneCount="1"><UUID FileName="t{t}.ome.tif">urn:{t}'
        "</UUID></TiffData>"
        for t in range(3)
    )
    image = (
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint8" SizeX="8" '
        f'SizeY="8" SizeZ="1" SizeC="1" SizeT="3" PhysicalSizeX="0.5">{planes}</Pixels></Image>'
    )
    Path("set.companion.ome").write_text(f'{start} UUID="urn:9">{image}</OME>')
    paths = [Path(f"t{t}.ome.tif") for t in range(3)]
    for t, path in enumerate(paths):
        body = image if holder in (None, path.name) else f'<BinaryOnly MetadataFile="{holder}"/>'
        xml = f'{start} UUID="urn:{t}">{body}</OME>'
        tifffile.imwrite(path, np.full((8, 8), t + 1, np.uint8), description=xml, metadata=None)
    assert list(ome.sets_among(paths)) == paths[:1]
    (stack,) = coloring.read_stacks(paths[0])
    assert stack.frames.mean((1, 2, 3)).tolist() == [1, 2, 3] and stack.calibration.x == 0.5
    paths[2].unlink()
    with pytest.raises(InputError, match=r"t2\.ome\.tif is missing"):
        coloring.read_stacks(paths[0])
