"""Runs: opening the folder that `fit` or the command left, and scoring what it holds."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxenv
from agents.common.trees import check_fits, named, with_named
from agents.networks.own import NetworkFactory
from agents.store.folder import RunFolder
from agents.tasks import default_task, is_ours, own
from agents.tasks.base import Data, DatasetTask, Task
from agents.tasks.control import GymnaxTask, JaxTask
from agents.tasks.named import NamedTask
from agents.training import Agent, Learner, Run, config, sweeps
from agents.training.learner import field_names
from agents.training.run import best_member
from agents.training.scores import Report, Scores, seed_rows
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_choice, naming, remark
from jaxenv.core.imports import find
from jaxenv.core.sources import hash_of
from jaxenv.core.types import AnyEnv, Json, PyTree, Weights
from jaxenv.io.files import PathLike

__all__ = ["Report", "Run", "evaluate", "load", "shipped"]

_SHIPPED = {
    "coding": Path(__file__).parents[1] / "hevc" / "policy",
    "coloring": Path(__file__).parents[1] / "segmentation" / "policy",
}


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
    or as "module:Name".

    Args:
        folder: on a disk, or `gs://bucket/...`.
        network: your network.
        agent: your agent's class, or the agent itself.
        env: your environment.
        params: its parameters, where they are not its `default_params()`.
    """
    store = RunFolder(folder)
    stored = store.config()
    with naming(store.path / "config.json"):
        name, ours = stored["environment"], is_ours(stored["environment"])
        # Gymnasium imports the module in an id such as "mine:Game-v0".
        is_own_id = name.startswith("gym:") and ":" in name[4:] and env not in (name, name[4:])
        needed = {
            "env": name if is_own_id or not (ours or env or isinstance(agent, Agent)) else None,
            "agent": stored["agent"] if ":" in stored["agent"] and agent is None else None,
            "network": stored["own"].get("network") if network is None else None,
        }
        is_whole = isinstance(agent, Agent)
    if (missing := {k: v for k, v in needed.items() if v}) and not is_whole:
        flags = " ".join(f"--{k} {v.partition('(')[0]}" for k, v in missing.items())
        raise InputError(
            f"{store.path} was trained with your own code, which a folder cannot run; pass "
            f"{flags}, or give runs.load {' and '.join(f'{k}=' for k in missing)}"
        )
    if not ours or (params is not None and name.startswith("gymnax:")):
        env = agent.env if isinstance(agent, Agent) and env is None else env
        env = own.environment(env) if env is not None else _env_of(name)
    with naming(store.path / "config.json"):
        task = _task(stored, env, params)
    learners = task.learners()
    learner = own.learner(agent, learners.values()) if agent is not None else None
    with naming(store.path / "config.json"):
        if learner is None:
            check_choice("agent", stored["agent"], learners)
        learner = config.with_settings(learner or learners[stored["agent"]], stored["settings"])
        if network is not None:
            check_choice("setting", "network", field_names(learner))
    if network is not None:
        learner = dataclasses.replace(learner, network=find(network))  # type: ignore[call-arg]
    return Run(learner, stored, store.path, params)


def shipped(task: str = "coding") -> Run:
    """The trained run that comes with jaxenv, to use or to fine-tune with `init=`."""
    check_choice("shipped policy for", task, _SHIPPED)
    return load(_SHIPPED[task])


def evaluate(
    run: Run | PathLike,
    pictures: bool = False,
    *,
    test_data: Data | PathLike | None = None,
    data: PathLike | None = None,
) -> Report:
    """Score a run on unseen data, beside its task's baselines. Every process must call it.

    Args:
        run: a `Run` or a run folder.
        pictures: also leave pictures in the run's folder, and the scores in its `summary.json`.
        test_data: a dataset or its file; by default what the command held out. A run of `fit` on a
            dataset needs it.
        data: where the command's training data now lies, if it has moved.
    """
    run = as_run(run) if test_data is None else in_family(as_run(run))
    task = _pointed_at(run, data, test_data)
    folder = run.folder if pictures and jax.process_index() == 0 else None
    policies, members = _in_agents_form(run, task), run.members
    best = best_member(run.config, run.scores, {})
    groups: dict[str, list[int]] = {}
    for i in np.flatnonzero(np.isfinite(run.scores)).tolist():
        groups.setdefault(members[i].label, []).append(i)
    reports: dict[str, Report] = {}
    tested: dict[int, Scores] = {}
    for label, rows in groups.items():
        settings, is_best = members[rows[0]].settings, best in rows
        agent, _ = sweeps.applied(run.agent, None, settings)
        scorer, chosen = _with_member(task, settings), [policies[i] for i in rows]
        shown = rows.index(best) if is_best else 0
        reports[label] = scorer.evaluate(agent, chosen, folder if is_best else None, shown)
        tested |= dict(zip(rows, reports[label].each, strict=True))
    report = reports[members[best].label]._replace(each=list(tested.values()))
    if run.config["sweep"]:
        means = {label: seed_rows("", each.each)[""] for label, each in reports.items()}
        report = report._replace(table=report.table | means)
    if len(members) > 1:
        by = "validation" if run.config["validation"] else "training"
        notes = [f"The run's policy is that of {members[best]}, which had the best {by} score."]
        notes += [f"The run of {m} diverged." for i, m in enumerate(members) if i not in tested]
        report = report._replace(notes=(*notes, *report.notes))
    if isinstance(task, DatasetTask | NamedTask):
        report = _with_overlap(report, *task.overlap(run.seen))
    if folder:
        store = RunFolder(folder)
        summary: Json = store.summary() | {"scores": report.table} | report.figures
        for i, member in enumerate(summary.get("members", ())):
            member |= {"test": tested[i]} if i in tested else {}
        store.write_json("summary.json", summary)
    return report


