"""The result of a step, and what an environment must offer."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp


class TimeStep(NamedTuple):
    """What `reset` and `step` return beside the state.

    Attributes:
        observation: an array or a pytree of arrays.
        reward: float32; a scalar, or a map where every pixel acts. 0 after `reset`.
        terminated: bool (); the task is over, and there is nothing to bootstrap from.
        truncated: bool (); a time limit cut the episode short.
        info: named arrays, with the same keys at every step.
    """

    observation: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, Any]

    @property
    def done(self) -> jax.Array:
        """Whether the episode has ended, either way."""
        return self.terminated | self.truncated


class Env(Protocol):
    """A module or hashable object with these pure functions. `params` is a pytree."""

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, TimeStep]:
        """Start an episode."""

    def step(self, state: Any, action: Any, params: Any) -> tuple[Any, TimeStep]:
        """Play one action. Never resets: after the end it changes nothing and pays 0."""

    def observation_space(self, params: Any) -> Any:
        """A space, or a pytree of spaces shaped like the observation."""

    def action_space(self, params: Any) -> Any:
        """The space of one action."""

    def max_steps(self, params: Any) -> int:
        """The most steps that an episode can last."""


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    """`jnp.where` over two pytrees, matching the condition to each leaf's leading axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        if a is b:
            return a
        trailing = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)
