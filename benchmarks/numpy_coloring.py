"""The coloring rules in plain NumPy, looping over instances: a baseline and a reference."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from jaxenv import coloring
from jaxenv.coloring.settings import Settings
from jaxenv.core.types import PyTree


def dilation(body: np.ndarray, radius: int, stride: int, anisotropy: float = 1) -> np.ndarray:
    """Subsample, dilate by a ball, and repeat back to full size."""
    if radius < 0:
        return np.ones_like(body)
    reach = radius // stride
    sides, most = (anisotropy, 1, 1)[-body.ndim :], int(reach / min(anisotropy, 1))
    places = np.moveaxis(np.indices((2 * most + 1,) * body.ndim) - most, 0, -1)
    ball = ((places * sides) ** 2).sum(-1) <= reach**2
    grown = ndimage.binary_dilation(body[(slice(None, None, stride),) * body.ndim], ball)
    for axis in range(body.ndim):
        grown = grown.repeat(stride, axis)
    return grown[tuple(map(slice, body.shape))]


def core(body: np.ndarray, ratio: float, min_size: int) -> np.ndarray:
    """Erode until the area's square root is small enough."""
    left, side = body, np.sqrt(body.sum())
    while body.ndim == 2 and np.sqrt(left.sum()) > max(ratio * side + 1e-9, min_size):
        left = ndimage.binary_erosion(left)
    return left


def draw_scored(labels: np.ndarray, settings: Settings, random: np.random.Generator) -> list[int]:
    """Random seeds, and some neighbors of each."""
    ids, areas = np.unique(labels[labels > 0], return_counts=True)
    seeds = random.permutation(ids[areas > settings.min_size])[: settings.scored_seeds]
    scored = set(seeds)
    for seed in seeds:
        reached = labels[dilation(labels == seed, settings.ring_radii[0], settings.ring_stride)]
        others = np.setdiff1d(reached, [0, seed])
        scored.update(random.permutation(others)[: settings.scored_neighbors])
    return sorted(scored)


class ColoringEpisode:
    """One crop's episode, with the weights and settings of `params`."""

    def __init__(
        self,
        image: np.ndarray,
        labels: np.ndarray,
        scored: Sequence[int] | np.ndarray,
        params: coloring.Params,
    ) -> None:
        s = self.settings = params.settings
        self.image, self.labels, self.t = image, labels, 0
        self.weights = {name: float(weight) for name, weight in params.weights.items()}
        self.colors = np.zeros(labels.shape, int)
        self.bodies = {i: labels == i for i in scored}
        self.rings = {
            i: [
                (dilation(body, r, s.ring_stride, s.anisotropy) ^ body) & (labels > 0)
                for r in s.ring_radii
            ]
            for i, body in self.bodies.items()
        }
        cored = np.unique(labels[labels > 0]) if s.split == "instance" else scored
        ratios = s.core_ratios if labels.ndim == 2 else s.core_ratios[:1]
        self.cores = {i: [core(labels == i, q, s.min_size) for q in ratios] for i in cored}

    def observe(self) -> np.ndarray:
        """float32 (*size, channels)."""
        s = self.settings
        planes = [np.full(self.colors.shape, self.t >= s.steps)]
        if s.observe_colors:
            planes.append(self.colors / (2**s.steps - 1))
        if s.observe_actions:
            planes += [(2 * (self.colors >> t & 1) - 1) * (t < self.t) for t in range(s.steps)]
        return np.concatenate([self.image / 255, np.stack(planes, -1)], -1, dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The next observation and the reward map."""
        half, action = self.settings.half_resolution, action.astype(int)
        action = action.repeat(2, 0).repeat(2, 1) if half else action
        old, self.colors = self.colors, self.colors + action * 2**self.t
        if self.t == 0:
            w0 = self.weights["first_background_weight"]
            reward = np.where(self.labels > 0, 1 - w0, -w0) * (2 * action - 1)
        else:
            lit = (self.labels == 0) & (old == 0) & (action == 1)
            reward = -self.weights["background_weight"] * lit
            for i in self.bodies:
                self._pay(i, old, reward)
        self.t += 1
        if half:
            reward = reward.reshape(len(reward) // 2, 2, -1, 2).mean((1, 3))
        return self.observe(), reward

    def _pay(self, i: int, old: np.ndarray, reward: np.ndarray) -> None:
        steps, body, first = self.settings.steps, self.bodies[i], self.cores[i][0]

        def counts(among: np.ndarray, of: np.ndarray) -> list[np.ndarray]:
            """For each pixel of `of`, how many of `among` share its old color, and its new."""
            return [np.bincount(c[among], minlength=2**steps)[c[of]] for c in (old, self.colors)]

        def parted(among: np.ndarray) -> np.ndarray:
            o, n = counts(among, first)
            return o - n - n / steps

        for each in self.cores[i]:
            o, n = counts(each, body)
            reward[body] += self.weights["merge_weight"] * (n / steps - (o - n)) / (each.sum() + 1)
        for ring in self.rings[i]:
            if self.settings.split == "proximity":
                split: PyTree = parted(ring) / (ring.sum() + 1)
            else:
                others = [self.cores[v][0] for v in np.setdiff1d(self.labels[ring], [i])]
                split = np.mean([parted(c) / max(c.sum(), 1) for c in others], 0) if others else 1
            reward[first] += self.weights["split_weight"] * split
