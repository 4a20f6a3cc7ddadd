"""Any Optax optimizer or wrapper, in the one form that training calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import optax

from jaxenv.core import InputError
from jaxenv.core.types import PyTree, Tree, Weights
from jaxenv.io.logs import quiet

Transformation: TypeAlias = optax.GradientTransformation | optax.MultiSteps
Optimizer: TypeAlias = Transformation | Callable[..., Transformation]
_INJECTED = (optax.InjectStatefulHyperparamsState, optax.InjectHyperparamsState)


class _Lookahead(NamedTuple):
    inner: optax.OptState
    slow: Tree


def is_made(optimizer: object) -> bool:
    """Whether it is a transformation, and not a function that makes one from a learning rate."""
    return isinstance(optimizer, Transformation)


def at_rate(optimizer: Optimizer, rate: float | jax.Array) -> optax.GradientTransformationExtraArgs:
    """A transformation as it is, or what a function makes of this step's learning rate.

    Its `update` takes the loss as `value`, and as a function of the weights as `value_fn`.
    """
    made = optimizer if is_made(optimizer) else optimizer(rate)  # type: ignore[operator]
    if not is_made(made):
        raise InputError(f"optimizer must give an Optax transformation, not {type(made).__name__}")
    if isinstance(made, optax.MultiSteps):
        made = optax.GradientTransformationExtraArgs(made.init, made.update)  # type: ignore[arg-type]
    inner = optax.with_extra_args_support(made)  # type: ignore[arg-type]

    def init(weights: Weights) -> optax.OptState:
        with quiet("absl"):  # lookahead warns that it got no pair of weights
            state = inner.init(weights)
        return _Lookahead(state, weights) if _holds(state, optax.LookaheadState) else state

    def update(gradients: Tree, state: PyTree, weights: PyTree = None, **loss: PyTree) -> PyTree:
        # Each kind of method refuses the arguments of the others.
        extra = loss | {"grad": gradients}
        if _holds(state, optax.contrib.SAMState):
            extra = {"grad_fn": lambda moved, _: jax.grad(loss["value_fn"])(moved)}
        elif _holds(state, optax.contrib.SophiaState):
            extra = {"obj_fn": loss["value_fn"]}
        if not is_made(optimizer) and _holds(state, _INJECTED):  # its rate is in its state
            state = jax.tree.map(_refreshed, state, init(weights), is_leaf=_is_injected)
        if not isinstance(state, _Lookahead):
            return inner.update(gradients, state, weights, **extra)
        pair = optax.LookaheadParams(weights, state.slow)
        steps, after = inner.update(gradients, state.inner, pair, **extra)
        return steps.fast, _Lookahead(after, optax.apply_updates(state.slow, steps.slow))  # type: ignore[union-attr]

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _holds(state: optax.OptState, kinds: type | tuple[type, ...]) -> bool:
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kinds))
    return any(isinstance(node, kinds) for node in nodes)


def _is_injected(node: object) -> bool:
    return isinstance(node, _INJECTED)


def _refreshed(state: PyTree, fresh: PyTree) -> PyTree:
    return state._replace(hyperparams=fresh.hyperparams) if _is_injected(state) else state
