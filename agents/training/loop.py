"""The one outer loop: compiled chunks of updates, with progress, metrics and checkpoints."""

from __future__ import annotations

import contextlib
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import jax
import numpy as np

from agents.common.errors import StoppedError, TrainingError
from agents.common.metrics import Metrics
from agents.store.checkpoints import Progress
from agents.store.config import Member
from agents.store.folder import MetricsLog, Row, RunFolder
from agents.training import validation
from agents.training.engine import Engine
from agents.training.progress import progress_bar
from jaxenv.core import sharding

_ROWS = 100
_VALIDATIONS = 10
_MOST_UPDATES_A_CHUNK = 250  # bounds the wait for a checkpoint after SIGTERM
_CAUSES = {
    "observation": "the environment gave a NaN observation",
    "reward": "the environment paid a NaN reward, which means a bad action, index or capacity",
}
_BAD_SCORE = "the validation score is NaN or infinite, which means a bad action, index or capacity"


@dataclass(frozen=True, kw_only=True)
class Loop:
    """Drives a started engine to `updates`. The other fields are `fit`'s arguments.

    The last policy has had its learning rate lowered, so it wins unless another beats its
    validation score by more than the engine's `score_noise`.
    """

    engine: Engine
    members: Sequence[Member]
    updates: int
    steps_per_update: int
    validates: bool
    folder: RunFolder | None
    checkpoint_seconds: float
    tensorboard: bool
    profile: bool
    progress: bool
    callback: Callable[[Row], object] | None

    def run(self, at: Progress, rows: list[Row]) -> Progress:
        """Train on from `at`, adding to `rows`."""
        leader, total = jax.process_index() == 0, self.updates
        chunk = min(-(-total // _ROWS), _MOST_UPDATES_A_CHUNK)
        traced_at = min((at.updates // chunk + 1) * chunk, total - 1)
        last_step = at.steps + (total - at.updates) * self.steps_per_update
        labels = [f"{m.label} seed_{m.seed}".strip() for m in self.members]
        signals: list[int] = []
        checkpoints = log = None

        with contextlib.ExitStack() as stack:
            if self.folder is not None:
                signals = stack.enter_context(_deferred_signals())
                checkpoints = self.folder.checkpoints
                stack.callback(checkpoints.close)
                if leader:
                    log = stack.enter_context(MetricsLog(self.folder, rows, self.tensorboard))
            report = stack.enter_context(progress_bar("training", self.progress and leader))
            saved_at = time.monotonic()
            started = saved_at - (rows[-1]["seconds"] if rows else 0)

            while at.updates < total:
                before = at.updates
                updates = min(chunk - before % chunk, total - before, self.engine.span(before))
                with self._trace(leader and before <= traced_at < before + updates):
                    metrics = self.engine.advance(before, updates)
                at = Progress(before + updates, at.steps + updates * self.steps_per_update, at.best)
                new_rows = _rows(metrics, self.members, at.steps, time.monotonic() - started)
                self._mark_diverged(_faults(metrics), new_rows, rows)
                if self.validates:
                    is_due = before * _VALIDATIONS // total < at.updates * _VALIDATIONS // total
                    scores = self.engine.validate() if is_due else np.full(len(new_rows), np.nan)
                    for row, score in zip(new_rows, scores.tolist(), strict=True):
                        row["validation"] = score if np.isfinite(score) else None
                    if is_due:
                        faults = dict.fromkeys(
                            np.flatnonzero(~np.isfinite(scores)).tolist(), _BAD_SCORE
                        )
                        self._mark_diverged(faults, new_rows, rows)
                        policies = self.engine.policies()
                        margin = self.engine.score_noise if at.updates == total else 0
                        at = at._replace(
                            best=validation.updated(at.best, policies, scores, at.steps, margin)
                        )
                rows += new_rows
                if log:
                    log.append(new_rows, labels)
                report(at.steps, last_step, _note(new_rows))
                for row in new_rows if leader and self.callback else ():
                    self.callback(dict(row))  # type: ignore[misc]

                is_due = time.monotonic() - saved_at >= self.checkpoint_seconds
                flags = np.array([max(signals, default=0), is_due], np.int32)
                stop, is_due = sharding.gathered(flags).max(0).tolist()  # so that all act together
                if checkpoints and (stop or is_due or at.updates == total):
                    if log:
                        log.flush()
                    checkpoints.save(at, self.engine.place(before), self.engine.snapshot())
                    saved_at = time.monotonic()
                if stop:
                    raise StoppedError(stop, at.steps)
        return at

    def _mark_diverged(self, faults: dict[int, str], new: list[Row], old: list[Row]) -> None:
        """Mark the rows of members with a NaN, now or earlier. With no other left, stop."""
        for row, earlier in zip(new, old[-len(new) :], strict=False):
            row |= {"diverged": True} if earlier.get("diverged") else {}
        fresh = {i: cause for i, cause in faults.items() if "diverged" not in new[i]}
        for i in fresh:
            new[i]["diverged"] = True
        when = f"before step {new[0]['step']:,}"
        if fresh and all("diverged" in row for row in new):
            raise TrainingError(f"{when}, {fresh[min(fresh)]}. The last good checkpoint is kept")
        for i, cause in fresh.items():
            warnings.warn(f"{self.members[i]} diverged: {when}, {cause}", stacklevel=4)

    @contextlib.contextmanager
    def _trace(self, enabled: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if enabled and self.profile and self.folder is not None:
                path = stack.enter_context(self.folder.local("profile"))
                stack.enter_context(jax.profiler.trace(path, create_perfetto_trace=True))
            yield


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Note SIGTERM and the first Ctrl-C instead of dying. A second Ctrl-C stops at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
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


def _faults(metrics: Metrics) -> dict[int, str]:
    """The cause, for each member with a metric that is not finite."""
    faults: dict[int, str] = {}
    for name in sorted(metrics, key=lambda name: (name != "observation", name != "reward"))[::-1]:
        cause = _CAUSES.get(name, f"the {name} became NaN or infinite; try a lower learning_rate")
        faults |= dict.fromkeys(np.flatnonzero(~np.isfinite(metrics[name].total)).tolist(), cause)
    return faults


def _rows(metrics: Metrics, members: Sequence[Member], steps: int, seconds: float) -> list[Row]:
    sums = {name: np.array(metric) for name, metric in metrics.items()}
    return [
        {"step": steps, "seed": member.seed, "seconds": round(seconds, 3)}
        | member.settings
        | {
            name: float(total[i] / count[i]) if count[i] and np.isfinite(total[i]) else None
            for name, (total, count) in sums.items()
            if name not in ("weights", "observation")  # there only to be checked for NaN
        }
        for i, member in enumerate(members)
    ]


def _note(rows: list[Row]) -> str:
    for name in ("return", "loss"):
        if values := [row[name] for row in rows if row.get(name) is not None]:
            return f"{name} {np.mean(values):.4g}"
    return ""
