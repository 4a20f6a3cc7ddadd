"""A user's environment, task or agent, found as `module:Name`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from agents.training import Agent, Learner
from jaxenv.core import InputError
from jaxenv.core.imports import find
from jaxenv.suite import registry


def registered(name: str) -> str:
    """A name as it is; but of `module:Name-v0`, the task that importing the module registers."""
    module, colon, task = name.partition(":")
    if not colon or module in ("gym", "gymnax", "model") or not registry.NAME.fullmatch(task):
        return name
    find(f"{module}:")
    return registry.named(task).name


def learner(part: object, defaults: Iterable[Learner]) -> Learner:
    """From a name, a class or an instance."""
    kind = find(part)
    if isinstance(kind, Learner):
        return kind
    if not (inspect.isclass(kind) and issubclass(kind, Learner)):
        raise InputError(f"{part} must be a subclass of agents.training.Agent")
    envs = [each.env for each in defaults if isinstance(each, Agent)][: issubclass(kind, Agent)]
    try:
        return kind(*envs)
    except TypeError as error:
        raise InputError(f"cannot make {part}: {error}") from error
