"""`fit`: from a learner and its data to a trained run."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import inspect
import numbers
from collections.abc import Callable

import jax
import numpy as np
from jax.typing import ArrayLike

from agents.store import arrays, config
from agents.store.checkpoints import Progress
from agents.store.folder import Row, RunFolder, member_scores
from agents.store.migrations import FORMAT_VERSION
from agents.training import cluster, plans, sweeps
from agents.training import validation as best
from agents.training.device_engine import DeviceEngine
from agents.training.engine import Engine
from agents.training.host import HostAgent
from agents.training.learner import Learner
from agents.training.loop import Loop
from agents.training.run import Outcome, Run
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_positive, check_seed, import_extra, naming
from jaxenv.core.tracks import PRIVILEGED, privileged_uses
from jaxenv.core.types import Json, Weights
from jaxenv.io import figures
from jaxenv.io.files import PathLike


def fit(
    learner: sweeps.Kind,
    params: object,
    *,
    seed: int = 0,
    seeds: int = 1,
    sweep: config.Sweep | None = None,
    validation: object = None,
    init: Run | PathLike | Weights | None = None,
    folder: PathLike | None = None,
    callback: Callable[[Row], object] | None = None,
    data_memory: float | None = None,
    checkpoint_seconds: float = 300,
    tensorboard: bool = False,
    profile: bool = False,
    progress: bool = True,
    task: tuple[str, Json] | None = None,
) -> Run[sweeps.Kind]:
    """Train on every device that JAX sees.

    Args:
        learner: an agent or a world model.
        params: the environment's parameters. With several processes, give each the same, or each
            its own part of the data.
        seed: the first seed.
        seeds: how many consecutive seeds to train, side by side. Each gets the result that
            it would get alone on one device, if there are at least as many as devices.
        sweep: lists of values for numeric settings of the learner and weights of the environment.
            Every combination trains with every seed, in one program. One that diverges is
            marked, and the others go on.
        validation: parameters over held-out data. They are scored ten times during training, and
            each member's best policy is the one kept.
        init: the weights to start from: a policy, a `Run` or a run folder. A run also gives the
            defaults of the learner's settings.
        folder: the run folder, which may be `gs://bucket/...`. Training goes on from a checkpoint
            found there, on any number of devices, and SIGTERM or Ctrl-C writes one before
            stopping. Only `total_steps` may differ from the run that is there.
        callback: called with each row of metrics, as `wandb.log` or `print` can be.
        data_memory: the gigabytes that the data may take on each device; by default half of its
            memory. Larger data trains in parts, each read while the last is in use.
        checkpoint_seconds: the time between checkpoints.
        tensorboard: also write the metrics to `folder/tensorboard`.
        profile: write a trace of the second chunk to `folder/profile`.
        progress: show progress on standard error.
        task: the command's name for the task, and how it split the data.

    Raises:
        InputError: for a bad setting, or a folder that holds another run.
        TrainingError: for a NaN in every member, a full disk or a signal. The last good
            checkpoint is kept.
    """
    _check_arguments(learner, params, validation, seed, seeds)
    check_positive(seeds=seeds, data_memory=1 if data_memory is None else data_memory)
    check_seed(seed, seeds)
    if tensorboard:
        import_extra("tensorboardX", "tensorboard")
    store = None if folder is None else RunFolder(folder)
    with arrays.hushed(), contextlib.ExitStack() as stack:
        stack.enter_context(store.locked() if store else contextlib.nullcontext())
        asked = plans.Request(range(seed, seed + seeds), sweep, init, task, data_memory)
        plan = plans.planned(learner, params, validation, asked, store)
        learner, described, policy, at, rows, batch, seen, is_finished = plan
        if store and is_finished:
            return Run(learner, described, store.path, params)
        members, updates = config.members(described), described["updates"]
        # Schedules count updates, whose size may have changed with the number of devices.
        scheduled = dataclasses.replace(learner, total_steps=updates * batch)
        with privileged_uses() as uses:
            engine = _engine(
                scheduled, params, members, validation, data_memory, described["devices"] == 1
            )
        described |= {"track": PRIVILEGED} if uses else {}
        stack.callback(engine.close)
        engine.compile(meanwhile=tuple if store is None else _import_writers)
        if store and at.updates:
            _restore(engine, store, at, described)
        else:
            engine.start(policy)
            if policy is not None and validation is not None:
                at = at._replace(best=best.updated({}, engine.policies(), engine.validate(), 0))
        if store:
            cluster.wait_for_all("read")  # nobody may mistake the new config for an older run
        if store and jax.process_index() == 0:
            store.write_json("config.json", described)
            if seen is not None:
                store.write_array("examples", seen)
        at = Loop(
            engine=engine,
            members=members,
            updates=updates,
            steps_per_update=batch,
            validates=validation is not None,
            folder=store,
            checkpoint_seconds=checkpoint_seconds,
            tensorboard=tensorboard,
            profile=profile,
            progress=progress,
            callback=callback,
        ).run(at, rows)
        policies = best.policies_in(at.best, engine.policies())
        scores = at.best["best/score"] if at.best else engine.training_scores()
        outcome = Outcome(policies, rows, member_scores(rows, len(members), scores), seen)
        run = Run(learner, described, store.path if store else None, params, outcome)
        if store is not None:
            _store(run, store, at)
    return run


def _check_arguments(
    learner: Learner, params: object, validation: object, seed: int, seeds: int
) -> None:
    if not isinstance(learner, Learner):
        raise InputError(f"fit needs a learner, such as PPO(env), not {learner!r}")
    if not all(isinstance(number, numbers.Integral) for number in (seed, seeds)):
        raise InputError(
            f"seed is the first seed and seeds is how many, not {seed!r} and {seeds!r}; seed=3, "
            "seeds=2 trains seeds 3 and 4"
        )
    expected = getattr(getattr(learner, "env", None), "Params", None)
    for name, given in {"params": params, "validation": validation}.items():
        if name == "validation" and given is None:
            continue
        is_ours = inspect.isclass(expected) and issubclass(expected, EnvParams)
        leaves = () if isinstance(given, EnvParams) else jax.tree.leaves(given)
        are_arrays = all(isinstance(x, ArrayLike) for x in leaves)  # type: ignore[arg-type]
        if not are_arrays or (is_ours and not isinstance(given, expected)):  # type: ignore[arg-type]
            raise InputError(
                f"{name} must be the environment's parameters, such as coding.Params(dataset), not "
                f"{type(given).__module__}.{type(given).__name__}"
            )


def _restore(engine: Engine, store: RunFolder, at: Progress, described: Json) -> None:
    stored = store.checkpoints.snapshot(at.updates, engine.place(at.updates), engine.layout())
    with naming(store.path / "checkpoints" / str(at.updates)):
        engine.restore(stored, at.updates)
    if at.best and store.config()["chosen_by"] != described["chosen_by"]:
        at.best["best/score"] = engine.validate(best.policies_in(at.best, engine.policies()))


def _engine(
    learner: Learner,
    params: object,
    members: list[config.Member],
    validation: object,
    gigabytes: float | None,
    alone: bool,
) -> Engine:
    if not (isinstance(learner, HostAgent) and isinstance(getattr(learner, "env", None), str)):
        return DeviceEngine(learner, params, members, validation, gigabytes, alone)
    if validation is not None or jax.process_count() > 1:
        raise InputError("a gym: environment takes one process, and no validation data")
    return learner.engine(members)


def _import_writers() -> None:
    for name in ("orbax.checkpoint", "matplotlib.figure"):  # each takes up to a second
        importlib.import_module(name)


def _store(run: Run, store: RunFolder, at: Progress) -> None:
    """The policy, the learning curve and last the summary, unless all are there already."""
    is_stored = store.summary().get("steps") == at.steps and store.has_policies()
    cluster.wait_for_all("trained")
    if is_stored:
        return
    store.write_policies(run.policies)
    if jax.process_index() == 0:
        steps = at.best["best/step"].tolist() if at.best else [at.steps] * len(run.scores)
        members = [
            {"seed": member.seed, **member.settings, "score": score, "policy_step": step}
            | ({"score": None, "diverged": True} if score == -np.inf else {})
            for member, score, step in zip(run.members, run.scores, steps, strict=True)
        ]
        summary = {"format_version": FORMAT_VERSION, "steps": at.steps, "members": members}
        if run.metrics:
            figures.save(run.plot(), store.path / "learning_curve.png")
            summary["seconds"] = run.metrics[-1]["seconds"]
        store.write_json("summary.json", summary)
    cluster.wait_for_all("stored")
