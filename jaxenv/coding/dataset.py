"""The coding tensors on the host: checked once, stored as one file."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coding.grid import (
    CTU,
    PAPER_QPS,
    check_block,
    checked_qps,
    grid_of,
    grid_text,
    to_tiles,
)
from jaxenv.core.errors import InputError, check_fields, naming
from jaxenv.core.memory import aligned_empty
from jaxenv.core.sources import Origin, hashes_of, with_origin
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile
from jaxenv.io.datafile import Header, Indices
from jaxenv.io.files import PathLike
from jaxenv.io.splits import split_indices

KIND = "coding"
_CAM_DROP = 75
_TABLE_PREFIX = "distortion/"


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """Pictures with their rate and distortion tables. Make one with `from_arrays` or `load`.

    Attributes:
        pixels: uint8 (pictures, blocks, side, side, 2); luma and mask, blocks in raster order.
            The side is 64, 32 or 16. The last axis is empty after `without_pixels`.
        bpp: float32 (pictures, QPs, blocks); bits per pixel.
        distortions: tables shaped like `bpp`, by name; they may be negative. The first is the
            default.
        grid: rows and columns of blocks.
        names: one for each picture.
        sources: the photo that each picture came from; `split` keeps each on one side.
        sensitivity: float32 (pictures, blocks), or None; task distortion for each bit at QP 43.
        provenance: how the dataset was made.
        qps: the rising QPs that the tables hold; by default 22 to 51.
        cues: float32 (pictures, blocks, cues), or None; what `cues_only` shows of each block.
    """

    pixels: np.ndarray
    bpp: np.ndarray
    distortions: Mapping[str, np.ndarray]
    grid: tuple[int, int]
    names: tuple[str, ...]
    sources: tuple[str, ...]
    sensitivity: np.ndarray | None = None
    provenance: Json = field(default_factory=dict)
    qps: tuple[int, ...] = PAPER_QPS
    cues: np.ndarray | None = None
    origin: Origin | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "qps", checked_qps(self.qps))
        count, blocks = len(self.names), self.grid[0] * self.grid[1]
        side = self.block if self.pixels.ndim == 5 else CTU
        check_block(side)
        shape = (count, blocks, side, side, 2 * (self.has_pixels or self.cues is None))
        if self.pixels.shape != shape or self.pixels.dtype != np.uint8:
            raise InputError(
                f"pixels must be uint8 {shape}, not {self.pixels.dtype} {self.pixels.shape}"
            )
        if len(self.sources) != count:
            raise InputError(f"{len(self.sources)} sources were given for {count} pictures")
        if not self.distortions:
            raise InputError("a dataset needs a distortion table")
        self._check_table("bpp", self.bpp, (count, len(self.qps), blocks))
        for name, table in self.distortions.items():
            self._check_table(f"distortion {name!r}", table, self.bpp.shape, signed=True)
        if self.sensitivity is not None:
            self._check_table("sensitivity", self.sensitivity, (count, blocks))
        if self.cues is not None:
            self._check_table(
                "cues", self.cues, (count, blocks, max(self.num_cues, 1)), signed=True
            )
        self.pixels.flags.writeable = False  # Params may share this memory

    def _check_table(
        self, name: str, table: np.ndarray, shape: tuple[int, ...], signed: bool = False
    ) -> None:
        if table.shape != shape:
            raise InputError(f"{name} must have shape {shape}, not {table.shape}")
        lowest = np.finfo(np.float32).min if signed else 0
        if table.size and not lowest <= table.min() <= table.max() < np.inf:
            bad = np.argwhere(~(np.isfinite(table) & (table >= lowest)))
            raise InputError(
                f"{name} must be finite{' and not negative' * (not signed)}, but holds "
                f"{table[tuple(bad[0])]} for picture {self.names[bad[0][0]]}"
            )

    @property
    def block(self) -> int:
        """The side of a block, in pixels."""
        return self.pixels.shape[2]

    @property
    def has_pixels(self) -> bool:
        """Whether it holds the pictures themselves, and not only their cues and tables."""
        return self.pixels.shape[-1:] != (0,)

    @property
    def num_cues(self) -> int:
        """How many cues each block has; 0 without any."""
        return 0 if self.cues is None else self.cues.shape[-1]

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        size = f"{self.pixels.nbytes / 1e6:,.0f} MB" if self.has_pixels else "no pixels"
        return (
            f"coding.Dataset({len(self)} pictures, {grid_text(self.grid, self.block)}, "
            f"distortions {', '.join(self.distortions)}, {size})"
        )

    @classmethod
    def from_arrays(
        cls,
        luma: ArrayLike,
        masks: ArrayLike,
        bpp: ArrayLike,
        distortion: ArrayLike | Mapping[str, ArrayLike] | None = None,
        *,
        names: Sequence[str] | None = None,
        sources: Sequence[str] | None = None,
        block: int = CTU,
        qps: Sequence[int] = PAPER_QPS,
        cues: ArrayLike | None = None,
    ) -> Dataset:
        """Make a dataset from your own measurements.

        Args:
            luma: (pictures, height, width), sides in whole blocks; integers in 0..255 or floats
                in 0..1.
            masks: shaped like `luma`; or (pictures, QPs, height, width), one for each QP, which
                gives the paper's distortion, named "cam".
            bpp: (pictures, QPs, blocks), bits per pixel of each block.
            distortion: a table shaped like `bpp`, named "custom"; or a dict of such tables.
            names: one for each picture; by default its position.
            sources: pictures with the same source stay together in `split`.
            block: the side of a block: 64, 32 or 16.
            qps: the rising QPs of the tables, from 0 to 51.
            cues: (pictures, blocks, cues), numbers of about unit size for `cues_only` to show.
        """
        check_block(block)
        luma, masks, qps = as_bytes("luma", luma), as_bytes("masks", masks), checked_qps(qps)
        if luma.ndim != 3 or not luma.size or luma.shape[1] % block or luma.shape[2] % block:
            raise InputError(
                f"luma must have shape (pictures, height, width), with sides that are multiples "
                f"of {block}, not {luma.shape}"
            )
        per_qp = (len(luma), len(qps), *luma.shape[1:])
        if masks.shape not in (luma.shape, per_qp):
            raise InputError(f"masks must have shape {luma.shape} or {per_qp}, not {masks.shape}")
        if not isinstance(distortion, Mapping):
            distortion = {} if distortion is None else {"custom": distortion}
        tables = {name: _as_floats(f"distortion {name!r}", t) for name, t in distortion.items()}
        if masks.shape == per_qp:
            tables.setdefault("cam", np.stack([cam_distortion(stack, block) for stack in masks]))
            masks = masks[:, 0]
        if not tables:
            raise InputError(f"give a distortion table, or a mask for each of the {len(qps)} QPs")
        names = tuple(map(str, range(len(luma)) if names is None else names))
        if len(names) != len(luma):
            raise InputError(f"{len(names)} names were given for {len(luma)} pictures")
        grid = grid_of(luma.shape[1], luma.shape[2], block)
        pixels = empty_pixels(len(luma), grid, block)
        for index in range(len(luma)):
            pixels[index] = pixel_tiles(luma[index], masks[index], block)
        sources = names if sources is None else tuple(map(str, sources))
        bpp, cues = _as_floats("bpp", bpp), None if cues is None else _as_floats("cues", cues)
        return cls(
            pixels, bpp, tables, grid, names, sources, None, {"made_by": "arrays"}, qps, cues
        )

    @functools.cached_property
    def mask_means(self) -> np.ndarray:
        """float32 (pictures, blocks): each block's mean mask, from 0 to 1."""
        sums = self.pixels[..., 1].sum((2, 3), dtype=np.uint32)
        return (sums / (255 * self.block**2)).astype(np.float32)

    def subset(self, indices: Indices) -> Dataset:
        """A copy of the pictures at a list of positions, a slice or a boolean mask."""
        rows = datafile.row_indices(indices, len(self))
        pixels = _room_for(len(rows), self)
        np.take(self.pixels, rows, axis=0, out=pixels, mode="clip")
        chosen = Dataset(
            pixels,
            self.bpp[rows],
            {name: table[rows] for name, table in self.distortions.items()},
            self.grid,
            tuple(self.names[row] for row in rows),
            tuple(self.sources[row] for row in rows),
            None if self.sensitivity is None else self.sensitivity[rows],
            self.provenance,
            self.qps,
            None if self.cues is None else self.cues[rows],
        )
        return with_origin(chosen, self.origin and self.origin.subset(rows))

    def without_pixels(self) -> Dataset:
        """Only the cues and the tables, which is all that `cues_only` trains on."""
        if self.cues is None:
            raise InputError("only a dataset with cues can do without its pixels")
        return dataclasses.replace(self, pixels=self.pixels[..., :0].copy(), sensitivity=None)

    def split(self, test_fraction: float = 0.25, seed: int = 0) -> tuple[Dataset, Dataset]:
        """Training and test sets that share no source photo."""
        train, test = split_indices(self.sources, test_fraction, seed)
        return self.subset(train), self.subset(test)

    def save(self, path: PathLike) -> None:
        """Write one safetensors file. An existing one is replaced only when the new is whole."""
        datafile.write(
            path,
            KIND,
            self._arrays(),
            {"names": self.names, "sources": self.sources},
            self.hashes(),
            grid=self.grid,
            qps=self.qps,
            distortions=list(self.distortions),
            provenance=dict(self.provenance),
        )

    def hashes(self) -> np.ndarray:
        """uint64 (pictures,): a hash of each one's luma, by which it is known under any name.

        Without pixels it is a hash of the cues.
        """
        return hashes_of(self.pixels[..., 0] if self.has_pixels else np.asarray(self.cues))

    def fingerprint(self) -> str:
        """A hash of the arrays, which is also that of their file."""
        return datafile.fingerprint(self._arrays())

    def _arrays(self) -> dict[str, list[np.ndarray]]:
        arrays = {"pixels": self.pixels, "bpp": self.bpp, "sensitivity": self.sensitivity}
        arrays["cues"] = self.cues
        arrays |= {_TABLE_PREFIX + name: table for name, table in self.distortions.items()}
        return {name: [array] for name, array in arrays.items() if array is not None}


