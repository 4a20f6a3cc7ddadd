import numpy as np
import pytest
import tifffile
from PIL import Image

from jaxenv import coloring
from jaxenv.core import InputError

LABELS = np.array([[0, 1, 1, 2, 2]] * 6)
GRAY = (LABELS * 127.5).round().astype(np.uint8)


def write(path, array):
    path.parent.mkdir(exist_ok=True)
    if isinstance(array, Image.Image):
        array.save(path)
    elif path.suffix == ".tif":
        tifffile.imwrite(path, array, photometric="minisblack", compression="lzw")
    else:
        Image.fromarray(array).save(path)


def palette():
    image = Image.fromarray(LABELS.astype(np.uint8))
    image.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0])
    return image


@pytest.mark.parametrize(
    ("names", "image", "labels"),
    [
        (("A/A_10.tif", "B/B_10.tif"), LABELS.astype(np.uint16) * 2000, LABELS * 2**40),
        (("images/x.png", "masks/x_mask.png"), GRAY, (LABELS * 300).astype(np.uint16)),
        (("A/x.tif", "B/x.png"), np.float32(LABELS / 2), palette()),
        (("A/x.png", "B/x.tif"), np.dstack([GRAY] * 3), np.float32(LABELS)),
        (("a/x.png", "b/x.png"), GRAY, np.uint8([[0, 0, 0], [0, 9, 0], [9, 0, 0]])[LABELS]),
    ],
)
def test_files_as_people_save_them(tmp_path, names, image, labels):
    write(tmp_path / names[0], image)
    write(tmp_path / names[1], labels)
    picture, numbers = coloring.read_folder(tmp_path).example(0)
    np.testing.assert_array_equal(picture[..., 0], GRAY)
    np.testing.assert_array_equal(numbers, LABELS)


def test_volumes_of_mixed_sizes_build(tmp_path, cli):
    for name, depth in (("x", 3), ("y", 5)):
        write(tmp_path / "A" / f"{name}.tif", np.stack([GRAY] * depth))
        write(tmp_path / "B" / f"{name}.tif", np.stack([LABELS] * depth))
    cli("build", "coloring", tmp_path, "-o", tmp_path / "data")
    assert "2 gray images, up to 5x6x5" in cli("inspect", tmp_path / "data")
    np.testing.assert_array_equal(coloring.load(tmp_path / "data").example(0)[1], [LABELS] * 3)


@pytest.mark.parametrize(
    ("name", "labels", "message"),
    [
        ("y.tif", LABELS, r"x\.tif has no partner"),
        ("x.tif", LABELS[1:], r"B/x\.tif: the image has shape"),
        ("x.tif", -LABELS, r"B/x\.tif: labels must not be negative"),
        ("x.tif", LABELS / 2, r"B/x\.tif: labels must be whole"),
    ],
)
def test_bad_files_are_named(tmp_path, name, labels, message):
    write(tmp_path / "A/x.tif", GRAY)
    write(tmp_path / "B" / name, labels)
    with pytest.raises(InputError, match=message):
        coloring.read_folder(tmp_path)
