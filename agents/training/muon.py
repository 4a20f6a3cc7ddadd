"""Muon (Jordan et al., 2024) for kernels, with steps of Adam's size, and Adam for the rest."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import optax

from agents.training.gradients import GradientSettings
from jaxenv.core.types import PyTree, Tree, Weights


def muon(settings: GradientSettings, rate: float | jax.Array) -> optax.GradientTransformation:
    """It works on a few stacks of arrays, which take fewer operations than each array alone."""
    matrices = optax.contrib.MuonDimensionNumbers(1, 2)
    orthogonal = optax.contrib.muon(
        rate,
        ns_steps=3,
        beta=0.9,
        weight_decay=settings.weight_decay,
        consistent_rms=0.2,
        muon_weight_dimension_numbers=lambda stacks: jax.tree.map(
            lambda stack: matrices if stack.ndim == 3 else None, stacks
        ),
    )
    inner = optax.chain(optax.clip_by_global_norm(settings.max_gradient_norm), orthogonal)

    def update(gradients: Tree, state: optax.OptState, weights: Weights | None = None) -> PyTree:
        stacks, state = inner.update(_stacked(gradients), state, _stacked(weights))
        return jax.linear_transpose(_stacked, gradients)(stacks)[0], state

    return optax.GradientTransformation(lambda weights: inner.init(_stacked(weights)), update)


def _stacked(tree: Tree) -> list[jax.Array]:
    """Kernels as (count, inputs, outputs), a stack for each size; and the rest as one vector."""
    groups: dict[tuple[int, ...], list[jax.Array]] = {}
    for leaf in jax.tree.leaves(tree):
        shape = (1, math.prod(leaf.shape[:-1]), leaf.shape[-1]) if leaf.ndim > 1 else (-1,)
        groups.setdefault(shape, []).append(leaf.reshape(shape))
    return [jnp.concatenate(group) for group in groups.values()]
