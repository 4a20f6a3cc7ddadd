"""Settings whose best value depends on the task or the data."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeVar, cast

from jaxenv.core.types import Json

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Value = TypeVar("Value")
Config = TypeVar("Config", bound="DataclassInstance")


def auto(fallback: Value) -> Value:
    """A dataclass field that is None until it is resolved; to `fallback`, if nothing is better.

    Its annotation is the type that it has from then on.
    """
    return cast(Value, dataclasses.field(default=None, metadata={"fallback": fallback}))


def fallbacks(config: DataclassInstance) -> Json:
    """The fallback of each `auto` field."""
    fields = dataclasses.fields(config)
    return {each.name: each.metadata["fallback"] for each in fields if "fallback" in each.metadata}


def unresolved(config: DataclassInstance) -> list[str]:
    """The `auto` fields that have no value yet."""
    return [name for name in fallbacks(config) if getattr(config, name) is None]


def filled(config: Config, values: Mapping[str, object]) -> Config:
    """A copy in which these values stand in for those that are unresolved."""
    chosen: Json = {name: values[name] for name in unresolved(config) if name in values}
    chosen = {k: tuple(v) if isinstance(v, list) else v for k, v in chosen.items()}
    return dataclasses.replace(config, **chosen) if chosen else config


def values_of(config: object, declared_in: type[DataclassInstance]) -> Json:
    """A config's values for the fields of one of its base classes."""
    return {each.name: getattr(config, each.name) for each in dataclasses.fields(declared_in)}


def among(values: Json, *configs: type[DataclassInstance]) -> Json:
    """The values that are fields of some configs, with JSON's lists as tuples."""
    names = [each.name for config in configs for each in dataclasses.fields(config)]
    return {k: tuple(v) if isinstance(v, list) else v for k, v in values.items() if k in names}
