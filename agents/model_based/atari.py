"""The Atari 100k protocol's view of a game. Importing this needs Gymnasium."""

from __future__ import annotations

from typing import SupportsFloat

import gymnasium
import numpy as np
from scipy import ndimage

from jaxenv.core.types import Json
from jaxenv.sequences.backdrops import gray

FRAME_SKIP = 4
_FASTEST = 4  # the widest gap, in pixels, that a sprite leaves from one frame to the next


def pooled(earlier: np.ndarray, last: np.ndarray) -> np.ndarray:
    """The maximum of two uint8 (height, width) frames, without the trails of what moved.

    The maximum shows sprites that are drawn only in every other frame. It also smears a moving
    sprite, and hides which end is the new one. So a sprite that is in both keeps its last place.
    """
    picture = np.maximum(earlier, last)
    patches = ndimage.label(earlier > last, np.ones((3, 3)))[0]
    for number, box in enumerate(ndimage.find_objects(patches), 1):
        near = last[tuple(slice(max(s.start - _FASTEST, 0), s.stop + _FASTEST) for s in box)]
        is_trail = (patches[box] == number) & (np.bincount(near.ravel(), None, 256) > 0)[
            earlier[box]
        ]
        picture[box][is_trail] = last[box][is_trail]
    return picture


class FrameSkip(gymnasium.Wrapper):
    """Repeats each action for four frames of a game that skips none, and observes the last.

    Attributes:
        pooled: uint8 (height, width), `pooled` of the last two frames in gray.
    """

    pooled: np.ndarray

    def reset(
        self, *, seed: int | None = None, options: Json | None = None
    ) -> tuple[np.ndarray, Json]:
        """Start a game."""
        frame, info = self.env.reset(seed=seed, options=options)
        self.pooled = np.array(gray(frame))
        return frame, info

    def step(self, action: int) -> tuple[np.ndarray, SupportsFloat, bool, bool, Json]:
        """Play four frames, or fewer if the game ends."""
        frames, total = [], 0.0
        for _ in range(FRAME_SKIP):
            frame, reward, terminated, truncated, info = self.env.step(action)
            frames.append(frame)
            total += float(reward)
            if terminated or truncated:
                break
        self.pooled = pooled(gray(frames[-2:][0]), gray(frame))
        return frame, total, terminated, truncated, info
