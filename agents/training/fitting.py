"""`fit`: from a learner and its data to a trained run."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import numbers
import os
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from agents.training import arrays, cluster, config, sweeps
from agents.training import validation as best
from agents.training.checkpoints import Checkpoints, Progress
from agents.training.engine import DeviceEngine, Engine, HasEngine
from agents.training.folder import Row, RunFolder
from agents.training.gradients import GradientSettings
from agents.training.learner import BATCH_SIZES, FEWEST_UPDATES, Learner
from agents.training.loop import Loop
from agents.training.run import Outcome, Run, last_scores, without_diverged
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_positive, check_seed, import_extra
from jaxenv.core.settings import fallbacks, filled
from jaxenv.core.sources import hash_of
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.files import PathLike, check_output


def fit(
    learner: sweeps.Kind,
    params: PyTree,
    *,
    seed: int = 0,
    seeds: int = 1,
    sweep: sweeps.Sweep | None = None,
    validation: PyTree = None,
    init: Run | PathLike | PyTree = None,
    folder: PathLike | None = None,
    callback: Callable[[Row], object] | None = None,
    data_memory: float | None = None,
    checkpoint_seconds: float = 300,
    tensorboard: bool = False,
    profile: bool = False,
    progress: bool = True,
    task: Json | None = None,
) -> Run[sweeps.Kind]:
    """Train on every device that JAX sees.

    Args:
        learner: an agent or a world model.
        params: the environment's parameters. With several processes, give each the same, or each
            its own part of the data.
        seed: the first seed.
        seeds: how many consecutive seeds to train, in one `vmap`.
        sweep: lists of values for numeric settings of the learner and weights of the environment.
            Every combination trains with every seed, in the same `vmap`. One that diverges is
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
        task: what the command adds to `config.json`, to find its data again.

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
    leader, store = jax.process_index() == 0, None if folder is None else RunFolder(folder)
    if isinstance(init, str | os.PathLike):
        earlier = RunFolder(init)
        init = Run(learner, earlier.config(), earlier.path)
    learner, policy = _resolved(learner, params, store, init), init
    if isinstance(init, Run):
        policy = init.policy
    seed_range = range(seed, seed + seeds)
    sweep = sweeps.checked({} if sweep is None else sweep, learner, params)
    wanted = config.describe(learner, params, validation, seed_range, sweep)
    wanted |= {"init": None if policy is None else hash_of(policy)} | (task or {})
    if task:  # the task builds the environment, and names it
        wanted["own"].pop("env", None)

    with arrays.hushed(), contextlib.ExitStack() as stack:
        if store is not None:
            stack.enter_context(store.locked())
        learner, described = _settled(learner, wanted, store)
        members = config.members(described)
        batch, at = learner.steps_per_update(params), Progress(0, 0, {})
        rows: list[Row] = []
        if store is not None:
            at, rows = _stored_progress(store, learner, params, described, policy is not None)
            if finished := _finished(store, learner, params, described, at):
                return finished
        updates = at.updates + -(-max(learner.total_steps - at.steps, 0) // batch)
        described |= {"updates": updates, "steps": at.steps + (updates - at.updates) * batch}
        if leader and updates < FEWEST_UPDATES and not at.updates:
            warnings.warn(
                f"total_steps ({learner.total_steps:,}) gives only {updates} updates of {batch:,} "
                f"steps; to learn, raise it to {FEWEST_UPDATES * batch:,} or use a smaller batch",
                stacklevel=2,
            )
        # Schedules count updates, whose size may have changed with the number of devices.
        scheduled = dataclasses.replace(learner, total_steps=updates * batch)
        on_host = isinstance(learner, best.HasTaskScore)
        engine = _engine(scheduled, params, members, None if on_host else validation, data_memory)

        if on_host and validation is not None:  # its own settings may suit other images
            validation = params.with_source(validation.source)

        def validate(policies: PyTree = None, data: PyTree = validation) -> np.ndarray:
            if not on_host:
                return engine.validate()
            return best.task_scores(learner, members, data, policies or engine.policies())

        stack.callback(engine.close)
        engine.compile()
        if store is not None and at.updates:
            Checkpoints(store.path / "checkpoints").restore(engine, at.updates)
        else:
            engine.start(policy)
        if policy is not None and validation is not None and not at.updates:
            at = at._replace(best=best.updated({}, engine.policies(), validate(), 0))
        elif (
            store is not None and at.best and store.config()["chosen_by"] != described["chosen_by"]
        ):
            at.best["best/score"] = validate(best.policies_in(at.best, engine.policies()))
        seen = _hashes(params, validation)
        if store is not None:
            cluster.wait_for_all("read")  # nobody may mistake the new config for an older run
            if leader:
                store.write_json("config.json", described)
            if leader and seen is not None:
                store.write_seen(seen)
        at = Loop(
            engine=engine,
            members=members,
            updates=updates,
            steps_per_update=batch,
            validate=None if validation is None else validate,
            score_noise=best.TASK_SCORE_NOISE if on_host else 0,
            folder=store,
            checkpoint_seconds=checkpoint_seconds,
            tensorboard=tensorboard,
            profile=profile,
            progress=progress,
            callback=callback,
        ).run(at, rows)
        policies = best.policies_in(at.best, engine.policies())
        path = store.path if store else None
        scores = at.best["best/score"].tolist() if at.best else last_scores(rows, len(members))
        if on_host and not at.best and len(members) > 1:
            scores = validate(policies, params).tolist()
        scores = without_diverged(scores, rows)
        run = Run(learner, described, path, params, Outcome(policies, rows, scores, seen))
        if store is not None:
            _store(run, store, at)
    return run


def _check_arguments(
    learner: Learner, params: PyTree, validation: PyTree, seed: int, seeds: int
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


def _resolved(
    learner: sweeps.Kind, params: PyTree, store: RunFolder | None, init: PyTree
) -> sweeps.Kind:
    """Settings that were left open are those of the stored run, then `init`'s, then the best."""
    if store is not None and store.exists():
        learner = filled(learner, store.config()["settings"])
    elif store is not None and Checkpoints(store.path / "checkpoints").latest() is not None:
        learner = filled(learner, fallbacks(learner))  # format 1's fit stored no config
    if isinstance(init, Run) and init.config["agent"] == config.agent_name(learner):
        learner = filled(learner, config.without_sizes(init.config["settings"]))
    return learner.resolved(params)


def _hashes(*each: PyTree) -> np.ndarray | None:
    sources = [params.source for params in each if isinstance(params, EnvParams)]
    hashes = [source.hashes() for source in sources if source.hashes]
    return np.unique(np.concatenate(hashes)) if hashes else None


def _settled(
    learner: sweeps.Kind, wanted: Json, store: RunFolder | None
) -> tuple[sweeps.Kind, Json]:
    """The learner as it will train, and its config. A run that goes on keeps what it resolved."""
    if store is not None and store.exists():
        stored = store.config()
        if changes := config.differences(stored, wanted):
            raise InputError(f"{store.path} holds another run: {'; '.join(changes)}")
        if wanted["init"] not in (None, stored["init"]):
            raise InputError(f"{store.path} holds another run: it did not start from this policy")
        kept = {k: v for k, v in stored["settings"].items() if k in (*BATCH_SIZES, "precision")}
        learner = config.with_settings(learner, {k: v for k, v in kept.items() if v != "auto"})
        wanted |= {name: wanted[name] or stored[name] for name in ("task", "data_fingerprint")}
        wanted |= {name: stored[name] for name in ("asked", "init", "sweep")}  # in its own order
    elif store is not None:
        _check_unused(store)
    if isinstance(learner, GradientSettings):
        learner = dataclasses.replace(learner, precision=jnp.dtype(learner.dtype).name)  # type: ignore[call-arg]
    rounded, asked = learner.rounded_for(jax.device_count()), dict(wanted["asked"])
    for name in BATCH_SIZES:
        before, after = vars(learner).get(name), vars(rounded).get(name)
        if before != after:
            asked.setdefault(name, before)
            if before is not None and jax.process_index() == 0:
                warnings.warn(
                    f"{name} is rounded up from {before:,} to {after:,}, to share it among "
                    f"{jax.device_count()} devices",
                    stacklevel=3,
                )
    changed = {k: v for k, v in vars(rounded).items() if k in (*BATCH_SIZES, "precision")}
    return rounded, wanted | {"settings": wanted["settings"] | changed, "asked": asked}


def _check_unused(store: RunFolder) -> None:
    """Without a config, only the checkpoint of format 1's `fit` shows that a folder is ours."""
    if jax.process_index() == 0:
        check_output(store.path / "config.json", overwrite=True)
    if (checkpoints := Checkpoints(store.path / "checkpoints")).latest() is None:
        named = (store.path / name for name in ("policy", "summary.json"))
        if taken := [*(path for path in named if path.exists()), *checkpoints.all()]:
            raise InputError(
                f"{taken[0]} is not a run's, and would be replaced; use another folder"
            )


def _stored_progress(
    store: RunFolder, learner: Learner, params: PyTree, described: Json, has_init: bool
) -> tuple[Progress, list[Row]]:
    """Where the folder's checkpoint stands, and the metrics up to there."""
    rows, checkpoints = store.metrics(), Checkpoints(store.path / "checkpoints")
    batch = learner.steps_per_update(params)
    if store.exists() and (stored := store.config())["format_version"] == 1:
        # That format stored the sizes as they were asked for.
        sizes = {k: v for k, v in stored["settings"].items() if k in BATCH_SIZES and v}
        rounded = {name: size + -size % stored["devices"] for name, size in sizes.items()}
        batch = dataclasses.replace(learner, **rounded).steps_per_update(params)
    at = checkpoints.progress(batch)
    if at.updates and not store.exists():
        warnings.warn(
            f"{store.path} has no config.json, so nothing shows that its checkpoint was trained "
            "with these settings",
            stacklevel=3,
        )
    if not at.updates and described["init"] and not has_init and not store.summary():
        raise InputError(f"{store.path} was to start from another policy; give that one again")
    if at.steps - batch >= learner.total_steps:
        raise InputError(
            f"{store.path} holds another run: it has trained for {at.steps:,} steps, and "
            f"total_steps is now {learner.total_steps:,}"
        )
    return at, [row for row in rows if row["step"] <= at.steps]


def _finished(
    store: RunFolder, learner: Learner, params: PyTree, described: Json, at: Progress
) -> Run | None:
    """The stored result, if the run has ended and has no later checkpoint or no steps to add."""
    if not store.exists() or not store.has_policies():
        return None
    asked = store.config()["settings"]["total_steps"]
    steps = store.summary().get("steps", at.steps or asked)
    is_enough = 0 <= steps - learner.total_steps < learner.steps_per_update(params)
    if at.updates and not (is_enough and at.steps <= steps and store.summary()):
        return None
    if not is_enough:
        raise InputError(
            f"{store.path} ended after {steps:,} steps, and has no checkpoint to go on from; start "
            "a new run from its policy, with init= or --init-from"
        )
    described |= {k: v for k, v in store.config().items() if k in ("steps", "updates")}
    return Run(learner, described, store.path, params)


def _engine(
    learner: Learner,
    params: PyTree,
    members: list[sweeps.Member],
    validation: PyTree,
    gigabytes: float | None,
) -> Engine:
    if isinstance(learner, HasEngine) and (engine := learner.host_engine(members)):
        return engine
    return DeviceEngine(learner, params, members, validation, gigabytes)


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
        summary = {"format_version": config.FORMAT_VERSION, "steps": at.steps, "members": members}
        if run.metrics:
            figures.save(run.plot(), store.path / "learning_curve.png")
            summary["seconds"] = run.metrics[-1]["seconds"]
        store.write_json("summary.json", summary)
    cluster.wait_for_all("stored")
