"""What `jaxenv train` can train on. A task joins data, default learners and an evaluation."""

from __future__ import annotations

import dataclasses
import importlib

import jaxenv
from agents.tasks.base import Task
from agents.tasks.control import JaxTask
from agents.tasks.named import NamedTask
from agents.training import Learner
from agents.training.learner import field_names
from jaxenv.core import Env, EnvParams
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.types import AnyEnv, PyTree

__all__ = ["default_agent"]

# Imported on demand, so that one task's extras never burden another.
_TASKS = {
    "coding": "coding.CodingTask",
    "coloring": "coloring.ColoringTask",
    "world-model": "world_model.WorldModelTask",
    "model:": "world_model.LearnedTask",
    "gymnax:": "control.GymnaxTask",
    "gym:": "control.GymTask",
}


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
    found = default_task(task)
    found = found.like(params.describe()) if isinstance(params, EnvParams) else found
    learners = found.learners()
    check_choice(f"agent for {task}:", agent := agent or next(iter(learners)), learners)
    for name in settings:
        check_choice("setting", name, field_names(learners[agent]))
    return dataclasses.replace(learners[agent], **settings).resolved(params)


def default_task(name: str) -> Task:
    """The task that a name such as "coding" or "gymnax:CartPole-v1" stands for."""
    family, colon, member = name.partition(":")
    if env := _in_own_folder(name):
        return JaxTask.of(name, env)
    if name in jaxenv.registered():
        return NamedTask(name=name)
    check_choice("environment", family + colon, (*_TASKS, *jaxenv.registered()))
    if colon and not member:
        raise InputError(f"put a name after {name!r}, as in gymnax:CartPole-v1")
    module, task = _TASKS[family + colon].split(".")
    return getattr(importlib.import_module(f"agents.tasks.{module}"), task)(name=name)


def is_ours(name: str) -> bool:
    """Whether a name is of one of these tasks, and not a user's `module:Name`."""
    family, colon, _ = name.partition(":")
    return family + colon in (*_TASKS, *jaxenv.registered()) or _in_own_folder(name) is not None


def _in_own_folder(name: str) -> AnyEnv | None:
    """The environment `jaxenv/NAME/`, if there is one and it has no task of its own."""
    found = None if name in _TASKS else getattr(jaxenv, name, None)
    return found if isinstance(found, Env) else None
