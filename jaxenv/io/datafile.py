"""Dataset files: one safetensors file with a kind, a format version and how it was made.

The safetensors library maps a whole local file, and writes only from memory. Datasets lie in
buckets and outgrow memory, so the rows are read and written here, in the same layout.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, TypeAlias

import numpy as np

from jaxenv.core.errors import InputError, first_line, naming
from jaxenv.core.memory import aligned_empty
from jaxenv.core.types import Json
from jaxenv.io.files import PathLike, as_path, created, reaching

Indices: TypeAlias = slice | int | Sequence[int] | np.ndarray | None

FORMAT_VERSION = 2
_TEXT = "text/"
_BLOCK_BYTES = 32 * 2**20
_MOST_HEADER_BYTES = 100_000_000  # the limit of every safetensors reader
_CODES = {"uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64", "int8": "I8"}
_CODES |= {"int16": "I16", "int32": "I32", "int64": "I64", "bool": "BOOL"}
_CODES |= {"float16": "F16", "float32": "F32", "float64": "F64"}


class Stored(NamedTuple):
    """An array in a file, from byte `start`."""

    path: Path
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The rows at these positions. Consecutive ones are read at once."""
        array = aligned_empty((len(rows), *self.shape[1:]), self.dtype)
        target, size = array.reshape(-1).view(np.uint8).data, array[:1].nbytes
        cuts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        with _opened(self.path) as file:
            for first, stop in itertools.pairwise(cuts):
                file.seek(self.start + int(rows[first]) * size)
                for at in range(first * size, stop * size, _BLOCK_BYTES):
                    block = target[at : min(at + _BLOCK_BYTES, stop * size)]
                    if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                        raise InputError(f"{self.path}: cut off while it was being read")
        return array


Pieces: TypeAlias = Sequence[np.ndarray | Stored]


@dataclass(frozen=True)
class Header:
    """A file's description, and the way to its rows. `fingerprint` is a hash of its arrays."""

    path: Path
    kind: str
    version: int
    fingerprint: str
    details: Json
    rows: int
    stored: Mapping[str, Stored]

    @property
    def arrays(self) -> dict[str, Stored]:
        """The arrays of numbers, by name."""
        return {name: array for name, array in self.stored.items() if not name.startswith(_TEXT)}

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each array's rows at these positions."""
        return {name: array.read(rows) for name, array in self.arrays.items()}

    def texts(self, name: str, rows: np.ndarray | None = None) -> tuple[str, ...]:
        """The "names" or "sources" of these rows, or of all."""
        rows = np.arange(self.rows) if rows is None else rows
        with naming(self.path):
            if self.version == 1:
                return tuple(self.details[name][row] for row in rows)
            octets = self.stored[_TEXT + name].read(rows)
        lines = octets.view(f"S{octets.shape[1]}")[:, 0].tolist()
        try:
            return tuple(line.decode(errors="surrogatepass") for line in lines)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path}: its {name} are damaged") from error

    def fingerprint_of(self, rows: np.ndarray) -> str:
        """A hash of some rows; of all of them, it is the file's own."""
        if np.array_equal(rows, np.arange(self.rows)):
            return self.fingerprint
        chosen = self.fingerprint.encode() + rows.astype("<i8").tobytes()
        return hashlib.sha256(chosen).hexdigest()[:16]


