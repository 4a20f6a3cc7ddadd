"""Finding a user's own part by its name."""

from __future__ import annotations

import importlib
import inspect
import os
import re
import sys

from jaxenv.core.errors import InputError, check_choice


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


def instance(part: object) -> object:
    """As `find`, but a class or function that needs no argument is called."""
    found = find(part)
    if not (inspect.isclass(found) or inspect.isfunction(found)):
        return found
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise InputError(f"{part}: {error}; give it defaults, or name an instance") from error
    return found()
