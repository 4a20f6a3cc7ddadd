"""Real HEVC files from a trained agent, and proof of the bits that they save.

Needs the build extra.
"""

from agents.hevc.comparison import Comparison, compare
from agents.hevc.encoder import Encoded, Encoder
from agents.hevc.rate_curves import bd_rate

__all__ = ["Comparison", "Encoded", "Encoder", "bd_rate", "compare"]
