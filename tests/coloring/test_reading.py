"""Microscopy as people save it: axes, channels, intensity, labels and layouts."""

import warnings

import h5py
import imagecodecs
import numpy as np
import pytest
import tifffile
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxenv import coloring
from jaxenv.coloring.intensity import as_bytes
from jaxenv.core import InputError, InputWarning
from jaxenv.io.calibration import Calibration, label_tiff

DISCS = toys.discs()
NOISE = np.random.RandomState(0).normal(0, 1, (5, *DISCS.shape))
BRIGHT = (20 + 150 * (DISCS > 0)).astype(np.uint8)
IMAGEJ = {"imagej": True}


def saved(path, array, axes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".png":
        path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(array)))
    else:
        tifffile.imwrite(path, array, metadata={"axes": axes} if axes else {}, **options)
    return path


def read(folder, **options):
    """The dataset, and all that was said."""
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        dataset = coloring.read_folder(folder, **options)
    return dataset, " ".join(str(w.message) for w in said if w.category is InputWarning)


def pair(folder, image, labels, axes=None, label_axes=None, **options):
    saved(folder / "images/a.tif", image, axes, **options)
    saved(folder / "masks/a.tif", labels, label_axes, **(options if label_axes else {}))
    return folder


def contrast(dataset, channel):
    image = dataset.example(0)[0][..., channel]
    return image[DISCS > 0].mean() - image[DISCS == 0].mean()


@st.composite
def files(draw):
    container = draw(st.sampled_from(["imagej", "ome", "named", "bare", "h5", "png"]))
    dtypes = {"imagej": "u1 u2 f4", "png": "u1 u2", "ome": "u1 u2 u4 i1 i2 i4 f4 f8"}
    dtype = draw(
        st.sampled_from(dtypes.get(container, "? u1 u2 >u2 u4 u8 i1 i2 i4 i8 f2 f4 f8").split())
    )
    optional = {"png": "", "imagej": "TZ", "ome": "TZ"}.get(container, "PTZ")
    sides = {letter: draw(st.integers(2, 5)) for letter in optional if draw(st.booleans())}
    sides |= {"Y": draw(st.integers(5, 8)), "X": draw(st.integers(5, 8))}
    sides["C"] = draw(st.sampled_from([1, 3, 4] if container == "png" else [1, 2, 3, 4, 5, 6]))
    stored = [letter for letter in sides if letter != "C" or sides["C"] > 1]
    if container == "imagej":
        stored.sort(key="TZCYX".index)
    elif container == "ome":
        stored = [*draw(st.permutations([a for a in stored if a not in "YX"])), "Y", "X"]
    elif container != "png":
        stored = draw(st.permutations(stored))
    return container, np.dtype(dtype), sides, "".join(stored)


@settings(max_examples=300)
@given(files())
def test_any_dtype_axis_order_channel_count_and_container_reads_back(tmp_path, file):
    container, dtype, sides, axes = file
    top = 2 if dtype.kind == "b" else 2**16 if dtype == np.uint16 else 100
    pixels = np.random.RandomState(0).randint(0, top, [*sides.values()]).astype(dtype)
    stored = np.einsum(f"{''.join(sides)}->{''.join(dict.fromkeys(axes + 'C'))}", pixels)
    stored, told = stored if "C" in axes else stored[..., 0], None
    if container == "h5":
        with h5py.File(path := tmp_path / "a.h5", "w") as opened:
            opened["raw"], told = stored, axes
    elif container == "png":
        path = saved(tmp_path / "a.png", stored)
    elif container == "bare":
        path, told = saved(tmp_path / "a.tif", stored, photometric="minisblack"), axes
    else:
        kind = {"imagej": container == "imagej", "ome": container == "ome"}
        path = saved(tmp_path / "a.tif", stored, axes, photometric="minisblack", **kind)
    chosen = range(4) if container == "png" and sides["C"] == 4 else None
    (stack,) = coloring.read_stacks(path, axes=told, channels=chosen)
    assert stack.axes + "C" == "".join(sides) and stack.pixels.dtype.kind == dtype.kind
    np.testing.assert_array_equal(stack.pixels, pixels)


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("how", ["first", "last", "hyperstack"])
def test_every_stain_is_kept_however_dim(tmp_path, count, how):
    stains = 100 + 3 * NOISE[:count]
    stains[0] += 30000 * (DISCS == 0)
    stains[-1] += 60 * (DISCS > 0)
    stains = np.moveaxis(stains, 0, -1 if how == "last" else 0).astype(np.uint16)
    pair(tmp_path, stains, DISCS, *["CYX"] * (how == "hyperstack"), imagej=how == "hyperstack")
    dataset, _ = read(tmp_path)
    assert dataset.example(0)[0].shape == (*DISCS.shape, count)
    assert contrast(dataset, -1) > 180 and contrast(dataset, 0) < -240
    chosen, _ = read(tmp_path, channels=[count - 1])
    np.testing.assert_array_equal(chosen.example(0)[0], dataset.example(0)[0][..., -1:])
    with pytest.raises(InputError, match=f"a.tif: it has no channel {count}; --channels"):
        read(tmp_path, channels=count)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_an_opaque_fourth_channel_is_no_stain(tmp_path, name):
    saved(tmp_path / "images" / name, np.dstack([BRIGHT] * 3 + [BRIGHT * 0 + 255]))
    saved(tmp_path / "masks" / name, DISCS)
    dataset, said = read(tmp_path)
    assert dataset.example(0)[0].shape[-1] == 1 and not said


