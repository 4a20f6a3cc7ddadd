"""Tasks by name: adding one, making its environment, and scoring a policy on it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from jaxenv.core import InputError
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.rollouts import Policy
from jaxenv.core.types import AnyEnv, PyTree, Tree, checked_env, default_params_of
from jaxenv.suite.environment import Environment
from jaxenv.suite.evaluation import Evaluation
from jaxenv.suite.runs import AnyPolicy, Trained, entry_of, judged
from jaxenv.suite.scoring import keyed
from jaxenv.suite.standard import STANDARD
from jaxenv.suite.task import Task

NAME = re.compile(r"[\w.-]+-v\d+")
TASKS = dict(STANDARD)


def register(
    name: str,
    env: AnyEnv,
    params: Callable[..., object] | object = None,
    *,
    optimum: Policy | float | None = None,
    baseline: Policy | float | None = None,
    episodes: int = 256,
    budget: int | None = None,
    summary: str = "",
) -> None:
    """Add a task of your own, to make, train and score by its name.

    It is scored on fixed keys, which are the same for every policy and differ between the splits.

    Args:
        name: with a version, as in "Guess-v0". Registering a name of your own again replaces it.
        env: the environment.
        params: its parameters, or a function `(split, **settings)` that gives them; by default the
            environment's `default_params()`.
        optimum: what scores 1: a policy `(key, observation) -> action`, or a mean return. Without
            it, the task has returns and no score.
        baseline: likewise what scores 0; by default random play.
        episodes: how many a score is the mean of.
        budget: the environment steps that agents train for.
        summary: a line for `jaxenv list`.
    """
    if not NAME.fullmatch(name) or name in STANDARD:
        raise InputError(f"a task needs a new name with a version, as in Guess-v0, not {name!r}")
    check_positive(episodes=episodes, budget=1 if budget is None else budget)
    env = checked_env(env)

    def data(split: str, **settings: object) -> object:
        if callable(params):
            return params(split, **settings)
        if settings:
            raise InputError(f"{name} takes no settings; register it with a function for params")
        return default_params_of(env) if params is None else params

    scorer = keyed(episodes, baseline, optimum)
    TASKS[name] = Task(name, env, {}, data, scorer, summary or "a task of your own", budget)


def registered() -> tuple[str, ...]:
    """The names that `make` takes."""
    return tuple(TASKS)


def make(name: str, split: str = "train", **settings: object) -> tuple[Environment, PyTree]:
    """A named task's environment and parameters. A standard task's data comes with jaxenv.

    Args:
        name: one of `registered()`.
        split: "train"; "validation", to tune on; or "test", which `evaluate` scores on.
        **settings: changes to the settings of its `Params`. A score is then not the standard one.
    """
    task = named(name).changed(settings)
    return environment(task), task.params(split)


def evaluate(
    task: str | Environment,
    policy: AnyPolicy,
    *,
    split: str = "test",
    memory: Tree = None,
    jit: bool = True,
    **settings: object,
) -> Evaluation:
    """Score a policy on a task's fixed episodes. The same policy always gets the same score.

    Args:
        task: a name, or an environment from `make`, which brings the settings that it was given.
        policy: `(key, observation) -> action` for one episode, which runs under `jit` and `vmap`;
            or a run, from `fit` or `runs.load`, which is scored by the mean of its seeds.
        split: as for `make`. Only the test split's score is standard.
        memory: a policy's first memory. The policy is then
            `(key, observation, memory) -> (action, memory)`.
        jit: False plays the episodes one after another on the host, with NumPy observations, so
            the policy may be any Python code. Its `reset()`, if it has one, begins each episode.
        **settings: as for `make`.
    """
    if isinstance(task, Environment):
        settings, task = task.changes | settings, task.name
    found = score(named(task).changed(settings), policy, split, "policy", None, memory, jit)
    return dataclasses.replace(found, table={"policy": found.table["policy"]} | found.table)


def score(
    task: Task,
    policy: AnyPolicy,
    split: str,
    label: str,
    folder: Path | None,
    memory: Tree = None,
    jit: bool = True,
) -> Evaluation:
    """What `evaluate` and `runs.evaluate` both do. Pictures are left in `folder`."""
    entry = entry_of(policy, task.params(split), memory, jit)
    found = task.scorer(task, entry._replace(label=label, folder=folder), split)
    return judged(found, task, split, policy if isinstance(policy, Trained) else None)


def named(name: str) -> Task:
    """A registered task."""
    check_choice("task", name, TASKS)
    return TASKS[name]


def environment(task: Task) -> Environment:
    """A named task's environment."""
    return Environment(task.env, task.name, task.budget, task.changes)
