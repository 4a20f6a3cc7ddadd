"""The datasets that come with jaxenv. `data/CREDITS.md` says whose pictures they are."""

from __future__ import annotations

import dataclasses
import functools
import lzma
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from jaxenv.coding.dataset import Dataset, load
from jaxenv.core.errors import check_choice
from jaxenv.core.sources import Origin, with_origin

FOLDER = Path(__file__).with_name("data")
SPLITS = ("train", "test")


def sample_dataset(split: str | None = None) -> Dataset:
    """Crops of 11 photos in the paper's setting: all, or the "train" or "test" side of a split.

    The "validation" split holds crops of three more photos.
    """
    if split is not None:
        check_choice("split", split, ("validation", *SPLITS))
    whole = named("sample-validation" if split == "validation" else "sample")
    return whole.split()[split == "test"] if split in SPLITS else whole


def cid22_dataset(split: str = "train") -> Dataset:
    """ResNet-18's cues and tables, without pixels, for four views each of 209 or 41 photos.

    The photos are the Cloudinary Image Dataset '22, by Sneyers, Ben Baruch and Vaxman. The tables
    have its license, CC BY-SA 4.0.
    """
    check_choice("split", split, SPLITS)
    return tables(split)


def tables(split: str) -> Dataset:
    """Those of the standard tasks: CID22's, and for validation those of 164 photos from Flickr."""
    return named(f"{'flickr' if split == 'validation' else 'cid22'}-{split}")


def calibrated_tables(dataset: Dataset, dtype: DTypeLike) -> Dataset:
    """A dataset's cues, bits and calibrated distortion alone. They are packaged as float16."""
    return dataclasses.replace(
        dataset.without_pixels(),
        bpp=dataset.bpp.astype(dtype),
        distortions={"calibrated": dataset.distortions["calibrated"].astype(dtype)},
        cues=np.asarray(dataset.cues, dtype),
    )


def named(name: str) -> Dataset:
    """A copy of one of them, so that no edit in place changes a standard task."""
    return _read(name).subset(None)


@functools.cache
def _read(name: str) -> Dataset:
    check_choice("built-in dataset", name, (path.name.split(".")[0] for path in FOLDER.iterdir()))
    if (path := FOLDER / f"{name}.safetensors").exists():
        dataset = calibrated_tables(load(path), np.float32)
    else:
        with tempfile.TemporaryDirectory() as folder:
            packed = (FOLDER / f"{path.name}.xz").read_bytes()
            (path := Path(folder) / path.name).write_bytes(lzma.decompress(packed))
            dataset = load(path)
    return with_origin(dataset, Origin(f"jaxenv:{name}", "", np.arange(len(dataset))))
