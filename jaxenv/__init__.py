"""Reinforcement-learning environments for image tasks, as pure JAX functions.

`jaxenv.coding` and the other packages load on first use. The public interface of each is its
`__all__`.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jaxenv import adapters, coding, coloring, core, sequences, testing

__all__ = ["__version__", "adapters", "coding", "coloring", "core", "sequences", "testing"]
__version__ = "0.3.0"


def __getattr__(name: str) -> ModuleType:
    if name not in {module.name for module in pkgutil.iter_modules(__path__)}:
        raise AttributeError(f"module 'jaxenv' has no attribute {name!r}")
    return importlib.import_module(f"jaxenv.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
