import subprocess
import sys

import numpy as np
import pytest
import toys
from PIL import Image

from jaxenv import coding, coloring
from jaxenv.core import InputError
from jaxenv.core.errors import import_extra
from jaxenv.io import datafile, images
from jaxenv.io.files import atomic


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(InputError, match="No space"), atomic(path) as temporary:
        temporary.write_text("half")
        raise OSError(28, "No space left on device")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_bad_dataset_files_are_named(tmp_path, monkeypatch):
    path = tmp_path / "data.safetensors"
    toys.coding_dataset().save(path)
    with pytest.raises(InputError, match="holds coding data, not coloring"):
        coloring.load(path)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"data\.safetensors: cut off"):
        coding.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(datafile, "FORMAT_VERSION", 99)
        toys.coding_dataset().save(path)
    with pytest.raises(InputError, match="version 99 is newer"):
        coding.load(path)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGB", "JPG"),
        ("RGB", "webp"),
        ("RGB", "bmp"),
        ("L", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("CMYK", "jpeg"),
        ("CMYK", "TIFF"),
        ("I;16", "png"),
        ("I;16", "tif"),
    ],
)
def test_pictures_read_alike_however_they_are_saved(tmp_path, mode, suffix):
    gray = np.linspace(0, 255, 40 * 30).reshape(40, 30).astype(np.uint8)
    deep = Image.fromarray(gray.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(gray).convert(mode)).save(tmp_path / f"a.{suffix}")
    (path,) = images.find_images([tmp_path]).values()
    assert np.abs(images.read_rgb(path) - gray[..., None].astype(int)).max() <= 6


def test_exif_rotation_is_applied(tmp_path):
    exif, picture = Image.Exif(), toys.photo(20, 30)
    exif[274] = 6
    Image.fromarray(picture).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(images.read_rgb(tmp_path / "a.png"), np.rot90(picture, -1))


def test_a_missing_extra_names_its_install_line():
    with pytest.raises(InputError, match=r"pip install '\.\[build\]'"):
        import_extra("no_such_module", "build")


def test_importing_an_environment_loads_no_extra_and_touches_no_device():
    script = """
import sys, jaxenv.coding, jaxenv.coloring, jaxenv.sequences
from jax._src import xla_bridge
heavy = {"av", "scipy", "skimage", "h5py", "gymnasium", "matplotlib", "huggingface_hub", "agents"}
print(sorted(heavy & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] False\n"
