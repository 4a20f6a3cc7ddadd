"""Made-up worms: long, curved and alike, so that no brightness or center tells them apart."""

from __future__ import annotations

import numpy as np

from jaxenv.coloring.dataset import Dataset
from jaxenv.core.errors import check_positive

_SIDE, _WORMS, _FEWEST_PIXELS = 64, 8, 60
_SHAPES, _POINTS = 1024, 48
_RADIUS = 3.5
_GROUND, _EDGE, _SPINE, _NOISE = 0.1, 0.4, 0.8, 0.06


def crossing_worms(count: int = 256, seed: int = 0) -> Dataset:
    """`count` gray images of 64x64, each of eight worms. A worm's visible parts are one instance.

    The worms are drawn from 1,024 shapes, which differ for each seed, and are turned, flipped and
    placed at random. Later ones cover earlier ones, and each keeps at least 60 pixels.
    """
    check_positive(count=count)
    random = np.random.RandomState(seed)
    shapes, scenes = _shapes(random), list[tuple[np.ndarray, np.ndarray]]()
    while len(scenes) < count:
        image, labels = np.full((_SIDE, _SIDE), _GROUND, np.float32), np.zeros((_SIDE,) * 2, "u1")
        for number, (shape, turn, y, x) in enumerate(random.randint(2**20, size=(_WORMS, 4)), 1):
            worm = shapes[shape % _SHAPES][:: 1 - 2 * (turn & 1), :: 1 - (turn & 2)]
            worm = worm.T if turn & 4 else worm
            y, x = y % (_SIDE + 1 - worm.shape[0]), x % (_SIDE + 1 - worm.shape[1])
            window, inside = np.s_[y : y + worm.shape[0], x : x + worm.shape[1]], worm > 0
            np.copyto(image[window], worm, where=inside)
            np.copyto(labels[window], number, where=inside)
        if np.bincount(labels.ravel(), minlength=_WORMS + 1)[1:].min() >= _FEWEST_PIXELS:
            scenes.append((image, labels))
    images, labels = map(np.stack, zip(*scenes, strict=True))
    images = np.rint(255 * np.clip(images + random.normal(0, _NOISE, images.shape), 0, 1))
    return Dataset(
        images.astype(np.uint8)[..., None],
        np.full((count, 2), _SIDE, np.int32),
        labels.astype(np.uint16),
        np.tile(np.arange(_WORMS + 1, dtype=np.uint64), (count, 1)),
        tuple(f"image {i}" for i in range(count)),
        {"made_by": "crossing_worms", "seed": seed},
    )


def _shapes(random: np.random.RandomState) -> list[np.ndarray]:
    """float32 brightnesses, each cut to its worm, with 0 around it."""
    along = np.linspace(-0.5, 0.5, _POINTS)
    heading, length, slope, wave, turns, phase = random.uniform(
        (0, 40, -2, 0.2, 0.6, 0), (2 * np.pi, 60, 2, 0.9, 1.6, 2 * np.pi), (_SHAPES, 1, 6)
    ).transpose(2, 0, 1)
    angles = heading + slope * along + wave * np.sin(2 * np.pi * turns * along + phase)
    steps = np.stack([np.sin(angles), np.cos(angles)], -1) * (length / _POINTS)[..., None]
    radii = _RADIUS * np.sqrt(1 - 0.8 * (2 * along) ** 4)  # tapering to both ends
    shapes = []
    for spine in steps.cumsum(1):
        spine = (spine - spine.min(0) + _RADIUS - 1).astype(np.float32)
        sides = np.minimum(spine.max(0) + _RADIUS, _SIDE)
        y, x = (
            np.square(np.arange(int(n), dtype="f") - p[:, None])
            for n, p in zip(sides, spine.T, strict=True)
        )
        depth = ((y[..., None] + x[:, None]) / np.square(radii, dtype="f")[:, None, None]).min(0)
        shapes.append((depth <= 1) * (_SPINE - (_SPINE - _EDGE) * depth))
    return shapes
