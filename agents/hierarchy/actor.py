"""The actor: the worth of each action cell, learned by replaying the recent history.

A worth is linear in the layer's code, plus rectified units on the inputs. Half of a cell's units
add and half subtract, so every weight learns from its own cell's error by the delta rule.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy import fields, history
from agents.hierarchy.encoder import Source
from agents.hierarchy.history import History, Step
from jaxenv.core import platform
from jaxenv.core.types import Same, Weights

_PERIOD = 8  # steps whose replays make one matrix product
_KNOTS, _KNOT_REACH = 12, 1.5
_LIKENESS_WIDTH = 0.4
_FOLLOWING_RATE, _SURPRISE_RATE = 0.02, 0.01
_MOMENTUM, _SQUARES_RATE = 0.9, 0.001
_WARM_UP, _SETTLING = 256, 40_000  # steps
_SLOWEST = 0.1
_STEP, _CODE = 0.035, 0.3  # Adam's step at a rate of 1; the share of it for the layer's code


class ActorMemory(NamedTuple):
    """All zeros at first. `lead`, `momentum` and `squares` are shaped like the weights.

    The weights that act follow those that learn, which are ahead of them by `lead`. `surprise` is
    the mean error of a worth.
    """

    history: History
    lead: Weights
    momentum: Weights
    squares: Weights
    surprise: jax.Array


@dataclass(frozen=True)
class Actor(fields.Readout):
    """Its weights are float32, with a value before the cells' advantages in their last axis.

    They are `name`, (rows, 1 + cells), and with units also `name + "_units"`, (columns *
    features, units * (1 + cells)).
    """

    name: str
    sources: tuple[Source, ...]
    ordered: bool
    units: int
    history: int
    replays: int
    temperature: float
    discount: float
    trace_decay: float
    value_rate: float
    policy_rate: float

    def init(self, key: jax.Array) -> Weights:
        """Every worth is 0, as each unit that adds has a twin that subtracts."""
        width, weights = 1 + self.target.cells, {self.name: self._zeros(1 + self.target.cells)}
        if self.units:
            count = self._features(jnp.zeros(sum(self._sizes[1:]), jnp.int32)).size
            shape = self.target.columns * count, self.units // 2 * width
            weights[f"{self.name}_units"] = jnp.tile(jax.random.normal(key, shape, jnp.float32), 2)
        return weights

    def own(self, weights: Weights) -> Weights:
        """Its part of a hierarchy's weights."""
        return {k: weights[k] for k in (self.name, f"{self.name}_units")[: 1 + bool(self.units)]}

    def blank(self, weights: Weights) -> ActorMemory:
        """No history."""
        cells = max(
            grid.cells for grid in (self.hidden, self.target, *(s.grid for s in self.sources))
        )
        past = history.empty(self.history, sum(self._sizes), self.target.columns, cells)
        zeros = (jax.tree.map(jnp.zeros_like, self.own(weights)) for _ in range(3))
        return ActorMemory(past, *zeros, jnp.zeros((), jnp.float32))  # type: ignore[call-arg]

    def chances(self, weights: Weights, memory: ActorMemory | None, seen: jax.Array) -> jax.Array:
        """float32 (columns, cells). The surer it is of the worths, the more it prefers the best.

        `seen` is int (columns of the context's codes, then of the sources').
        """
        doubt: jax.Array | float = 1.0
        if memory:
            doubt = self.temperature * memory.surprise + 1 / (1 + memory.history.steps)
        return jax.nn.softmax(self._worths(weights, seen[None])[0] / doubt)

    def learn(
        self, weights: Weights, memory: ActorMemory, step: Step, learn: jax.Array
    ) -> tuple[Weights, ActorMemory]:
        """Note a step, and every few steps learn from some earlier ones."""
        past = history.noted(memory.history, step, self.discount, learn)
        is_due = learn & (past.steps % _PERIOD == 0)

        def replay(old: tuple[Weights, ActorMemory]) -> tuple[Weights, ActorMemory]:
            return self._replayed(*old, past, is_due)

        rest = self.own(weights), memory._replace(history=None)  # type: ignore[arg-type]
        weights, memory = platform.skipped_unless(is_due, replay, rest)
        return weights, memory._replace(history=past)

    def _replayed(
        self, weights: Weights, memory: ActorMemory, past: History, is_due: jax.Array
    ) -> tuple[Weights, ActorMemory]:
        """Q-learning over several steps, with Adam's step sizes."""
        drawn = history.drawn(past, _PERIOD * self.replays, self.discount, self.trace_decay)
        later = self._worths(weights, drawn.later).max(-1)
        worths, changes = jax.vjp(
            lambda w: self._worths(w, drawn.seen), jax.tree.map(jnp.add, weights, memory.lead)
        )
        played = jax.nn.one_hot(drawn.action, self.target.cells, dtype=jnp.float32)
        errors = drawn.reward[:, None] + drawn.discount[:, None] * later - (played * worths).sum(-1)
        errors *= drawn.is_known[:, None]
        if self.ordered:
            alike = fields.likeness(self.target.cells, True, _LIKENESS_WIDTH)
            played = fields.take(jnp.asarray(alike / alike.sum(1, keepdims=True)), drawn.action)
        (slopes,) = changes(played * errors[..., None])

        steps = past.steps.astype(jnp.float32)
        rate = (
            _STEP
            * is_due
            * jnp.minimum(steps / _WARM_UP, jnp.maximum(1 / (1 + steps / _SETTLING), _SLOWEST))
        )

        def mean(old: Same, new: Same, least: float) -> Same:
            share = is_due * jnp.maximum(least, _PERIOD / jnp.maximum(steps, _PERIOD))
            return jax.tree.map(lambda a, b: a + share * (b - a), old, new)

        momentum = mean(memory.momentum, slopes, 1 - _MOMENTUM)
        squares = mean(memory.squares, jax.tree.map(jnp.square, slopes), _SQUARES_RATE)
        lead = {}
        for name, old in memory.lead.items():
            is_value = np.arange(old.shape[1]) % (1 + self.target.cells) == 0
            rates = jnp.where(is_value, self.value_rate, self.policy_rate) * rate
            rates *= _CODE if name == self.name else 1
            lead[name] = old + rates * momentum[name] * jax.lax.rsqrt(squares[name] + 1e-16)
        weights = {k: weights[k] + is_due * _FOLLOWING_RATE * lead[k] for k in weights}
        lead = {k: (1 - is_due * _FOLLOWING_RATE) * lead[k] for k in weights}
        surprise = mean(memory.surprise, jnp.abs(errors).mean(), _SURPRISE_RATE)
        return weights, ActorMemory(memory.history, lead, momentum, squares, surprise)

    def _worths(self, weights: Weights, seen: jax.Array) -> jax.Array:
        """float32 (batch, columns, cells), from int (batch, columns of all codes)."""
        context, inputs = jnp.split(seen, self._sizes[:1], axis=1)
        rows = jax.vmap(self._rows)(context.reshape(len(seen), self.count, -1).astype(jnp.int32))
        sums = fields.take(weights[self.name], platform.computed_once(rows)).mean(2)
        if self.units:
            table = weights[f"{self.name}_units"]
            table = table.reshape(self.target.columns, -1, table.shape[-1])
            units = jnp.einsum("bf,cfu->bcu", self._features(inputs), table, precision="highest")
            adding, subtracting = jnp.split(jax.nn.relu(units), 2, axis=-1)
            pairs = (adding - subtracting).reshape(*sums.shape[:2], self.units // 2, -1)
            sums += pairs.sum(2) / self.units**0.5
        return sums[..., :1] + sums[..., 1:] - sums[..., 1:].mean(-1, keepdims=True)

    def _features(self, inputs: jax.Array) -> jax.Array:
        """float32 (..., features): a level's nearness to a few knots, or else the active cell."""
        parts = []
        own = jnp.split(inputs, np.cumsum(self._sizes[1:-1]), axis=-1)
        for source, code in zip(self.sources, own, strict=True):
            cells = source.grid.cells
            if source.ordered and cells > _KNOTS:
                apart = np.abs(np.linspace(0, _KNOTS - 1, cells)[:, None] - np.arange(_KNOTS))
                table = np.maximum(1 - apart / _KNOT_REACH, 0) / _KNOT_REACH**0.5
                near = fields.take(jnp.asarray(table, jnp.float32), code)
            else:
                near = jax.nn.one_hot(code, cells, dtype=jnp.float32)
            parts.append(near.reshape(*inputs.shape[:-1], -1))
        return jnp.concatenate(parts, -1) / inputs.shape[-1] ** 0.5

    @property
    def _sizes(self) -> list[int]:
        return [self.count * self.hidden.columns, *(source.grid.columns for source in self.sources)]
