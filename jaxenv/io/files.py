"""Writing without damaging what exists, and finding users' files."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeAlias, cast

import filelock
import numpy as np
from etils import epath

from jaxenv.core.errors import InputError, first_line, import_extra

PathLike: TypeAlias = str | os.PathLike[str]
_SYSTEM_NAMES = ("Thumbs.db", "desktop.ini", "lost+found", "System Volume Information")
# pathlib leaves one slash of the two.
_ADDRESS = re.compile(r"(gs|s3|az|hf|https?):/+(.*)")


def as_path(path: PathLike) -> Path:
    """A local path, or an `epath.Path` for `gs://bucket/...`, which has the same methods."""
    address = _ADDRESS.fullmatch(os.fspath(path))
    if address is None:
        return Path(path)
    if address[1] != "gs":
        raise InputError(f"{address[1]}://{address[2]}: only gs:// is supported; mount the rest")
    import_extra("gcsfs", "bucket")
    return cast(Path, epath.Path(f"gs://{address[2]}"))


def in_bucket(path: PathLike) -> bool:
    """Whether a path names an object in a bucket that is not mounted."""
    return _ADDRESS.fullmatch(os.fspath(path)) is not None


def absolute(path: PathLike) -> Path:
    """A path that works from any folder."""
    return as_path(path) if in_bucket(path) else Path(os.path.abspath(path))


def real(path: PathLike) -> Path:
    """A local path with its links followed."""
    return Path(os.path.realpath(path))


def last_change(path: Path) -> float:
    """When a file was last written, or took another's place, in seconds."""
    if in_bucket(path):
        return float(epath.Path(path).stat().mtime)
    return max((state := path.stat()).st_mtime, state.st_ctime)


def size_of(path: Path) -> int:
    """A file's bytes."""
    return epath.Path(path).stat().length


def content_hash(content: Path | bytes) -> str:
    """A short hash of some bytes, or of a file's, or of all the files in a folder."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()[:16]
    with reaching(content):
        if content.is_dir():
            each = sorted(path for path in content.iterdir() if path.name not in _SYSTEM_NAMES)
            return content_hash(repr([(path.name, content_hash(path)) for path in each]).encode())
    with reaching(content), content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def is_hidden(path: Path) -> bool:
    """Whether a name is one that a system leaves in folders, and no user means."""
    return path.name.startswith((".", "__MACOSX")) or path.name in _SYSTEM_NAMES


@contextlib.contextmanager
def reaching(path: PathLike, verb: str = "read") -> Iterator[None]:
    """Turn a failure of the disk or the bucket into one line."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot {verb} {path}: {error.strerror or first_line(error)}") from error
    except Exception as error:
        # A bucket's client, its HTTP library and its credentials share no base class.
        if type(error).__module__.partition(".")[0] not in ("gcsfs", "aiohttp", "google"):
            raise
        raise InputError(f"cannot {verb} {path}: {first_line(error)[:200]}") from error