@pytest.mark.parametrize("depth", [3, 4, 6])
def test_a_few_slices_are_a_volume_unless_the_axes_say_otherwise(tmp_path, depth):
    labels = np.stack([np.roll(DISCS, 3 * z, 1) for z in range(depth)])
    pair(tmp_path, (100 * (labels > 0)).astype(np.uint8), labels)
    volume, said = read(tmp_path)
    np.testing.assert_array_equal(volume.example(0)[1], labels)
    assert "read as ZYX; --axes" in said
    frames, _ = read(tmp_path, axes="tyx")
    np.testing.assert_array_equal([frames.example(t)[1] for t in range(depth)], labels)
    with pytest.raises(InputError, match="--axes TZCYX does not fit"):
        read(tmp_path, axes="TZCYX")


def test_a_color_image_is_no_volume(tmp_path):
    color = np.stack([BRIGHT, 255 - BRIGHT, BRIGHT])
    pair(tmp_path, color, DISCS, photometric="rgb", planarconfig="separate")
    assert read(tmp_path)[0].example(0)[0].shape == (*DISCS.shape, 3)


def test_slices_that_imagej_calls_channels_are_not_guessed_at(tmp_path):
    for side, array in (("images", BRIGHT), ("masks", DISCS)):
        saved(tmp_path / side / "a.tif", np.stack([array] * 3), **IMAGEJ)
    with pytest.raises(InputError, match="name them with --axes"):
        read(tmp_path)
    assert read(tmp_path, axes="ZYX")[0].shapes.tolist() == [[3, 64, 64]]


def test_frames_and_positions_are_images_and_stay_on_one_side_of_a_split(tmp_path):
    pair(tmp_path, np.stack([BRIGHT] * 3), np.stack([DISCS] * 3), "TYX", "ZYX", **IMAGEJ)
    for side, array in (("images", BRIGHT), ("masks", DISCS)):
        with tifffile.TiffWriter(tmp_path / side / "b.ome.tif") as wells:
            wells.write(array)
            wells.write(array[:40])
    dataset, _ = read(tmp_path)
    assert dataset.shapes.tolist() == [[64, 64]] * 4 + [[40, 64]]
    assert dataset.names[2:4] == ("images/a.tif[2]", "images/b.ome.tif[0]")
    dataset.save(tmp_path / "data")
    assert sorted(map(len, coloring.load(tmp_path / "data").split())) == [2, 3]


def test_one_rule_for_every_bit_depth():
    image = (40 + 60 * (DISCS > 0) + 4 * NOISE[0]).astype(np.uint8)[..., None]
    expected = as_bytes(image, "percentile").astype(int)
    for deeper in (image.astype(np.uint16) * 16 + 100, image / 255, image * -1e-6 * -1 - 7):
        assert np.abs(as_bytes(deeper, "percentile") - expected).max() <= 1


