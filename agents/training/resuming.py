"""Going on in a folder that already holds a run: its settings, and how far it has come."""

from __future__ import annotations

import dataclasses
import warnings

import jax
import jax.numpy as jnp

from agents.common.gradients import GradientSettings
from agents.store import config
from agents.store.checkpoints import Progress
from agents.store.folder import Row, RunFolder
from agents.training.learner import BATCH_SIZES
from agents.training.sweeps import Kind
from jaxenv.core import InputError
from jaxenv.core.settings import fallbacks, filled
from jaxenv.core.types import Json
from jaxenv.io.files import check_output

_OF_THE_HARDWARE = (*BATCH_SIZES, "precision")


def with_stored_settings(learner: Kind, store: RunFolder) -> Kind:
    """Settings that were left open are those of the stored run, if there is one."""
    if store.exists():
        return filled(learner, store.config()["settings"])
    has_begun = store.checkpoints.latest() is not None  # format 1's fit stored no config
    return filled(learner, fallbacks(learner)) if has_begun else learner


def continued(learner: Kind, wanted: Json, store: RunFolder) -> tuple[Kind, Json]:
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


def for_these_devices(learner: Kind, wanted: Json) -> tuple[Kind, Json]:
    """The learner and its config, with a precision, and with batches that the devices can share."""
    if isinstance(learner, GradientSettings):
        learner = dataclasses.replace(learner, precision=jnp.dtype(learner.dtype).name)  # type: ignore[call-arg]
    rounded, asked = learner.rounded_for(jax.device_count()), dict(wanted["asked"])
    for name in BATCH_SIZES:
        before, after = getattr(learner, name, None), getattr(rounded, name, None)
        if before != after:
            asked.setdefault(name, before)
            if before is not None and jax.process_index() == 0:
                warnings.warn(
                    f"{name} is rounded up from {before:,} to {after:,}, to share it among "
                    f"{jax.device_count()} devices",
                    stacklevel=3,
                )
    changed = {k: v for k, v in config.settings(rounded).items() if k in _OF_THE_HARDWARE}
    return rounded, wanted | {"settings": wanted["settings"] | changed, "asked": asked}


def progress(store: RunFolder, batch: int, total_steps: int) -> tuple[Progress, list[Row]]:
    """Where the checkpoint stands, and the metrics up to there. Its updates had `batch` steps."""
    rows, at = store.metrics(), store.checkpoints.progress(batch)
    if at.updates and not store.exists():
        warnings.warn(
            f"{store.path} has no config.json, so nothing shows that its checkpoint was trained "
            "with these settings",
            stacklevel=3,
        )
    if at.steps - batch >= total_steps:
        raise InputError(
            f"{store.path} holds another run: it has trained for {at.steps:,} steps, and "
            f"total_steps is now {total_steps:,}"
        )
    return at, [row for row in rows if row["step"] <= at.steps]


def is_finished(store: RunFolder, at: Progress, batch: int, total_steps: int) -> bool:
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
