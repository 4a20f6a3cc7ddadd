"""What `jaxenv train` can train on: one function for each family, from its values to a `Task`."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable

import jaxenv
from agents.tasks.control import EpisodeOptions, episodic_task
from agents.tasks.learners import learners
from agents.training import Learner
from agents.training.learner import field_names
from jaxenv.core import Env
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.types import AnyEnv, Json, PyTree
from jaxenv.suite import Task, registry

__all__ = ["default_agent"]

# Each family's module, flags and function. One's extras never burden another.
_FAMILIES = {
    "coding": ("coding", "CodingOptions", "coding_task"),
    "coloring": ("coloring", "ColoringOptions", "coloring_task"),
    "world-model": ("world_model", "RecordingOptions", "world_model_task"),
    "model:": ("world_model", "LearnedOptions", "learned_task"),
    "gymnax:": ("control", "EpisodeOptions", "gymnax_task"),
    "gym:": ("control", "GymOptions", "gym_task"),
}


@dataclasses.dataclass(frozen=True)
class _NoOptions:
    """A named task's data and rules are fixed, so that scores compare."""


def default_agent(
    task: str, params: object, agent: str | None = None, **settings: PyTree
) -> Learner:
    """The learner that `jaxenv train` would use, with a value for every setting.

    Args:
        task: such as "Coding-v0", "coding", "coloring", "world-model" or "gymnax:CartPole-v1".
        params: what it is to train on.
        agent: such as "ppo"; by default the task's first.
        **settings: changes, such as `total_steps=` or `network=`.
    """
    offered = learners(task_for(task, {}), lambda: params)
    check_choice(f"agent for {task}:", agent := agent or next(iter(offered)), offered)
    for name in settings:
        check_choice("setting", name, field_names(offered[agent]))
    return dataclasses.replace(offered[agent], **settings).resolved(params)


def task_for(name: str, values: Json, env: AnyEnv | None = None, params: object = None) -> Task:
    """The task of a name such as "coding", with the values of its flags or of a stored run.

    `env` is a user's environment, and `params` stand in for the defaults of one without data.
    """
    if name in registry.TASKS:
        return registry.named(name).changed(values)
    if own := _in_own_folder(name) if is_ours(name) else env:
        return episodic_task(name, values, own, params)
    build = _family(name)[1]
    return build(name, values, params) if name.startswith("gymnax:") else build(name, values)


def options_for(name: str) -> PyTree:
    """A task's flags, at their defaults."""
    if name in registry.TASKS:
        return _NoOptions()
    is_own = _in_own_folder(name) or (":" in name and not is_ours(name))
    return EpisodeOptions() if is_own else _family(name)[0]()


def is_ours(name: str) -> bool:
    """Whether a name needs none of a user's code, as `module:Name` does."""
    family, colon, _ = name.partition(":")
    return family + colon in (*_FAMILIES, *registry.TASKS) or _in_own_folder(name) is not None


def family_of(name: str) -> str:
    """For a named task, the family that has its environment, and takes other data."""
    return getattr(registry.TASKS[name].env, "task_name", name) if name in registry.TASKS else name


def _family(name: str) -> tuple[type, Callable[..., Task]]:
    family, colon, member = name.partition(":")
    check_choice("environment", family + colon, (*_FAMILIES, *registry.TASKS))
    if colon and not member:
        raise InputError(f"put a name after {name!r}, as in gymnax:CartPole-v1")
    module, options, function = _FAMILIES[family + colon]
    found = importlib.import_module(f"agents.tasks.{module}")
    return getattr(found, options), getattr(found, function)


def _in_own_folder(name: str) -> AnyEnv | None:
    """The environment `jaxenv/NAME/`, if there is one and it has no family of its own."""
    found = None if name in _FAMILIES else getattr(jaxenv, name, None)
    return found if isinstance(found, Env) else None
