"""The one error for bad input, and checks that raise it."""

from __future__ import annotations

import contextlib
import difflib
import importlib
from collections.abc import Iterable, Iterator
from types import ModuleType

import jax


class InputError(ValueError):
    """A file or setting that cannot be used. The message names it and the cause, in one line."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{module} is not installed; in the jaxenv checkout, run: pip install '.[{extra}]'"
        ) from error


def check_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not among the choices, naming the nearest one."""
    choices = list(choices)
    if value in choices:
        return
    nearest = difflib.get_close_matches(str(value), choices, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    raise InputError(f"unknown {setting} {value!r}; {hint}")


def check_positive(**settings: float) -> None:
    """Refuse any setting that is not a finite number above zero. A sweep's traced ones pass."""
    for name, value in settings.items():
        if not isinstance(value, jax.core.Tracer) and not 0 < value < float("inf"):
            raise InputError(f"{name} must be above 0, not {value}")


def check_not_negative(**settings: float) -> None:
    """Refuse any setting that is not a finite number, 0 or above."""
    for name, value in settings.items():
        if not isinstance(value, jax.core.Tracer) and not 0 <= value < float("inf"):
            raise InputError(f"{name} must be 0 or above, not {value}")


def check_fraction(**settings: float) -> None:
    """Refuse any setting outside 0 to 1."""
    for name, value in settings.items():
        if not isinstance(value, jax.core.Tracer) and not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")


def check_seed(seed: int, count: int = 1) -> None:
    """Refuse `count` consecutive seeds that do not all fit in 31 bits."""
    if not 0 <= seed <= 2**31 - count:
        raise InputError(f"seed must be from 0 to {2**31 - count}, not {seed}")


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Name the file in any fault that the block finds in its contents."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (KeyError, IndexError, TypeError) as error:
        raise InputError(f"{path}: damaged contents ({first_line(error)})") from error


def first_line(error: BaseException) -> str:
    """A library's exception as one line, for quoting in our own message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
