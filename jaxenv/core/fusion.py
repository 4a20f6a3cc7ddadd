"""Stopping XLA from recomputing a value inside each of its uses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def computed_once(values: Any) -> Any:
    """The same pytree, written to memory before anything reads it.

    A barrier does that on an accelerator. The CPU backend drops barriers before it fuses, but it
    never fuses across a `cond`.
    """

    def through_cond(values: Any) -> Any:
        always = lax.optimization_barrier(jnp.ones((), bool))
        return lax.cond(always, lambda: values, lambda: jax.tree.map(jnp.zeros_like, values))

    return lax.platform_dependent(values, cpu=through_cond, default=lax.optimization_barrier)
