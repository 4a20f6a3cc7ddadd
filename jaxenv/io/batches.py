"""Writing a result for each of many pictures, without losing a file or leaving a stale one."""

from __future__ import annotations

import collections
import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from jaxenv.core.errors import InputError, first_line
from jaxenv.core.types import Json
from jaxenv.io.files import absolute, check_output, content_hash, in_bucket, last_change, real
from jaxenv.io.manifest import Manifest, Record
from jaxenv.io.workers import in_parallel


class Outcome(NamedTuple):
    """What became of one picture, or of an `other` result that lay in the folder.

    A `summary` names the files that cover the whole folder.

    Attributes:
        status: which of these it is.
        line: says so. It is empty for another result that is still true of its picture.
        result: the first file of its result, if that is true of the picture as it is now.
    """

    status: Literal["written", "kept", "skipped", "other", "summary"]
    line: str
    result: str | None = None


class Made(NamedTuple):
    """The contents of a picture's files, a line to print, and any facts for the manifest."""

    contents: Sequence[bytes]
    line: str
    facts: Sequence[Json] = ()


class Staying(NamedTuple):
    """The `files` that stay, and by picture those that stay only if it cannot be `made`."""

    files: list[Path]
    made: dict[Path, Path]


class _Job(NamedTuple):
    picture: Path
    source: str
    stem: str
    usual: str  # the stem in an empty folder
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

        A picture is skipped if it is bad, or if a file that we did not write is in its way. The
        folder's other results of this kind follow. One is deleted only if it has just been made
        again under another name.
        """
        settings, jobs = json.loads(json.dumps(self.settings)), self._jobs(pictures, manifest)
        earlier = [job.before for job in jobs if job.before]
        if not self.overwrite:
            for job in jobs:
                _check_same_work(job, settings, manifest.folder)
        if self.overwrite or not self._are_current(jobs, settings, manifest):
            for parent in {(manifest.folder / job.stem).parent for job in jobs}:
                check_output(parent / ".result", overwrite=True)
            if self.prepare:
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
            result, line = job.stem + self.endings[0], f"{job.picture}: {cause}"
            with contextlib.suppress(InputError):  # a file of it has been changed by hand
                before = job.before
                if before and (before.inputs, before.settings) == (self._inputs(job), settings):
                    return Outcome("skipped", line, result), {}, None
            line += f"; {manifest.folder / result} is left as it was" * bool(job.before)
            return Outcome("skipped", line), {}, None

        done, standing = in_parallel(attempt, jobs, workers=self.workers), []
        for job, (outcome, inputs, made) in zip(jobs, done, strict=True):
            if made:
                files = {job.stem + k: v for k, v in zip(job.endings, made.contents, strict=True)}
                manifest.add(job.source, inputs, settings, files, made.facts)
            elif outcome.result and job.before and job.before.source != job.source:
                manifest.moved(job.before, job.source)
            standing += [job] * (outcome.status != "skipped")
            yield outcome
        manifest.flush()
        for job in standing:
            if job.stem != job.usual:
                result = manifest.folder / (job.stem + self.endings[0])
                yield Outcome("other", f"{result} keeps its name, and is made from {job.picture}")
        for record, twin in self._others(jobs, standing, manifest):
            yield _settled(record, twin, settings, manifest)

    def staying(self, pictures: Mapping[str, Path], manifest: Manifest) -> Staying:
        """What `run` would not replace or delete, by the results' first files."""
        jobs, folder, first = self._jobs(pictures, manifest), manifest.folder, self.endings[0]
        free = [j for j in jobs if not any(manifest.is_foreign(j.stem + e) for e in j.endings)]
        settings, own = json.loads(json.dumps(self.settings)), {j.stem + first: j for j in free}
        going = {
            record.name
            for record, twin in self._others(jobs, free, manifest)
            if twin and record.settings in (settings, None) and manifest.writer_of(record.name)
        }
        names = {*(r.name for r in manifest.records), *(job.stem + first for job in jobs)}
        kept = [folder / name for name in sorted(names - going - own.keys())]
        replaced = {job.picture: folder / name for name, job in own.items()}
        return Staying([path for path in kept if path.is_file()], replaced)

    def _others(
        self, jobs: list[_Job], standing: list[_Job], manifest: Manifest
    ) -> Iterator[tuple[Record, _Job | None]]:
        """The results of this kind that are no job's, each with a standing job of its picture."""

        @functools.cache
        def by_content() -> dict[str | None, _Job]:
            return {_hash_of(job.picture): job for job in standing}

        claimed = {job.stem + self.endings[0] for job in jobs}
        by_source = {job.source: job for job in standing}
        for record in manifest.records:
            is_other = record.name.endswith(self.endings[0]) and record.name not in claimed
            if is_other and record.source and manifest.has_files(record):
                twin = by_source.get(record.source)
                if not twin and not _picture_of(record, manifest.folder).exists():
                    twin = by_content().get(record.inputs.get("picture", ""))
                yield record, twin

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
            before = before if there else None
            jobs.append(_Job(path, sources[name], stem, usual[0], tuple(endings), before))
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
            return Outcome("kept", str(manifest.folder / files[0]), files[0]), inputs, None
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
        line = f"{manifest.folder / files[0]}: {made.line}"
        return Outcome("written", line, files[0]), inputs, made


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


def _settled(record: Record, twin: _Job | None, settings: Json, manifest: Manifest) -> Outcome:
    """A result whose picture is gone may be all that is left of it, so it is only named."""
    result, picture = manifest.folder / record.name, _picture_of(record, manifest.folder)
    if twin and record.settings in (settings, None):
        manifest.remove(record)
        done = "is left where it has been changed" if manifest.has_files(record) else "is deleted"
        return Outcome("other", f"{result} {done}, as {twin.picture} has a result of its own")
    if twin:
        cause = f"it is another result of {twin.picture}"
    elif not picture.exists():
        cause = f"its picture {picture} is gone"
    elif _is_newer(picture, result) and _hash_of(picture) != record.inputs.get("picture"):
        cause = f"its picture {picture} has changed"
    else:
        return Outcome("other", "", record.name)
    return Outcome("other", f"{result} is left as it was, though {cause}")


def _is_newer(picture: Path, result: Path) -> bool:
    """So that a command on one picture does not read all the others."""
    return picture.is_dir() or not result.exists() or last_change(picture) >= last_change(result)


def _hash_of(picture: Path) -> str | None:
    with contextlib.suppress(InputError):
        return content_hash(picture)
    return None


def _picture_of(record: Record, folder: Path) -> Path:
    """The inverse of `_source`."""
    return Path(os.path.normpath(os.path.join(real(folder), record.source)))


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
