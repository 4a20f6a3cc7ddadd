"""What the suite asks of a trained run, and the rules that make its score a standard one."""

from __future__ import annotations

import dataclasses
import os
from typing import Protocol, Self, TypeAlias, runtime_checkable

import numpy as np

from jaxenv.core import EnvParams, InputError
from jaxenv.core.rollouts import Policy, RecurrentPolicy
from jaxenv.core.types import Json, Tree, Weights
from jaxenv.suite.episodes import Entry, Function, Player
from jaxenv.suite.evaluation import Evaluation
from jaxenv.suite.published import best_known
from jaxenv.suite.task import Task

_ROUNDING = 1.01  # a budget is not passed by rounding up to whole updates


@runtime_checkable
class Trained(Protocol):
    """A run, from `fit` or `runs.load`."""

    @property
    def agent(self) -> Player:
        """What plays."""

    @property
    def config(self) -> Json:
        """What it was trained on, and how."""

    @property
    def seen(self) -> np.ndarray | None:
        """uint64: a hash of each example that it learned from."""

    def best_setting(self) -> Self:
        """Every seed of its best swept setting."""

    def seed_policies(self, params: object) -> tuple[list[Weights], int]:
        """The weights of each seed that did not diverge, and which of them is the best."""


AnyPolicy: TypeAlias = Policy | RecurrentPolicy | Trained


def entry_of(policy: AnyPolicy, params: object, memory: Tree = None, jit: bool = True) -> Entry:
    """What plays, for any form of a policy."""
    if isinstance(policy, str | os.PathLike):
        raise InputError(f"open the run first, with agents.runs.load({os.fspath(policy)!r})")
    if isinstance(policy, Trained):
        weights, best = (run := policy.best_setting()).seed_policies(params)
        if isinstance(params, EnvParams):
            params.check_like(run.config["params"], f"a run on {run.config['environment']}")
        return Entry(run.agent, weights, shown=best)
    if not callable(policy):
        raise InputError(
            f"a policy is a function (key, observation) or a run, not a {type(policy).__name__}"
        )
    return Entry(Function(policy, jit), [memory])


def judged(found: Evaluation, task: Task, split: str, run: Trained | None) -> Evaluation:
    """An evaluation with its task, and with every reason why it is not a standard score."""
    changes, caveats, notes = task.changes | task.weights, [], [*found.notes]
    if changes:
        listed = ", ".join(f"{name}={value}" for name, value in changes.items())
        caveats.append(f"This is not the standard task: {listed}.")
    if split != "test":
        caveats.append(f"This is the {split} split, and only the test split's score is standard.")
    if run is not None:
        found, caveats = _with_run(found, task, split, run, caveats)
        notes = [*found.notes]
    if task.summary:
        track = f"Track: {found.track}." if found.track else ""
        best = "" if changes or split != "test" else best_known(task.name)
        notes = [*filter(None, (found.summary, track, best)), *caveats, *notes]
    else:
        caveats.append("Only a named task has standard scores.")
    return dataclasses.replace(
        found, task=task.name, changes=changes, caveats=tuple(caveats), notes=tuple(notes)
    )


def _with_run(
    found: Evaluation, task: Task, split: str, run: Trained, caveats: list[str]
) -> tuple[Evaluation, list[str]]:
    config, seen = run.config, run.seen
    if task.budget and (steps := config["steps"]) > task.budget * _ROUNDING:
        caveats.append(f"It trained for {steps:,} steps, beyond the budget of {task.budget:,}.")
    if config["init"]:
        caveats.append("It started from another policy, whose training is not counted.")
    if lost := config["seeds"] - len(found.each):
        caveats.append(f"{lost} of its {config['seeds']} seeds diverged, and are left out.")
    found = dataclasses.replace(found, track=config["track"])
    if split != "test" or (tested := _hashes(task, "test")) is None:
        return found, caveats
    if seen is None and not task.summary:  # a run that stored none learned from its task's data
        seen = _hashes(task, "train")
    if seen is not None and (shared := int(np.isin(tested, seen).sum())):
        note = (
            f"{shared:,} of these {len(tested):,} overlap with the training data: their content is "
            "the same, so the scores may read high."
        )
        caveats.append(note)
        found = dataclasses.replace(
            found,
            title=found.title.replace("unseen ", "training " * (shared == len(tested))),
            figures=found.figures | {"overlap": shared},
            notes=(*found.notes, *[note] * (not task.summary)),
        )
    elif task.summary:
        own = [
            each for name in ("train", "validation") if (each := _hashes(task, name)) is not None
        ]
        if seen is None or not np.isin(seen, np.concatenate(own)).all():
            caveats.append("It was trained on other data than this task's.")
    return found, caveats


def _hashes(task: Task, split: str) -> np.ndarray | None:
    if (key := ("hashes", split)) not in task.cache:
        params = task.known(split)
        hashes = params.source.hashes if isinstance(params, EnvParams) else None
        task.cache[key] = hashes and hashes()
    return task.cache[key]
