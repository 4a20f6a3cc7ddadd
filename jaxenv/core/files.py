"""Writing without damaging what exists, and finding users' files."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxenv.core.errors import InputError, first_line

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path = Path(path)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or first_line(error)}") from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
        with contextlib.suppress(OSError):
            temporary.unlink()


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def check_output(path: PathLike, overwrite: bool) -> None:
    """Refuse, before any long work, a file that exists or cannot be written."""
    path = Path(path)
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file to write")
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists; choose another name or pass --overwrite")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


def find_files(folder: PathLike, suffixes: tuple[str, ...]) -> list[Path]:
    """Files under a folder with one of the suffixes, in any case, sorted; hidden ones left out."""
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in suffixes
        and not path.is_dir()
        and not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(folder).parts)
    )


def load_npy(path: PathLike) -> np.ndarray:
    """Map a `.npy` file into memory, refusing pickled objects."""
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such file") from error
    except (OSError, ValueError, EOFError) as error:
        cause = first_line(error)
        if "object" in cause or "pickle" in cause:
            cause = "it holds Python objects or is not a .npy file; save one numeric array"
        raise InputError(f"{path}: cannot read it: {cause}") from error
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path}: it is an archive of arrays; save one array with numpy.save")
    return array
