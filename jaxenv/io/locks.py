"""One writer for a folder."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from jaxenv.core.errors import InputError
from jaxenv.io.files import check_output, in_bucket, reaching, real


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Refuse a folder that another process or thread holds. The system frees a dead one's lock.

    A bucket has no locks, so there it keeps out only this machine's other processes.
    """
    if in_bucket(folder):
        name = hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]
        path = Path(tempfile.gettempdir()) / f"jaxenv-{name}.lock"
    elif folder.is_dir() and not os.access(folder, os.W_OK):  # nobody can write it anyway
        yield
        return
    else:
        path = real(folder) / ".jaxenv-lock"
    check_output(path, overwrite=True)
    made = [parent for parent in path.parents if not parent.exists()]
    lock = filelock.FileLock(path, blocking=False, is_singleton=True)
    with reaching(folder, "write"):
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise InputError(
                f"{folder} is in use by another run; wait for it, or stop it"
            ) from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if lock.lock_counter == 1:
                path.unlink()
            for parent in made:  # only if nothing was written
                parent.rmdir()
        lock.release()
