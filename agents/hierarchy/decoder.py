"""The decoder: a softmax over each target column's next cell, trained by the delta rule."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from agents.hierarchy import fields


@dataclass(frozen=True)
class Decoder(fields.Readout):
    """Predicts the next `ahead` codes on `target` from `count` codes on `hidden`.

    Those are the layer's own code and, below the top, the prediction fed back from above.
    """

    ahead: int
    rate: float

    def init(self) -> jax.Array:
        """float32 (rows, ahead * cells) of zeros."""
        return self._zeros(self.ahead * self.target.cells)

    def predict(self, table: jax.Array, context: jax.Array) -> jax.Array:
        """float32 (ahead, columns, cells): probabilities, from int32 (count, hidden columns)."""
        logits = fields.total(table, self._rows(context))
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