@contextlib.contextmanager
def atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary local name, and move it to `path` if the block succeeds."""
    path = as_path(path)
    # The target of a link is written, and the link stays.
    local = Path(tempfile.gettempdir()) / path.name if in_bucket(path) else real(path)
    with reaching(path, "write"), _scratch(local) as temporary:
        yield temporary
        if in_bucket(path):
            upload(temporary, path)
        else:
            temporary.replace(local)


@contextlib.contextmanager
def filled(folder: Path) -> Iterator[Path]:
    """`atomic` for a folder that is new or empty. One that exists may be a link or a mount."""
    if not folder.exists():
        with atomic(folder) as temporary:
            temporary.mkdir()
            yield temporary
        return
    with reaching(folder, "write"), _scratch(folder / "files") as temporary:
        temporary.mkdir()
        yield temporary
        # The largest goes last, so that the folder does not open before it is whole.
        for path in sorted(temporary.iterdir(), key=lambda path: path.stat().st_size):
            path.replace(folder / path.name)


@contextlib.contextmanager
def created(path: PathLike) -> Iterator[IO[bytes]]:
    """`atomic` as a stream, which needs no local room for a file in a bucket."""
    path = as_path(path)
    if not in_bucket(path):
        with atomic(path) as temporary, temporary.open("wb") as file:
            yield file
        return
    partial = _partial(path)
    with reaching(path, "write"):
        try:
            with partial.open("wb") as file:
                yield file
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def upload(local: Path, path: Path) -> None:
    """Copy a file or folder into a bucket, where each object appears whole or not at all."""
    if local.is_dir():
        for child in local.iterdir():
            upload(child, path / child.name)
    else:
        epath.Path(local).copy(path, overwrite=True)


def remove(folder: PathLike) -> None:
    """Delete a folder of ours with all that it holds, if it is there."""
    epath.Path(as_path(folder)).rmtree(missing_ok=True)


def write_text(path: PathLike, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def check_output(path: PathLike, overwrite: bool) -> None:
    """Refuse, before any long work, a file that exists or cannot be written."""
    path = as_path(path)
    with reaching(path, "write"):
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file to write")
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists; choose another name or pass --overwrite")
        if in_bucket(path):
            write_text(probe := _partial(path), "")
            probe.unlink()
            return
    parent = next(folder for folder in real(path).parents if folder.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"cannot write {path}: {parent} is not a writable folder")


def _partial(path: Path, name: str | None = None) -> Path:
    return path.parent / f".partial-{(name or uuid.uuid4().hex)[:12]}{path.suffix}"


@contextlib.contextmanager
def _scratch(target: Path) -> Iterator[Path]:
    """An unused name beside a file. Each write takes the same, and so clears a killed one's."""

    def clear() -> None:
        shutil.rmtree(temporary, ignore_errors=True)
        with contextlib.suppress(OSError):
            temporary.unlink()

    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = _partial(target, hashlib.sha256(os.fsencode(target.name)).hexdigest())
    with contextlib.ExitStack() as stack:
        lock = Path(f"{temporary}.lock")
        try:
            stack.enter_context(filelock.FileLock(lock, blocking=False))
            stack.callback(_unlock, lock)
        except filelock.Timeout:  # its writer is alive
            temporary = _partial(target)
        clear()
        stack.callback(clear)
        yield temporary


def _unlock(lock: Path) -> None:
    with contextlib.suppress(OSError):  # Windows deletes no open file
        lock.unlink()


def find_files(
    folder: PathLike, suffixes: tuple[str, ...], warn: Callable[[str], None] | None = None
) -> list[Path]:
    """Files under a folder with one of the suffixes, in any case, sorted; hidden ones left out.

    Links to folders are followed once. `warn` gets one line that counts the other files.
    """
    folder = Path(folder)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    found, others, seen = [], collections.Counter[str](), set()
    waiting = collections.deque([folder])
    while waiting:
        if (place := real(current := waiting.popleft())) in seen:
            continue
        seen.add(place)
        with reaching(current):
            paths = sorted(path for path in current.iterdir() if not is_hidden(path))
        for path in paths:
            if is_searched(path, suffixes):  # links wait, so that a folder keeps its own name
                (waiting.append if path.is_symlink() else waiting.appendleft)(path)
            elif path.suffix.lower() in suffixes:
                found.append(path)
            else:
                others[path.suffix.lower() or "without a suffix"] += 1
    if warn and others:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in others.most_common())
        warn(f"{folder}: passed over files of other kinds: {counts}")
    return sorted(found)


def is_searched(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether it is a folder of files. An OME-Zarr folder is itself one image."""
    return path.is_dir() and not (path.suffix.lower() == ".zarr" and ".zarr" in suffixes)


def load_npy(path: PathLike) -> np.ndarray:
    """Map a `.npy` file into memory, refusing pickled objects."""
    if in_bucket(path):
        raise InputError(f"{as_path(path)}: a recording is mapped into memory; mount its bucket")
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
