"""Runs: opening the folder that `fit` or the command left, going on with it, and scoring it."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from agents.networks.own import NetworkFactory
from agents.store import config
from agents.store.folder import RunFolder
from agents.store.migrations import is_judged, seed_scores
from agents.tasks import family_of, is_ours, own, task_for
from agents.tasks.data import given
from agents.tasks.learners import learners
from agents.training import Agent, Learner, Run, fit
from agents.training.learner import field_names
from jaxenv import coding, coloring, sequences
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_choice, naming, remark
from jaxenv.core.imports import find, instance
from jaxenv.core.sources import hash_of
from jaxenv.core.types import AnyEnv, Json, PyTree, checked_env
from jaxenv.core.wrappers import WithTerm
from jaxenv.io.files import PathLike
from jaxenv.suite import Evaluation, Task, registry
from jaxenv.suite.evaluation import mean_row

__all__ = ["Run", "evaluate", "load", "resume", "shipped"]

_SHIPPED = {
    "coding": Path(__file__).parents[1] / "hevc" / "policy",
    "coloring": Path(__file__).parents[1] / "segmentation" / "policy",
}
_UNCHECKED = "An earlier release scored it, and could not check the rules."
_WITH_DATA = ("coding", "coloring", "world-model")


class Tested(NamedTuple):
    """One member's scores, with the `caveats`, `episode_scores` and `groups` of its evaluation."""

    row: Json
    caveats: tuple[str, ...] = ()
    episodes: np.ndarray | None = None
    groups: np.ndarray | None = None


def load(
    folder: PathLike,
    *,
    network: NetworkFactory | str | None = None,
    agent: Learner | type[Learner] | str | None = None,
    env: AnyEnv | Callable[[], AnyEnv] | str | None = None,
    params: object = None,
) -> Run:
    """Open a run folder. Its training data need not be at hand.

    A folder never makes code run. If the run used parts of your own, pass them again, as objects
    or as "module:Name". Register a task of your own first.

    Args:
        folder: on a disk, or `gs://bucket/...`.
        network: your network.
        agent: your agent's class, or the agent itself.
        env: your environment, or "module:Name-v0" for a task that the module registers.
        params: its parameters, where they are not its `default_params()`.
    """
    store, env = RunFolder(folder), own.registered(env) if isinstance(env, str) else env
    stored = store.config()
    name, is_whole = stored["environment"], isinstance(agent, Agent)
    if not is_ours(name) and registry.NAME.fullmatch(name):
        raise InputError(
            f"{store.path} was trained on your own task; register it first, or pass "
            f"--env MODULE:{name}"
        )
    # Gymnasium imports the module in an id such as "mine:Game-v0".
    is_own_id = name.startswith("gym:") and ":" in name[4:] and env not in (name, name[4:])
    needed = {
        "env": name if is_own_id or not (is_ours(name) or env) else None,
        "agent": stored["agent"] if ":" in stored["agent"] and agent is None else None,
        "network": stored["own"].get("network") if network is None else None,
    }
    if (missing := {k: v for k, v in needed.items() if v}) and not is_whole:
        flags = " ".join(f"--{k} {v.partition('(')[0]}" for k, v in missing.items())
        raise InputError(
            f"{store.path} was trained with your own code, which a folder cannot run; pass "
            f"{flags}, or give runs.load {' and '.join(f'{k}=' for k in missing)}"
        )
    played = None if is_ours(name) else checked_env(instance(env or agent.env))  # type: ignore[union-attr]
    with naming(store.path / "config.json"):
        offered = learners(task_for(name, _values(stored), played, params))
    learner = own.learner(agent, offered.values()) if agent is not None else None
    with naming(store.path / "config.json"):
        if learner is None:
            check_choice("agent", stored["agent"], offered)
        learner = config.with_settings(learner or offered[stored["agent"]], stored["settings"])
        if network is not None:
            check_choice("setting", "network", field_names(learner))
            learner = dataclasses.replace(learner, network=find(network))  # type: ignore[call-arg]
    return Run(learner, stored, store.path, params)


