"""An agent that learns a real game inside a model of its sprites."""

from agents.model_based.learner import ModelBased

__all__ = ["ModelBased"]
