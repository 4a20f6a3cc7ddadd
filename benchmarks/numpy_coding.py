"""The coding rules for one episode in plain NumPy: a baseline, and the tests' reference."""

from __future__ import annotations

import numpy as np

from jaxenv import coding


class CodingEpisode:
    """One picture's episode. Observations are (pixels, features)."""

    def __init__(self, dataset: coding.Dataset, index: int, distortion_weight: float = 0.1) -> None:
        self.tiles, self.weight = dataset.pixels[index], distortion_weight
        self.rows, self.columns = dataset.grid
        self.saved = dataset.bpp[index, 0] - dataset.bpp[index]
        self.distortion = next(iter(dataset.distortions.values()))[index]
        self.ratio = self.tiles[..., 1].mean((1, 2)).reshape(dataset.grid) / 255
        self.taken = np.zeros(dataset.grid)
        self.t = 0

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """uint8 (64, 64, 2) and float32 (15,)."""
        if self.t == len(self.tiles):
            return np.zeros((64, 64, 2), np.uint8), np.zeros(15, np.float32)
        row, column = divmod(self.t, self.columns)

        def at(table: np.ndarray, r: int, c: int) -> float:
            return table[r, c] if 0 <= r < self.rows and 0 <= c < self.columns else 0

        sides = [(row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        around, own = [at(self.ratio, *side) for side in sides], self.ratio[row, column]
        features = [*(ratio > 0 for ratio in around), own > 0, *around, self.ratio.mean(), own]
        features += [at(self.taken, *sides[0]), at(self.taken, *sides[2]), self.t, len(self.tiles)]
        return self.tiles[self.t].copy(), np.array(features, np.float32)

    def step(self, action: int) -> tuple[tuple[np.ndarray, np.ndarray], float]:
        """The next observation and the reward."""
        saved = self.taken.flat[self.t] = self.saved[action, self.t]
        reward = saved - self.weight * self.distortion[action, self.t]
        self.t += 1
        return self.observe(), reward
