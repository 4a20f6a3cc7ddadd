"""Trees of arrays in Orbax's format, on a disk or in a bucket.

A tree is written in place, and counts once its commit file is there. A flat bucket, mounted or
not, cannot rename a folder at once.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np
from etils import epath

from agents.common.errors import TrainingError
from agents.store.migrations import unmerged_parts
from jaxenv.core import InputError
from jaxenv.core.errors import first_line, printable
from jaxenv.core.types import PyTree
from jaxenv.io.files import absolute, in_bucket
from jaxenv.io.logs import quiet

if TYPE_CHECKING:
    import orbax.checkpoint as ocp

COMMIT_FILE = "commit_success.txt"


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a `TrainingError`."""
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        cause = (error.strerror if isinstance(error, OSError) else None) or first_line(error)[:200]
        hint = "" if in_bucket(path) else " Is the disk full?"
        raise TrainingError(
            f"cannot write {path} ({cause}).{hint} The last good checkpoint is kept"
        ) from error


@contextlib.contextmanager
def hushed() -> Iterator[None]:
    """Orbax logs tracebacks for faults that it also raises, and we report those in one line."""
    # Finding no handler, its logger would configure logging for the whole program.
    stand_in = logging.lastResort if not logging.root.handlers else None
    if stand_in:
        logging.root.addHandler(stand_in)
    try:
        with quiet("absl"):
            yield
    finally:
        if stand_in:
            logging.root.removeHandler(stand_in)


def for_orbax(path: Path) -> Path:
    """A tree's absolute path, through a link if Orbax would take it for a pattern or fail on it."""
    parent = absolute(path).parent
    if not glob.has_magic(str(parent)) and printable(str(parent)) == str(parent):
        return parent / path.name
    if in_bucket(parent):
        raise InputError(f"{parent}: a run folder in a bucket cannot have *, ? or [ in its name")
    parent.mkdir(parents=True, exist_ok=True)
    (link := Path(tempfile.mkdtemp(dir=_links().name)) / "folder").symlink_to(parent)
    return link / path.name


@functools.cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


def _readable(path: Path) -> Path:
    if not (parts := unmerged_parts(absolute(path))):
        return for_orbax(path)
    merged = Path(tempfile.mkdtemp(dir=_links().name))
    for part in parts:
        (merged / part.name).symlink_to(part)
    return merged


def writer() -> ocp.AsyncCheckpointer:
    """Saves in the background. Every process must use it."""
    import orbax.checkpoint as ocp  # takes a while, and only saving and loading need it

    return ocp.AsyncCheckpointer(
        ocp.PyTreeCheckpointHandler(),
        temporary_path_class=ocp.path.atomicity.CommitFileTemporaryPath,
    )


def read(path: Path, what: str, choose: Callable[[PyTree], PyTree] | None = None) -> PyTree:
    """A stored tree as host arrays, without waiting for other processes.

    `choose(the stored shapes)` can pick a part of it, and a sharding for any leaf of that.
    """
    import orbax.checkpoint as ocp

    def options(like: PyTree) -> ocp.RestoreArgs:
        if isinstance(like, jax.ShapeDtypeStruct) and like.sharding is not None:
            return ocp.ArrayRestoreArgs(sharding=like.sharding, global_shape=like.shape)
        return ocp.RestoreArgs(restore_type=np.ndarray)

    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    try:
        with hushed():
            handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
            place = epath.Path(_readable(path))
            stored = handler.metadata(place).tree
            wanted = choose(stored) if choose else stored
            return handler.restore(
                place,
                args=ocp.args.PyTreeRestore(
                    jax.tree.map(lambda _: 0, wanted),
                    restore_args=jax.tree.map(options, wanted),
                    partial_restore=choose is not None,
                ),
            )
    except InputError:
        raise
    except Exception as error:  # Orbax raises plain Exceptions
        raise InputError(f"{path}: cannot read the {what}: {first_line(error)[:200]}") from error
