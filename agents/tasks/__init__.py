"""What `jaxenv train` can train on. A task joins data, default learners and an evaluation."""

from __future__ import annotations

import importlib

from agents.tasks.base import Task
from jaxenv.core.errors import InputError, check_choice

__all__: list[str] = []

# Imported on demand, so that one task's extras never burden another.
_TASKS = {
    "coding": "coding.CodingTask",
    "coloring": "coloring.ColoringTask",
    "world-model": "world_model.WorldModelTask",
    "model:": "world_model.LearnedTask",
    "gymnax:": "control.GymnaxTask",
    "gym:": "control.GymTask",
}


def default_task(name: str) -> Task:
    """The task that a name such as "coding" or "gymnax:CartPole-v1" stands for."""
    family, colon, member = name.partition(":")
    check_choice("environment", family + colon, _TASKS)
    if colon and not member:
        raise InputError(f"put a name after {name!r}, as in gymnax:CartPole-v1")
    module, task = _TASKS[family + colon].split(".")
    return getattr(importlib.import_module(f"agents.tasks.{module}"), task)(name=name)
