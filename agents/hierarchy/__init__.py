"""The sparse predictive hierarchy: it learns online, one step at a time, without backpropagation.

After Laukien, Crowder and Byrne, "Feynman Machine" (2016). Written from the ideas alone.
"""

from agents.hierarchy import codes
from agents.hierarchy.agent import Hierarchy
from agents.hierarchy.host import Runner
from agents.hierarchy.layers import Input, Layers

__all__ = ["Hierarchy", "Input", "Layers", "Runner", "codes"]
