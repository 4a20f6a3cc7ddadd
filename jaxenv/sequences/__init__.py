"""Recorded episodes for action-conditional video prediction.

After Chiappa et al., "Recurrent Environment Simulators" (ICLR 2017).
"""

from jaxenv.sequences.episodes import Episodes, load, split
from jaxenv.sequences.frames import Preparation, prepare
from jaxenv.sequences.recording import record
from jaxenv.sequences.windows import Window, num_windows, sample, window

__all__ = [
    "Episodes",
    "Preparation",
    "Window",
    "load",
    "num_windows",
    "prepare",
    "record",
    "sample",
    "split",
    "window",
]
