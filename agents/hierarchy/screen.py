"""An Atari game's screen as a few numbers: where its sprites are, and how they move."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from jaxenv.adapters.host import is_atari_screen
from jaxenv.core import Box, InputError
from jaxenv.sequences import sprites
from jaxenv.sequences.backdrops import gray

if TYPE_CHECKING:
    import gymnasium

_STUDIED_STEPS = 1000
_LEAST_SPREAD = 5  # in pixels, of a place that counts as changing
_FASTEST, _FARTHEST = 12, 50  # in pixels: the largest move and distance that it tells apart


def studied(env: gymnasium.Env) -> sprites.Scene | None:
    """From some random play; None unless this is an Atari screen on which a few sprites move."""
    is_screen = env.spec and is_atari_screen(env.spec.id) and not env.spec.additional_wrappers
    if not is_screen or len(env.observation_space.shape or ()) < 2:
        return None
    env.action_space.seed(0)
    games = [[gray(env.reset(seed=0)[0])]]
    for _ in range(_STUDIED_STEPS):
        picture, _, terminated, truncated, _ = env.step(env.action_space.sample())
        games[-1].append(gray(picture))
        if terminated or truncated:
            games.append([gray(env.reset()[0])])
    try:
        scene = sprites.study([*map(np.stack, games)])
    except InputError:
        return None
    return (
        scene if len(scene.usual) < sprites.MOST_SPRITES and Screen(scene).space.shape[0] else None
    )


class Screen:
    """Reads a game's pictures in order. It leaves out each place that never changes.

    Attributes:
        space: of what `read` gives.
    """

    def __init__(self, scene: sprites.Scene) -> None:
        self._scene, self._varies = scene, scene.spread[:, :2] > _LEAST_SPREAD
        self._one, self._other = np.triu_indices(len(scene.usual), 1)
        self._both_vary = self._varies[self._one] & self._varies[self._other]
        self.space = Box(-1, 1, (int(2 * self._varies.sum() + self._both_vary.sum()),))
        self._picture: np.ndarray | None = None
        self._centers = np.full(self._varies.shape, np.nan)

    def read(self, picture: np.ndarray) -> np.ndarray:
        """float32 (numbers,): places, moves and distances. A hidden sprite's place is -1."""
        if picture is not self._picture:
            boxes, shown, _ = sprites.Tracker(self._scene).see(gray(picture))
            centers = np.where(shown[:, None], boxes[:, :2] + boxes[:, 2:] / 2, np.nan)
            parts = (
                (2 * np.nan_to_num(centers) / picture.shape[:2] - 1)[self._varies],
                (centers - self._centers)[self._varies] / _FASTEST,
                (centers[self._one] - centers[self._other])[self._both_vary] / _FARTHEST,
            )
            self._numbers = np.nan_to_num(np.concatenate(parts, dtype=np.float32)).clip(-1, 1)
            self._picture, self._centers = picture, centers
        return self._numbers
