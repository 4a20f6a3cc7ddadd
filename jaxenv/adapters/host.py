"""Ordinary Gymnasium environments, which step on the host."""

from __future__ import annotations

import importlib.util
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxenv.core import Box, Discrete, InputError
from jaxenv.core.errors import first_line, import_extra

if TYPE_CHECKING:
    import gymnasium


def make_env(name: str, **options: object) -> gymnasium.Env:
    """`gymnasium.make`, which here also finds Atari games and fails in one line."""
    gymnasium = import_extra("gymnasium", "gym")
    is_atari = name.startswith("ALE/") or "NoFrameskip" in name
    # Ids such as Pong-v4 exist only once ale_py has been imported.
    is_unknown = name not in gymnasium.registry and ":" not in name
    if is_atari or (is_unknown and importlib.util.find_spec("ale_py")):
        ale = import_extra("ale_py", "atari")
        ale.ALEInterface.setLoggerMode(ale.LoggerMode.Error)
    try:
        return gymnasium.make(name, **options)
    except (gymnasium.error.Error, ImportError) as error:
        hint = "" if importlib.util.find_spec("ale_py") else " Atari games need the atari extra."
        raise InputError(f"cannot make {name}: {first_line(error)}{hint * is_unknown}") from error


def is_atari_screen(name: str) -> bool:
    """Whether an id is that of an Atari game which shows its screen. It imports no user's code."""
    if ":" in name or not importlib.util.find_spec("ale_py"):
        return False
    import_extra("ale_py", "atari")
    spec = import_extra("gymnasium", "gym").registry.get(name)
    return bool(spec) and "ale_py" in str(spec.entry_point) and spec.kwargs.get("obs_type") != "ram"


def first_value(space: gymnasium.Space) -> int:
    """What a discrete space counts from; 0 for any other."""
    is_discrete = isinstance(space, import_extra("gymnasium", "gym").spaces.Discrete)
    return int(vars(space)["start"]) if is_discrete else 0


def from_gymnasium_space(space: gymnasium.Space) -> Box | Discrete:
    """Our space for a Gymnasium `Box` or `Discrete`. A discrete value counts from its `start`."""
    kinds = import_extra("gymnasium", "gym").spaces
    if isinstance(space, kinds.Discrete):
        return Discrete(int(space.n))
    if isinstance(space, kinds.Box):
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(space.dtype)).type
        return Box(space.low, space.high, space.shape, dtype)
    raise InputError(f"Gymnasium's {type(space).__name__} space is not supported: {space}")
