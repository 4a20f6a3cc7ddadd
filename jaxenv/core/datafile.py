"""Dataset files: one safetensors file with a kind, a format version and how it was made."""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from jaxenv.core.errors import InputError, first_line
from jaxenv.core.files import PathLike, atomic

FORMAT_VERSION = 1
_CHUNK_BYTES = 32 * 2**20


class Header(NamedTuple):
    """A file's description. `fingerprint` is a hash of its arrays."""

    kind: str
    version: int
    fingerprint: str
    details: dict[str, Any]
    rows: int


def write(path: PathLike, kind: str, arrays: Mapping[str, np.ndarray], **details: Any) -> None:
    """Store arrays that share their first axis, with JSON details, atomically."""
    arrays = {name: np.ascontiguousarray(array) for name, array in sorted(arrays.items())}
    digest = hashlib.sha256()
    for name, array in arrays.items():
        digest.update(f"{name}{array.shape}{array.dtype}".encode())
        digest.update(array.data)
    metadata = {
        "jaxenv_kind": kind,
        "format_version": str(FORMAT_VERSION),
        "fingerprint": digest.hexdigest()[:16],
        "details": json.dumps(details),
    }
    with atomic(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(arrays, temporary, metadata)
        except SafetensorError as error:
            raise OSError(first_line(error)) from error
        temporary.chmod(mode)  # safetensors leaves a file that only its owner can read


def read_header(path: PathLike, kind: str | None = None) -> Header:
    """Describe a file without reading its arrays; refuse another kind or a newer format."""
    with _opened(path) as file:
        metadata = file.metadata() or {}
        if "jaxenv_kind" not in metadata:
            raise InputError(f"{path}: a safetensors file, but not one that jaxenv wrote")
        version = int(metadata["format_version"])
        with blamed(path):
            check_version(version, FORMAT_VERSION)
        if kind not in (None, metadata["jaxenv_kind"]):
            raise InputError(f"{path}: holds {metadata['jaxenv_kind']} data, not {kind} data")
        rows = file.get_slice(file.keys()[0]).get_shape()[0]
        details = json.loads(metadata["details"])
        return Header(metadata["jaxenv_kind"], version, metadata["fingerprint"], details, rows)


def read(
    path: PathLike, kind: str, indices: Any = None
) -> tuple[dict[str, np.ndarray], Header, np.ndarray]:
    """Read all rows of each array, or only those at `indices`.

    Returns:
        The arrays, the header, and the positions of the rows that were read.
    """
    header = read_header(path, kind)
    rows = row_indices(indices, header.rows)
    with _opened(path) as file:
        names = file.keys()
        for name in names:
            if file.get_slice(name).get_shape()[:1] != [header.rows]:
                raise InputError(f"{path}: its arrays disagree on the number of examples")
    return {name: _read_rows(path, name, rows) for name in names}, header, rows


@contextmanager
def blamed(path: PathLike) -> Iterator[None]:
    """Name the file in any fault that the block finds in its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"{path}: damaged contents ({first_line(error)})") from error


def check_version(stored: int, newest: int) -> None:
    """Refuse a format from a later release."""
    if stored > newest:
        raise InputError(
            f"format version {stored} is newer than this jaxenv reads ({newest}); upgrade jaxenv"
        )


def row_indices(indices: Any, count: int) -> np.ndarray:
    """Positions from `None` (all), a slice, a mask or a list; there must be at least one."""
    try:
        rows = np.atleast_1d(np.arange(count)[slice(None) if indices is None else indices])
    except IndexError as error:
        raise InputError(f"bad indices for {count} examples: {first_line(error)}") from error
    if rows.ndim != 1 or not rows.size:
        raise InputError("indices must choose a flat list of at least one example")
    return rows


def aligned_empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX on a CPU uses in place instead of copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    check_memory("the dataset", size)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


def check_memory(what: str, size: int, available: int | None = None) -> None:
    """Refuse `size` bytes where that exceeds `available`, by default this machine's memory."""
    if available is None and hasattr(os, "sysconf"):
        available = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if available is not None and size > available:
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB, but there are {available / 1e9:,.1f} GB of memory"
        )


def _read_rows(path: PathLike, name: str, rows: np.ndarray) -> np.ndarray:
    with _opened(path) as file:
        first = file.get_slice(name)[0:1]
    array = aligned_empty((len(rows), *first.shape[1:]), first.dtype)
    chunk = max(_CHUNK_BYTES // max(first.nbytes, 1), 1)
    for start in range(0, len(rows), chunk):
        # Reopening drops the mapped pages, so that the data is never resident twice.
        with _opened(path) as file:
            stored = file.get_slice(name)
            for position, row in enumerate(rows[start : start + chunk].tolist(), start):
                array[position] = stored[row : row + 1][0]
    return array


@contextmanager
def _opened(path: PathLike) -> Iterator[Any]:
    if not Path(path).is_file():
        cause = "is a folder, not a dataset file" if Path(path).is_dir() else "no such file"
        raise InputError(f"{path}: {cause}")
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            yield file
    except InputError:
        raise
    except (SafetensorError, OSError, KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"{path}: cut off, damaged or not a dataset file ({first_line(error)})"
        ) from error
