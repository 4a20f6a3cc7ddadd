"""What every learner shares: its interface, and the one outer loop that trains it."""

from agents.training.learner import Agent, Learner, Mean
from agents.training.loop import Result, TrainingError, fit

__all__ = ["Agent", "Learner", "Mean", "Result", "TrainingError", "fit"]
