"""`jaxenv list`, `jaxenv train` and `jaxenv evaluate`."""

from __future__ import annotations

import datetime
import re
import shlex
from pathlib import Path
from typing import Literal

import jax
import numpy as np
from tyro.conf import Positional

from agents import runs
from agents.cli import flags
from agents.cli.cache import keep_programs_in
from agents.cli.common import command, warn
from agents.cli.tables import print_table
from agents.common.errors import StoppedError
from agents.store.folder import RunFolder
from agents.tasks import family_of
from agents.training import fit, joined
from jaxenv.core import platform
from jaxenv.core.errors import InputError
from jaxenv.io.files import as_path, is_hidden, reaching
from jaxenv.io.workers import core_count
from jaxenv.suite import Evaluation, registry

_USES = {
    "coding": "jaxenv encode photos/ -o coded/",
    "coloring": "jaxenv segment images/ -o labels/",
}


@command("list")
def list_() -> None:
    """List the standard tasks, which jaxenv train and jaxenv.make take by name.

    Example: jaxenv list
    """
    for name, task in registry.TASKS.items():
        print(f"{name:18}{task.summary}")


def train(arguments: list[str]) -> None:
    """Train, save and score."""
    if {"-h", "--help"} & set(arguments):
        flags.parse(arguments)  # prints the help and exits, without waiting for other processes
    # Processes must join before any touches a device, and making an environment can do that.
    launch, population = flags.device_flags(arguments)
    if population and not any(launch):
        platform.device_for_each_core(population, core_count())
    with joined(*launch):
        _train(flags.parse(arguments), arguments[0])


def _train(parsed: flags.Parsed, typed: str) -> None:
    options, task = parsed.options, parsed.task
    if options.compile_cache:
        keep_programs_in(as_path(options.compile_cache))
    if options.output is None and jax.process_count() > 1:
        raise InputError("several processes need one shared run folder: add -o DIR")
    folder = as_path(options.output or _new_folder(task.name))
    with RunFolder(folder).locked():
        _check_folder(folder, options.resume)
        _train_into(folder, parsed, typed)


def _train_into(folder: Path, parsed: flags.Parsed, typed: str) -> None:
    options, task, leader = parsed.options, parsed.task, jax.process_index() == 0
    params, before = task.params(), RunFolder(folder).summary()
    validation, origin = task.known("validation") if parsed.validates else None, task.origin()
    if leader and origin.get("test_data"):
        seen = [each.source.hashes() for each in (params, validation) if each]
        if np.isin(task.params("test").source.hashes(), np.concatenate(seen)).any():
            warn(f"{origin['test_data']}: some of it has the same content as the training data")
    try:
        run = fit(
            parsed.learner,
            params,
            seed=options.seed,
            seeds=options.seeds,
            sweep=options.swept,
            validation=validation,
            init=parsed.init,
            folder=folder,
            data_memory=options.data_memory,
            checkpoint_seconds=options.checkpoint_seconds,
            tensorboard=options.tensorboard,
            profile=options.profile,
            task=None if task.summary else (task.name, origin),
        )
    except StoppedError as error:
        own = options.own_flags("agent", "network", "optimizer")
        again = ["jaxenv", "train", typed, "-o", str(folder), "--resume", *own]
        error.args = (f"{error}; go on with: {shlex.join(again)}",)
        raise
    is_new = "scores" not in before or before != RunFolder(folder).summary()
    if leader and is_new:
        steps, asked = run.config["steps"], run.agent.total_steps
        rounded = f", rounded up from {asked:,} to whole updates" * (steps > asked)
        warn(
            f"trained {steps:,} steps{rounded}, in {run.config['updates']:,} updates on "
            f"{jax.device_count()} x {jax.devices()[0].device_kind}, "
            f"tuned for {platform.tuning().name}"
        )
    report = runs.evaluate(run, pictures=is_new)
    if leader:
        _print_report(report)
        print(f"Saved in {folder}")
        if use := _USES.get(family_of(task.name)):
            own = options.own_flags("agent", "network")
            print(f"Use it: {use} {shlex.join(['--run', str(folder), *own])}")


@command("evaluate")
def evaluate(
    run: Positional[Path],
    split: Literal["test", "validation", "train"] = "test",
    data: str | None = None,
    test_data: str | None = None,
    network: str | None = None,
    agent: str | None = None,
    env: str | None = None,
) -> None:
    """Score a finished run on unseen data, as its training did at the end.

    Example: jaxenv evaluate runs/first

    Args:
        run: The run folder.
        split: Which data to score on. Only the test split's score is a standard one.
        data: Where the training data now lies, if it has moved.
        test_data: Score on this dataset file instead.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
        env: The same for your own environment; module:Name-v0 for a task that it registers.
    """
    with joined():
        opened = runs.load(run, network=network, agent=agent, env=env)
        report = runs.evaluate(opened, split=split, data=data, test_data=test_data)
        if jax.process_index() == 0:
            _print_report(report)


def _print_report(report: Evaluation) -> None:
    print_table(report.title, report.table)
    for note in report.notes:
        print(note)


def _new_folder(task: str) -> Path:
    name = re.sub(r"\W+", "-", task)[:40]
    return Path("runs") / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def _check_folder(folder: Path, resume: bool) -> None:
    if RunFolder(folder).exists():
        if not resume:
            raise InputError(f"{folder} holds a run; choose another folder, or pass --resume")
        return
    with reaching(folder):
        if folder.is_dir() and not all(map(is_hidden, folder.iterdir())):
            raise InputError(f"{folder} is not empty; choose another folder")
