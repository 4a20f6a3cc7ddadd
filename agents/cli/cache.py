"""Compiled programs, kept from one command to the next."""

from __future__ import annotations

import contextlib
import os
import platform
import warnings

import jax
import platformdirs

_MOST_BYTES = 2**30
_LEAST_SECONDS = 0.1


def keep_programs() -> None:
    """Use the user's cache folder, unless JAX has been given one. It is fine if none can be had."""
    if jax.config.jax_compilation_cache_dir or not jax.config.jax_enable_compilation_cache:  # type: ignore[attr-defined]
        return
    # A program is compiled for one processor, and a cluster's machines may share a home folder.
    folder = platformdirs.user_cache_path("jaxenv") / "compiled" / platform.node()
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
        # JAX compiles again after a full disk or a cut-off entry.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
