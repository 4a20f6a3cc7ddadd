"""Compiled programs, kept from one command to the next.

JAX's own limit on the size reads the whole folder at each write, and fails for good once a write
was cut off. So the limit is applied here, once for each command.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import platform
import re
import warnings
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from agents.training.cluster import USER_CACHE
from jaxenv.io.files import in_bucket

_MOST_BYTES = 2**30
_LEAST_SECONDS = 0.1
_FAILED = re.compile(r"Error (?:reading|writing) persistent compilation cache entry for '(.*?)'")


def keep_programs() -> None:
    """Use the user's cache folder, unless JAX has been given one. It is fine if none can be had."""
    if not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    if given := jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        _suit_xla(given)
        return
    # A program is compiled for one processor, and a cluster's machines may share a home folder.
    folder = USER_CACHE / platform.node()
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        prune(folder, _MOST_BYTES)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
        _drop_failed_entries(folder)


def keep_programs_in(folder: Path) -> None:
    """Use a folder that the user named, and that every host of the run can reach."""
    jax.config.update("jax_compilation_cache_dir", str(folder))
    if jax.process_count() > 1 and jax.default_backend() != "cpu":
        jax.config.update("jax_enable_compilation_cache", True)
    _suit_xla(str(folder))
    compilation_cache.reset_cache()  # in case something has compiled already


def prune(folder: Path, most_bytes: int) -> None:
    """Delete the programs that were used longest ago, until the rest fit."""
    states = {path: path.stat() for path in folder.iterdir() if path.is_file()}
    newest = sorted(states, key=lambda path: -max(states[path].st_atime, states[path].st_mtime))
    totals = itertools.accumulate(states[path].st_size for path in newest)
    for path, total in zip(newest, totals, strict=True):
        if total > most_bytes:
            path.unlink(missing_ok=True)


def _suit_xla(folder: str) -> None:
    if in_bucket(folder):  # XLA's own caches for a GPU need a local folder
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def _drop_failed_entries(folder: Path) -> None:
    """JAX only warns of an entry that a full disk or a kill cut off, and never replaces it."""
    usual = warnings.showwarning

    def show(message: Warning | str, *rest: object) -> None:
        if not (failed := _FAILED.match(str(message))):
            usual(message, *rest)  # type: ignore[arg-type]
            return
        with contextlib.suppress(OSError):
            for path in folder.glob(f"{glob.escape(failed[1])}-*"):
                path.unlink()

    warnings.filterwarnings("always", _FAILED.pattern)
    warnings.showwarning = show  # type: ignore[assignment]
