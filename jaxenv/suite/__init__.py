"""The standard tasks: each has a name, fixed data, fixed test episodes and baselines."""

from jaxenv.suite.environment import Environment
from jaxenv.suite.scoring import Evaluation, evaluate
from jaxenv.suite.tasks import make, registered

__all__ = ["Environment", "Evaluation", "evaluate", "make", "registered"]
