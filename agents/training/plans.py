"""What `fit` decides before it touches a device: the settings, the length and where to go on."""

from __future__ import annotations

import dataclasses
import math
import os
import warnings
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.common.gradients import GradientSettings
from agents.store import config
from agents.store.checkpoints import Progress
from agents.store.folder import Row, RunFolder
from agents.training import sweeps
from agents.training.feed import fits_each_device
from agents.training.learner import BATCH_SIZES, FEWEST_UPDATES
from agents.training.run import Run
from agents.training.sweeps import Kind
from jaxenv.core import EnvParams, InputError
from jaxenv.core.settings import fallbacks, filled
from jaxenv.core.sources import hash_of
from jaxenv.core.types import Json, Weights
from jaxenv.io.files import PathLike, check_output

_OF_THE_HARDWARE = (*BATCH_SIZES, "precision")


class Request(NamedTuple):
    """Arguments of `fit`."""

    seeds: range
    sweep: config.Sweep | None
    init: Run | PathLike | Weights | None
    task: tuple[str, Json] | None
    data_memory: float | None


class Plan(NamedTuple, Generic[Kind]):
    """What is to be trained.

    Attributes:
        learner: with every setting.
        described: its config, with the "updates" and "steps" at its end.
        policy: the weights to start from, if any.
        at: how far it has come, and `rows` are its metrics so far.
        batch: the steps in an update.
        seen: uint64, a hash of each example that it learns from.
    """

    learner: Kind
    described: Json
    policy: Weights | None
    at: Progress
    rows: list[Row]
    batch: int
    seen: np.ndarray | None
    is_finished: bool