def shipped(task: str = "coding") -> Run:
    """The trained run that comes with jaxenv, to use or to fine-tune with `init=`."""
    check_choice("shipped policy for", task, _SHIPPED)
    return load(_SHIPPED[task])


def resume(run: Run | PathLike, total_steps: int | None = None, **options: PyTree) -> Run:
    """Finish a stored run, or train it further, on the data that it names.

    Args:
        run: a folder, or what `load` gave.
        total_steps: by default the run's own.
        **options: those of `fit` that do not shape the run, such as `callback`.
    """
    task, stored = task_of(run := as_run(run)), run.config
    if run.folder is None:
        raise InputError("only a run with a folder can be resumed")
    return fit(
        dataclasses.replace(run.agent, total_steps=total_steps or run.agent.total_steps),
        task.params(),
        seed=stored["seed"],
        seeds=stored["seeds"],
        sweep=stored["sweep"],
        validation=stored["validation"] and task.params("validation"),
        folder=run.folder,
        task=(stored["environment"], stored["task"]),
        **options,
    )


def evaluate(
    run: Run | PathLike,
    pictures: bool = False,
    *,
    split: str = "test",
    test_data: coding.Dataset | coloring.Dataset | sequences.Episodes | PathLike | None = None,
    data: PathLike | None = None,
) -> Evaluation:
    """Score a run on unseen data, beside its task's baselines. Every process must call it.

    Its first scores on its own test data are kept in its folder, for `report`.

    Args:
        run: a `Run` or a run folder.
        pictures: also leave pictures in the run's folder, and these scores in its `summary.json`.
        split: "test", "validation" or "train".
        test_data: a dataset or its file; by default what the command held out, or what `fit` left
            unused of its dataset's file.
        data: where the training data now lies, if it has moved.
    """
    run, leader = as_run(run), jax.process_index() == 0
    best, folder = run.best_member, run.folder if pictures and leader else None
    found, tested = _scored(run, split, given(data=data, test_data=test_data), folder)
    result = dataclasses.replace(found[best.label], each=[each.row for each in tested.values()])
    if len(run.members) > 1:
        by = "validation" if run.config["validation"] else "training"
        notes = [f"The run's policy is that of {best}, which had the best {by} score."]
        notes += [f"The run of {m} diverged." for i, m in enumerate(run.members) if i not in tested]
        means = {label: mean_row(each.each) for label, each in found.items() if label}
        notes, table = [*notes, *result.notes], result.table | means
        result = dataclasses.replace(result, table=table, notes=tuple(notes))
    if run.folder and leader and pictures:
        _store(RunFolder(run.folder), result, tested)
    elif split == "test" and test_data is None:
        _keep(run, result, tested)
    return result


def tested_members(run: Run | PathLike) -> dict[int, Tested]:
    """By each member's place. A run without stored scores is scored now, if it can be."""
    folder = run.folder if isinstance(run, Run) else run
    store = None if folder is None else RunFolder(folder)
    if store is None or not is_judged(store.summary(), store.config()):
        with contextlib.suppress(InputError):  # it is unfinished, or needs code or test data
            found, tested = _scored(run := as_run(run), "test", {}, None)
            _keep(run, found[run.best_member.label], tested)
            return tested
    if store is None:
        return {}
    summary, scores, groups = store.summary(), *map(store.array, ("episode_scores", "groups"))
    caveats = [member.get("caveats") for member in summary.get("members", ())]
    return {
        i: Tested(
            row,
            tuple(caveats[i]) if caveats and caveats[i] is not None else (_UNCHECKED,),
            None if scores is None else scores[i],
            groups,
        )
        for i, row in enumerate(seed_scores(summary))
        if row
    }


def as_run(run: Run | PathLike) -> Run:
    """A run, or the one in a folder."""
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"a run must be a Run or its folder, not {type(run).__name__}")
    return run if isinstance(run, Run) else load(run)


