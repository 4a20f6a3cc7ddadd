"""Reinforcement-learning environments for image tasks, as pure JAX functions.

`jaxenv.make` gives a standard task, and `jaxenv.evaluate` scores a policy on it. They, and packages
such as `jaxenv.coding`, load on first use. The public interface of each package is its `__all__`.
"""

import importlib
import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxenv import adapters, coding, coloring, core, sequences, suite, testing
    from jaxenv.suite import evaluate, make, register, registered

__all__ = [
    "__version__",
    "adapters",
    "coding",
    "coloring",
    "core",
    "evaluate",
    "make",
    "register",
    "registered",
    "sequences",
    "suite",
    "testing",
]
__version__ = "0.4.0"


def __getattr__(name: str) -> object:
    if name in ("evaluate", "make", "register", "registered"):
        return getattr(importlib.import_module("jaxenv.suite"), name)
    if name not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise AttributeError(f"module 'jaxenv' has no attribute {name!r}")
    return importlib.import_module(f"jaxenv.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
