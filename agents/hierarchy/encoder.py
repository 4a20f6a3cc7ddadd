"""The encoder: each hidden column picks the cell that best matches what it sees.

It learns by adaptive resonance. Where no cell matches as well as the column's vigilance demands, an
unused one takes the input as its own. A cell's weights are a weighted mean of the inputs that it
has won, kept as a sum and a mass so that learning touches only the active rows.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from agents.hierarchy import fields
from agents.hierarchy.codes import Grid
from jaxenv.core import platform
from jaxenv.core.types import Weights

_LIKENESS_WIDTH = 0.4
_SETTLED_MASS = 100  # a cell stops learning here, long before float32 loses its small steps


class Source(NamedTuple):
    """`count` codes on one grid, whose cells may be `ordered` levels of a number."""

    grid: Grid
    count: int = 1  # type: ignore[assignment]
    ordered: bool = False
    importance: float = 1.0


@dataclass(frozen=True)
class Encoder:
    """Pure functions over a dict of weights."""

    hidden: Grid
    sources: tuple[Source, ...]
    radius: int
    vigilance: float
    rate: float

    def init(self, key: jax.Array) -> Weights:
        """Unused cells. Each column attends to its inputs differently, so the columns differ."""
        columns, cells = self.hidden.columns, self.hidden.cells
        tables, attention = {}, {}
        for i, source in enumerate(self.sources):
            seen = source.count * fields.field(self.hidden, source.grid, self.radius).shape[1]
            tables[str(i)] = jnp.zeros((columns * seen * source.grid.cells, cells), jnp.float32)
            noise = jax.random.exponential(jax.random.fold_in(key, i), (columns, seen), jnp.float32)
            attention[str(i)] = source.importance * noise**2 / seen
        total = sum(part.sum(1, keepdims=True) for part in attention.values())
        attention = {name: part / total for name, part in attention.items()}
        mass = jnp.zeros((columns, cells), jnp.float32)
        return {"tables": tables, "attention": attention, "mass": mass}

    def interleaved(self, weights: Weights) -> Weights:
        """With each table `fields.interleaved`."""
        seen = (fields.field(self.hidden, source.grid, self.radius) for source in self.sources)
        tables = {
            str(i): fields.interleaved(weights["tables"][str(i)], s) for i, s in enumerate(seen)
        }
        return weights | {"tables": tables}

    def step(
        self, weights: Weights, inputs: list[jax.Array], learn: jax.Array
    ) -> tuple[Weights, jax.Array]:
        """The hidden code, int32 (columns,), for each source's int32 (count, its columns)."""
        rows, match = [], jnp.zeros((), jnp.float32)
        for i, (source, codes) in enumerate(zip(self.sources, inputs, strict=True)):
            seen = fields.field(self.hidden, source.grid, self.radius)
            rows.append(fields.active_rows(seen, codes, source.grid.cells))
            match += fields.total(weights["tables"][str(i)], rows[i], weights["attention"][str(i)])
        match /= jnp.maximum(weights["mass"], 1)
        used = jnp.count_nonzero(weights["mass"], axis=1)
        resonates = match.max(1) >= self.vigilance
        recruits = learn & ~resonates & (used < self.hidden.cells)
        code = jnp.where(recruits, used, match.argmax(1)).astype(jnp.int32)
        wins = code[:, None] == jnp.arange(self.hidden.cells)
        young = (wins & (weights["mass"] < _SETTLED_MASS)).any(1)
        added = jnp.where(recruits, 1, self.rate * (learn & resonates & young))
        added = (added[:, None] * wins).astype(jnp.float32)
        tables = {
            str(i): _remember(weights["tables"][str(i)], source, rows[i], added)
            for i, source in enumerate(self.sources)
        }
        return weights | {"tables": tables, "mass": weights["mass"] + added}, code


def _remember(table: jax.Array, source: Source, rows: jax.Array, added: jax.Array) -> jax.Array:
    """Add an input to the winners' sums, at the active cells and at any that are like them."""
    if not source.ordered:
        return fields.add(table, rows, added[:, None])
    cells = source.grid.cells
    alike = jnp.asarray(fields.likeness(cells, True, _LIKENESS_WIDTH))
    if table.ndim == 3:
        spread = fields.take(alike, rows[0] % cells).reshape(-1, 1, 1)
        return table + jnp.multiply(*platform.computed_once((spread, added[None])))
    spread = fields.take(alike, rows % cells).reshape(len(rows), -1, 1)
    return table + (spread * added[:, None]).reshape(table.shape)
