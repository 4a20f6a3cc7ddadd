"""Dataset files: one safetensors file with a kind, a format version and how it was made.

The safetensors library maps a whole local file, and writes only from memory. Datasets lie in
buckets and outgrow memory, so the rows are read and written here, in the same layout. Each row
of each array has a checksum, so that a process checks just what it reads.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxenv.core.errors import InputError, check_fields, first_line, naming
from jaxenv.core.memory import aligned_empty
from jaxenv.core.sources import Origin
from jaxenv.core.types import Json
from jaxenv.io.files import PathLike, absolute, as_path, created, last_change, reaching

Indices: TypeAlias = slice | int | Sequence[int] | np.ndarray | None

FORMAT_VERSION = 2
RAGGED = "ragged/"
"""Begins the name of a flat array whose rows differ in length. Each of its pieces is a row."""
_TEXT, _SUMS, _ENDS, _HASHES = "text/", "crc32/", "ends/", "marks"
_BLOCK_BYTES = 32 * 2**20
_MOST_HEADER_BYTES = 100_000_000  # the limit of every safetensors reader
_CODES = {"uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64", "int8": "I8"}
_CODES |= {"int16": "I16", "int32": "I32", "int64": "I64", "bool": "BOOL"}
_CODES |= {"float16": "F16", "float32": "F32", "float64": "F64"}


class Stored(NamedTuple):
    """An array in a file, from byte `start`, and its rows' checksums. Version 1 has none.

    `ends` says where each row of a ragged array stops. `header` is what the file began with.
    """

    path: Path
    header: bytes
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    sums: Stored | None = None
    ends: Stored | None = None

    def read(self, rows: np.ndarray) -> np.ndarray:
        """The rows at these positions, checked. Consecutive ones are read at once.

        Those of a ragged array come end to end.
        """
        if self.ends is None:
            array = aligned_empty((len(rows), *self.shape[1:]), self.dtype)
            sizes = np.full(len(rows), array[:1].nbytes)
            firsts = rows * sizes
        else:
            firsts = self.ends.read(np.maximum(rows - 1, 0)) * (rows > 0) * self.dtype.itemsize
            sizes = self.ends.read(rows) * self.dtype.itemsize - firsts
            array = aligned_empty((int(sizes.sum()) // self.dtype.itemsize,), self.dtype)
        target, places = _octets(array), [0, *sizes.cumsum().tolist()]
        cuts = [0, *(np.flatnonzero(np.diff(rows) != 1) + 1).tolist(), len(rows)]
        with _opened(self.path) as file:
            if file.read(len(self.header)) != self.header:
                raise InputError(f"{self.path} was replaced after it was opened; open it again")
            for first, stop in itertools.pairwise(cuts):
                file.seek(self.start + int(firsts[first]))
                for at in range(places[first], places[stop], _BLOCK_BYTES):
                    block = target[at : min(at + _BLOCK_BYTES, places[stop])]
                    if file.readinto(block) != len(block):  # type: ignore[attr-defined]
                        raise InputError(f"{self.path}: cut off while it was being read")
        if self.sums is not None:
            found = [zlib.crc32(target[a:b]) for a, b in itertools.pairwise(places)]
            if (bad := self.sums.read(rows) != found).any():
                raise InputError(_damaged(self.path, f"example {rows[bad][0]} fails its checksum"))
        return array


class Hashed(Protocol):
    """A dataset."""

    def hashes(self) -> np.ndarray:
        """uint64 (examples,): a hash of each one's content."""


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
        if self.version == 1:
            with reaching(self.path):
                _check_whole(self.path, last_change(self.path))
        return {k: v for k, v in self.stored.items() if not k.startswith(_TEXT) and k != _HASHES}

    def read(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Each array's rows at these positions."""
        return {name: array.read(rows) for name, array in self.arrays.items()}

    def texts(self, name: str, rows: np.ndarray | None = None) -> tuple[str, ...]:
        """The "names" or "sources" of these rows, or of all."""
        rows = np.arange(self.rows) if rows is None else rows
        if self.version == 1:
            with naming(self.path):
                if len(lines := self.details.get(name) or ()) != self.rows:
                    raise InputError(f"its {name} are damaged")
            return tuple(lines[row] for row in rows)
        octets = self.stored[_TEXT + name].read(rows)
        lines = octets.view(f"S{octets.shape[1]}")[:, 0].tolist()
        try:
            return tuple(line.decode(errors="surrogatepass") for line in lines)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path}: its {name} are damaged") from error

    def hashes(self, rows: np.ndarray, read: Callable[[Header, np.ndarray], Hashed]) -> np.ndarray:
        """uint64 (rows,): the hash of each row's content. For version 1 it has to `read` them."""
        if _HASHES in self.stored:
            return self.stored[_HASHES].read(rows)
        return np.concatenate(
            [read(self, rows[i : i + 64]).hashes() for i in range(0, len(rows), 64)]
        )

    def origin(self, rows: np.ndarray, is_loaded: bool = True) -> Origin:
        """That of some of its rows."""
        return Origin(str(absolute(self.path)), self.fingerprint, rows, is_loaded)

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
    hashes: np.ndarray | None = None,
    **details: object,
) -> None:
    """Store arrays, each joined from pieces along its first axis, a block at a time, atomically."""
    sums: dict[str, list[np.ndarray]] = {}
    metadata = {
        "jaxenv_kind": kind,
        "format_version": str(FORMAT_VERSION),
        "fingerprint": fingerprint(arrays, sums),
        "details": json.dumps(details),
    }
    small = {_TEXT + name: _as_octets(lines) for name, lines in texts.items()}
    small |= {} if hashes is None else {_HASHES: hashes}
    for name in (name for name in arrays if name.startswith(RAGGED)):
        small[_ENDS + name] = np.cumsum([piece.shape[0] for piece in arrays[name]], dtype=np.int64)
    sums |= {name: [_row_sums(array)] for name, array in small.items()}
    arrays = {**arrays, **{k: [v] for k, v in small.items()}}
    arrays |= {_SUMS + name: pieces for name, pieces in sums.items()}
    # Wide types come first, which keeps every array aligned.
    order = sorted(arrays, key=lambda name: (-arrays[name][0].dtype.itemsize, name))
    entries: Json = {"__metadata__": metadata}
    end = 0
    for name in order:
        shape, dtype = _joined_shape(arrays[name]), arrays[name][0].dtype
        start, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype.name], "shape": shape, "data_offsets": (start, end)}
    metadata["checksum"] = _header_sum(entries)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    if len(header) > _MOST_HEADER_BYTES:
        raise InputError(f"cannot write {path}: its provenance is over 100 MB")
    with created(path) as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in order:
            for block in _blocks(arrays[name]):
                file.write(_octets(block))


