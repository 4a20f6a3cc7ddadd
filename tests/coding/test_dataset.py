import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import toys

from jaxenv import coding
from jaxenv.core import InputError

LAYOUT = toys.GOLDEN / "coding/original_layout"


def test_a_file_gives_back_any_rows(tmp_path):
    dataset = toys.coding_dataset()
    dataset.save(tmp_path / "data")
    loaded, chosen = coding.load(tmp_path / "data", [3, 1]), dataset.subset([3, 1])
    assert loaded.names == chosen.names == ("3", "1") and loaded.grid == (2, 3)
    toys.same_trees(
        (loaded.pixels, loaded.bpp, loaded.distortions),
        (dataset.pixels[[3, 1]], chosen.bpp, chosen.distortions),
    )


def test_the_sample_is_small_and_splits_by_source_photo():
    train, test = coding.sample_dataset("train"), coding.sample_dataset("test")
    assert not set(train.sources) & set(test.sources)
    assert len(train) + len(test) == len(coding.sample_dataset()) and len(test) >= 4
    assert (Path(coding.__file__).parent / "data/sample.safetensors.xz").stat().st_size < 5e6


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("bpp", lambda a: a * np.nan, "bpp must be finite"),
        ("bpp", lambda a: a[:, :29], "bpp must have shape"),
        ("bpp", lambda a: a - 1, "not negative"),
        ("luma", lambda a: a[:, 1:], "multiples of 64"),
        ("masks", lambda a: a[:1], "masks must have shape"),
        ("masks", lambda a: a.astype(object), "must hold numbers"),
    ],
)
def test_bad_arrays_are_named(name, change, message):
    arrays = toys.coding_arrays()
    with pytest.raises(InputError, match=message):
        coding.Dataset.from_arrays(**arrays | {name: change(arrays[name])})


def test_import_and_inspect(tmp_path, cli, refused):
    np.savez(tmp_path / "mine.npz", **toys.coding_arrays())
    output = tmp_path / "mine.safetensors"
    cli("import", "coding", tmp_path / "mine.npz", "-o", output)
    assert "4 pictures, 2x3 CTUs" in cli("inspect", output)
    assert "--overwrite" in refused("import", "coding", LAYOUT, "-o", output)
    assert len(coding.load(output)) == 4


def test_the_legacy_layout_with_matlab_73_and_with_a_missing_qp(tmp_path):
    folder = shutil.copytree(LAYOUT, tmp_path / "layout")
    path = folder / "imageNet_64/imageNet_info/imageNet_QP30_bpp.mat"
    table = scipy.io.loadmat(path)["bpp"]
    with h5py.File(path, "w", userblock_size=512) as file:
        file["bpp"] = table.T
    rows = np.load(folder / "class_index.npy").astype(int) - 1
    np.testing.assert_allclose(coding.import_legacy(folder, "nearest").bpp[:, 8], table[rows], 1e-6)
    path.unlink()
    with pytest.raises(InputError, match="QP 30 is missing"):
        coding.import_legacy(folder)
