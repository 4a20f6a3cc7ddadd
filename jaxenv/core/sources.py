"""Where the rows of `Params.data` come from, so that each device can read just its own."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import numpy as np

from jaxenv.core.types import PyTree, Same, Tree


class Origin(NamedTuple):
    """Which examples of which file some data is, so that a run can find them again.

    Attributes:
        file: an absolute path, or the name of a dataset that comes with jaxenv.
        fingerprint: the whole file's.
        rows: int (examples,), positions in it.
        is_loaded: they were read into memory first, which gives them another fingerprint.
    """

    file: str
    fingerprint: str
    rows: np.ndarray
    is_loaded: bool = True

    def subset(self, rows: np.ndarray) -> Self:
        """That of a copy of some of them."""
        return self._replace(rows=self.rows[rows], is_loaded=True)


def with_origin(dataset: Same, origin: Origin | None) -> Same:
    """A new dataset, told where it came from. One that `dataclasses.replace` makes forgets that."""
    vars(dataset)["origin"] = origin
    return dataset


@dataclass(frozen=True, eq=False)
class Source:
    """Examples on the host, or in a file.

    Attributes:
        count: how many there are.
        read: from int positions (rows,) to a pytree of host arrays with that leading axis.
        digest: gives a hash of the examples.
        hashes: gives uint64 (count,), a hash of each one's content; None where that is unknown.
        in_memory: reading a run of rows copies nothing.
        resized: where examples share their arrays' room, gives `row_among` from `row` and a count.
        groups: gives the photo that each came from, where several may share one.
        origin: where they came from, if that is known.
    """

    count: int
    read: Callable[[np.ndarray], PyTree]
    digest: Callable[[], str]
    hashes: Callable[[], np.ndarray] | None = None
    in_memory: bool = False
    resized: Callable[[PyTree, int], PyTree] | None = None
    groups: Callable[[], Sequence[str]] | None = None
    origin: Origin | None = None

    @classmethod
    def of(
        cls,
        arrays: object,
        digest: Callable[[], str] | None = None,
        hashes: Callable[[], np.ndarray] | None = None,
    ) -> Source:
        """The rows of arrays that share their first axis."""

        def read(rows: np.ndarray) -> PyTree:
            is_run = (np.diff(rows) == 1).all()
            chosen = slice(rows[0], rows[-1] + 1) if is_run else rows
            return jax.tree.map(lambda leaf: np.asarray(leaf)[chosen], arrays)

        digest = digest or functools.partial(hash_of, arrays)
        return cls(len(jax.tree.leaves(arrays)[0]), read, digest, hashes, in_memory=True)

    def group_numbers(self) -> np.ndarray:
        """int (count,): equal for examples that are not independent."""
        return np.unique(self.groups() if self.groups else range(self.count), return_inverse=True)[
            1
        ]

    @functools.cached_property
    def fingerprint(self) -> str:
        """The hash, which a resumed run must match."""
        return self.digest()

    @functools.cached_property
    def row(self) -> Tree:
        """The shape and dtype of one example's part of each array."""
        first = self.read(np.arange(1))
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), first)

    def row_among(self, count: int) -> Tree:
        """The same, where so many are read together."""
        return self.row if self.resized is None else self.resized(self.row, count)

    @property
    def row_bytes(self) -> int:
        """The size of one example."""
        return self.bytes_of(1)

    def bytes_of(self, count: int) -> int:
        """The size of so many examples."""
        leaves = jax.tree.leaves(self.row_among(count))
        return count * sum(math.prod(x.shape) * x.dtype.itemsize for x in leaves)

    @functools.cached_property
    def placed(self) -> Tree:
        """Every row, on the default device."""
        with jax.ensure_compile_time_eval():  # the first use may be within a traced function
            return jax.device_put(self.read(np.arange(self.count)), may_alias=True)


def hash_of(tree: object) -> str:
    """A short hash of a pytree's arrays."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        array = np.ascontiguousarray(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(f"{array.shape}{array.dtype}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


def hashes_of(examples: Iterable[Tree]) -> np.ndarray:
    """uint64 (examples,): `hash_of` each."""
    return np.array([int(hash_of(example), 16) for example in examples], np.uint64)
