"""Tasks by name: each has fixed data, fixed test episodes, baselines and a budget of steps."""

from jaxenv.suite.environment import Environment
from jaxenv.suite.evaluation import Evaluation
from jaxenv.suite.published import Published, baselines
from jaxenv.suite.registry import evaluate, make, register, registered
from jaxenv.suite.task import Task

__all__ = [
    "Environment",
    "Evaluation",
    "Published",
    "Task",
    "baselines",
    "evaluate",
    "make",
    "register",
    "registered",
]
