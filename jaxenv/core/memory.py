"""How much memory there is, and host arrays that a CPU device can use in place."""

from __future__ import annotations

import contextlib
import math
import os
import sys
from pathlib import Path

import jax
import numpy as np
from numpy.typing import DTypeLike

from jaxenv.core.errors import InputError


def host_bytes() -> int:
    """This machine's memory, or what its container allows."""
    if sys.platform == "win32":
        return sys.maxsize
    size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # it reads "max" where there is no limit
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size


def device_bytes() -> int | None:
    """One accelerator's memory; None for a CPU."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def check_memory(what: str, size: int, available: int | None = None) -> None:
    """Refuse `size` bytes where that exceeds `available`, by default this machine's memory."""
    available = available or host_bytes()
    if size > available:
        raise InputError(
            f"{what} needs {size / 1e9:,.1f} GB, but there are {available / 1e9:,.1f} GB of memory"
        )


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """An array on a 64-byte boundary, which JAX on a CPU uses in place instead of copying."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    check_memory("the dataset", size)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)