@pytest.mark.parametrize("sign", [1, -1])
def test_hot_pixels_and_empty_space_do_not_set_the_scale(sign):
    field = 1000 + 5 * np.random.RandomState(0).normal(0, 1, (600, 600))
    field[::11, ::11] = field[50:52, 50:52] = 60000
    empty = as_bytes(field[1::11, ..., None], "percentile")
    assert np.percentile(empty, 99) < 50
    field[100:112, 100:112] += sign * np.linspace(200, 400, 12)
    seen = as_bytes(field[..., None], "percentile")[..., 0].astype(int)
    seen = seen if sign > 0 else 255 - seen
    assert np.median(seen) < 20 and seen[301:308, 300:308].std() < 8
    assert 100 < seen[105, 101] < 180 and seen[105, 111] > 240  # its shading is kept


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int16, np.float32])
def test_miniswhite_is_read_as_it_is_shown(tmp_path, dtype):
    pair(tmp_path, (200 - BRIGHT).astype(dtype), DISCS, "YX", "YX", photometric="miniswhite")
    dataset, _ = read(tmp_path)
    assert contrast(dataset, 0) == 255
    np.testing.assert_array_equal(dataset.example(0)[1], DISCS)


@pytest.mark.parametrize("on", [np.uint8(255), np.uint8(1), np.uint16(65535), np.True_])
def test_a_mask_of_one_value_is_split_and_that_is_said(tmp_path, on):
    dataset, said = read(pair(tmp_path, BRIGHT, (DISCS > 0) * on))
    np.testing.assert_array_equal(dataset.example(0)[1], DISCS)
    assert "a.tif: one value marks several objects" in said
    assert read(tmp_path, labels="keep")[0].example(0)[1].max() == 1


def test_masks_are_judged_file_by_file(tmp_path):
    pair(tmp_path, BRIGHT, DISCS)
    saved(tmp_path / "images/b.tif", BRIGHT)
    saved(tmp_path / "masks/b.tif", (DISCS > 0) * np.uint8(7))
    saved(tmp_path / "images/c.tif", BRIGHT)
    saved(tmp_path / "masks/c.tif", DISCS.clip(0, 3))  # one instance is in two pieces
    assert read(tmp_path)[0].labels.max((1, 2)).tolist() == [4, 4, 3]
    assert read(tmp_path, labels="split")[0].labels.max((1, 2)).tolist() == [4, 4, 4]


def test_arrays_are_read_as_files_are():
    stains = (100 + 1000 * (DISCS > 0) * np.arange(5)[:, None, None] + NOISE).astype(np.uint16)
    with pytest.warns(InputWarning, match="connected components"):
        dataset = coloring.Dataset.from_arrays([stains], [DISCS > 0], channels=(4, 1))
    np.testing.assert_array_equal(dataset.example(0)[1], DISCS)
    assert min(contrast(dataset, 0), contrast(dataset, 1)) > 250
    np.testing.assert_array_equal(
        coloring.Dataset.from_arrays([BRIGHT], intensity="range").example(0)[0][..., 0], BRIGHT
    )


@pytest.mark.parametrize("colors", [(1, 1, 1), (0, 0, 1), (0, 1, 0, 0), (1, 0)])
def test_small_ids_in_a_16_bit_color_png(tmp_path, colors):
    labels = DISCS[..., None] * np.uint16(colors)
    labels[..., -1] |= np.uint16(65535 * (len(colors) != 3))
    saved(tmp_path / "images/a.png", BRIGHT)
    saved(tmp_path / "masks/a.png", labels)
    np.testing.assert_array_equal(read(tmp_path)[0].example(0)[1], DISCS)


def test_a_palette_whose_black_is_not_first(tmp_path):
    image = Image.fromarray((4 - DISCS).astype(np.uint8))
    image.putpalette([9, 0, 0, 0, 9, 0, 0, 0, 9, 9, 9, 9, 0, 0, 0])
    saved(tmp_path / "images/a.png", BRIGHT)
    image.save(saved(tmp_path / "masks/a.png", DISCS))
    np.testing.assert_array_equal(read(tmp_path)[0].example(0)[1] > 0, DISCS > 0)


