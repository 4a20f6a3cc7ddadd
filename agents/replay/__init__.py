"""Replay memories: pytrees with pure functions, updated in place inside `lax.scan`."""

from agents.replay import ring
from agents.replay.episodes import Batch, EpisodeBuffer
from agents.replay.frames import FrameBuffer

__all__ = ["Batch", "EpisodeBuffer", "FrameBuffer", "ring"]