def fingerprint(
    arrays: Mapping[str, Pieces], sums: dict[str, list[np.ndarray]] | None = None
) -> str:
    """The hash that a file of these arrays has. The same pass can fill in their rows' `sums`."""
    digest = hashlib.sha256()
    for name, pieces in sorted(arrays.items()):
        digest.update(f"{name}{_joined_shape(pieces)}{pieces[0].dtype}".encode())
        is_ragged = name.startswith(RAGGED)
        for block in (np.asarray(row)[None] for row in pieces) if is_ragged else _blocks(pieces):
            digest.update(_octets(block))
            if sums is not None:
                sums.setdefault(name, []).append(_row_sums(block))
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
        raise InputError(f"{path}: damaged, or a safetensors file that jaxenv did not write")
    with naming(path):
        version = metadata["format_version"]
        check_version(version, FORMAT_VERSION)
        if kind not in (None, metadata["jaxenv_kind"]):
            raise InputError(f"holds {metadata['jaxenv_kind']} data, not {kind} data")
        rows, *others = {(array.ends or array).shape[0] for array in stored.values()} or [0]
        if others or not rows:
            raise InputError("its arrays disagree on the number of examples")
        check_fields(metadata, fingerprint=str, details=dict)
        check_fields(metadata["details"], provenance=dict)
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
        header, size = length.to_bytes(8, "little") + file.read(length), file.seek(0, 2)
    entries = json.loads(header[8:])
    checksum = _header_sum(entries)
    metadata, stored, end = entries.pop("__metadata__", {}), {}, 0
    if "jaxenv_kind" not in metadata:
        return {}, {}
    dtypes = {code: np.dtype(name) for name, code in _CODES.items()}
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        shape, dtype = tuple(entry["shape"]), dtypes[entry["dtype"]]
        array = Stored(path, header, len(header) + end, shape, dtype)
        start, end = end, end + math.prod(array.shape) * array.dtype.itemsize
        if entry["data_offsets"] != [start, end] or min(array.shape) < 0:
            raise ValueError(f"{name} is misplaced")
        stored[name] = array
    if size != 8 + length + end:
        raise ValueError(f"it has {size:,} bytes of {8 + length + end:,}")
    version = int(metadata["format_version"])
    if version <= FORMAT_VERSION and (version > 1 or "checksum" in metadata):
        if metadata["checksum"] != checksum:
            raise ValueError("its header fails its checksum")
        held = (name for name in stored if not name.startswith(_SUMS))
        stored = {name: stored[name]._replace(sums=stored[_SUMS + name]) for name in held}
        for name in [name for name in stored if name.startswith(RAGGED)]:
            stored[name] = stored[name]._replace(ends=stored.pop(_ENDS + name))
    parsed = {"format_version": version, "details": json.loads(metadata["details"])}
    return metadata | parsed, stored


def _header_sum(entries: Json) -> str:
    """Of all that the header says, but for the offsets, which the shapes imply."""
    left_out = ("checksum", "data_offsets")
    said = {name: {k: v for k, v in e.items() if k not in left_out} for name, e in entries.items()}
    return str(zlib.crc32(json.dumps(said, sort_keys=True).encode()))


def _row_sums(array: np.ndarray) -> np.ndarray:
    rows = np.ascontiguousarray(array).reshape(len(array), -1)
    return np.fromiter((zlib.crc32(row.data) for row in rows), np.uint32, len(rows))


@functools.lru_cache
def _check_whole(path: Path, _state: float) -> None:
    """Version 1 has only the hash of everything, so that is checked once for each file."""
    metadata, stored = _parsed(path)
    if fingerprint({name: [array] for name, array in stored.items()}) != metadata["fingerprint"]:
        raise InputError(_damaged(path, "its arrays do not match their fingerprint"))


def _damaged(path: Path, cause: str) -> str:
    return f"{path}: damaged, as {cause}; copy or build it again"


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


def _blocks(pieces: Pieces) -> Iterator[np.ndarray]:
    for piece in pieces:
        count, size = piece.shape[0], math.prod(piece.shape[1:]) * piece.dtype.itemsize
        step = max(_BLOCK_BYTES // max(size, 1), 1)
        for start in range(0, count, step):
            if isinstance(piece, Stored):
                yield piece.read(np.arange(start, min(start + step, count)))
            else:
                yield np.ascontiguousarray(piece[start : start + step])


def _octets(block: np.ndarray) -> memoryview:
    return block.reshape(-1).view(np.uint8).data


def _as_octets(lines: Sequence[str]) -> np.ndarray:
    """uint8 (lines, longest): UTF-8, padded with zeros."""
    padded = np.array([line.encode(errors="surrogatepass") for line in lines], bytes)
    return padded.view(np.uint8).reshape(len(lines), -1)