def write(
    path: PathLike,
    kind: str,
    arrays: Mapping[str, Pieces],
    texts: Mapping[str, Sequence[str]],
    **details: object,
) -> None:
    """Store arrays, each joined from pieces along its first axis, a block at a time, atomically."""
    metadata = {
        "jaxenv_kind": kind,
        "format_version": str(FORMAT_VERSION),
        "fingerprint": fingerprint(arrays),
        "details": json.dumps(details),
    }
    arrays = {**arrays, **{_TEXT + name: [_as_octets(lines)] for name, lines in texts.items()}}
    # Wide types come first, which keeps every array aligned.
    order = sorted(arrays, key=lambda name: (-arrays[name][0].dtype.itemsize, name))
    entries: Json = {"__metadata__": metadata}
    end = 0
    for name in order:
        shape, dtype = _joined_shape(arrays[name]), arrays[name][0].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise InputError(f"cannot write {path}: its provenance is over 100 MB")
    with created(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in order:
            for block in _blocks(arrays[name]):
                file.write(block)


def fingerprint(arrays: Mapping[str, Pieces]) -> str:
    """The hash that a file of these arrays has."""
    digest = hashlib.sha256()
    for name, pieces in sorted(arrays.items()):
        digest.update(f"{name}{_joined_shape(pieces)}{pieces[0].dtype}".encode())
        for block in _blocks(pieces):
            digest.update(block)
    return digest.hexdigest()[:16]


def read_header(path: PathLike, kind: str | None = None) -> Header:
    """Describe a file without reading its arrays; refuse another kind or a newer format."""
    path = as_path(path)
    try:
        metadata, stored = _parsed(path)
    except InputError:
        raise
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path}: cut off, damaged or not a dataset file ({first_line(error)})"
        ) from error
    if "jaxenv_kind" not in metadata:
        raise InputError(f"{path}: a safetensors file, but not one that jaxenv wrote")
    with naming(path):
        version = metadata["format_version"]
        check_version(version, FORMAT_VERSION)
        if kind not in (None, metadata["jaxenv_kind"]):
            raise InputError(f"holds {metadata['jaxenv_kind']} data, not {kind} data")
        rows, *others = {array.shape[0] for array in stored.values()} or [0]
        if others or not rows:
            raise InputError("its arrays disagree on the number of examples")
        described = metadata["jaxenv_kind"], version, metadata["fingerprint"], metadata["details"]
        return Header(path, *described, rows, stored)


def check_version(stored: int, newest: int) -> None:
    """Refuse a format from a later release."""
    if stored > newest:
        raise InputError(
            f"format version {stored} is newer than this jaxenv reads ({newest}); upgrade jaxenv"
        )


def row_indices(indices: Indices, count: int) -> np.ndarray:
    """Positions from `None` (all), a slice, a mask or a list; there must be at least one."""
    try:
        rows = np.atleast_1d(np.arange(count)[slice(None) if indices is None else indices])
    except IndexError as error:
        raise InputError(f"bad indices for {count} examples: {first_line(error)}") from error
    if rows.ndim != 1 or not rows.size:
        raise InputError("indices must choose a flat list of at least one example")
    return rows


def _parsed(path: Path) -> tuple[Json, dict[str, Stored]]:
    with _opened(path) as file:
        length = int.from_bytes(file.read(8), "little")
        if length > _MOST_HEADER_BYTES:
            raise ValueError("it has no safetensors header")
        entries, size = json.loads(file.read(length)), file.seek(0, 2)
    metadata, stored, end = entries.pop("__metadata__", {}), {}, 0
    if "jaxenv_kind" not in metadata:
        return {}, {}
    dtypes = {code: np.dtype(name) for name, code in _CODES.items()}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        array = Stored(path, 8 + length + end, tuple(entry["shape"]), dtypes[entry["dtype"]])
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        if entry["data_offsets"] != [start, end] or min(array.shape) < 0:
            raise ValueError(f"{name} is misplaced")
        stored[name] = array
    if size != 8 + length + end:
        raise ValueError(f"it has {size:,} bytes of {8 + length + end:,}")
    parsed = {"format_version": int(metadata["format_version"])}
    return metadata | parsed | {"details": json.loads(metadata["details"])}, stored


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with reaching(path):
        if path.is_dir():
            raise InputError(f"{path}: is a folder, not a dataset file")
        if not path.exists():
            raise InputError(f"{path}: no such file")
        with path.open("rb") as file:
            yield file


def _joined_shape(pieces: Pieces) -> tuple[int, ...]:
    return (sum(piece.shape[0] for piece in pieces), *pieces[0].shape[1:])


def _blocks(pieces: Pieces) -> Iterator[memoryview]:
    for piece in pieces:
        count, size = piece.shape[0], math.prod(piece.shape[1:]) * piece.dtype.itemsize
        step = max(_BLOCK_BYTES // max(size, 1), 1)
        for start in range(0, count, step):
            if isinstance(piece, Stored):
                block = piece.read(np.arange(start, min(start + step, count)))
            else:
                block = np.ascontiguousarray(piece[start : start + step])
            yield block.reshape(-1).view(np.uint8).data


def _as_octets(lines: Sequence[str]) -> np.ndarray:
    """uint8 (lines, longest): UTF-8, padded with zeros."""
    padded = np.array([line.encode(errors="surrogatepass") for line in lines], bytes)
    return padded.view(np.uint8).reshape(len(lines), -1)
