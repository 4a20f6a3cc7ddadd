"""Joining dataset files that were built in parts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxenv.coding.dataset import KIND, Dataset, concatenate, load, read_rows
from jaxenv.coding.grid import PAPER_QPS
from jaxenv.core.errors import InputError, naming
from jaxenv.core.types import Json
from jaxenv.io import datafile
from jaxenv.io.datafile import Header
from jaxenv.io.files import PathLike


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
        np.concatenate([header.marks(np.arange(header.rows), read_rows) for header in headers]),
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
    seen: dict[str, Header] = {}
    for header in headers:
        for setting in ("size", "model_sha256"):
            if header.details["provenance"].get(setting) != recipe.get(setting):
                raise InputError(
                    f"{header.path} and {first.path} were built with a different {setting}"
                )
        if _layout(header) != _layout(first):
            raise InputError(f"{header.path} and {first.path} differ in their grid or their tables")
        if (twin := seen.setdefault(header.fingerprint, header)) is not header:
            raise InputError(f"{header.path} holds the same data as {twin.path}")
    parts = set(map(_part, headers))
    for count in {count for _, count in parts}:
        if missing := [i for i in range(1, count + 1) if (i, count) not in parts]:
            raise InputError(f"part {missing[0]} of {count} is missing")
    skipped = [name for h in headers for name in h.details["provenance"].get("skipped", [])]
    for header in headers:
        if measured := header.details["provenance"].get("measured_qps"):
            recipe = recipe | {"measured_qps": measured}
    return headers, recipe | {"part": [1, 1], "skipped": skipped}


def _part(header: Header) -> tuple[int, int]:
    with naming(header.path):
        return tuple(header.details["provenance"].get("part", (1, 1)))


def _layout(header: Header) -> tuple[object, ...]:
    arrays = {name: (array.shape[1:], array.dtype) for name, array in header.arrays.items()}
    with naming(header.path):
        qps = tuple(header.details.get("qps", PAPER_QPS))
        return header.details["grid"], header.details["distortions"], qps, arrays
