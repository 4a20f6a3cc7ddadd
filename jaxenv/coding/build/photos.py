"""Finding a user's photos, and the masks that go with them."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coding.dataset import as_bytes
from jaxenv.core.errors import InputError, remark
from jaxenv.io import images
from jaxenv.io.files import PathLike, find_files, load_npy


def find_photos(places: Sequence[PathLike]) -> dict[str, Path]:
    """Photos by name, from files and folders. A picture over the pixel limit fails here, early."""
    photos = images.find_images(places)
    for path in photos.values():
        with contextlib.suppress(images.UnreadableImageError), images.open_image(path):
            pass
    return photos


def find_masks(folder: PathLike, names: Sequence[str]) -> dict[str, Path]:
    """Each photo's mask: `a/x.jpg` pairs with `a/x.png`, `a/x_mask.png` or `a/x.npy`."""
    stems = collections.defaultdict(list)
    for path in find_files(folder, (*images.SUFFIXES, ".npy"), remark):
        stems[path.relative_to(folder).with_suffix("").as_posix()].append(path)
    masks = {}
    for name in names:
        stem = Path(name).with_suffix("").as_posix()
        found = stems[name] or stems[f"{stem}_mask"] or stems[stem]
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1]} both claim to be the mask of {name}")
        if not found:
            raise InputError(f"{name} has no mask in {folder}; expected {stem}.png or the like")
        masks[name] = found[0]
    return masks


def read_mask(path: Path, shape: tuple[int, int]) -> np.ndarray:
    """An importance mask of any size as uint8 `shape`. A mask of 0 and 1 spans 0 to 255."""
    is_array = path.suffix.lower() == ".npy"
    mask = load_npy(path) if is_array else images.read_gray(path)
    return as_mask(str(path), mask, shape)


def as_mask(name: str, values: ArrayLike, shape: tuple[int, int]) -> np.ndarray:
    """`read_mask` for an array."""
    mask = as_bytes(name, values)
    mask = np.squeeze(mask) if mask.ndim > 2 else mask
    if mask.ndim != 2 or not mask.size:
        raise InputError(f"{name}: a mask must have shape (height, width), not {mask.shape}")
    mask = np.ascontiguousarray(mask * 255 if mask.max() == 1 else mask)
    return images.resize(mask, shape, "bilinear")
