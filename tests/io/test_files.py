import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

from jaxenv import coding, coloring
from jaxenv.coding.build import merge_datasets, merge_files
from jaxenv.core import InputError
from jaxenv.core.errors import import_extra
from jaxenv.io import datafile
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


def test_a_missing_extra_names_its_install_line():
    with pytest.raises(InputError, match=r"pip install '\.\[build\]'"):
        import_extra("no_such_module", "build")


def test_importing_an_environment_loads_no_extra_and_touches_no_device():
    script = """
import sys, jaxenv
assert "jax" not in sys.modules
jaxenv.coding.step, jaxenv.coloring.step, jaxenv.sequences.load
from jax._src import xla_bridge
heavy = {"av", "scipy", "skimage", "h5py", "gymnasium", "matplotlib", "huggingface_hub", "agents"}
heavy |= {"PIL", "tifffile"}
print(sorted(heavy & set(sys.modules)), xla_bridge.backends_are_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[] False\n"


def test_the_safetensors_library_reads_our_files(tmp_path):
    dataset = coloring.touching_cells(3, (9, 7), 2)
    dataset.save(tmp_path / "data")
    stored = load_file(tmp_path / "data")
    toys.same_trees([stored["images"], stored["ids"]], [dataset.images, dataset.ids])


@settings(max_examples=25)
@given(st.lists(st.text(st.characters(exclude_characters="\0")), min_size=3, max_size=3))
def test_any_names_come_back(tmp_path, names):
    coding.Dataset.from_arrays(**toys.coding_arrays(3, (1, 1)), names=names).save(tmp_path / "data")
    assert coding.load(tmp_path / "data", [2, 0, 1]).names == (names[2], *names[:2])


def test_a_million_long_names_fit(tmp_path):
    """Only the names are real here. In the header, they would be over its limit of 100 MB."""
    names = [f"{'folder/' * 8}{i:07}.jpg" for i in range(10**6)]
    arrays = {"numbers": [np.arange(10**6, dtype=np.int32)]}
    datafile.write(
        tmp_path / "data", "coding", arrays, {"names": names, "sources": names}, provenance={}
    )
    header = datafile.read_header(tmp_path / "data")
    assert header.texts("sources", np.array([999_999, 3])) == (names[-1], names[3])
    with safe_open(tmp_path / "data", "numpy") as file:
        assert file.get_slice("numbers")[999_999:].tolist() == [999_999]


def test_merging_holds_few_pictures_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(datafile, "_BLOCK_BYTES", 2**18)
    parts = [tmp_path / str(seed) for seed in range(2)]
    for seed, path in enumerate(parts):
        toys.coding_dataset(100, seed=seed).save(path)
    tracemalloc.start()
    try:
        merge_files(parts, tmp_path / "all")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < parts[0].stat().st_size / 3
    whole, stored = merge_datasets(parts), coding.load(tmp_path / "all")
    assert (
        stored.fingerprint()
        == whole.fingerprint()
        == datafile.read_header(tmp_path / "all").fingerprint
    )
    assert stored.names == whole.names and len(whole) == 200
    toys.coding_dataset(2, (3, 2)).save(parts[1])
    with pytest.raises(InputError, match="differ in their grid"):
        merge_files(parts, tmp_path / "other")
