"""Images and instance labels on the host: checked once, stored as one file."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coloring.intensity import Intensity, as_bytes
from jaxenv.coloring.labels import Numbered, Splitting, as_instances, numbered
from jaxenv.coloring.stacks import Channels, Stack, checked_channels, image_stack, labeled_stacks
from jaxenv.core.errors import InputError, Remarks, check_positive, naming
from jaxenv.core.memory import aligned_empty, check_memory
from jaxenv.core.sources import Origin, hashes_of, with_origin
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.axes import Note
from jaxenv.io.datafile import RAGGED, Header, Indices
from jaxenv.io.files import PathLike
from jaxenv.io.raster import Raster, from_array
from jaxenv.io.splits import split_indices

KIND = "coloring"
_ANISOTROPY_TOLERANCE = 1.25
Held = TypeVar("Held", np.ndarray, np.ndarray | None)


class Example(NamedTuple):
    """One image: its file, uint8 (*space, channels), and what `numbered` makes of its labels."""

    source: str
    image: np.ndarray
    labels: Numbered | None
    anisotropy: float = 0


class _Padded(Generic[Held]):
    """A field that may be given a list of arrays, which is padded only if the field is read."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __set__(self, dataset: Dataset, arrays: Held | list[np.ndarray]) -> None:
        vars(dataset)[self._name] = arrays

    def __get__(self, dataset: Dataset | None, _: type) -> Held:
        if dataset is None:  # which tells `dataclass` that the field has no default
            raise AttributeError(self._name)
        if isinstance(arrays := vars(dataset)[self._name], list):
            self.__set__(dataset, arrays := _stacked(arrays))
            arrays.flags.writeable = False
        return arrays


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """2D images or volumes, which may differ in size. Make one with `from_arrays` or `load`.

    Each is kept at its own size, which `example` gives. Reading `images` or `labels` pads them all
    to the largest.

    Attributes:
        images: uint8 (count, *space, channels).
        shapes: int32 (count, 2 or 3), each image's own size.
        labels: integers (count, *space), numbered from 1 in each image; None for inference.
        ids: uint64 (count, most instances + 1), the id that each number had in your labels.
        names: one for each image.
        provenance: how the dataset was made.
        sources: the file that each image came from; `split` keeps each on one side.
    """

    images: _Padded[np.ndarray] = _Padded()
    shapes: np.ndarray  # type: ignore[misc]
    labels: _Padded[np.ndarray | None] = _Padded()
    ids: np.ndarray | None  # type: ignore[misc]
    names: tuple[str, ...]  # type: ignore[misc]
    provenance: Json = field(default_factory=dict)
    sources: tuple[str, ...] = ()
    origin: Origin | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        if len(self.sources) != len(self.names):
            object.__setattr__(self, "sources", self.names)
        images, labels = self._held("images"), self._held("labels")
        sides = np.array([image.shape[:-1] for image in images])
        fits = len(images) == len(self) > 0 and images[0].dtype == np.uint8
        if not fits or self.shapes.shape != sides.shape or (self.shapes > sides).any():
            raise InputError("images, shapes and names disagree")
        if labels is not None and (
            self.ids is None
            or not np.array_equal([each.shape for each in labels], sides)
            or max(each.max() for each in labels) >= self.ids.shape[1]
        ):
            raise InputError("labels, ids and images disagree")
        for held in (images, labels, self.shapes, self.ids):
            for array in [held] if isinstance(held, np.ndarray) else held or ():
                array.flags.writeable = False  # Params may share this memory

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        size = "up to " * self.is_mixed + "x".join(map(str, self.shapes.max(0)))
        color = {1: "gray", 3: "RGB"}.get(self.channels, f"{self.channels}-channel")
        held = "no labels" if self.ids is None else f"up to {self.ids.shape[1] - 1} instances each"
        return f"coloring.Dataset({len(self)} {color} images, {size}, {held})"

    @property
    def channels(self) -> int:
        """How many each image has."""
        return self._held("images")[0].shape[-1]

    @property
    def is_mixed(self) -> bool:
        """Whether the images differ in size."""
        return bool((self.shapes != self.shapes[0]).any())

    @classmethod
    def from_arrays(
        cls,
        images: Sequence[ArrayLike] | np.ndarray,
        labels: Sequence[ArrayLike] | np.ndarray | None = None,
        *,
        names: Sequence[str] | None = None,
        axes: str | None = None,
        channels: Channels = None,
        intensity: Intensity = "percentile",
        splitting: Splitting = "auto",
        anisotropy: float | None = None,
    ) -> Dataset:
        """Make a dataset from a list or a stack of images, which may differ in size.

        Args:
            images: each (height, width) or (depth, height, width), with or without channels.
                Without labels or `axes`, only a last axis of up to 4 is taken as channels.
            labels: whole numbers in each image's spatial shape; 0 is background. None for
                inference.
            names: one for each image, used in errors; by default its position.
            axes: each image's axes, such as "CYX" or "TYX".
            channels: which to keep, counted from 0; by default all.
            intensity: as for `read_folder`; "range" keeps values in 0..255 or 0..1.
            splitting: as `labels` of `read_folder`.
            anisotropy: for volumes, a voxel's depth over its width.
        """
        if not len(images):
            raise InputError("a dataset needs at least one image")
        names = tuple(map(str, names or (f"image {i}" for i in range(len(images)))))
        for what, given in (("labels", labels), ("names", names)):
            if given is not None and len(given) != len(images):
                raise InputError(f"there are {len(images)} images, but {len(given)} {what}")
        with Remarks() as remarks:
            examples = []
            for i, name in enumerate(names):
                with naming(name):
                    stack, ids = _as_stack(images[i], None if labels is None else labels[i], axes)
                    stack = stack.with_channels(channels, note := remarks.about(name))
                    examples += examples_of(name, stack, ids, intensity, splitting, note)
            chosen = None if channels is None else [*checked_channels(channels)]
            recipe = {"made_by": "arrays", "intensity": intensity, "channels": chosen}
            return cls.from_examples(examples, remarks, recipe, anisotropy)

    @classmethod
    def from_examples(
        cls,
        examples: list[Example],
        remarks: Remarks,
        recipe: Json,
        anisotropy: float | None,
    ) -> Dataset:
        """The last step of `from_arrays` and `read_folder`; use those."""
        first, widest = examples[0], max(examples, key=lambda each: each.image.shape[-1])
        channels = widest.image.shape[-1]
        for source, image, *_ in examples:
            if image.ndim != first.image.ndim:
                raise InputError(
                    f"{source} and {first.source}: one is a volume and the other is not; if both "
                    "are the same kind, name their axes with --axes"
                )
            if image.shape[-1] != channels and (image.shape[-1], channels) != (1, 3):
                raise InputError(
                    f"{widest.source} has {channels} channels, but {source} {image.shape[-1]}; "
                    "choose among them with --channels"
                )
            if image.shape[-1] != channels:
                remarks.about(source)(
                    "it is gray among images of three channels, so it is repeated"
                )
        labeled = [each.labels for each in examples if each.labels is not None]
        sources = tuple(each.source for each in examples)
        images = [np.broadcast_to(e.image, (*e.image.shape[:-1], channels)) for e in examples]
        return cls(
            _held(images),
            np.array([each.image.shape[:-1] for each in examples], np.int32),
            _held([numbers for numbers, _ in labeled]) if labeled else None,
            _stacked([ids for _, ids in labeled]) if labeled else None,
            _frame_names(sources),
            recipe | _anisotropy(examples, anisotropy, remarks),
            sources,
        )

    def example(self, index: int) -> tuple[np.ndarray, np.ndarray | None]:
        """One image and its labels, without padding."""
        images, labels = self._held("images"), self._held("labels")
        window = tuple(map(slice, self.shapes[index]))
        return images[index][window], None if labels is None else labels[index][window]

    def subset(self, indices: Indices) -> Dataset:
        """The images at a list of positions, a slice or a boolean mask."""
        rows = datafile.row_indices(indices, len(self))
        arrays = {
            name: [held[row] for row in rows] if isinstance(held, list) else held[rows]
            for name in ("images", "shapes", "labels", "ids")
            if (held := self._held(name)) is not None
        }
        names, sources = ([each[row] for row in rows] for each in (self.names, self.sources))
        chosen = _assemble(arrays, names, sources, self.provenance)
        return with_origin(chosen, self.origin and self.origin.subset(rows))

    def split(self, test_fraction: float = 0.25, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Training and test sets that share no file, or with one file no frame."""
        train, test = split_indices(groups_of(self.names, self.sources), test_fraction, seed)
        return self.subset(train), self.subset(test)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing one is replaced only when the new is whole."""
        arrays = self._arrays()
        texts = {"names": self.names, "sources": self.sources}
        datafile.write(path, KIND, arrays, texts, self.hashes(), provenance=dict(self.provenance))

    def hashes(self) -> np.ndarray:
        """uint64 (count,): a hash of each image, by which it is known under any name."""
        return hashes_of(self.example(i)[0] for i in range(len(self)))

    def fingerprint(self) -> str:
        """A hash of the arrays, which is also that of their file."""
        return datafile.fingerprint(self._arrays())

    def _held(self, name: str) -> PyTree:
        """A field as it is held: one array, a list of arrays that are not padded yet, or None."""
        return vars(self)[name]

    def _arrays(self) -> dict[str, list[np.ndarray]]:
        arrays = {"shapes": [self.shapes]} | ({} if self.ids is None else {"ids": [self.ids]})
        for k, name in enumerate(("images", "labels")):
            if self._held(name) is not None and self.is_mixed:
                each: PyTree = [self.example(i)[k] for i in range(len(self))]
                dtype = np.result_type(*{array.dtype for array in each})
                arrays[RAGGED + name] = [array.astype(dtype, copy=False).ravel() for array in each]
            elif self._held(name) is not None:
                arrays[name] = [getattr(self, name)]
        return arrays


def load(path: PathLike, indices: Indices = None) -> Dataset:
    """Read a dataset file, or only the images at `indices`."""
    header = datafile.read_header(path, KIND)
    rows = datafile.row_indices(indices, header.rows)
    return with_origin(read_rows(header, rows), header.origin(rows))


def read_rows(header: Header, rows: np.ndarray) -> Dataset:
    """The images at some positions of a file."""
    arrays: PyTree = header.read(rows)
    names = header.texts("names", rows)
    sources = sources_in(header, rows)
    with naming(header.path):
        if "shapes" not in arrays or not {"images", f"{RAGGED}images"} & arrays.keys():
            raise InputError("it holds no images")
        for name, last in (("images", (-1,)), ("labels", ())):
            if (flat := arrays.get(RAGGED + name)) is not None:
                sizes = arrays["shapes"].prod(1)
                parts = np.split(flat.reshape(sizes.sum(), -1), sizes.cumsum()[:-1])
                pairs = zip(parts, arrays["shapes"], strict=True)
                arrays[name] = [part.reshape(*shape, *last) for part, shape in pairs]
        return _assemble(arrays, names, sources, header.details["provenance"])


def sources_in(header: Header, rows: np.ndarray) -> Sequence[str]:
    """What some of a file's images came from. In version 1 each is its own source."""
    return header.texts("sources" if header.version > 1 else "names", rows)


def groups_of(names: Sequence[str], sources: Sequence[str]) -> Sequence[str]:
    """What a split keeps together: the frames of a file, unless there is only one file."""
    return sources if len(set(sources)) > 1 else names


def examples_of(
    name: str, stack: Stack, ids: np.ndarray | None, intensity: str, how: Splitting, note: Note
) -> list[Example]:
    """Each frame of a stack, with its labels (frames, *space)."""
    deep = stack.calibration.anisotropy * (stack.dims == 3)
    labels = [] if ids is None else as_instances(list(map(numbered, ids)), how, note)
    pairs = itertools.zip_longest(stack.frames, labels)
    return [Example(name, as_bytes(frame, intensity), each, deep) for frame, each in pairs]


def _anisotropy(examples: list[Example], given: float | None, remarks: Remarks) -> Json:
    """What the provenance says of it: the given one, or else the median of the files'."""
    if given is not None:
        check_positive(anisotropy=given)
        if examples[0].image.ndim < 4:
            raise InputError("anisotropy is for volumes, but these images are 2D")
        return {"anisotropy": float(given)}
    known = [each for each in examples if each.anisotropy]
    if not known:
        return {}
    usual = round(float(np.median([each.anisotropy for each in known])), 2)
    for each in known:
        if max(each.anisotropy / usual, usual / each.anisotropy) > _ANISOTROPY_TOLERANCE:
            remarks.about(each.source)(
                f"its voxels are not {usual} times as deep as wide, as the others' are, but it is "
                "taken so"
            )
    return {"anisotropy": usual}


def _held(arrays: list[np.ndarray]) -> np.ndarray | list[np.ndarray]:
    """Copies, as one array if they have one shape."""
    is_mixed = len({array.shape for array in arrays}) > 1
    return [array.copy() for array in arrays] if is_mixed else _stacked(arrays)


def _stacked(arrays: list[np.ndarray]) -> np.ndarray:
    shape = (len(arrays), *np.max([array.shape for array in arrays], axis=0).tolist())
    dtype = max((array.dtype for array in arrays), key=lambda dtype: dtype.itemsize)
    check_memory("padding every image to the largest", math.prod(shape) * dtype.itemsize)
    stack = aligned_empty(shape, dtype)
    stack.fill(0)
    for position, array in enumerate(arrays):
        stack[position][tuple(map(slice, array.shape))] = array
    return stack


def _as_stack(
    image: ArrayLike, labels: ArrayLike | None, axes: str | None
) -> tuple[Stack, np.ndarray | None]:
    """An array's axes are the caller's own, so nothing is said of them."""
    raster = from_array(np.asarray(image))
    if labels is None:
        return image_stack(raster, axes, lambda _: None), None
    ids = np.asarray(labels)
    if ids.ndim not in (2, 3, 4 if axes else 3) or not ids.size or ids.dtype.kind not in "biuf":
        raise InputError(
            f"labels must be numbers in 2 or 3 dimensions, not {ids.dtype} {ids.shape}"
        )
    stack, labeled = labeled_stacks(raster, Raster(ids, "?" * ids.ndim), axes, lambda _: None)
    if labeled.pixels.shape[-1] > 1:
        raise InputError(f"the image has shape {raster.values.shape}, but its labels {ids.shape}")
    return stack, labeled.frames[..., 0]


def _frame_names(sources: Sequence[str]) -> tuple[str, ...]:
    """`x.tif[0]`, `x.tif[1]` and so on, where a file has several frames."""
    counts, seen = (
        collections.Counter(sources),
        collections.defaultdict[str, Iterator[int]](itertools.count),
    )
    return tuple(name + f"[{next(seen[name])}]" * (counts[name] > 1) for name in sources)


def _assemble(
    arrays: Json, names: Sequence[str], sources: Sequence[str], provenance: Json
) -> Dataset:
    held = arrays["images"], arrays["shapes"], arrays.get("labels"), arrays.get("ids")
    return Dataset(*held, tuple(names), provenance, tuple(sources))
