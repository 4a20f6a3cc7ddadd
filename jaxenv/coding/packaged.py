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

FOLDER = Path(__file__).with_name("data")
SPLITS = ("train", "test")


def sample_dataset(split: str | None = None) -> Dataset:
    """Crops of 11 photos in the paper's setting: all, or the "train" or "test" side of a split."""
    if split is None:
        return _unpack_sample()
    check_choice("split", split, SPLITS)
    return _unpack_sample().split()[split == "test"]


@functools.cache
def cid22_dataset(split: str = "train") -> Dataset:
    """ResNet-18's cues and tables, without pixels, for four views each of 209 or 41 photos.

    The photos are the Cloudinary Image Dataset '22, by Sneyers, Ben Baruch and Vaxman. The tables
    have its license, CC BY-SA 4.0.
    """
    check_choice("split", split, SPLITS)
    return calibrated_tables(load(FOLDER / f"cid22-{split}.safetensors"), np.float32)


def calibrated_tables(dataset: Dataset, dtype: DTypeLike) -> Dataset:
    """A dataset's cues, bits and calibrated distortion alone. They are packaged as float16."""
    return dataclasses.replace(
        dataset.without_pixels(),
        bpp=dataset.bpp.astype(dtype),
        distortions={"calibrated": dataset.distortions["calibrated"].astype(dtype)},
        cues=np.asarray(dataset.cues, dtype),
    )


@functools.cache
def _unpack_sample() -> Dataset:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sample.safetensors"
        path.write_bytes(lzma.decompress((FOLDER / "sample.safetensors.xz").read_bytes()))
        return load(path)
