"""Pytrees as arrays by name, such as "policy/params/Dense_0/kernel"."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import numpy as np

from jaxenv.core import InputError
from jaxenv.core.types import PyTree, Same

Named = dict[str, PyTree]


def named(tree: object) -> Named:
    """Each leaf by its path, in the tree's own order."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def with_named(tree: Same, leaves: Mapping[str, object]) -> Same:
    """A copy in which the named leaves are replaced."""
    merged = [leaves.get(name, leaf) for name, leaf in named(tree).items()]
    return jax.tree.unflatten(jax.tree.structure(tree), merged)


def nested(leaves: Mapping[str, object]) -> Named:
    """Dicts within dicts, of which `named` gives these leaves back."""
    tree: Named = {}
    for name, leaf in leaves.items():
        *parents, last = name.split("/")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[last] = leaf
    return tree


def within(leaves: Named, *parts: str) -> Named:
    """The leaves that lie under any of the named parts."""
    prefixes = tuple(f"{part}/" for part in parts)
    return {name: leaf for name, leaf in leaves.items() if f"{name}/".startswith(prefixes)}


def check_fits(what: str, given: Named, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse leaves that are not these, in these shapes."""
    for name in {**shapes, **given}:
        ours, theirs = shapes.get(name), np.shape(given[name]) if name in given else None
        if ours != theirs:
            raise InputError(
                f"{what} does not fit this agent: {name or 'it'} is {theirs or 'missing'} there, "
                f"and {ours or 'missing'} here"
            )
