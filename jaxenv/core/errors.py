"""The one error for bad input, the one warning, and checks that raise them."""

from __future__ import annotations

import contextlib
import difflib
import importlib
import json
import warnings
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType, UnionType

import jax


class InputError(ValueError):
    """A file or setting that cannot be used. The message names it and the cause, in one line."""


class InputWarning(UserWarning):
    """Input that was read by a guess, or in part. The message names what would settle it."""


def remark(message: str, place: object = None) -> None:
    """Warn about some input, in one line."""
    warnings.warn(message if place is None else f"{place}: {message}", InputWarning, stacklevel=1)


class Remarks(contextlib.AbstractContextManager):
    """Gathers what there is to say of many files, and says each thing once when the block ends."""

    def __init__(self) -> None:
        self._places: dict[str, set[str]] = {}

    def about(self, place: object) -> Callable[[str], None]:
        """A function that takes the messages on one file, from any thread."""
        return lambda message: self._places.setdefault(message, set()).add(str(place))

    def __exit__(self, *_: object) -> None:
        for message, places in sorted(self._places.items()):
            remark(message, min(places) + f" and {len(places) - 1:,} more" * (len(places) > 1))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise not_installed(module, extra) from error


def not_installed(module: str, extra: str) -> InputError:
    """The error for a missing optional dependency."""
    return InputError(
        f"{module} is not installed; in the jaxenv checkout, run: pip install '.[{extra}]'"
    )


def check_choice(setting: str, value: object, choices: Iterable[str]) -> None:
    """Refuse a value that is not among the choices, naming the nearest one."""
    choices = list(choices)
    if value in choices:
        return
    nearest = difflib.get_close_matches(str(value), choices, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    raise InputError(f"unknown {setting} {value!r}; {hint}")


def check_positive(**settings: float) -> None:
    """Refuse any setting that is not a finite number above zero."""
    for name, value in settings.items():
        if _is_known(value) and not 0 < value < float("inf"):
            raise InputError(f"{name} must be above 0, not {value}")


def check_not_negative(**settings: float) -> None:
    """Refuse any setting that is not a finite number, 0 or above."""
    for name, value in settings.items():
        if _is_known(value) and not 0 <= value < float("inf"):
            raise InputError(f"{name} must be 0 or above, not {value}")


def check_fraction(**settings: float) -> None:
    """Refuse any setting outside 0 to 1."""
    for name, value in settings.items():
        if _is_known(value) and not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, not {value}")


def _is_known(value: object) -> bool:
    """A setting is None until it is resolved, and traced in a sweep."""
    return not isinstance(value, jax.core.Tracer | None)


def check_seed(seed: int, count: int = 1) -> None:
    """Refuse `count` consecutive seeds that do not all fit in 31 bits."""
    if not 0 <= seed <= 2**31 - count:
        raise InputError(f"seed must be from 0 to {2**31 - count}, not {seed}")


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Put a file's name in front of any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{path}: {error}") from error


def check_fields(stored: object, **kinds: type | UnionType) -> None:
    """Refuse a JSON object in which one of these fields is missing or of another type."""
    if not isinstance(stored, dict):
        raise InputError(f"it has {json.dumps(stored)[:40]} where an object belongs")
    for name, kind in kinds.items():
        if not isinstance(stored.get(name), kind):
            found = json.dumps(stored[name])[:40] if name in stored else "missing"
            raise InputError(f"its {name} is {found}")


def printable(text: str) -> str:
    """Text that can be drawn. The bytes of a file name that are not UTF-8 become escapes."""
    return text.encode(errors="backslashreplace").decode()


def first_line(error: BaseException) -> str:
    """A library's exception as one line, for quoting in our own message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
