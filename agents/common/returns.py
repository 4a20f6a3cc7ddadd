"""Temporal-difference targets. Arrays have leading axes (time, episodes)."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from agents.common.actors import Experience
from agents.common.gradients import merge_time
from jaxenv.core import platform
from jaxenv.core.checks import is_traced
from jaxenv.core.types import PyTree, Tree


def lambda_returns(
    reward: jax.Array,
    terminated: jax.Array,
    truncated: jax.Array,
    next_values: jax.Array,
    discount: float,
    td_lambda: float,
) -> jax.Array:
    """TD(lambda) targets, float32. Less the values, they are GAE's advantages.

    G[t] = r[t] + gamma * ((1 - lambda) * V[t + 1] + lambda * G[t + 1]), with gamma the discount
    and lambda the trace decay. After termination the future is 0; after truncation, and at the
    last step, it is V[t + 1] alone.
    """

    def back(later: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        reward, terminated, truncated, value = step
        future = jnp.where(truncated, value, value + td_lambda * (later - value))
        target = reward + discount * jnp.where(terminated, 0, future)
        return target, target

    steps = reward, terminated, truncated, next_values
    return jax.lax.scan(back, next_values[-1], steps, reverse=True)[1]


def targets_of(
    steps: Experience,
    values: jax.Array,
    value_of: Callable[[Tree, PyTree], jax.Array],
    discount: float,
    td_lambda: float,
    truncates: bool = True,
) -> jax.Array:
    """`lambda_returns` for a rollout.

    `values` belong to `steps.stored`, and `value_of` gives those of a batch of stored observations
    and memories. A truncated episode bootstraps from its own final observation. Where the
    environment `truncates` none, that case is not compiled.
    """
    if is_myopic(discount):
        return steps.reward
    after = steps.successor, steps.memory

    def of_each() -> jax.Array:
        return value_of(*merge_time(after)).reshape(values.shape)

    def of_the_last() -> jax.Array:
        last = value_of(*jax.tree.map(lambda leaf: leaf[-1], after))
        return jnp.concatenate([values[1:], last[None]])

    if not truncates:
        next_values = of_the_last()
    elif platform.tuning().kernel_launches:
        next_values = of_each()
    else:
        next_values = jax.lax.cond(platform.largest(steps.truncated), of_each, of_the_last)
    ends = steps.terminated, steps.truncated
    return lambda_returns(steps.reward, *ends, next_values, discount, td_lambda)


def is_myopic(discount: float) -> bool:
    """Whether the discount is known to be 0, so that no successor needs a value."""
    return not is_traced(discount) and discount == 0


def chosen(values: jax.Array, action: jax.Array) -> jax.Array:
    """The entry of (..., actions) at each action; a mask, as its gradient needs no scatter."""
    return jnp.where(action[..., None] == jnp.arange(values.shape[-1]), values, 0).sum(-1)
