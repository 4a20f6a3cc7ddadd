"""The image encoder: a small self-organizing map in each column, over a patch of the image."""

from __future__ import annotations

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from agents.hierarchy import fields
from agents.hierarchy.codes import IMAGE_GRID, Grid
from jaxenv.core import Box
from jaxenv.core.types import Weights

_GRID = Grid(*IMAGE_GRID)
_COVERED_SIDE = 96  # eight patches of radius 8 span this with room to overlap
_NEIGHBOR_PULL = 0.02
_NOVELTY = 4
_ERROR_RATE = 0.05
_SLOWEST_RATE = 0.001


@dataclass(frozen=True)
class ImageEncoder:
    """Pure functions over a dict of weights. Without a `scale`, large images shrink to fit."""

    space: Box
    scale: float | None
    radius: int

    @property
    def size(self) -> tuple[int, int]:
        """Height and width after resizing."""
        height, width = self.space.shape[:2]
        scale = self.scale or min(1, _COVERED_SIDE / max(height, width))
        return max(round(height * scale), 1), max(round(width * scale), 1)

    def init(self, key: jax.Array) -> Weights:
        """Random prototypes that have won nothing."""
        patch = self._patches(jnp.zeros(self.space.shape)).shape[1]
        shape = _GRID.columns, _GRID.cells
        prototypes = jax.random.uniform(key, (*shape, patch), jnp.float32)
        wins, usual_error = jnp.zeros(shape, jnp.float32), jnp.zeros(shape[0], jnp.float32)
        return {"prototypes": prototypes, "wins": wins, "usual_error": usual_error}

    def step(
        self, weights: Weights, image: jax.Array, learn: jax.Array
    ) -> tuple[Weights, jax.Array]:
        """The code, int32 (64,): each column's nearest prototype, which moves toward its patch."""
        offsets = self._patches(image)[:, None] - weights["prototypes"]
        errors = jnp.einsum("hcp,hp->hc", offsets**2, self._focus(), precision="highest")
        # A novel patch takes a cell that has never won, or a few cells would win everything.
        unused, usual = weights["wins"] == 0, weights["usual_error"]
        error = jnp.where(unused, jnp.inf, errors).min(1)
        novel = learn & unused.any(1) & (error > _NOVELTY * usual + 1e-3)
        code = jnp.where((novel[:, None] & ~unused), jnp.inf, errors).argmin(1).astype(jnp.int32)
        usual += learn * _ERROR_RATE * (jnp.where(unused.all(1), 0, error) - usual)
        apart = jnp.abs(code[:, None] - jnp.arange(_GRID.cells))
        # The winner becomes the mean of its patches. Its neighbors follow until they win their own.
        wins = weights["wins"] + learn * (apart == 0)
        rate = jnp.where(
            apart == 0,
            jnp.maximum(1 / jnp.maximum(wins, 1), _SLOWEST_RATE),
            (apart == 1) * _NEIGHBOR_PULL / (1 + wins) ** 2,
        )
        prototypes = weights["prototypes"] + (learn * rate)[..., None] * offsets
        return {"prototypes": prototypes, "wins": wins, "usual_error": usual}, code

    def _patches(self, image: jax.Array) -> jax.Array:
        """float32 (columns, patch pixels * channels), from 0 to 1."""
        low, high = np.float32(np.min(self.space.low)), np.float32(np.max(self.space.high))
        image = jnp.atleast_3d(jnp.clip((image.astype(jnp.float32) - low) / (high - low), 0, 1))
        if image.shape[:2] != self.size:
            image = jax.image.resize(image, (*self.size, image.shape[2]), "linear")
        seen = fields.field(_GRID, Grid(*self.size, 1), self.radius)
        return fields.take(image.reshape(-1, image.shape[2]), seen).reshape(len(seen), -1)

    def _focus(self) -> np.ndarray:
        """A patch's middle counts most, so that columns differ even where patches coincide."""
        seen = fields.field(_GRID, Grid(*self.size, 1), self.radius)
        positions = np.unravel_index(seen, self.size)
        columns = np.unravel_index(np.arange(_GRID.columns), _GRID[:2])
        squared = sum(
            (((position + 0.5) / side - (column[:, None] + 0.5) / count) * count / 2) ** 2
            for position, column, side, count in zip(
                positions, columns, self.size, _GRID, strict=False
            )
        )
        channels = (*self.space.shape, 1)[2]
        return np.exp(-squared / 2).repeat(channels, 1).astype(np.float32)
