"""Muon (Jordan et al., 2024) for kernels, with steps of Adam's size, and Adam for the rest."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from agents.common.gradients import GradientSettings
from jaxenv.core import platform
from jaxenv.core.types import PyTree, Tree, Weights

_STEP_SIZE = 0.2  # the root mean square of a step of Adam


def muon(settings: GradientSettings, rate: float | jax.Array) -> optax.GradientTransformation:
    """It works on a few stacks of arrays, which take fewer operations than each array alone."""

    def on_stacks(size: ArrayLike = _STEP_SIZE) -> optax.GradientTransformation:
        matrices = optax.contrib.MuonDimensionNumbers(1, 2)
        orthogonal = optax.contrib.muon(
            rate,
            ns_steps=3,
            beta=0.9,
            weight_decay=settings.weight_decay,
            consistent_rms=size,
            muon_weight_dimension_numbers=lambda stacks: jax.tree.map(
                lambda stack: matrices if stack.ndim == 3 else None, stacks
            ),
        )
        return optax.chain(optax.clip_by_global_norm(settings.max_gradient_norm), orthogonal)

    def update(gradients: Tree, state: optax.OptState, weights: Weights | None = None) -> PyTree:
        given = _stacked(gradients), state, _stacked(weights)
        sides = [max(s.shape[1:]) for s in given[0] if s.ndim == 3 for _ in range(len(s))]
        if platform.tuning().kernel_launches and sides:
            # Optax sizes a step by the longer side, which padding changes.
            sizes = _STEP_SIZE * np.sqrt(np.divide(sides, max(sides), dtype=np.float32))
            found = on_stacks(sizes[:, None, None]).update(*_in_lists(_padded, given))
            stacks, state = _in_lists(_unpadded, given[:2], found)
        else:
            stacks, state = on_stacks().update(*given)
        return jax.linear_transpose(_stacked, gradients)(stacks)[0], state

    return optax.GradientTransformation(lambda weights: on_stacks().init(_stacked(weights)), update)


def _stacked(tree: Tree) -> list[jax.Array]:
    """Kernels as (count, inputs, outputs), a stack for each size; and the rest as one vector."""
    groups: dict[tuple[int, ...], list[jax.Array]] = {}
    for leaf in jax.tree.leaves(tree):
        shape = (1, math.prod(leaf.shape[:-1]), leaf.shape[-1]) if leaf.ndim > 1 else (-1,)
        groups.setdefault(shape, []).append(leaf.reshape(shape))
    return [jnp.concatenate(group) for group in groups.values()]


def _padded(stacks: list[jax.Array]) -> list[PyTree]:
    """All kernels as one stack, with their shorter sides first; and the vector. Zeros stay zero."""
    arrays = jax.tree.leaves(stacks)  # Optax masks those that a part of its state lacks
    kernels = [s.mT if s.shape[1] > s.shape[2] else s for s in arrays if s.ndim == 3]
    vector = next((s for s in arrays if s.ndim == 1), optax.MaskedNode())
    if not kernels:
        return [optax.MaskedNode(), vector]
    rows, columns = np.max([k.shape[1:] for k in kernels], 0)
    edges = ([(0, 0), (0, rows - k.shape[1]), (0, columns - k.shape[2])] for k in kernels)
    return [jnp.concatenate(list(map(jnp.pad, kernels, edges))), vector]


def _unpadded(like: list[jax.Array], padded: list[PyTree]) -> list[jax.Array]:
    return jax.linear_transpose(_padded, like)(padded)[0]


def _in_lists(change: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """The last tree with `change` applied to its lists of stacks."""

    def each(*nodes: PyTree) -> PyTree:
        return change(*nodes) if isinstance(nodes[0], list) else nodes[-1]

    return jax.tree.map(each, *trees, is_leaf=lambda node: isinstance(node, list))
