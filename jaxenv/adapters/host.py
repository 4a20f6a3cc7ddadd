"""Ordinary Gymnasium environments, which step on the host."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxenv.core import Box, Discrete, InputError
from jaxenv.core.errors import first_line, import_extra


def make_env(name: str, **options: Any) -> Any:
    """`gymnasium.make`, which here also finds Atari games and fails in one line."""
    gymnasium = import_extra("gymnasium", "gym")
    if name.startswith("ALE/") or "NoFrameskip" in name:
        ale = import_extra("ale_py", "atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make {name}: {first_line(error)}") from error


def from_gymnasium_space(space: Any) -> Box | Discrete:
    """Our space for a Gymnasium `Box` or `Discrete`. A discrete value counts from its `start`."""
    kinds = import_extra("gymnasium", "gym").spaces
    if isinstance(space, kinds.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, kinds.Box):
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(space.dtype)).type
        return Box(space.low, space.high, space.shape, dtype)
    raise InputError(f"Gymnasium's {type(space).__name__} space is not supported: {space}")
