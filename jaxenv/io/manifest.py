"""The manifest of a folder of results: which files jaxenv wrote there, from what, and how.

It is a file of JSON lines, one for each result. A line is added before its files are written, so
after a kill every file of ours matches some line. A file is ours only while its content does.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jaxenv
from jaxenv.core.errors import InputError, check_fields, naming
from jaxenv.core.types import Json
from jaxenv.io.datafile import check_version
from jaxenv.io.files import content_hash, created, in_bucket, reaching, real, write_text
from jaxenv.io.locks import exclusive

FORMAT_VERSION = 1
NAME = ".jaxenv-manifest.jsonl"
_SECONDS_BETWEEN_UPLOADS = 10  # a bucket takes one write of an object each second


class Record(NamedTuple):
    """One result.

    Attributes:
        source: the picture's path, from the folder of results.
        inputs: a hash of each file that it was made from, and any choice made for their folder.
        settings: all else that decides its content; None while it waits to be replaced.
        files: the hash of each of its files, by path below the folder. The first names the result.
        jaxenv: the version that wrote it.
        facts: what was found in the picture, as rows for a table of the whole folder.
    """

    source: str
    inputs: Json
    settings: Json | None
    files: dict[str, str]
    jaxenv: str = jaxenv.__version__
    facts: Sequence[Json] = ()

    @property
    def name(self) -> str:
        """Its first file's path."""
        return next(iter(self.files))


class Manifest:
    """What a folder's manifest says. Use `writing` to add to it."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._path = folder, (path := folder / NAME)
        self._lines: list[Record] = []
        self._by_file: dict[str, list[Record]] = collections.defaultdict(list)
        self._waiting: dict[str, bytes] = {}
        self._stored_at = time.monotonic()
        self._is_changed = False
        self._outside = None if in_bucket(folder) or path.exists() else _beside(folder)
        for record in _read(self._outside or path):
            self._note(record)
        self._stored = len(self._lines)

    @property
    def records(self) -> list[Record]:
        """Each result's newest line."""
        return list({record.name: record for record in self._lines}.values())

    def newest(self, file: str) -> Record | None:
        """The last line that lists a file, whatever the file holds now."""
        return self._by_file[file][-1] if file in self._by_file else None

    def writer_of(self, file: str) -> Record | None:
        """The line that wrote what a file holds now; None if it is missing, or is not ours."""
        if file not in self._by_file or not (self.folder / file).is_file():
            return None
        held = content_hash(self.folder / file)
        return next((r for r in self._by_file[file][::-1] if r.files[file] == held), None)

    def is_foreign(self, file: str) -> bool:
        """Whether something is in a file's place that we did not write."""
        path = self.folder / file
        is_link = not in_bucket(path) and path.is_symlink()
        return (is_link or path.exists()) and self.writer_of(file) is None

    def add(
        self,
        source: str,
        inputs: Json,
        settings: Json,
        files: Mapping[str, bytes],
        facts: Sequence[Json] = (),
    ) -> None:
        """Write a result's files. In a bucket they may wait some seconds, to go with others."""
        hashes = {file: content_hash(content) for file, content in files.items()}
        self._note(Record(source, inputs, settings, hashes, facts=facts))
        self._waiting |= files
        is_due = time.monotonic() - self._stored_at > _SECONDS_BETWEEN_UPLOADS
        if is_due or not in_bucket(self.folder):
            self.flush()

    def withdraw(self, records: Iterable[Record]) -> None:
        """Mark results as waiting to be replaced, so that a stopped overwrite goes on."""
        for record in records:
            self._note(record._replace(settings=None))
        self.flush()

    def moved(self, record: Record, source: str) -> None:
        """Note where a result's picture is now, unless the folder is read-only."""
        if in_bucket(self.folder) or os.access(self.folder, os.W_OK):
            self._note(record._replace(source=source))

    def remove(self, record: Record) -> None:
        """Delete a result's files, but for any that has been changed or belongs to another now."""
        self.flush()
        for file in record.files:
            if self.newest(file) is record and self.writer_of(file):
                with reaching(self.folder / file, "write"):
                    (self.folder / file).unlink()

    def has_files(self, record: Record) -> bool:
        """Whether anything is left of a result."""
        return any((self.folder / file).exists() for file in record.files)

    def close(self) -> None:
        """Write what still waits, and drop the lines of results that were replaced."""
        self.flush()
        if self._is_changed and len(self._lines) > len(self.records):
            listed = (file for file, lines in self._by_file.items() if len(lines) > 1)
            kept = {id(r) for r in (*self.records, *map(self.writer_of, listed))}
            write_text(self._path, _as_text(r for r in self._lines if id(r) in kept))

    def _note(self, record: Record) -> None:
        self._lines.append(record)
        for file in record.files:
            self._by_file[file].append(record)

    def flush(self) -> None:
        """Write the lines and files that wait."""
        if self._stored < len(self._lines):
            # The first write also drops a line that a kill cut off. An object cannot grow.
            if in_bucket(self._path) or not self._is_changed:
                write_text(self._path, _as_text(self._lines))
                if self._outside:
                    with contextlib.suppress(OSError):
                        self._outside.unlink()
            else:
                with reaching(self._path, "write"), self._path.open("a", encoding="utf-8") as lines:
                    lines.write(_as_text(self._lines[self._stored :]))
        self._is_changed |= self._stored < len(self._lines)
        self._stored, self._stored_at = len(self._lines), time.monotonic()
        waiting, self._waiting = self._waiting, {}
        for name, content in waiting.items():
            with created(self.folder / name) as file:
                file.write(content)


@contextlib.contextmanager
def writing(folder: Path) -> Iterator[Manifest]:
    """Lock a folder of results, and yield its manifest."""
    with exclusive(folder), contextlib.closing(Manifest(folder)) as manifest:
        yield manifest


def results_among(paths: Iterable[Path]) -> set[Path]:
    """The files that jaxenv wrote, by the manifest of any folder above them."""

    @functools.cache
    def manifests(folder: Path) -> list[Manifest]:
        above = manifests(folder.parent) if folder.parent != folder else []
        is_there = os.path.isfile(folder / NAME) or os.path.isfile(_beside(folder))
        return above + ([Manifest(folder)] if is_there else [])

    def is_listed(path: Path) -> bool:
        each = manifests(path.parent)
        return any(m.writer_of(path.relative_to(m.folder).as_posix()) for m in each)

    return {path for path in paths if is_listed(real(path))}


def _beside(folder: Path) -> Path:
    """Where jaxenv 0.3 kept the manifest of a folder that held its own inputs."""
    return real(folder).parent / f".{real(folder).name}{NAME}"


def _read(path: Path) -> Iterator[Record]:
    with reaching(path):
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    for number, line in enumerate(lines, 1):
        with naming(f"{path}, line {number}"):
            try:
                stored = json.loads(line)
            except ValueError as error:
                raise InputError("damaged; delete that line") from error
            check_fields(stored, format_version=int)
            check_version(stored["format_version"], FORMAT_VERSION)
            check_fields(stored, source=str, inputs=dict, settings=dict | None, files=dict)
            check_fields(stored, jaxenv=str, facts=list | None)
        yield Record(**{name: stored[name] for name in Record._fields if name in stored})


def _as_text(records: Iterable[Record]) -> str:
    lines = ({"format_version": FORMAT_VERSION} | record._asdict() for record in records)
    return "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
