"""The files of a run folder, on a disk or in a bucket."""

from __future__ import annotations

import contextlib
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import numpy as np

from agents.common.trees import named, nested
from agents.store import arrays
from agents.store.checkpoints import Checkpoints
from agents.store.migrations import renames_when_whole, upgraded
from jaxenv.core import InputError, sharding
from jaxenv.core.errors import check_fields, first_line, import_extra, naming
from jaxenv.core.types import Json, Weights
from jaxenv.io.files import (
    PathLike,
    as_path,
    created,
    in_bucket,
    reaching,
    upload,
    write_text,
)
from jaxenv.io.locks import exclusive

if TYPE_CHECKING:
    from tensorboardX import SummaryWriter

Row = Json
_WRAPPED = "__policy__"  # holds a policy that is not nested dicts
_SECONDS_BETWEEN_UPLOADS = 10  # a bucket takes one write of an object each second


class RunFolder:
    """Reads and writes one run's files. It imports no code that they name."""

    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def exists(self) -> bool:
        """Whether a run has been started here."""
        with reaching(self.path):
            return (self.path / "config.json").exists()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out; the system lets go if this one dies. Every process must enter."""
        with contextlib.ExitStack() as stack:
            refusal = None
            if jax.process_index() == 0:
                try:
                    stack.enter_context(exclusive(self.path))
                except InputError as error:
                    refusal = error
            if sharding.gathered(np.array(refusal is not None)).any():
                raise refusal or InputError(f"{self.path}: process 0 cannot have this folder")
            yield

    def array(self, name: str) -> np.ndarray | None:
        """One of its `.npy` files, such as "examples"; None if it has no such file."""
        with reaching(path := self.path / f"{name}.npy"):
            if not path.exists():
                return None
            try:
                return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
            except (ValueError, EOFError) as error:
                raise InputError(f"{path}: damaged: {first_line(error)}") from error

    def write_array(self, name: str, array: np.ndarray) -> None:
        """Write such a file."""
        np.save(stream := io.BytesIO(), array)
        with created(self.path / f"{name}.npy") as file:
            file.write(stream.getvalue())

    def scores(self, members: int) -> list[float]:
        """Each member's best validation score, or else its last return; -inf if it diverged."""
        if stored := self.summary().get("members"):
            return [-np.inf if member["score"] is None else member["score"] for member in stored]
        return member_scores(self.metrics(), members)

    def config(self) -> Json:
        """`config.json`, in the newest format's keys."""
        if not self.exists():
            raise InputError(f"{self.path}: not a run folder; it has no config.json")
        stored = self._read_json("config.json")
        with naming(self.path / "config.json"):
            return upgraded(stored)

    def summary(self) -> Json:
        """`summary.json`; empty until training has finished."""
        with reaching(self.path):
            return self._read_json("summary.json") if (self.path / "summary.json").exists() else {}

    def write_json(self, name: str, contents: Json) -> None:
        """Write `config.json` or `summary.json`."""
        write_text(self.path / name, json.dumps(contents, indent=2) + "\n")

    def metrics(self) -> list[Row]:
        """The whole rows of `metrics.jsonl`; a kill can leave the last one cut off."""
        path = self.path / "metrics.jsonl"
        try:
            with reaching(path):
                lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
            rows = [json.loads(line) for line in lines]
            with naming(path):
                for row in rows:
                    check_fields(row, step=int, seconds=float | int)
            return rows
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{path}: damaged: {first_line(error)}") from error

    def has_policies(self) -> bool:
        """Whether a whole policy is stored."""
        path = self.path / "policy"
        with reaching(path):
            if (path / arrays.COMMIT_FILE).exists():
                return True
            return path.is_dir() and renames_when_whole(self.config())

    def policies(self) -> Weights:
        """The trained policy as host arrays, with a leading axis of members."""
        if not self.has_policies():
            command = f"jaxenv train {self.config()['environment']} -o {self.path} --resume"
            raise InputError(f"{self.path} has no policy yet; finish it with fit, or: {command}")
        stored = arrays.read(self.path / "policy", "policy")
        return stored.get(_WRAPPED, stored) if isinstance(stored, dict) else stored

    def write_policies(self, policies: Weights) -> None:
        """Every process must call it."""
        by_name = nested(named(policies))
        if len({jax.tree.structure(tree) for tree in (by_name, policies)}) > 1:
            by_name = nested(named({_WRAPPED: policies}))
        with arrays.writing(self.path / "policy"), arrays.writer() as writer:
            writer.save(arrays.for_orbax(self.path / "policy"), by_name, force=True)

    @contextlib.contextmanager
    def local(self, name: str) -> Iterator[Path]:
        """A subfolder for a library that writes only to a disk. A bucket gets it at the end."""
        if not in_bucket(self.path):
            yield self.path / name
            return
        with tempfile.TemporaryDirectory() as temporary:
            try:
                yield Path(temporary)
            finally:
                with reaching(self.path / name, "write"):
                    upload(Path(temporary), self.path / name)

    def _read_json(self, name: str) -> Json:
        path = self.path / name
        with reaching(path):
            octets = path.read_bytes()
        try:
            stored = json.loads(octets)
            check_fields(stored)
        except ValueError as error:
            raise InputError(f"{path}: cannot read it: {first_line(error)}") from error
        return stored


