"""Taking an environment into another process."""

from __future__ import annotations

import dataclasses
import importlib
import os
from collections.abc import Callable
from types import ModuleType

from jax._src import xla_bridge

from jaxenv.core import InputError
from jaxenv.core.types import AnyEnv
from jaxenv.core.wrappers import Wrapper

_is_unsafe_fork = False


def _after_fork() -> None:
    global _is_unsafe_fork
    _is_unsafe_fork = xla_bridge.backends_are_initialized()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def check_not_forked() -> None:
    """A fork has none of JAX's threads, and would wait for them forever."""
    if _is_unsafe_fork:
        raise InputError(
            "JAX cannot run in a forked process; use gymnasium.make_vec without a "
            'vectorization_mode, which is faster too, or pass vector_kwargs={"context": "spawn"}'
        )


def picklable(env: AnyEnv) -> object:
    """What pickles as an environment. A module cannot be pickled, so it goes by its name."""
    if isinstance(env, Wrapper):
        _, *others = (getattr(env, field.name) for field in dataclasses.fields(env))
        return _Call(type(env), (picklable(env.env), *others))
    return _Call(importlib.import_module, (env.__name__,)) if isinstance(env, ModuleType) else env


@dataclasses.dataclass(frozen=True)
class _Call:
    function: Callable[..., object]
    arguments: tuple[object, ...]

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return self.function, self.arguments
