"""A run's own data: which examples of which file are in each split."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxenv.core import InputError
from jaxenv.core.settings import values_of
from jaxenv.core.types import Json, PyTree
from jaxenv.io.files import absolute
from jaxenv.io.splits import split_indices
from jaxenv.suite.task import NoSplitError

_MOST_VALIDATED = 256
_MISSING = {
    "train": "this run's data is not in a file that it knows; give that with --data",
    "validation": "this run has no validation data in a file that it knows",
    "test": "fit was given this run's data, so give the test data: --test-data",
}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """The flags of a task over a dataset."""

    data: str | None = None
    """A dataset file from `jaxenv build`; by default the built-in data."""
    test_data: str | None = None
    """A dataset file to score on; by default a share of the data is held out."""
    test_fraction: float = 0.25
    """The share that is held out when there is no test data."""
    validation_fraction: float = 0.1
    """The share of the rest, up to 256 examples, that chooses the best policy; 0 keeps the last."""


class Examples(NamedTuple):
    """Some rows of a dataset, or of its file."""

    data: PyTree
    rows: np.ndarray


@dataclass(frozen=True)
class Splits:
    """The splits of a run, from the command's flags or from the origins that `fit` noted.

    Attributes:
        values: those of `DataOptions`, or "origins". "test_data" may be a dataset.
        groups: for each row of a dataset or a file, what a split keeps together.
        load: reads some rows of a file.
        fingerprint: a file's.
        built_in: gives a dataset that comes with jaxenv by its name, or the default for None.
        held_out: the training and the test rows for some groups; by default by `test_fraction`.
    """

    values: Json
    groups: Callable[[PyTree], Sequence[str]]
    load: Callable[[str, np.ndarray], PyTree]
    fingerprint: Callable[[str], str]
    built_in: Callable[[str | None], PyTree]
    held_out: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None

    def __getitem__(self, split: str) -> Examples:
        if split not in self._found:
            raise NoSplitError(_MISSING[split])
        return self._found[split]

    def __contains__(self, split: str) -> bool:
        return split in self._found

    def read(self, split: str, places: PyTree = np.s_[:]) -> PyTree:
        """Some of a split's examples, as a dataset."""
        data, rows = self[split]
        return self.load(data, rows[places]) if isinstance(data, str) else data.subset(rows[places])

    def origin(self) -> Json:
        """What a run stores, so that it finds the same splits from any folder."""
        names = *values_of(DataOptions(), DataOptions), "origins"
        stored = {name: self.values[name] for name in names if name in self.values}
        stored |= {k: str(absolute(stored[k])) for k in ("data", "test_data") if stored.get(k)}
        data = stored.get("data") if "test_fraction" in stored else None
        return stored | ({"data_fingerprint": self.fingerprint(data)} if data else {})

    @functools.cached_property
    def _found(self) -> dict[str, Examples]:
        found = self._by_flags() if "test_fraction" in self.values else self._by_origins()
        if (test := self.values.get("test_data")) is not None:
            found["test"] = Examples(test, np.arange(len(self.groups(test))))
        return {split: each for split, each in found.items() if len(each.rows)}

    def _by_flags(self) -> dict[str, Examples]:
        values, data = self.values, self.values["data"] or self.built_in(None)
        if not 0 <= (share := values["validation_fraction"]) < 1:
            raise InputError(f"validation_fraction must be from 0 to below 1, not {share}")
        if (stored := values.get("data_fingerprint")) and stored != self.fingerprint(data):
            raise InputError(f"{data} is not the data that this run was trained on")
        groups = np.asarray(self.groups(data))
        rest = np.arange(len(groups))
        if values.get("test_data") is None:
            by_share = functools.partial(
                split_indices, test_fraction=values["test_fraction"], seed=0
            )
            rest, test = (self.held_out or by_share)(groups)
        else:
            test = rest[:0]
        train, validation, distinct = rest, rest[:0], len(np.unique(groups[rest]))
        if distinct > 1 and round(share * distinct):
            share = min(share, _MOST_VALIDATED / len(rest))
            train, validation = (rest[k] for k in split_indices(groups[rest], share, seed=1))
            validation = validation[
                :: -(-len(validation) // _MOST_VALIDATED)
            ]  # a group can be large
        rows = {"train": train, "validation": validation, "test": test}
        return {split: Examples(data, each) for split, each in rows.items()}

    def _by_origins(self) -> dict[str, Examples]:
        """What is left of the training file, in groups that were not used, is the test data."""
        origins, moved, found, used = (
            self.values.get("origins", {}),
            self.values.get("data"),
            {},
            [],
        )
        if moved and "train" not in origins:
            rows = np.arange(len(self.groups(moved)))
            return {"train": Examples(self.load(moved, rows), rows)}
        for split, origin in origins.items():
            is_trains = origin["file"] == origins.get("train", {}).get("file")
            if (data := self._opened(origin, moved if is_trains else None)) is None:
                continue
            groups = np.asarray(self.groups(data))
            rows = np.concatenate([np.arange(*span) for span in origin["rows"]])
            is_loaded = origin["is_loaded"] and isinstance(data, str)
            found[split] = Examples(data, rows)
            if is_loaded:
                found[split] = Examples(self.load(data, rows), np.arange(len(rows)))
            if is_trains:
                used += [*groups[rows]]
                found["test"] = Examples(data, np.flatnonzero(~np.isin(groups, used)))
        return found

    def _opened(self, origin: Json, moved: str | None) -> PyTree:
        """Its file or built-in dataset; None where that is gone, or has been replaced."""
        if moved and self.fingerprint(moved) != origin["fingerprint"]:
            raise InputError(f"{moved} is not the data that this run was trained on")
        if (file := moved or origin["file"]).startswith("jaxenv:"):
            return self.built_in(file.removeprefix("jaxenv:"))
        try:
            return file if self.fingerprint(file) == origin["fingerprint"] else None
        except InputError:
            return None


def given(**values: object) -> Json:
    """Those that are not None, with paths as text."""
    found = {k: v for k, v in values.items() if v is not None}
    return {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in found.items()}