def planned(
    learner: Kind, params: object, validation: object, asked: Request, store: RunFolder | None
) -> Plan[Kind]:
    """It reads the shapes and the hashes of the data, and places none of it."""
    method, at, rows = config.method(learner), Progress(0, 0, {}), list[Row]()
    learner = _with_stored_settings(learner, store) if store else learner
    learner, policy = _started_from(learner, asked.init)
    sweep = {} if asked.sweep is None else asked.sweep
    sweep = sweeps.checked(sweep, learner.resolved(params), params)
    members = len(asked.seeds) * math.prod(map(len, sweep.values()))
    devices = _devices_for_each(members, params, validation, asked.data_memory, store)
    learner = learner.resolved(params, devices)
    described = config.describe(learner, params, validation, asked.seeds, sweep)
    described |= {"method": method, "init": None if policy is None else hash_of(policy)}
    described["devices"] = devices
    if asked.task:
        described["environment"], described["task"] = asked.task
    if store:
        learner, described = _continued(learner, described, store)
        at, rows = _progress(store, learner.steps_per_update(params), learner.total_steps)
    learner, described = _for_these_devices(learner, described)
    batch = learner.steps_per_update(params)
    steps = min(learner.total_steps, max(learner.num_updates(params) * batch, at.steps))
    if store and _is_finished(store, at, batch, steps):
        described |= {k: v for k, v in store.config().items() if k in ("steps", "updates", "track")}
        return Plan(learner, described, policy, at, rows, batch, None, True)
    if store and described["init"] and policy is None and not at.updates:
        raise InputError(f"{store.path} was to start from another policy; give that one again")
    updates = at.updates + -(-max(steps - at.steps, 0) // batch)
    described |= {"updates": updates, "steps": at.steps + (updates - at.updates) * batch}
    if jax.process_index() == 0 and updates < FEWEST_UPDATES and not at.updates:
        warnings.warn(
            f"total_steps ({learner.total_steps:,}) gives only {updates} updates of {batch:,} "
            f"steps; to learn, raise it to {FEWEST_UPDATES * batch:,} or use a smaller batch",
            stacklevel=3,
        )
    return Plan(learner, described, policy, at, rows, batch, _hashes(params, validation), False)


def _devices_for_each(
    members: int,
    params: object,
    validation: object,
    gigabytes: float | None,
    store: RunFolder | None,
) -> int:
    """1 where whole members can be dealt out. A run that has shared these devices goes on so."""
    count = jax.device_count()
    if count == 1 or members < count:
        return count
    if store and store.exists() and store.config()["devices"] == count:
        return count
    fits = fits_each_device(params, gigabytes) and fits_each_device(validation, None)
    return 1 if fits else count


def _started_from(
    learner: Kind, init: Run | PathLike | Weights | None
) -> tuple[Kind, Weights | None]:
    """The learner with an earlier run's settings for those left open, and the first policy."""
    if isinstance(init, str | os.PathLike):
        earlier = RunFolder(init)
        init = Run(learner, earlier.config(), earlier.path)
    if not isinstance(init, Run):
        return learner, init
    if init.config["agent"] == config.agent_name(learner):
        learner = filled(learner, config.without_sizes(init.config["settings"]))
    return learner, init.policy


def _hashes(*each: object) -> np.ndarray | None:
    sources = [params.source for params in each if isinstance(params, EnvParams)]
    hashes = [source.hashes() for source in sources if source.hashes]
    return np.unique(np.concatenate(hashes)) if hashes else None


def _with_stored_settings(learner: Kind, store: RunFolder) -> Kind:
    """Settings that were left open are those of the stored run, if there is one."""
    if store.exists():
        return filled(learner, store.config()["settings"])
    has_begun = store.checkpoints.latest() is not None  # format 1's fit stored no config
    return filled(learner, fallbacks(learner)) if has_begun else learner


def _continued(learner: Kind, wanted: Json, store: RunFolder) -> tuple[Kind, Json]:
    """The learner and its config with the stored run's sizes; an error if that is another run."""
    if not store.exists():
        _check_unused(store)
        return learner, wanted
    stored = store.config()
    if changes := config.differences(stored, wanted):
        raise InputError(f"{store.path} holds another run: {'; '.join(changes)}")
    if wanted["init"] not in (None, stored["init"]):
        raise InputError(f"{store.path} holds another run: it did not start from this policy")
    kept = {k: v for k, v in stored["settings"].items() if k in _OF_THE_HARDWARE and v != "auto"}
    wanted["task"] = stored["task"] | wanted["task"]
    wanted |= {
        name: stored[name] for name in ("asked", "init", "method", "sweep")
    }  # in its own order
    return config.with_settings(learner, kept), wanted


def _for_these_devices(learner: Kind, wanted: Json) -> tuple[Kind, Json]:
    """The learner and its config, with a precision, and with batches that the devices can share."""
    if isinstance(learner, GradientSettings):
        learner = dataclasses.replace(learner, precision=jnp.dtype(learner.dtype).name)  # type: ignore[call-arg]
    rounded, asked = learner.rounded_for(wanted["devices"]), dict(wanted["asked"])
    for name in BATCH_SIZES:
        before, after = getattr(learner, name, None), getattr(rounded, name, None)
        if before != after:
            asked.setdefault(name, before)
            if before is not None and jax.process_index() == 0:
                warnings.warn(
                    f"{name} is rounded up from {before:,} to {after:,}, to share it among "
                    f"{wanted['devices']} devices",
                    stacklevel=4,
                )
    changed = {k: v for k, v in config.settings(rounded).items() if k in _OF_THE_HARDWARE}
    return rounded, wanted | {"settings": wanted["settings"] | changed, "asked": asked}


def _progress(store: RunFolder, batch: int, total_steps: int) -> tuple[Progress, list[Row]]:
    """Where the checkpoint stands, and the metrics up to there. Its updates had `batch` steps."""
    rows, at = store.metrics(), store.checkpoints.progress(batch)
    if at.updates and not store.exists():
        warnings.warn(
            f"{store.path} has no config.json, so nothing shows that its checkpoint was trained "
            "with these settings",
            stacklevel=4,
        )
    if at.steps - batch >= total_steps:
        raise InputError(
            f"{store.path} holds another run: it has trained for {at.steps:,} steps, and "
            f"total_steps is now {total_steps:,}"
        )
    return at, [row for row in rows if row["step"] <= at.steps]


def _is_finished(store: RunFolder, at: Progress, batch: int, total_steps: int) -> bool:
    """Whether the run has ended, and has no later checkpoint and no steps to add."""
    if not store.exists() or not store.has_policies():
        return False
    steps = store.summary().get("steps", at.steps or store.config()["settings"]["total_steps"])
    is_enough = 0 <= steps - total_steps < batch
    if not at.updates and not is_enough:
        raise InputError(
            f"{store.path} ended after {steps:,} steps, and has no checkpoint to go on from; start "
            "a new run from its policy, with init= or --init-from"
        )
    return not at.updates or bool(is_enough and at.steps <= steps and store.summary())


def _check_unused(store: RunFolder) -> None:
    """Without a config, only the checkpoint of format 1's `fit` shows that a folder is ours."""
    if jax.process_index() == 0:
        check_output(store.path / "config.json", overwrite=True)
    if store.checkpoints.latest() is None:
        named = (store.path / name for name in ("policy", "summary.json"))
        if taken := [*(path for path in named if path.exists()), *store.checkpoints.all()]:
            raise InputError(
                f"{taken[0]} is not a run's, and would be replaced; use another folder"
            )
