"""The base of an environment's `Params`: an immutable pytree built by an ordinary constructor."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax

from jaxenv.core.checks import checked_weight
from jaxenv.core.errors import InputError, check_choice


class EnvParams:
    """Device arrays and settings, passed to `reset` and `step` as an argument.

    A subclass's constructor calls `_set`. `data` and the attributes named in `_weights` are pytree
    leaves; every other attribute is static and must be hashable.

    Attributes:
        data: a pytree of arrays with one row for each example. Training splits the rows among
            the devices.
    """

    data: Any
    _weights: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten, cls._unflatten)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"Params cannot change; use params.replace({name}=...)")

    def __len__(self) -> int:
        return jax.tree.leaves(self.data)[0].shape[0]

    def replace(self, **weights: Any) -> Self:
        """A copy with other weights, sharing the data. Nothing recompiles, and `vmap` works."""
        for name in weights:
            if name in vars(self) and name not in self._weights:
                raise InputError(f"{name} is not a weight; build new Params to change it")
            check_choice("weight", name, self._weights)
        return self._with(**{name: checked_weight(name, value) for name, value in weights.items()})

    def _set(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def _with(self, **attributes: Any) -> Self:
        copy = object.__new__(type(self))
        copy._set(**vars(self) | attributes)
        return copy

    def _flatten(self) -> tuple[list[tuple[Any, Any]], tuple[tuple[str, Any], ...]]:
        static = dict(vars(self))
        names = ("data", *self._weights)
        leaves = [(jax.tree_util.GetAttrKey(name), static.pop(name)) for name in names]
        return leaves, tuple(sorted(static.items()))

    @classmethod
    def _unflatten(cls, static: tuple[tuple[str, Any], ...], leaves: Any) -> Self:
        params = object.__new__(cls)
        params._set(**dict(static), **dict(zip(("data", *cls._weights), leaves, strict=True)))
        return params
