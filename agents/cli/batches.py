"""Commands that write files for each of many pictures, and go on where they were stopped."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from agents.cli.common import warn
from jaxenv.core import InputError
from jaxenv.io.files import as_path, check_output, created, last_change, reaching, real
from jaxenv.io.images import UnreadableImageError, each_readable, output_stems

Work = Callable[[Path], tuple[Sequence[bytes], str]]


class _Job(NamedTuple):
    picture: Path
    outputs: tuple[Path, ...]


def each_picture(
    work: Work,
    pictures: Mapping[str, Path],
    folder: Path,
    endings: Sequence[str],
    overwrite: bool,
    workers: int | None = None,
) -> None:
    """Write each picture's files, one for each ending, and skip unreadable pictures.

    `work(picture)` gives their contents and a line to print. Without `overwrite`, files that exist
    are kept, once a few are made again to show that this same command made them.
    """
    stems, inputs = output_stems(list(pictures)), {real(path) for path in pictures.values()}
    jobs = [
        _Job(path, tuple(as_path(folder) / (stems[name] + ending) for ending in endings))
        for name, path in pictures.items()
    ]
    for output in (output for job in jobs for output in job.outputs):
        if real(output) in inputs:
            raise InputError(f"{output} is one of the pictures; choose another folder with -o")
        check_output(output, overwrite=True)
    begun = [] if overwrite else [job for job in jobs if any(p.exists() for p in job.outputs)]
    whole = {job for job in begun if all(path.exists() for path in job.outputs)}
    all_done = InputError(f"{folder} holds every result already; to redo them, pass --overwrite")
    if len(whole) == len(jobs):
        raise all_done
    for _ in each_readable(lambda job: _check(work, job), _doubtful(begun), warn, workers=workers):
        pass

    def finish(job: _Job) -> str:
        contents, line = work(job.picture)
        for path, content in zip(job.outputs, contents, strict=True):
            with created(path) as file:
                file.write(content)
        return f"{job.outputs[0]}: {line}"

    waiting, written = [job for job in jobs if job not in whole], 0
    for _, line in each_readable(finish, waiting, warn, workers=workers, need_one=not whole):
        print(line, flush=True)
        written += 1
    if not written:
        raise all_done
    if whole:
        print(f"Kept the results of {len(whole):,} pictures that were done before")
    if written < len(waiting):
        print(f"Skipped {len(waiting) - written} unreadable pictures")


def _doubtful(begun: list[_Job]) -> list[_Job]:
    """The first and the last that were written, and any whose picture has changed since."""
    written = {job: min(last_change(p) for p in job.outputs if p.exists()) for job in begun}
    order = sorted(begun, key=written.__getitem__)
    changed = [job for job in begun if last_change(job.picture) > written[job]]
    cut_off = [job for job in begun if not all(path.exists() for path in job.outputs)]
    return list(dict.fromkeys([*order[:1], *order[-1:], *changed, *cut_off]))


def _check(work: Work, job: _Job) -> None:
    try:
        contents = work(job.picture)[0]
    except UnreadableImageError as error:
        raise InputError(f"{error}, though {job.outputs[0]} exists; remove one of them") from error
    for path, content in zip(job.outputs, contents, strict=True):
        with reaching(path):
            if path.exists() and path.read_bytes() != content:
                raise InputError(
                    f"{path} exists, and is not what these settings make of {job.picture}; choose "
                    "another folder or pass --overwrite"
                )
