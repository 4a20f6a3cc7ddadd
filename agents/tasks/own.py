"""A user's environment, agent or network, found as `module:Name`."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
from collections.abc import Iterable

from agents.training import Agent, Learner
from agents.training.config import settings
from jaxenv.core import Env, InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.types import AnyEnv

_FUNCTIONS = ("reset", "step", "observation_space", "action_space", "max_steps")


def find(part: object) -> object:
    """What "module:Name" stands for, looking first in the working folder. Others stay as given.

    Call it only with a name that the user gave, never with one from a file.
    """
    if not isinstance(part, str):
        return part
    spelled = re.fullmatch(r"(\w+(?:\.\w+)*?)(?:\.py)?:([\w.]*)", part)
    if spelled is None:
        raise InputError(f"{part!r} must be module:Name, for a module in this folder or installed")
    module, name = spelled.groups()
    sys.path.insert(0, os.getcwd())
    importlib.invalidate_caches()
    try:
        found: object = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise InputError(f"{part}: no module {module}, in this folder or installed") from error
    finally:
        sys.path.remove(os.getcwd())
    for step in filter(None, name.split(".")):
        check_choice(f"name in {module}:", step, dir(found))
        found = getattr(found, step)
    return found


def environment(part: object) -> AnyEnv:
    """From a name, a class that needs no argument, an object or a module."""
    env: object = find(part)
    if inspect.isclass(env) or inspect.isfunction(env):
        try:
            inspect.signature(env).bind()
        except TypeError as error:
            raise InputError(f"{part}: {error}; give it defaults, or name an instance") from error
        env = env()
    if not isinstance(env, Env):
        missing = [name for name in _FUNCTIONS if name not in dir(env)]
        raise InputError(f"{part} is not an environment: it lacks {', '.join(missing)}")
    return env


def learner(part: object, defaults: Iterable[Learner]) -> Learner:
    """From a name, a class or an instance. A subclass of a task's agent gets that one's tuning."""
    kind, ours = find(part), list(defaults)
    if isinstance(kind, Learner):
        return kind
    if not (inspect.isclass(kind) and issubclass(kind, Learner)):
        raise InputError(f"{part} must be a subclass of agents.training.Agent")
    envs = [each.env for each in ours if isinstance(each, Agent)][: issubclass(kind, Agent)]
    make = functools.partial(kind, *envs)
    try:
        plain = make()
    except TypeError as error:
        raise InputError(f"cannot make {part}: {error}") from error
    for tuned in ours:
        if isinstance(plain, type(tuned)):
            base = {field.name: field.default for field in dataclasses.fields(tuned)}
            return make(**{k: v for k, v in settings(tuned).items() if vars(plain)[k] == base[k]})
    return plain