def as_run(run: Run | PathLike) -> Run:
    """A run, or the one in a folder."""
    if not isinstance(run, Run | str | os.PathLike):
        raise InputError(f"a run must be a Run or its folder, not {type(run).__name__}")
    return run if isinstance(run, Run) else load(run)


def task_of(run: Run) -> Task:
    """The task that a run was trained on, with its settings."""
    return _task(run.config, getattr(run.agent, "env", None), run.params)


def in_family(run: Run) -> Run:
    """A run on a named task as one on "coding" or "coloring", which other data can be given to."""
    if (name := run.config["environment"]) not in jaxenv.registered():
        return run
    config = run.config | {"environment": NamedTask(name=name).family, "task": None}
    return dataclasses.replace(run, config=config)


def opened(run: Run | PathLike, environment: str) -> Run:
    """A finished run on `environment`; of several members, the best, which a warning names."""
    run = in_family(as_run(run))
    if (trained_on := run.config["environment"]) != environment:
        raise InputError(f"{run.label} was trained on {trained_on}, not on {environment}")
    _ = run.policies  # fails now, before any long work, if there is none
    if len(run.members) == 1:
        return run
    remark(f"using {run.best_member}, its best of {len(run.members)}", run.label)
    return run.best()


def _env_of(name: str) -> AnyEnv:
    first = next(iter(default_task(name).learners().values()))
    assert isinstance(first, Agent)
    return first.env


def _task(stored: Json, env: PyTree, params: object) -> Task:
    name = stored["environment"]
    is_own = not is_ours(name) or (params is not None and name.startswith("gymnax:"))
    task = JaxTask.of(name, env, params) if is_own else default_task(name)
    if stored["task"] is not None:
        return config.with_settings(task, stored["task"])
    return task.like(stored["params"])


def _with_member(task: Task, values: Json) -> Task:
    """A task with one member's weights of the environment."""
    if isinstance(task, JaxTask) and isinstance(task.params, EnvParams):
        weights = {k: v for k, v in values.items() if k in task.params.weight_names}
        return dataclasses.replace(task, params=task.params.replace(**weights))
    own = config.settings(task)
    return config.with_settings(task, {k: v for k, v in values.items() if k in own})


def _pointed_at(run: Run, data: PathLike | None, test_data: Data | PathLike | None) -> Task:
    """The run's task, with the data that is to be scored."""
    task = task_of(run)
    if not isinstance(task, DatasetTask):
        if data is not None or test_data is not None:
            raise InputError(f"{task.name} takes no --data or --test-data")
        trained_on = (run.config["params"] or {}).get("fingerprint")
        is_default = isinstance(task, GymnaxTask) and not run.config["task"]
        if is_default and trained_on != hash_of(task.training_params()):
            raise InputError(
                f"{run.label} was trained with other parameters; give runs.load params="
            )
        return task
    if data is not None:
        task = dataclasses.replace(task, data=os.fspath(data))
    if isinstance(test_data, str | os.PathLike):
        task = dataclasses.replace(task, test_data=os.fspath(test_data))
    elif test_data is not None:
        task = dataclasses.replace(task, test_set=test_data)
    if task.knows_its_data and task.fingerprint() != run.config["data_fingerprint"]:
        raise InputError(f"{task.data} is not the data that {run.label} was trained on")
    return task


def _with_overlap(report: Report, seen: int, count: int) -> Report:
    if not seen:
        return report
    note = (
        f"{seen:,} of these {count:,} overlap with the training data: their content is the same, "
        "so the scores may read high."
    )
    return report._replace(
        title=report.title.replace("unseen ", "training " * (seen == count)),
        figures=report.figures | {"overlap": seen},
        notes=(*report.notes, note),
    )


def _in_agents_form(run: Run, task: Task) -> list[Weights]:
    """Each member's policy. A user's agent may keep it in another tree than a folder's dicts."""
    count = len(run.members)
    each = [jax.tree.map(lambda leaf, i=i: leaf[i], run.policies) for i in range(count)]
    if ":" not in run.config["agent"] or not isinstance(task, JaxTask):
        return each
    like = jax.eval_shape(run.agent.init, jax.random.PRNGKey(0), task.training_params()).policy
    if not run.agent.is_population:
        check_fits("the policy", named(run.policy), {k: v.shape for k, v in named(like).items()})
    return [with_named(like, named(policy)) for policy in each]
