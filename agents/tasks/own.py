"""A user's environment, agent or network, found as `module:Name`."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

from agents.training import Agent, Learner
from jaxenv.core import Env, InputError
from jaxenv.core.imports import find, instance
from jaxenv.core.types import AnyEnv

_FUNCTIONS = ("reset", "step", "observation_space", "action_space", "max_steps")


def environment(part: object) -> AnyEnv:
    """From a name, a class that needs no argument, an object or a module."""
    env = instance(part)
    if not isinstance(env, Env):
        missing = [name for name in _FUNCTIONS if name not in dir(env)]
        raise InputError(f"{part} is not an environment: it lacks {', '.join(missing)}")
    return env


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
