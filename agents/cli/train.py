"""`jaxenv train` and `jaxenv evaluate`."""

from __future__ import annotations

import datetime
import re
import shlex
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache
from tyro.conf import Positional

from agents import runs
from agents.cli import flags
from agents.cli.common import command, print_table
from agents.tasks.base import Report, Task
from agents.training import Learner, cluster, fit
from agents.training.loop import StoppedError, check_trainable
from agents.training.storage import save_policies
from jaxenv.core.errors import InputError, import_extra
from jaxenv.core.files import check_output


def train(arguments: list[str]) -> None:
    """Train, save and score."""
    if {"-h", "--help"} & set(arguments):
        flags.parse(arguments)  # prints the help and exits, without waiting for other processes
    # Processes must join before any touches a device, and making an environment can do that.
    with cluster.joined(*flags.cluster_flags(arguments)):
        _train(*flags.parse(arguments))


def _train(options: flags.RunOptions, task: Task, learner: Learner) -> None:
    if options.compile_cache:
        jax.config.update("jax_compilation_cache_dir", str(options.compile_cache))
        compilation_cache.reset_cache()  # in case something has compiled already
    if options.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if options.output is None and jax.process_count() > 1:
        raise InputError("several processes need one shared run folder: add -o DIR")
    folder = options.output or _new_folder(task.name)
    seeds = range(options.seed, options.seed + options.seeds)
    run = runs.plan(folder, task, str(options.agent), learner, seeds)
    _check_folder(run, options.resume)
    params = task.training_params()
    check_trainable(learner, params, seeds)
    cluster.wait_for_all("checked")  # nobody may mistake the new config for an older run
    if jax.process_index() == 0:
        runs.write_config(run)
    try:
        result = fit(
            learner,
            params,
            seed=options.seed,
            seeds=options.seeds,
            folder=folder,
            checkpoint_seconds=options.checkpoint_seconds,
            tensorboard=options.tensorboard,
            profile=options.profile,
        )
    except StoppedError as error:
        again = shlex.join(["jaxenv", "train", task.name, "-o", str(folder), "--resume"])
        error.args = (f"{error}; go on with: {again}",)
        raise
    del params
    save_policies(folder / "policy", result.policies)
    if jax.process_index() == 0:
        report = runs.evaluate(run, pictures=True)
        runs.write_summary(run, report)
        _print_report(report)
        print(f"Saved in {folder}")


@command("evaluate")
def evaluate(run: Positional[Path], data: str | None = None, test_data: str | None = None) -> None:
    """Score a finished run on unseen data, as its training did at the end.

    Example: jaxenv evaluate runs/first

    Args:
        run: The run folder.
        data: Where the training data now lies, if it has moved.
        test_data: Score on this dataset file instead.
    """
    paths = {name: path for name, path in (("data", data), ("test_data", test_data)) if path}
    _print_report(runs.evaluate(runs.load(run), pictures=False, **paths))


def _print_report(report: Report) -> None:
    print_table(report.title, report.table)
    for note in report.notes:
        print(note)


def _new_folder(task: str) -> Path:
    name = re.sub(r"\W+", "-", task)[:40]
    return Path("runs") / f"{name}-{datetime.datetime.now():%Y%m%d-%H%M%S}"


def _check_folder(run: runs.Run, resume: bool) -> None:
    folder = run.folder
    if (folder / "config.json").exists():
        if not resume:
            raise InputError(f"{folder} holds a run; choose another folder, or pass --resume")
        runs.check_same(runs.load(folder), run)
    elif folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise InputError(f"{folder} is not empty; choose another folder")
    check_output(folder / "config.json", overwrite=True)
