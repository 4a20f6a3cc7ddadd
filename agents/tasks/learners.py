"""The learners that come with jaxenv. A new file at the top of `agents/` is found by itself."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil

import agents
from agents.training import Learner

_NOT_LEARNERS = {
    "cli",
    "common",
    "hevc",
    "measurements",
    "recording",
    "reports",
    "runs",
    "segmentation",
    "store",
    "tasks",
}


@functools.cache
def built_in(family: str) -> dict[str, type[Learner]]:
    """Those that list a family of tasks, such as "coding" or "gym:", in their `families`."""
    names = {module.name for module in pkgutil.iter_modules(agents.__path__)} - _NOT_LEARNERS
    modules = (importlib.import_module(f"agents.{name}") for name in sorted(names))
    classes = (kind for each in modules for _, kind in inspect.getmembers(each, inspect.isclass))
    named = {vars(kind).get("agent_name"): kind for kind in classes if issubclass(kind, Learner)}
    return {name: kind for name, kind in named.items() if name and family in kind.families}
