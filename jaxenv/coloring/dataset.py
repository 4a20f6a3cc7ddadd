"""Images and instance labels on the host: checked once, stored as one file."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core.errors import InputError, naming
from jaxenv.core.memory import aligned_empty, check_memory
from jaxenv.core.types import Json
from jaxenv.io import datafile
from jaxenv.io.datafile import Header, Indices
from jaxenv.io.files import PathLike
from jaxenv.io.splits import split_indices

KIND = "coloring"
_ARRAYS = ("images", "shapes", "labels", "ids")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """2D images or volumes, padded to one size. Make one with `from_arrays` or `load`.

    Attributes:
        images: uint8 (count, *space, 1 or 3).
        shapes: int32 (count, 2 or 3), each image's own size.
        labels: integers (count, *space), numbered from 1 in each image; None for inference.
        ids: uint64 (count, most instances + 1), the id that each number had in your labels.
        names: one for each image.
        provenance: how the dataset was made.
    """

    images: np.ndarray
    shapes: np.ndarray
    labels: np.ndarray | None
    ids: np.ndarray | None
    names: tuple[str, ...]
    provenance: Json = field(default_factory=dict)

    def __post_init__(self) -> None:
        space = self.images.shape[1:-1]
        fits = self.images.dtype == np.uint8 and self.shapes.shape == (len(self), len(space))
        if not fits or len(self.images) != len(self) or (self.shapes > space).any():
            raise InputError("images, shapes and names disagree")
        if self.labels is not None and (
            self.ids is None
            or self.labels.shape != self.images.shape[:-1]
            or self.labels.max() >= self.ids.shape[1]
        ):
            raise InputError("labels, ids and images disagree")
        for array in (self.images, self.labels):
            if array is not None:
                array.flags.writeable = False  # Params may share this memory

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        space = "x".join(map(str, self.images.shape[1:-1]))
        size = space if (self.shapes == self.shapes[0]).all() else f"up to {space}"
        color = "RGB" if self.images.shape[-1] == 3 else "gray"
        held = "no labels" if self.ids is None else f"up to {self.ids.shape[1] - 1} instances each"
        return f"coloring.Dataset({len(self)} {color} images, {size}, {held})"

    @classmethod
    def from_arrays(
        cls,
        images: Sequence[ArrayLike] | np.ndarray,
        labels: Sequence[ArrayLike] | np.ndarray | None = None,
        *,
        names: Sequence[str] | None = None,
    ) -> Dataset:
        """Make a dataset from a list or a stack of images, which may differ in size.

        Args:
            images: each (height, width) or (depth, height, width), with or without a last axis
                of 1, 3 or 4 channels. 16-bit values, and floats beyond 0..255, are stretched to
                0..255 in each image; floats in 0..1 are multiplied by 255.
            labels: whole numbers in each image's spatial shape; 0 is background. None for
                inference.
            names: one for each image, used in errors; by default its position.
        """
        if not len(images):
            raise InputError("a dataset needs at least one image")
        names = tuple(map(str, names or (f"image {i}" for i in range(len(images)))))
        for what, given in (("labels", labels), ("names", names)):
            if given is not None and len(given) != len(images):
                raise InputError(f"there are {len(images)} images, but {len(given)} {what}")
        pictures, numbered, ids = [], [], []
        for position, name in enumerate(names):
            space = None
            if labels is not None:
                numbers, distinct = _numbered(name, np.asarray(labels[position]))
                numbered.append(numbers)
                ids.append(distinct)
                space = numbers.shape
            pictures.append(as_picture(name, np.asarray(images[position]), space))
            if pictures[-1].ndim != pictures[0].ndim:
                raise InputError(f"{name} and {names[0]}: one is a volume and the other is not")
        channels = max(picture.shape[-1] for picture in pictures)
        return cls(
            _stacked([np.broadcast_to(p, (*p.shape[:-1], channels)) for p in pictures]),
            np.array([picture.shape[:-1] for picture in pictures], np.int32),
            _stacked(numbered) if numbered else None,
            _stacked(ids) if ids else None,
            names,
            {"made_by": "arrays"},
        )

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """One image and its labels, without padding."""
        window: tuple[int | slice, ...] = (index, *map(slice, self.shapes[index]))
        return self.images[window], None if self.labels is None else self.labels[window]

    def subset(self, indices: Indices) -> Dataset:
        """A copy of the images at a list of positions, a slice or a boolean mask."""
        rows = datafile.row_indices(indices, len(self))
        arrays = {name: array[rows] for name, array in self._arrays().items()}
        return _assemble(arrays, [self.names[row] for row in rows], self.provenance)

    def split(self, test_fraction: float = 0.25, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Training and test sets that share no image."""
        train, test = split_indices(self.names, test_fraction, seed)
        return self.subset(train), self.subset(test)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing one is replaced only when the new is whole."""
        arrays = {name: [array] for name, array in self._arrays().items()}
        datafile.write(path, KIND, arrays, {"names": self.names}, provenance=dict(self.provenance))

    def fingerprint(self) -> str:
        """A hash of the arrays, which is also that of their file."""
        return datafile.fingerprint({name: [array] for name, array in self._arrays().items()})

    def _arrays(self) -> dict[str, np.ndarray]:
        return {name: vars(self)[name] for name in _ARRAYS if vars(self)[name] is not None}


def load(path: PathLike, indices: Indices = None) -> Dataset:
    """Read a dataset file, or only the images at `indices`."""
    header = datafile.read_header(path, KIND)
    return read_rows(header, datafile.row_indices(indices, header.rows))


def read_rows(header: Header, rows: np.ndarray) -> Dataset:
    """The images at some positions of a file."""
    arrays, names = header.read(rows), header.texts("names", rows)
    with naming(header.path):
        return _assemble(arrays, names, header.details["provenance"])


def as_picture(name: str, image: np.ndarray, space: tuple[int, ...] | None) -> np.ndarray:
    """uint8 (*space, 1 or 3). Without `space`, a last axis of 1, 3 or 4 holds the channels."""
    has_channels = image.ndim > 2 and image.shape[-1] in (1, 3, 4) and image.shape != space
    picture = image[..., :3] if has_channels else image[..., None]
    if space is not None and picture.shape[:-1] != space:
        raise InputError(f"{name}: the image has shape {image.shape}, but its labels {space}")
    if picture.ndim not in (3, 4) or not picture.size or picture.dtype.kind not in "biuf":
        raise InputError(
            f"{name}: an image must hold numbers in 2 or 3 dimensions, "
            f"not {image.dtype} {image.shape}"
        )
    if picture.dtype == np.uint8:
        return picture
    values = picture.astype(np.float32)
    if not np.isfinite(values).all():
        raise InputError(f"{name}: the image holds NaN or infinite values")
    low, high = values.min(), values.max()
    if picture.dtype.kind in "bf" and low >= 0 and high <= 1:
        low, high = 0, 1
    elif low >= 0 and high <= 255 and picture.dtype not in (np.uint16, np.int16):
        low, high = 0, 255
    elif (bright := np.percentile(values, 99.9)) > low:  # a few hot pixels must not dim the rest
        high = bright
    return np.rint(np.clip((values - low) / (high - low or 1), 0, 1) * 255).astype(np.uint8)


def _numbered(name: str, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Labels numbered from 1 with no gaps, and the id that each number stands for."""
    if labels.ndim not in (2, 3) or not labels.size or labels.dtype.kind not in "biuf":
        raise InputError(
            f"{name}: labels must be numbers in 2 or 3 dimensions, "
            f"not {labels.dtype} {labels.shape}"
        )
    distinct = np.unique(labels)
    if distinct[0] < 0:
        raise InputError(f"{name}: labels must not be negative, but one is {distinct[0]}")
    if labels.dtype.kind == "f":
        whole = np.isfinite(distinct) & (distinct == np.floor(distinct))
        if not whole.all():
            raise InputError(f"{name}: labels must be whole, but one is {distinct[~whole][0]}")
    if distinct[0] != 0:
        distinct = np.insert(distinct, 0, 0)
    numbers = np.searchsorted(distinct, labels)
    small = len(distinct) <= 2**16
    return numbers.astype(np.uint16 if small else np.uint32), distinct.astype(np.uint64)


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    shape = (len(arrays), *np.max([array.shape for array in arrays], axis=0).tolist())
    dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
    check_memory("padding every image to the largest", math.prod(shape) * dtype.itemsize)
    stack = aligned_empty(shape, dtype)
    stack.fill(0)
    for position, array in enumerate(arrays):
        stack[position][tuple(map(slice, array.shape))] = array
    return stack


def _assemble(arrays: dict[str, np.ndarray], names: Sequence[str], provenance: Json) -> Dataset:
    labels, ids = arrays.get("labels"), arrays.get("ids")
    return Dataset(arrays["images"], arrays["shapes"], labels, ids, tuple(names), provenance)
