"""Coloring agents that learn which pixels belong together, and then color whole objects."""

from agents.counterfactual.agent import Counterfactual, Supervised

__all__ = ["Counterfactual", "Supervised"]
