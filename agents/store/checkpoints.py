"""The whole training state, by name, written in the background. The newest whole one is kept.

Orbax's CheckpointManager is not used, as it cannot restore a tree that lies directly in a step's
folder, as those of format 2 do.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np

from agents.common.trees import Named, named, nested, within
from agents.store import arrays, migrations
from jaxenv.core.errors import naming
from jaxenv.io.files import absolute, reaching, remove

if TYPE_CHECKING:
    from orbax.checkpoint import AsyncCheckpointer


class Place(NamedTuple):
    """What running episodes depend on. They are restored only where all of it is the same."""

    devices: int
    rows: int
    part: int
    batch: int


class Snapshot(NamedTuple):
    """A training state by name.

    Attributes:
        learned: host arrays (members, ...), which fit any number of devices.
        running: arrays (devices, members, ...); empty where they do not fit.
    """

    learned: Named
    running: Named


class Layout(NamedTuple):
    """What a checkpoint is read into.

    Attributes:
        learned: the shapes of a `Snapshot`'s.
        running: the same, with their shardings.
        order: the names of both, as the state holds them.
        is_even: the devices hold all of the data, in equal shares.
    """

    learned: Named
    running: Named
    order: Sequence[str] = ()
    is_even: bool = True


class Progress(NamedTuple):
    """How far training has come, and the best policies so far by name, if they are scored."""

    updates: int
    steps: int
    best: Named


class Checkpoints:
    """A folder with a subfolder for each checkpoint, named for the updates done."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._newest = absolute(folder), -1
        self._writer: AsyncCheckpointer | None = None

    def latest(self) -> int | None:
        """The updates done at the newest whole checkpoint."""
        with reaching(self._folder):
            whole = [int(path.name) for path in self.all() if _is_whole(path)]
        return max(whole, default=None)

    def progress(self, steps_per_update: int) -> Progress:
        """Where the newest checkpoint stands."""
        updates = self.latest()
        if updates is None:
            return Progress(0, 0, {})
        path = self._folder / str(updates)
        if migrations.flat_state(path):
            return Progress(updates, updates * steps_per_update, {})
        stored = _read(path, "progress", "best")
        with naming(path):
            return Progress(updates, int(stored["progress/steps"]), within(stored, "best"))

    def snapshot(self, updates: int, place: Place, layout: Layout) -> Snapshot:
        """A checkpoint's state. Its running episodes are read only if they fit this `place`."""
        learned, running = self._stored(self._folder / str(updates), place, layout)
        return Snapshot(migrations.with_history(learned, layout.learned), running)

    @staticmethod
    def _stored(path: Path, place: Place, layout: Layout) -> Snapshot:
        if flat := migrations.flat_state(path):
            leaves = arrays.read(flat, "checkpoint")
            with naming(path):
                return Snapshot(*migrations.with_names(leaves, *layout))
        stored, running = _read(path, "progress", "learned"), _filled(layout.running)
        if running and all(stored.get(f"progress/{k}") == v for k, v in place._asdict().items()):
            tree = arrays.read(path, "checkpoint", lambda _: {"running": nested(running)})
            return Snapshot(named(nested(stored)["learned"]), named(tree["running"]))
        return Snapshot(named(nested(stored)["learned"]), {})

    def save(self, progress: Progress, place: Place, snapshot: Snapshot) -> None:
        """Start writing; the state may be used up as soon as this returns."""
        numbers = place._asdict() | {"updates": progress.updates, "steps": progress.steps}
        parts: Named = {"learned": snapshot.learned, "running": snapshot.running}
        leaves = named(parts | {"progress": jax.tree.map(np.array, numbers)}) | progress.best
        with arrays.writing(self._folder):
            self._writer = self._writer or arrays.writer()
            self._writer.wait_until_finished()
            self._remove_others()
            self._newest = progress.updates
            path = arrays.for_orbax(self._folder / str(self._newest))
            self._writer.save(path, nested(_filled(leaves)), force=True)

    def close(self) -> None:
        """Wait for the last write."""
        if self._writer:
            with arrays.writing(self._folder):
                self._writer.close()
                self._remove_others()

    def all(self) -> list[Path]:
        """Every checkpoint's folder, whole or not."""
        paths = self._folder.iterdir() if self._folder.is_dir() else ()
        return [path for path in paths if path.name.isdecimal()]

    def _remove_others(self) -> None:
        """Those before the last one written, and any that a kill cut off."""
        if jax.process_index() == 0 and _is_whole(self._folder / str(self._newest)):
            for path in self._folder.iterdir():
                number = path.name.partition(".orbax")[0]
                if number.isdecimal() and path.name != str(self._newest):
                    with contextlib.suppress(OSError):  # the next checkpoint tries again
                        remove(path)


def _is_whole(path: Path) -> bool:
    return (path / arrays.COMMIT_FILE).exists() or bool(migrations.flat_state(path))


def _read(path: Path, *parts: str) -> Named:
    def choose(stored: Named) -> Named:
        return {part: stored[part] for part in parts if part in stored}

    return named(arrays.read(path, "checkpoint", choose))


def _filled(leaves: Named) -> Named:
    """Orbax stores no empty array."""
    return {name: leaf for name, leaf in leaves.items() if 0 not in leaf.shape}
