"""Joining dataset files that were built in parts."""

from __future__ import annotations

import collections
from collections.abc import Sequence

import numpy as np

from jaxenv.coding.dataset import KIND, Dataset, concatenate, load, read_rows
from jaxenv.coding.grid import PAPER_QPS
from jaxenv.core.errors import InputError, check_fields, naming
from jaxenv.core.types import Json
from jaxenv.io import datafile
from jaxenv.io.datafile import Header
from jaxenv.io.files import PathLike

_OF_A_BUILD = ("photos", "views", "bit_depth", "whites")


def merge_datasets(paths: Sequence[PathLike]) -> Dataset:
    """Join dataset files that were built alike, in memory. All parts of a build must be there."""
    headers, provenance = _checked(paths)
    count = sum(header.rows for header in headers)
    return concatenate(count, (load(header.path) for header in headers), provenance)


def merge_files(paths: Sequence[PathLike], output: PathLike) -> int:
    """`merge_datasets` from file to file, holding only the names in memory.

    Returns:
        How many pictures were written.
    """
    headers, provenance = _checked(paths)
    first = headers[0]
    datafile.write(
        output,
        KIND,
        {name: [header.arrays[name] for header in headers] for name in first.arrays},
        {name: [line for h in headers for line in h.texts(name)] for name in ("names", "sources")},
        np.concatenate([header.hashes(np.arange(header.rows), read_rows) for header in headers]),
        grid=first.details["grid"],
        qps=first.details.get("qps", PAPER_QPS),
        distortions=first.details["distortions"],
        provenance=provenance,
    )
    return sum(header.rows for header in headers)


def _checked(paths: Sequence[PathLike]) -> tuple[list[Header], Json]:
    """The files in the order of their parts, and the provenance of the whole."""
    if not paths:
        raise InputError("give the files to merge")
    headers = sorted((datafile.read_header(path, KIND) for path in paths), key=_part)
    first, recipe = headers[0], headers[0].details["provenance"]
    for header in headers:
        made = header.details["provenance"]
        for setting in ("size", "model_sha256", "model_input"):
            if made.get(setting) != recipe.get(setting) and setting in made.keys() & recipe.keys():
                raise InputError(
                    f"{header.path} and {first.path} were built with a different {setting}"
                )
        if _layout(header) != _layout(first):
            raise InputError(f"{header.path} and {first.path} differ in their grid or their tables")
    _check_whole_builds(headers)
    _check_no_repeats(headers)
    skipped = [name for h in headers for name in h.details["provenance"].get("skipped", [])]
    for header in headers:
        if measured := header.details["provenance"].get("measured_qps"):
            recipe = recipe | {"measured_qps": measured}
    return headers, recipe | {"part": [1, 1], "skipped": skipped}


def _check_whole_builds(headers: list[Header]) -> None:
    """Each part needs the others of its own build: those with the same photos and settings."""

    def difference(one: Header, other: Header) -> str | None:
        made, also = (each.details["provenance"] for each in (one, other))
        return next((k for k in _OF_A_BUILD if k in made and also.get(k, made[k]) != made[k]), None)

    by_part = collections.defaultdict(list)
    for header in headers:
        by_part[_part(header)].append(header)
    for header in headers:
        count = _part(header)[1]
        for i in range(1, count + 1):
            if not (others := by_part[i, count]):
                raise InputError(f"part {i} of {count} is missing")
            if all(difference(header, other) for other in others):
                raise InputError(
                    f"{header.path} and {others[0].path} are not parts of one build: their "
                    f"{difference(header, others[0])} differ; build one of them again"
                )


def _check_no_repeats(headers: list[Header]) -> None:
    owners: dict[tuple[str, int], Header] = {}
    for header in headers:
        hashes = header.hashes(np.arange(header.rows), read_rows).tolist()
        for name, mark in zip(header.texts("names"), hashes, strict=True):
            if (twin := owners.setdefault((name, mark), header)) is not header:
                raise InputError(f"{header.path} holds the same data as {twin.path}: {name}")


def _part(header: Header) -> tuple[int, int]:
    return tuple(header.details["provenance"].get("part", (1, 1)))


def _layout(header: Header) -> tuple[object, ...]:
    arrays = {name: (array.shape[1:], array.dtype) for name, array in header.arrays.items()}
    with naming(header.path):
        check_fields(header.details, grid=list, distortions=list)
    qps = tuple(header.details.get("qps", PAPER_QPS))
    return header.details["grid"], header.details["distortions"], qps, arrays
