"""The decoder: a softmax over each target column's next cell, trained by the delta rule."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from agents.hierarchy import fields
from agents.hierarchy.codes import Grid


@dataclass(frozen=True)
class Decoder:
    """Predicts the next `ahead` codes on `target` from `count` codes on `hidden`.

    Those are the layer's own code and, below the top, the prediction fed back from above.
    """

    hidden: Grid
    count: int
    target: Grid
    ahead: int
    radius: int
    rate: float

    def init(self) -> jax.Array:
        """float32 (rows, ahead * cells) of zeros."""
        rows = self._rows(jnp.zeros((self.count, self.hidden.columns), jnp.int32))
        shape = rows.size * self.hidden.cells, self.ahead * self.target.cells
        return jnp.zeros(shape, jnp.float32)

    def predict(self, table: jax.Array, context: jax.Array) -> jax.Array:
        """float32 (ahead, columns, cells): probabilities, from int32 (count, hidden columns)."""
        logits = fields.take(table, self._rows(context)).mean(1)
        return jax.nn.softmax(logits.reshape(len(logits), self.ahead, -1)).swapaxes(0, 1)

    def learn(
        self,
        table: jax.Array,
        context: jax.Array,
        chances: jax.Array,
        came: jax.Array,
        learn: jax.Array,
    ) -> jax.Array:
        """Correct the `chances` that `context` gave toward the int32 (ahead, columns) that came."""
        error = jax.nn.one_hot(came, self.target.cells, dtype=jnp.float32) - chances
        error = error.swapaxes(0, 1).reshape(self.target.columns, 1, -1)
        return fields.add(table, self._rows(context), self.rate * learn * error)

    def _rows(self, context: jax.Array) -> jax.Array:
        seen = fields.field(self.target, self.hidden, self.radius)
        return fields.active_rows(seen, context, self.hidden.cells)
