"""Writing a result for each of many pictures, without losing a file or leaving a stale one."""

from __future__ import annotations

import collections
import contextlib
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from jaxenv.core.errors import InputError, first_line
from jaxenv.core.types import Json
from jaxenv.io.files import absolute, check_output, content_hash, in_bucket, real
from jaxenv.io.manifest import Manifest, Record
from jaxenv.io.workers import in_parallel


class Outcome(NamedTuple):
    """What became of one picture, and a line that says so."""

    status: Literal["written", "kept", "skipped"]
    line: str


class Made(NamedTuple):
    """The contents of a picture's files, a line to print, and any facts for the manifest."""

    contents: Sequence[bytes]
    line: str
    facts: Sequence[Json] = ()


class _Job(NamedTuple):
    picture: Path
    source: str
    stem: str
    endings: tuple[str, ...]
    before: Record | None


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One command's work on a folder.

    Attributes:
        make: from a picture and some endings to those files.
        endings: of the files that each picture gets. The first names the result.
        settings: all that decides the results besides their inputs, in JSON's types.
        inputs: for a picture, what else it is made from: files, or choices made for its folder.
        prepare: work on the whole set, done first if any result is not up to date.
        overwrite: also replace our results of other settings or other pictures.
        workers: how many pictures to work on at once; by default one for each core.
    """

    make: Callable[[Path, Sequence[str]], Made]
    endings: Sequence[str]
    settings: Json = field(default_factory=dict)
    inputs: Callable[[Path], Mapping[str, object]] = lambda _: {}
    prepare: Callable[[], object] | None = None
    overwrite: bool = False
    workers: int | None = None

    def run(self, pictures: Mapping[str, Path], manifest: Manifest) -> Iterator[Outcome]:
        """Bring each picture's files up to date, in order.

        A picture is skipped if it is bad, or if a file that we did not write is in its way.
        """
        settings, jobs = json.loads(json.dumps(self.settings)), self._jobs(pictures, manifest)
        earlier = [job.before for job in jobs if job.before]
        if not self.overwrite:
            for job in jobs:
                _check_same_work(job, settings, manifest.folder)
        if self.prepare and (self.overwrite or not self._are_current(jobs, settings, manifest)):
            self.prepare()
        if self.overwrite:
            is_resumed = any(record.settings is None for record in earlier)
            old = [r for r in earlier if r.settings and not (is_resumed and r.settings == settings)]
            manifest.withdraw(old)

        def attempt(job: _Job) -> tuple[Outcome, Json, Made | None]:
            try:
                return self._updated(job, settings, manifest)
            except InputError as error:
                cause = str(error).removeprefix(f"{job.picture}: ")
            except MemoryError as error:
                cause = f"out of memory ({first_line(error)})"
            left = f"; {manifest.folder / job.before.name} is left as it was" if job.before else ""
            return Outcome("skipped", f"{job.picture}: {cause}{left}"), {}, None

        done = in_parallel(attempt, jobs, workers=self.workers)
        for job, (outcome, inputs, made) in zip(jobs, done, strict=True):
            if made:
                files = {job.stem + k: v for k, v in zip(job.endings, made.contents, strict=True)}
                manifest.add(job.source, inputs, settings, files, made.facts)
            yield outcome

    def _jobs(self, pictures: Mapping[str, Path], manifest: Manifest) -> list[_Job]:
        folder, first, jobs = manifest.folder, self.endings[0], []
        sources = {name: _source(path, folder) for name, path in pictures.items()}
        stems = output_stems(list(pictures))
        for name, path in pictures.items():
            # A picture keeps its result's name when a namesake comes or goes.
            usual = stems[name], name, Path(name).with_suffix("").as_posix()
            listed = ((stem, manifest.newest(stem + first)) for stem in usual)
            stem = next((s for s, r in listed if r and r.source == sources[name]), usual[0])
            before = manifest.newest(stem + first)
            there = [file for file in before.files if (folder / file).exists()] if before else []
            # What an earlier command also wrote is remade with the rest, or it would be stale.
            endings = dict.fromkeys([*self.endings, *(file.removeprefix(stem) for file in there)])
            jobs.append(_Job(path, sources[name], stem, tuple(endings), before if there else None))
        for parent in {(folder / (job.stem + first)).parent for job in jobs}:
            check_output(parent / ".result", overwrite=True)
        return jobs

    def _inputs(self, job: _Job) -> Json:
        given = {"picture": job.picture, **self.inputs(job.picture)}
        return {k: content_hash(v) if isinstance(v, Path) else v for k, v in given.items()}

    def _are_current(self, jobs: list[_Job], settings: Json, manifest: Manifest) -> bool:
        with contextlib.suppress(InputError):
            return all(_is_current(job, self._inputs(job), settings, manifest) for job in jobs)
        return False

    def _updated(
        self, job: _Job, settings: Json, manifest: Manifest
    ) -> tuple[Outcome, Json, Made | None]:
        inputs, files = self._inputs(job), [job.stem + ending for ending in job.endings]
        if _is_current(job, inputs, settings, manifest):
            return Outcome("kept", str(manifest.folder / files[0])), inputs, None
        for file in filter(manifest.is_foreign, files):
            known = manifest.newest(file)
            cause = (
                "was changed after jaxenv wrote it" if known else "is in no manifest of jaxenv's"
            )
            raise InputError(
                f"{manifest.folder / file} {cause}, so it is never replaced; move it, or choose "
                "another folder"
            )
        made = self.make(job.picture, job.endings)
        return Outcome("written", f"{manifest.folder / files[0]}: {made.line}"), inputs, made


def output_stems(names: Sequence[str]) -> dict[str, str]:
    """Each name without its suffix; with it, where `x.jpg` and `x.png` would otherwise collide."""
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    while True:  # `x.jpg` may then collide with what is left of `x.jpg.png`
        uses = collections.Counter(stem.casefold() for stem in stems.values())
        longer = {
            name: stem if uses[stem.casefold()] == 1 else name for name, stem in stems.items()
        }
        if longer == stems:
            return stems
        stems = longer


def _is_current(job: _Job, inputs: Json, settings: Json, manifest: Manifest) -> bool:
    records = (manifest.writer_of(job.stem + ending) for ending in job.endings)
    return all(r is not None and (r.inputs, r.settings) == (inputs, settings) for r in records)


def _source(picture: Path, folder: Path) -> str:
    """A path that stays the same when the pictures and their results move together."""
    picture = real(picture.parent) / picture.name
    if in_bucket(folder) or picture.anchor != real(folder).anchor:
        return absolute(picture).as_posix()
    return Path(os.path.relpath(picture, real(folder))).as_posix()


def _check_same_work(job: _Job, settings: Json, folder: Path) -> None:
    """Refuse to replace the result of other settings, or of another picture of that name."""
    if job.before is None or (stored := job.before.settings) is None:
        return
    changes = [k for k in stored | settings if stored.get(k) != settings.get(k)]
    if changes:
        cause = "with " + ", ".join(f"{k} {stored.get(k)}, not {settings.get(k)}" for k in changes)
    elif job.before.source != job.source and (
        job.before.inputs.get("picture") != content_hash(job.picture)
    ):
        cause = f"from {os.path.normpath(folder / job.before.source)}, not {job.picture}"
    else:
        return
    raise InputError(
        f"{folder / job.before.name} was made {cause}; choose another folder or pass --overwrite"
    )
