"""The one outer loop: compiled chunks of updates, with progress, metrics and checkpoints."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import multihost_utils

from agents.training.engine import Engine
from agents.training.learner import Learner, Metrics
from agents.training.progress import progress_bar
from agents.training.storage import Checkpoints, MetricsLog, Row, TrainingError
from jaxenv.core.errors import check_positive
from jaxenv.core.files import PathLike

_ROWS = 100
_SHARED_SIZES = ("num_envs", "batch_size", "population")
_MOST_UPDATES_A_CHUNK = 250  # bounds the wait for a checkpoint after SIGTERM


class Result(NamedTuple):
    """What `fit` returns.

    Attributes:
        policies: the trained policy with a leading axis of seeds, on the host.
        metrics: a dict for each chunk and seed, as in `metrics.jsonl`.
    """

    policies: Any
    metrics: list[Row]

    @property
    def policy(self) -> Any:
        """The first seed's policy."""
        return jax.tree.map(lambda leaf: leaf[0], self.policies)

    def __repr__(self) -> str:
        return f"Result({len(self.metrics)} metric rows, the last {self.metrics[-1:]})"


class StoppedError(TrainingError):
    """A signal ended training, after a checkpoint."""

    def __init__(self, number: int, steps: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name} after {steps:,} steps")
        self.exit_status = 128 + number


def fit(
    learner: Learner,
    params: Any,
    *,
    seed: int = 0,
    seeds: int = 1,
    folder: PathLike | None = None,
    checkpoint_seconds: float = 300,
    tensorboard: bool = False,
    profile: bool = False,
    progress: bool = True,
) -> Result:
    """Train on every device that JAX sees.

    Args:
        learner: an agent or a world model.
        params: the environment's parameters; with several processes, this one's part of the data.
        seed: the first seed.
        seeds: how many learners to train in one `vmap`, with consecutive seeds.
        folder: where to keep `metrics.jsonl` and checkpoints. Training goes on from a checkpoint
            found there, and SIGTERM or Ctrl-C writes one before stopping.
        checkpoint_seconds: the time between checkpoints.
        tensorboard: also write the metrics to `folder/tensorboard`.
        profile: write a trace of the second chunk to `folder/profile`.
        progress: show progress on standard error.

    Raises:
        TrainingError: for a NaN, a full disk or a signal. The last good checkpoint is kept.
    """
    check_positive(seeds=seeds)
    learner, seed_range = _evenly_shared(learner), range(seed, seed + seeds)
    engine = _engine(learner, params, seed_range)
    total, steps_per_update = learner.num_updates(params), learner.steps_per_update(params)
    chunk = min(-(-total // _ROWS), _MOST_UPDATES_A_CHUNK)
    leader = jax.process_index() == 0
    done, state, checkpoints, log = 0, None, None, None
    signals: list[int] = []

    with contextlib.ExitStack() as stack:
        if folder is not None:
            signals = stack.enter_context(_deferred_signals())
            checkpoints = Checkpoints(Path(folder) / "checkpoints")
            stack.callback(checkpoints.close)
            done, state = checkpoints.restore(engine.layout)
            if leader:
                log = MetricsLog(Path(folder), done * steps_per_update, tensorboard)
                stack.callback(log.close)
        rows = log.rows if log else []
        report = stack.enter_context(progress_bar("training", progress and leader))
        state = engine.init() if state is None else state
        traced_at = min(done + chunk, total - 1) // chunk * chunk if profile and log else None
        saved_at = time.monotonic()
        started = saved_at - (rows[-1]["seconds"] if rows else 0)

        while done < total:
            updates = min(chunk, total - done)
            with _trace(folder, done == traced_at):
                state, metrics = engine.advance(state, updates)
            done += updates
            steps = done * steps_per_update
            _check_finite(metrics, steps)
            new_rows = _rows(metrics, seed_range, steps, time.monotonic() - started)
            rows += new_rows
            if log:
                log.append(new_rows)
            report(steps, total * steps_per_update, _note(new_rows))
            stop, due = _agreed(
                max(signals, default=0), time.monotonic() - saved_at >= checkpoint_seconds
            )
            if checkpoints and (stop or due or done == total):
                checkpoints.save(done, state)
                saved_at = time.monotonic()
            if stop:
                raise StoppedError(stop, steps)
    return Result(engine.policies(state), rows)


def check_trainable(learner: Learner, params: Any, seeds: range) -> None:
    """Raise any error in the config now, by tracing: nothing is compiled or written."""
    _engine(_evenly_shared(learner), params, seeds).check()


def _evenly_shared(learner: Learner) -> Learner:
    """Round batch sizes up to a multiple of the devices, so that any config runs on any number."""
    sizes = {name: getattr(learner, name, None) for name in _SHARED_SIZES}
    rounded = {name: size + -size % jax.device_count() for name, size in sizes.items() if size}
    return dataclasses.replace(learner, **rounded)


def _engine(learner: Learner, params: Any, seeds: range) -> Any:
    return getattr(learner, "_engine", Engine)(learner, params, seeds)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note SIGTERM and the first Ctrl-C instead of dying. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _trace(folder: PathLike | None, enabled: bool) -> Any:
    if folder is None or not enabled:
        return contextlib.nullcontext()
    return jax.profiler.trace(Path(folder) / "profile", create_perfetto_trace=True)


def _agreed(*flags: int) -> list[int]:
    """Each flag's greatest value over the processes, so that all save and stop together."""
    if jax.process_count() == 1:
        return list(flags)
    return multihost_utils.process_allgather(np.array(flags, np.int32)).max(0).tolist()


def _check_finite(metrics: Metrics, steps: int) -> None:
    bad = [name for name, metric in metrics.items() if not np.isfinite(metric.total).all()]
    if not bad:
        return
    if "observation" in bad:
        cause = "the environment gave a NaN observation"
    elif "reward" in bad:
        cause = "the environment paid a NaN reward, which means a bad action, index or capacity"
    else:
        cause = f"the {bad[0]} became NaN or infinite; try a lower learning_rate"
    raise TrainingError(f"before step {steps:,}, {cause}. The last good checkpoint is kept")


def _rows(metrics: Metrics, seeds: range, steps: int, seconds: float) -> list[Row]:
    return [
        {"step": steps, "seed": seed, "seconds": round(seconds, 3)}
        | {
            name: float(total[i] / count[i]) if count[i] else None
            for name, (total, count) in metrics.items()
            if name not in ("weights", "observation")  # there only to be checked for NaN
        }
        for i, seed in enumerate(seeds)
    ]


def _note(rows: list[Row]) -> str:
    for name in ("return", "loss"):
        if values := [row[name] for row in rows if row.get(name) is not None]:
            return f"{name} {np.mean(values):.4g}"
    return ""