class MetricsLog(contextlib.ExitStack):
    """`metrics.jsonl`, and optionally TensorBoard, going on from the given rows."""

    def __init__(self, folder: RunFolder, rows: list[Row], tensorboard: bool) -> None:
        super().__init__()
        self._path, self._text = folder.path / "metrics.jsonl", _lines(rows)
        self._board: SummaryWriter | None = None
        write_text(self._path, self._text)
        self._written, self._written_at = len(self._text), time.monotonic()
        self.callback(self.flush)
        if tensorboard:
            self._board = import_extra("tensorboardX", "tensorboard").SummaryWriter(
                str(self.enter_context(folder.local("tensorboard"))),
                purge_step=rows[-1]["step"] + 1 if rows else 1,
            )
            self.callback(self._board.close)

    def append(self, rows: list[Row], labels: list[str]) -> None:
        """Add one chunk's rows. TensorBoard names each member by its label."""
        self._text += _lines(rows)
        is_due = time.monotonic() - self._written_at > _SECONDS_BETWEEN_UPLOADS
        if is_due or not in_bucket(self._path):
            self.flush()
        if self._board is None:
            return
        for row, label in zip(rows, labels, strict=True):
            for name in row.keys() - {"step", "seed"}:
                if row[name] is not None:
                    self._board.add_scalar(f"{name}/{label}", np.float32(row[name]), row["step"])

    def flush(self) -> None:
        """Store every row. That must precede any checkpoint that follows them."""
        if self._written == len(self._text):
            return
        with arrays.writing(self._path):
            if in_bucket(self._path):  # an object cannot grow
                self._path.write_text(self._text, encoding="utf-8")
            else:
                with self._path.open("a", encoding="utf-8") as file:
                    file.write(self._text[self._written :])
                    file.flush()
                    os.fsync(file.fileno())
        self._written, self._written_at = len(self._text), time.monotonic()


def member_scores(rows: list[Row], members: int, known: np.ndarray | None = None) -> list[float]:
    """The `known` scores, or each member's last return or negative loss; -inf if it diverged."""

    def score(member: int) -> float:
        if (own := rows[member::members]) and own[-1].get("diverged"):
            return -np.inf
        if known is not None:
            return float(known[member])
        for name, sign in (("return", 1), ("reward", 1), ("loss", -1)):
            if values := [row[name] for row in own if row.get(name) is not None]:
                return sign * values[-1]
        return 0.0

    return list(map(score, range(members)))


def _lines(rows: list[Row]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)
