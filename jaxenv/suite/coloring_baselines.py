"""The test episodes of the coloring tasks, and the actions of their baselines."""

from __future__ import annotations

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv import coloring
from jaxenv.coloring.geometry import packing
from jaxenv.suite.episodes import Options
from jaxenv.suite.scoring import Baseline, Exam, random_actions
from jaxenv.suite.task import Task

CELLS = 8


def exam(task: Task, split: str) -> Exam:
    """Every scene, whole."""
    params = task.params(split)

    def part(rows: np.ndarray) -> tuple[coloring.Params, Options, dict[str, Baseline]]:
        index, random = rows.astype(np.int32), random_actions(coloring, params, rows, len(params))
        return params, {"index": index}, {"random": random, **baselines(params, index)}

    return Exam(np.arange(len(params))[:, None], part, at_once=256)


def baselines(test: coloring.Params, indices: np.ndarray) -> dict[str, np.ndarray]:
    """int (episodes, steps, *size) by name. The optimum is the best that keeps each cell whole."""
    s = test.settings
    labels, gains = jax.device_get(_neighbors(test, indices))
    best = np.stack([best_colors(each)[scene] for scene, each in zip(labels, gains, strict=True)])
    best = best[:, ::2, ::2] if s.half_resolution else best
    steps = range(s.warm_start_steps, s.last_step)
    named = {"one color": np.ones_like(best), "optimum": best}
    return {name: np.stack([each >> t & 1 for t in steps], 1) for name, each in named.items()}


def best_colors(gains: np.ndarray) -> np.ndarray:
    """int (cells + 1,): the colors that part the cells soonest, and 0 for the background.

    Two cells lose `gains[i, j]` for each step after which they still share a color. The search
    goes through every way to halve every set of cells.
    """
    count = len(gains)
    members = np.arange(2**count)[:, None] >> np.arange(count) & 1
    apart = gains * (1 - np.eye(count))
    shared = np.einsum("si,ij,sj->s", members, apart, members).tolist()

    @functools.cache
    def halved(cells: int) -> tuple[float, int]:
        """The least that a set can lose from here on, and the half that then takes a 1."""
        if not cells & cells - 1:
            return 0.0, 0
        halves, half = [], cells
        while half := half - 1 & cells & cells - 1:  # never the lowest cell, so each split is once
            parts = half, cells ^ half
            halves.append((sum(shared[part] + halved(part)[0] for part in parts), half))
        return min(halves)

    colors, sets = np.ones(count, int), [2**count - 1]
    for step in range(1, count):
        splits = [(halved(cells)[1], cells ^ halved(cells)[1]) for cells in sets if cells]
        colors |= sum(members[half] for half, _ in splits) << step
        sets = list(itertools.chain(*splits))
    return np.append(0, colors)


@jax.jit
def _neighbors(params: coloring.Params, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each scene's labels, and (cells, cells): how much of one's rings the other fills, by area."""
    s = params.settings

    def scene(index: jax.Array) -> tuple[jax.Array, jax.Array]:
        state, _ = coloring.reset(jax.random.key(0), params, index)
        assert state.geometry is not None
        labels = state.geometry.regions.astype(jnp.int32) >> len(s.cores)
        if state.geometry.rings is None:
            return labels, jnp.ones((CELLS, CELLS))
        pack, cells = packing(s), np.arange(1, CELLS + 1)
        bodies = jax.vmap(lambda cell: (labels == cell).ravel())(cells).astype(jnp.float32)
        rings = jax.vmap(jax.vmap(pack.unpack))(state.geometry.rings).astype(jnp.float32)
        rings = rings.reshape(*rings.shape[:2], -1)
        filled = jnp.einsum("irp,jp->irj", rings, bodies, precision="highest")
        shares = (filled / (rings.sum(-1, keepdims=True) + 1)).sum(1)
        shares = jnp.zeros((CELLS + 1, CELLS)).at[state.geometry.slots].set(shares)[1:]
        return labels, bodies.sum(1, keepdims=True) * shares

    return jax.lax.map(scene, indices)
