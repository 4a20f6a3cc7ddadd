"""The Atari 100k protocol's view of a game. Importing this needs Gymnasium."""

from __future__ import annotations

from typing import SupportsFloat

import gymnasium
import numpy as np

from jaxenv.core.types import Json
from jaxenv.sequences.backdrops import gray

FRAME_SKIP = 4


class FrameSkip(gymnasium.Wrapper):
    """Repeats each action for four frames of a game that skips none, and observes the last.

    Attributes:
        pooled: uint8 (height, width), the maximum of the last two frames in gray. Many games draw
            some sprites only in every other frame.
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
        self.pooled = np.max([gray(each) for each in frames[-2:]], axis=0)
        return frame, total, terminated, truncated, info
