"""What every learner shares: its interface, and the one outer loop that trains it."""

from agents.common.errors import TrainingError
from agents.common.metrics import Mean
from agents.training.cluster import joined
from agents.training.fitting import fit
from agents.training.learner import Agent, Learner
from agents.training.run import Run

__all__ = ["Agent", "Learner", "Mean", "Run", "TrainingError", "fit", "joined"]