def values_of(run: Run) -> Json:
    """The settings of a run's environment, with where its data came from."""
    return run.config["params"] | run.config["task"]


def task_of(run: Run, changes: Json | None = None) -> Task:
    """The task that a run was trained on; with `changes`, its family's, which takes other data."""
    stored, env = run.config, getattr(run.agent, "env", None)
    while isinstance(env, WithTerm):  # the score is the task's own reward
        env = env.env
    if changes and (family := family_of(stored["environment"])) not in _WITH_DATA:
        raise InputError(f"{stored['environment']} takes no --data or --test-data")
    if changes:
        return task_for(family, values_of(run) | changes)
    task = task_for(stored["environment"], _values(stored), env, run.params)
    if task.name in _WITH_DATA or task.name.startswith("model:"):
        return task
    if isinstance(params := task.params(), EnvParams):
        own = params.describe()
        trained = {k: stored["params"].get(k, own[k]) for k in params.weight_names}
        return task.changed({}, {k: v for k, v in trained.items() if v != own[k]})
    is_from_fit = task.name.startswith("gymnax:") and not stored["task"]
    if is_from_fit and stored["params"]["fingerprint"] != hash_of(params):
        raise InputError(f"{run.label} was trained with other parameters; give runs.load params=")
    return task


def opened(run: Run | PathLike, family: str) -> Run:
    """A finished run of a family; of several members, the best, which a warning names."""
    if family_of(trained_on := (run := as_run(run)).config["environment"]) != family:
        raise InputError(f"{run.label} was trained on {trained_on}, not on {family}")
    _ = run.policies  # fails now, before any long work, if there is none
    if len(run.members) == 1:
        return run
    remark(f"using {run.best_member}, its best of {len(run.members)}", run.label)
    return run.best()


def _values(stored: Json) -> Json:
    """A named task needs only what was changed."""
    is_named = stored["environment"] in registry.TASKS
    return stored["task"] if is_named else stored["params"] | stored["task"]


def _scored(
    run: Run, split: str, changes: Json, folder: Path | None
) -> tuple[dict[str, Evaluation], dict[int, Tested]]:
    """Each swept setting's evaluation, and each member's part of it. The best leaves pictures."""
    best, found, tested = run.best_member, {}, {}
    for number, (label, seeds) in enumerate(run.by_setting().items()):
        if kept := np.flatnonzero(np.isfinite(seeds.scores)).tolist():
            pictures = folder if label == best.label else None
            each = found[label] = registry.score(
                task_of(seeds, changes), seeds, split, "agent", pictures
            )
            for k, seed in enumerate(kept):
                episodes = None if each.episode_scores is None else each.episode_scores[k]
                own = Tested(each.each[k], each.caveats, episodes, each.groups)
                tested[number * len(run.seeds) + seed] = own
    return found, tested


def _keep(run: Run, result: Evaluation, tested: dict[int, Tested]) -> None:
    """Store a run's first scores, unless its folder is read-only or in use."""
    store = RunFolder(run.folder) if run.folder and jax.process_count() == 1 else None
    if store and (summary := store.summary()) and "scores" not in summary:
        with contextlib.suppress(InputError, OSError), store.locked():
            _store(store, result, tested)


def _store(store: RunFolder, result: Evaluation, tested: dict[int, Tested]) -> None:
    summary: Json = store.summary() | {"scores": result.table} | result.figures
    for i, member in enumerate(summary.get("members", ())):
        member |= {"test": tested[i].row, "caveats": tested[i].caveats} if i in tested else {}
    if result.episode_scores is not None and result.groups is not None:
        scores = np.full((max(tested) + 1, len(result.returns)), np.nan, np.float32)
        for i, each in tested.items():
            scores[i] = np.nan if each.episodes is None else each.episodes
        store.write_array("episode_scores", scores)
        store.write_array("groups", result.groups)
    store.write_json("summary.json", summary)
