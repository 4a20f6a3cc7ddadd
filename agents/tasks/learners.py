"""The learners that suit a task. A new file at the top of `agents/` is found by itself."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from collections.abc import Callable

import agents
from agents.dqn import DQN
from agents.training import Learner
from agents.world_model import WorldModel
from jaxenv.adapters.host import is_atari_screen
from jaxenv.core import Discrete
from jaxenv.core.types import PyTree, traits_of
from jaxenv.suite import Task, registry

_ROOMS = "cli common hevc measurements recording reports runs segmentation store tasks".split()  # noqa: SIM905
_ONLY_DEFAULT = {"coloring": "counterfactual", "model:": "ppo"}


def learners(task: Task, params: Callable[[], object] | None = None) -> dict[str, Learner]:
    """Each agent that suits a task, by name. With a way to get `params`, the default is first."""
    env: PyTree = registry.environment(task) if task.summary else task.env
    family = getattr(task.env, "task_name", None) or "".join(task.name.partition(":")[:2])
    if family == "world-model":
        return {family: WorldModel()}
    if task.name == "coding" and task.settings.get("preset") == "paper":
        return {"dqn": DQN.paper(env)}
    kinds: dict[str, PyTree] = built_in(family) or built_in("jax")
    first = [_ONLY_DEFAULT.get(family) or _best(env, params)] if params else []
    return {name: kinds[name](env) for name in (*first, *kinds)}


@functools.cache
def built_in(family: str) -> dict[str, type[Learner]]:
    """Those that list a family of tasks, such as "coding" or "gym:", in their `families`."""
    names = {module.name for module in pkgutil.iter_modules(agents.__path__)} - {*_ROOMS}
    modules = (importlib.import_module(f"agents.{name}") for name in sorted(names))
    classes = (kind for each in modules for _, kind in inspect.getmembers(each, inspect.isclass))
    named = {vars(kind).get("agent_name"): kind for kind in classes if issubclass(kind, Learner)}
    return {name: kind for name, kind in named.items() if name and family in kind.families}


def _best(env: PyTree, find: Callable[[], object]) -> str:
    if isinstance(env, str):  # an Atari game's screen suits the model of sprites
        return "model-based" if is_atari_screen(env) else "hierarchy"
    if (traits := traits_of(env, params := find())).tabulated:
        if not traits.linked:
            return "all-actions"
        # Evolution strategies plan best, but need many steps, and cannot learn from pixels.
        return "ppo" if traits.pixels or traits.step_budget else "es"
    return "pqn" if isinstance(env.action_space(params), Discrete) else "ppo"