def load(path: PathLike, indices: Indices = None) -> Dataset:
    """Read a dataset file, or only the pictures at `indices`."""
    header = datafile.read_header(path, KIND)
    rows = datafile.row_indices(indices, header.rows)
    return with_origin(read_rows(header, rows), header.origin(rows))


def read_rows(header: Header, rows: np.ndarray) -> Dataset:
    """The pictures at some positions of a file."""
    arrays, details = header.read(rows), header.details
    names, sources = header.texts("names", rows), header.texts("sources", rows)
    with naming(header.path):
        check_fields(details, grid=list, distortions=list)
        for name in ("pixels", "bpp", *(f"{_TABLE_PREFIX}{k}" for k in details["distortions"])):
            if name not in arrays:
                raise InputError(f"it has no array named {name}")
        return Dataset(
            arrays["pixels"],
            arrays["bpp"],
            {name: arrays[_TABLE_PREFIX + name] for name in details["distortions"]},
            tuple(details["grid"]),
            names,
            sources,
            arrays.get("sensitivity"),
            details["provenance"],
            details.get("qps", PAPER_QPS),
            arrays.get("cues"),
        )


def concatenate(count: int, parts: Iterable[Dataset], provenance: Json) -> Dataset:
    """Join an iterable of datasets of at most `count` pictures in all, one in memory at a time."""
    columns: list[PyTree] = []
    filled = 0
    for part in parts:
        optional = part.sensitivity is None, part.num_cues, part.has_pixels
        layout = (part.grid, tuple(part.distortions), part.qps, part.block, optional)
        if not columns:
            pixels, first = _room_for(count, part), layout
        if layout != first:
            raise InputError(f"{part.names[0]} differs from the rest in its grid or its tables")
        pixels[filled : filled + len(part)] = part.pixels
        filled += len(part)
        columns.append(
            (part.bpp, part.distortions, part.names, part.sources, part.sensitivity, part.cues)
        )
    bpp, tables, names, sources, sensitivity, cues = zip(*columns, strict=True)
    return Dataset(
        pixels[:filled],
        np.concatenate(bpp),
        {name: np.concatenate([table[name] for table in tables]) for name in first[1]},
        first[0],
        tuple(name for group in names for name in group),
        tuple(source for group in sources for source in group),
        None if sensitivity[0] is None else np.concatenate(sensitivity),
        provenance,
        first[2],
        None if cues[0] is None else np.concatenate(cues),
    )


