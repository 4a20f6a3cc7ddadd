"""Telling a user's parts apart without storing them: by their names, numbers and code."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, ModuleType

import jax
import numpy as np
import optax

from jaxenv.core.params import as_json
from jaxenv.io.files import content_hash

_DEEPEST = 4
_LIBRARIES = ("agents", "chex", "flax", "jax", "jaxenv", "numpy", "optax")


def is_plain(value: object) -> bool:
    """Whether JSON can hold a setting."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, str | int | float | np.generic | None)


def qualified(part: object) -> str:
    """`module:Name` of a class or function, or of an object's class."""
    if isinstance(part, ModuleType):
        return part.__name__
    kind = part if inspect.isclass(part) or inspect.isfunction(part) else type(part)
    return f"{kind.__module__}:{kind.__qualname__}"


def identify(part: object) -> str:
    """A user's part by its name and the numbers in it, which tell two lambdas apart."""
    if is_plain(part):
        return str(part)
    name = qualified(part.func if isinstance(part, functools.partial) else part)
    if name.startswith("optax") and isinstance(part, tuple):
        name = "optax"
    numbers = ", ".join(dict.fromkeys(_contents(part, "", _DEEPEST)))
    return f"{name}({numbers})" if numbers else name


def _contents(part: object, name: str, depth: int) -> Iterator[str]:
    inner: list[tuple[str, object]] = []
    if isinstance(part, int | float | np.number | np.ndarray | jax.Array):
        yield f"{name}={as_json(part)}".lstrip("=")
    elif isinstance(part, functools.partial):
        inner = [("", part.func), ("", part.args), *part.keywords.items()]
    elif isinstance(part, tuple | list):
        inner, depth = [(name, each) for each in part], depth + 1
    elif inspect.isfunction(part):
        variables = inspect.getclosurevars(part)
        inner = list(variables.nonlocals.items())
        if part.__module__.partition(".")[0] == "optax":
            yield part.__qualname__.partition(".")[0]
        else:
            inner += [("", part.__code__.co_consts), ("", part.__defaults__)]
            inner += [(k, v) for k, v in variables.globals.items() if isinstance(v, int | float)]
    elif isinstance(part, optax.MultiSteps) or (
        dataclasses.is_dataclass(part) and not inspect.isclass(part)
    ):
        inner = list(vars(part).items())
    for each_name, each in inner if depth else ():
        yield from _contents(each, each_name, depth - 1)


def code_hash(part: object) -> str:
    """A hash of what the user's functions in a part do. Comments and line numbers do not count."""
    return content_hash(repr(list(_instructions(part, _DEEPEST))).encode())


def _instructions(part: object, depth: int) -> Iterator[object]:
    inner: Iterable[object] = ()
    if isinstance(part, CodeType):
        for each in dis.get_instructions(part):
            if isinstance(each.argval, CodeType):
                yield from _instructions(each.argval, depth)
            else:  # the order of a set changes from process to process
                is_set = isinstance(each.argval, frozenset)
                yield each.opname, sorted(map(repr, each.argval)) if is_set else each.argval
    elif inspect.isfunction(part):
        variables = inspect.getclosurevars(part)
        helpers = [v for v in variables.globals.values() if inspect.isfunction(v)]
        inner = [*variables.nonlocals.values(), *helpers]
        if part.__module__.partition(".")[0] not in _LIBRARIES:
            yield from _instructions(part.__code__, depth)
    elif isinstance(part, functools.partial):
        inner = [part.func, *part.args, *part.keywords.values()]
    elif isinstance(part, tuple | list):
        inner, depth = part, depth + 1
    elif dataclasses.is_dataclass(part) and not inspect.isclass(part):
        inner = vars(part).values()
    elif callable(part) and hasattr(part, "__wrapped__"):  # such as a jitted function
        inner = [part.__wrapped__]
    for each_part in inner if depth else ():
        yield from _instructions(each_part, depth - 1)
