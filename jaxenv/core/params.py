"""The base of an environment's `Params`: an immutable pytree built by an ordinary constructor."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core import threefry
from jaxenv.core.checks import checked_weight
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.sources import Source, hash_of
from jaxenv.core.types import Json, PyTree

_Static = tuple[tuple[str, object], ...]


class Shard(NamedTuple):
    """Which of a device's rows are real, where the rows do not divide evenly. Each is (1,).

    Attributes:
        first: int32, the first row that episodes may draw.
        rows: int32, how many they may draw from; the rest is padding.
        weight: float32, this device's share of the data over an even share.
    """

    first: jax.Array
    rows: jax.Array
    weight: jax.Array


class EnvParams:
    """Device arrays and settings, passed to `reset` and `step` as an argument.

    A subclass's constructor ends with `super().__init__(data=..., ...)`. `data` and the attributes
    in `weight_names` are pytree leaves; every other attribute is static and must be hashable.
    """

    weight_names: ClassVar[tuple[str, ...]] = ()
    interface: ClassVar[tuple[str, ...]] = ()
    """What of `describe` gives the observations and the actions their meaning."""
    shard: Shard | None = None

    def __init__(self, **attributes: object) -> None:
        vars(self).update(attributes)

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Params cannot change; use params.replace({name}=...)")

    def __len__(self) -> int:
        if not self.is_placed:
            return self.source.count
        return jax.tree.leaves(self.data)[0].shape[0]

    @functools.cached_property
    def data(self) -> PyTree:
        """A pytree of arrays with a row for each example. It reaches the device at its first use.

        Training never asks for it: each device gets its own rows from `source`.
        """
        return self.source.placed

    @functools.cached_property
    def source(self) -> Source:
        """The same rows on the host, or in their file."""
        return Source.of(self.data)

    @property
    def is_placed(self) -> bool:
        """Whether `data` has been read."""
        return "data" in vars(self)

    @property
    def row(self) -> PyTree:
        """The shape and dtype of one example's part of `data`. Asking places nothing."""
        if not self.is_placed:
            return self.source.row
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), self.data)

    @property
    def nbytes(self) -> int:
        """The size of `data`. Asking places nothing."""
        if not self.is_placed:
            return self.source.bytes_of(len(self))
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(self.data))

    @property
    def weights(self) -> dict[str, PyTree]:
        """What `replace` can change, by name."""
        return {name: getattr(self, name) for name in self.weight_names}

    def draw(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """int32 `shape`: random rows of `data`, never its padding."""
        if self.shard is None:
            return jax.random.randint(threefry.unrolled(key), shape, 0, len(self), jnp.int32)
        first, rows, _ = (leaf[0] for leaf in self.shard)
        return first + jax.random.randint(threefry.unrolled(key), shape, 0, rows, jnp.int32)

    def only(self, row: ArrayLike) -> Self:
        """A copy, sharing the data, from which `draw` always gives this row."""
        first = jnp.full(1, row, jnp.int32)
        return self._with(shard=Shard(first, jnp.ones_like(first), jnp.ones(1, jnp.float32)))

    def replace(self, **weights: object) -> Self:
        """A copy with other weights, sharing the data. Nothing recompiles, and `vmap` works."""
        for name in weights:
            if name in ("data", *vars(self)) and name not in self.weight_names:
                raise InputError(f"{name} is not a weight; build new Params to change it")
            check_choice("weight", name, self.weight_names)
        return self._with(**{name: self._checked(name, value) for name, value in weights.items()})

    def with_data(self, data: PyTree, shard: Shard | None = None) -> Self:
        """The same settings and weights over other rows."""
        copy = self._with(data=data, shard=shard)
        vars(copy).pop("source", None)
        return copy

    def without_data(self) -> Self:
        """The same settings and weights, with only the shapes and dtypes of the rows."""
        count = len(self)
        return self.with_data(
            jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), self.row)
        )

    def with_source(self, source: Source) -> Self:
        """The same settings and weights over rows that are not placed yet."""
        copy = self._with(source=source, shard=None)
        vars(copy).pop("data", None)
        return copy

    def describe(self) -> Json:
        """The weights and settings, as a run folder stores them."""
        named = self.weights | dict(self._static())
        return {name: as_json(value) for name, value in named.items()}

    def check_like(self, described: Json, trained: str) -> None:
        """Refuse parameters in which a policy for the described ones would misread its inputs."""
        own = self.describe() if self.interface else {}
        for name in self.interface:
            if described.get(name, own[name]) != own[name]:
                raise InputError(
                    f"{trained} cannot play here: its {name} is {described[name]}, not {own[name]}"
                )

    def _checked(self, name: str, value: PyTree) -> PyTree:
        """A weight as it is stored, or an error."""
        return checked_weight(name, value)

    def _with(self, **attributes: object) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self) | attributes)
        return copy

    def _static(self) -> _Static:
        moving = ("data", "source", "shard", *self.weight_names)
        return tuple(sorted(item for item in vars(self).items() if item[0] not in moving))

    def _flatten(self) -> tuple[list[tuple[jax.tree_util.GetAttrKey, PyTree]], _Static]:
        named = {"data": self.data, "shard": self.shard} | self.weights
        return [(jax.tree_util.GetAttrKey(k), v) for k, v in named.items()], self._static()

    @classmethod
    def _unflatten(cls, static: _Static, leaves: Iterable[PyTree]) -> Self:
        params = object.__new__(cls)
        vars(params).update(static)
        vars(params).update(zip(("data", "shard", *cls.weight_names), leaves, strict=True))
        return params


def as_json(value: object) -> object:
    """A setting or weight in JSON's types. Anything long becomes a hash."""
    if value is None or isinstance(value, str | bool | int | float):
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic) and np.size(value) <= 16:
        array = np.asarray(value)
        # By way of text, so that a float32 0.1 is stored as 0.1.
        return (array.astype(str).astype(float) if array.dtype.kind == "f" else array).tolist()
    if isinstance(value, tuple | list):
        return [as_json(part) for part in value]
    if all(
        isinstance(leaf, jax.Array | np.ndarray | np.generic) for leaf in jax.tree.leaves(value)
    ):
        return hash_of(value)
    if isinstance(value, dict):
        return {str(name): as_json(part) for name, part in value.items()}
    text = repr(value)
    return type(value).__qualname__ if " at 0x" in text else text
