"""Checkpoints and policies in Orbax's format, and the metrics log."""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxenv.core import InputError
from jaxenv.core.errors import first_line, import_extra
from jaxenv.core.files import write_text

Row = dict[str, Any]


class TrainingError(RuntimeError):
    """Training stopped early. The message says why, and what was kept."""

    exit_status = 1


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint  # takes seconds, and only saving and loading need it

    # Orbax logs tracebacks for faults that it also raises, and we report those in one line.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook

    def unless_left_over(fault: Any) -> None:
        """After one write fails, each of the others finds Orbax's event loop closed."""
        if fault.object is not None or str(fault.exc_value) != "Event loop is closed":
            report(fault)

    sys.unraisablehook = unless_left_over
    return orbax.checkpoint


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
        cause = getattr(error, "strerror", None) or first_line(error)[:200]
        raise TrainingError(
            f"cannot write {path} ({cause}). Is the disk full? The last good checkpoint is kept"
        ) from error


class Checkpoints:
    """The whole training state, written in the background. The newest whole one is kept."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._orbax = _orbax()
        options = self._orbax.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True)
        with _writing(folder):
            self._manager = self._orbax.CheckpointManager(self._folder, options=options)

    def restore(self, layout: Callable[[], Any]) -> tuple[int, Any]:
        """The updates done and the state after them; (0, None) without a checkpoint."""
        updates = self._manager.latest_step()
        if updates is None:
            return 0, None
        leaves, structure = jax.tree.flatten(layout())
        try:
            leaves = self._manager.restore(updates, args=self._orbax.args.StandardRestore(leaves))
        except Exception as error:  # Orbax raises plain Exceptions
            raise InputError(
                f"{self._folder}: cannot read the checkpoint: {first_line(error)[:200]}"
            ) from error
        return updates, jax.tree.unflatten(structure, leaves)

    def save(self, updates: int, state: Any) -> None:
        """Start writing; the state may be used up as soon as this returns."""
        with _writing(self._folder):
            self._manager.save(updates, args=self._orbax.args.StandardSave(jax.tree.leaves(state)))

    def close(self) -> None:
        """Wait for the last write."""
        with _writing(self._folder):
            self._manager.wait_until_finished()
            self._manager.close()


def save_policies(folder: Path, policies: Any) -> None:
    """Write nested dicts of host arrays. Every process must call it."""
    with _writing(folder), _orbax().PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder.absolute(), policies, force=True)


def load_policies(folder: Path) -> Any:
    """Read what `save_policies` wrote, as host arrays, without waiting for other processes."""
    try:
        orbax, me = _orbax(), jax.process_index()
        alone = orbax.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone)
        with orbax.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            return checkpointer.restore(folder.absolute())
    except Exception as error:  # Orbax raises plain Exceptions
        raise InputError(f"{folder}: cannot read the policy: {first_line(error)[:200]}") from error


class MetricsLog:
    """`metrics.jsonl`, and optionally TensorBoard, cut back to where training starts from."""

    def __init__(self, folder: Path, steps_done: int, tensorboard: bool) -> None:
        self._path = folder / "metrics.jsonl"
        self.rows = [row for row in read_metrics(self._path) if row["step"] <= steps_done]
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows))
        self._board = None
        if tensorboard:
            self._board = import_extra("tensorboardX", "tensorboard").SummaryWriter(
                str(folder / "tensorboard"), purge_step=steps_done + 1
            )

    def append(self, rows: list[Row]) -> None:
        """Put rows on disk before any checkpoint that follows them."""
        with _writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
            file.flush()
            os.fsync(file.fileno())
        if self._board:
            for row in rows:
                for name in row.keys() - {"step", "seed"}:
                    if row[name] is not None:
                        self._board.add_scalar(f"{name}/seed_{row['seed']}", row[name], row["step"])

    def close(self) -> None:
        """Flush TensorBoard's queue."""
        if self._board:
            self._board.close()


def read_metrics(path: Path) -> list[Row]:
    """The whole rows of a metrics file; a kill can leave the last one cut off."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines]
    except ValueError as error:
        raise InputError(f"{path}: damaged: {first_line(error)}") from error