@pytest.mark.parametrize(
    "names",
    [
        "x.tif x_masks.tif y_img.png y_masks.png",
        "images/A01_raw.tif masks/A01_mask.tif images/B01_raw.tif masks/B01_mask.tif",
        "images/A_1.tif masks/A_1_mask.tif images/B_1.tif masks/B_1_mask.tif",
        "A/A1.tif B/B1.tif A/A2.tif B/B2.tif",
        "images/img_1.tif labels/label_1.tif images/s/2_raw.tif labels/s/2.tif",
        "f/images/f.png f/masks/1.png g/images/g.png g/masks/1.png",
    ],
)
def test_each_image_finds_its_own_labels(tmp_path, names):
    for i, name in enumerate(names.split()):
        saved(tmp_path / name, (1 + i // 2 == DISCS) * np.uint8(3 if i % 2 else 200))
    dataset, _ = read(tmp_path)
    assert len(dataset) == 2
    for image, labels in map(dataset.example, range(2)):
        np.testing.assert_array_equal(image[..., 0] > 0, labels > 0)


def test_two_wells_are_not_partners(tmp_path):
    saved(tmp_path / "images/A01_raw.tif", BRIGHT)
    saved(tmp_path / "masks/B01_mask.tif", DISCS)
    with pytest.raises(InputError, match="has no partner"):
        read(tmp_path)


def test_what_cellpose_leaves_in_a_folder_is_passed_over(tmp_path):
    for name in ("x", "x_flows", "x_cp_masks", "unlabeled"):
        saved(tmp_path / f"{name}.tif", BRIGHT)
    saved(tmp_path / "x_masks.tif", DISCS)
    (tmp_path / "x_seg.npy").write_text("a pickle")
    dataset, said = read(tmp_path)
    np.testing.assert_array_equal(dataset.example(0)[1], DISCS)
    assert dataset.names == ("x.tif",) and "1 .npy" in said and "unlabeled.tif" in said


def test_a_file_for_each_object(tmp_path):
    saved(tmp_path / "set/f/images/f.png", BRIGHT)
    for number in range(1, 5):
        saved(tmp_path / f"set/f/masks/{number}.png", (number == DISCS) * np.uint8(255))
    for folder in ("set", "set/f"):
        np.testing.assert_array_equal(read(tmp_path / folder)[0].example(0)[1], DISCS)
    saved(tmp_path / "set/f/images/g.png", BRIGHT)
    with pytest.raises(InputError, match="holds sets of images, such as f; give one"):
        read(tmp_path / "set")


def test_hdf5_with_raw_and_label_arrays(tmp_path, cli, refused):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["raw"], file["label"] = np.stack([[BRIGHT] * 5] * 2), [DISCS] * 5
    cli("build", "coloring", tmp_path, "-o", tmp_path / "data")
    image, labels = coloring.load(tmp_path / "data").example(0)
    assert image.shape == (5, 64, 64, 2) and (labels == DISCS).all()
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["nuclei/mask"] = [DISCS == 1] * 5
    command = ("build", "coloring", tmp_path / "a.h5", "-o", tmp_path / "other")
    assert "name the one to read with --label-key" in refused(*command)
    assert "up to 1 instances" in cli(*command, "--label-key", "nuclei/mask")


def test_a_stack_that_is_cut_off_is_refused(tmp_path):
    path = saved(tmp_path / "a.tif", np.stack([BRIGHT] * 9), "ZYX", **IMAGEJ)
    path.write_bytes(path.read_bytes()[:20000])
    with pytest.raises(InputError, match=r"a\.tif: cannot read it"):
        coloring.read_stacks(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"imagej": True, "resolution": (4, 2), "metadata": {"unit": "micron", "spacing": 3}},
            (0.25, 0.5, 3, "um"),
        ),
        ({"resolution": (4e4, 2e4), "resolutionunit": "centimeter"}, (2.5e-5, 5e-5, 0, "cm")),
        (
            {
                "ome": True,
                "metadata": {
                    "PhysicalSizeX": 0.25,
                    "PhysicalSizeZ": 500,
                    "PhysicalSizeZUnit": "nm",
                },
            },
            (0.25, 0.25, 0.5, "um"),
        ),
        ({}, (0, 0, 0, "")),
    ],
)
@pytest.mark.parametrize("top", [9, 70_000])
def test_label_files_keep_the_pixel_size(tmp_path, options, expected, top):
    notes = options.get("metadata", {}) | {"axes": "ZYX"}
    tifffile.imwrite(tmp_path / "a.tif", np.stack([BRIGHT] * 5), **options | {"metadata": notes})
    (stack,) = coloring.read_stacks(tmp_path / "a.tif")
    labels = np.full((5, 64, 64), top)
    (tmp_path / "b.tif").write_bytes(label_tiff([(labels, "ZYX", stack.calibration)], "test"))
    (written,) = coloring.read_stacks(tmp_path / "b.tif")
    assert stack.calibration == pytest.approx(Calibration(*expected))
    assert written.calibration == pytest.approx(stack.calibration)
    assert written.axes == "ZYX" and (written.pixels == top).all()
