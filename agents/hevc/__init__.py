"""Real HEVC files from a trained agent, and proof of the bits that they save.

Needs the build extra.
"""

from agents.hevc.comparison import compare
from agents.hevc.encoder import Encoder
from agents.hevc.rate_curves import Delta, bd_delta, bd_rate
from agents.hevc.results import Comparison
from agents.hevc.rules import Rule
from agents.hevc.totals import Encoded

__all__ = ["Comparison", "Delta", "Encoded", "Encoder", "Rule", "bd_delta", "bd_rate", "compare"]
