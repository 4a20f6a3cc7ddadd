"""HEVC semantic coding: pick a QP for each block of a picture that a vision model will read.

After Li, Shi and Chen, "Task-driven Semantic Coding via Reinforcement Learning" (2021).
"""

from jaxenv.coding.dataset import Dataset, load
from jaxenv.coding.env import (
    Cues,
    Observation,
    State,
    action_rewards,
    action_space,
    flatten,
    max_steps,
    observation_space,
    observe,
    reset,
    step,
    traits,
)
from jaxenv.coding.legacy import import_legacy
from jaxenv.coding.optimum import optimal_actions
from jaxenv.coding.packaged import cid22_dataset, sample_dataset
from jaxenv.coding.params import Params
from jaxenv.coding.plots import plot, render
from jaxenv.coding.settings import Settings

version = "v0"
"""The version of the rules, to cite beside a result."""
task_name = "coding"

__all__ = [
    "Cues",
    "Dataset",
    "Observation",
    "Params",
    "Settings",
    "State",
    "action_rewards",
    "action_space",
    "cid22_dataset",
    "flatten",
    "import_legacy",
    "load",
    "max_steps",
    "observation_space",
    "observe",
    "optimal_actions",
    "plot",
    "render",
    "reset",
    "sample_dataset",
    "step",
    "traits",
    "version",
]
