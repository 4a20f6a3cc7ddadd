"""The actor: a softmax policy and a value for each action column, linear in the layer's code.

Both learn from temporal differences, through eligibility traces.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents.hierarchy import fields

_LIKENESS_WIDTH = 0.4
_SPREAD_RATE = 0.001


class Feedback(NamedTuple):
    """What followed the last action: float32 and two bool scalars."""

    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class ActorMemory(NamedTuple):
    """`traces` are shaped like the weights; `spread` is the running mean squared TD error."""

    traces: jax.Array
    spread: jax.Array
    count: jax.Array  # type: ignore[assignment]


@dataclass(frozen=True)
class Actor(fields.Readout):
    """Its weights are float32 (rows, 1 + cells): the value's, then the policy's."""

    ordered: bool
    discount: float
    trace_decay: float
    value_rate: float
    policy_rate: float

    def init(self) -> tuple[jax.Array, ActorMemory]:
        """Zero weights, and no traces."""
        table, zero = self._zeros(1 + self.target.cells), jnp.zeros((), jnp.float32)
        return table, ActorMemory(jnp.zeros_like(table), zero, zero)

    def read(self, table: jax.Array, context: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Values (columns,) and logits (columns, cells) for int32 (count, hidden columns)."""
        sums = fields.total(table, self._rows(context))
        return sums[:, 0], sums[:, 1:]

    def learn(
        self,
        table: jax.Array,
        memory: ActorMemory,
        contexts: tuple[jax.Array, jax.Array],
        action: jax.Array,
        feedback: Feedback,
        learn: jax.Array,
    ) -> tuple[jax.Array, ActorMemory]:
        """Learn from the step between two contexts, in which the code `action` was played.

        A time limit says nothing about the action, and the second context already belongs to the
        next episode, so a truncated step only clears the traces.
        """
        (value, logits), (following, _) = (self.read(table, context) for context in contexts)
        learn &= feedback.terminated | ~feedback.truncated
        target = feedback.reward + self.discount * jnp.where(feedback.terminated, 0, following)
        td_error = jnp.where(learn, target - value, 0)
        count = jnp.minimum(memory.count + learn, 1 / _SPREAD_RATE)
        spread = memory.spread + learn * ((td_error**2).mean() - memory.spread) / jnp.maximum(
            count, 1
        )

        score = jax.nn.one_hot(action, self.target.cells, dtype=jnp.float32) - jax.nn.softmax(
            logits
        )
        likeness = fields.likeness(self.target.cells, self.ordered, _LIKENESS_WIDTH)
        score = jnp.matmul(score, likeness, precision="highest")
        eligible = jnp.concatenate([jnp.ones_like(score[:, :1]), score], axis=1)[:, None]
        traces = self.discount * self.trace_decay * memory.traces
        traces = fields.add(traces, self._rows(contexts[0]), eligible)
        # The policy's step is scaled by the usual TD error, so that the reward's unit is no matter.
        policy_rate = self.policy_rate * jax.lax.rsqrt(spread + 1e-12)
        rates = jnp.where(jnp.arange(table.shape[1]) == 0, self.value_rate, policy_rate)
        table += rates * jnp.repeat(td_error, len(table) // len(td_error))[:, None] * traces
        traces = jnp.where(feedback.terminated | feedback.truncated, 0, traces)
        return table, ActorMemory(traces, spread, count)