def empty_pixels(count: int, grid: tuple[int, int], block: int = CTU) -> np.ndarray:
    """Room for the tiles of `count` pictures."""
    return aligned_empty((count, grid[0] * grid[1], block, block, 2), np.uint8)


def _room_for(count: int, like: Dataset) -> np.ndarray:
    return aligned_empty((count, *like.pixels.shape[1:]), np.uint8)


def pixel_tiles(luma: np.ndarray, mask: np.ndarray, block: int = CTU) -> np.ndarray:
    """Two uint8 (height, width) planes as uint8 (blocks, side, side, 2)."""
    return to_tiles(np.stack([luma, mask], axis=-1), block)


def cam_distortion(masks: np.ndarray, block: int = CTU) -> np.ndarray:
    """The paper's distortion, float32 (QPs, blocks), from uint8 (QPs, height, width) masks."""
    reference = masks[0].astype(np.int16)
    shares = [to_tiles(reference - mask > _CAM_DROP, block).mean((1, 2)) for mask in masks]
    return (np.stack(shares) * CTU**2 / 16).astype(np.float32)


def _as_numbers(name: str, values: ArrayLike) -> np.ndarray:
    try:
        values = np.asarray(values)
    except ValueError as error:
        raise InputError(f"{name} must be one array, but its parts differ in shape") from error
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold numbers, not {values.dtype}")
    return values


def _as_floats(name: str, values: ArrayLike) -> np.ndarray:
    return _as_numbers(name, values).astype(np.float32)


def as_bytes(name: str, values: ArrayLike) -> np.ndarray:
    """uint8 from numbers in 0..255, or from booleans or floats in 0..1."""
    values = _as_numbers(name, values)
    if values.dtype == np.uint8 or not values.size:
        return values
    low, high = values.min(), values.max()
    if not (low >= 0 and high <= 255):
        raise InputError(f"{name} must be finite and within 0..255, but spans {low} to {high}")
    scale = 255 if values.dtype.kind in "bf" and high <= 1 else 1
    return np.rint(values * scale).astype(np.uint8)
