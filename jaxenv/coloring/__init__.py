"""Instance coloring: every pixel writes its color one bit at a time, to differ from its neighbors.

After Tuan, Khoa, Quan and Jeong, "ColorRL: Reinforced Coloring for End-to-End Instance
Segmentation" (CVPR 2021).
"""

from jaxenv.coloring.cells import sample_dataset, touching_cells
from jaxenv.coloring.dataset import Dataset, load
from jaxenv.coloring.env import (
    State,
    action_rewards,
    action_space,
    max_steps,
    observation_space,
    reset,
    step,
    traits,
)
from jaxenv.coloring.folders import read_folder, score_files
from jaxenv.coloring.metrics import dataset_scores, instances, scores
from jaxenv.coloring.objects import Objects, measure_objects
from jaxenv.coloring.params import Params
from jaxenv.coloring.plots import plot, render
from jaxenv.coloring.settings import Augment, Rules, Weights
from jaxenv.coloring.stacks import Stack, read_stacks
from jaxenv.coloring.worms import crossing_worms

version = "v0"
"""The version of the rules, to cite beside a result."""
task_name = "coloring"

__all__ = [
    "Augment",
    "Dataset",
    "Objects",
    "Params",
    "Rules",
    "Stack",
    "State",
    "Weights",
    "action_rewards",
    "action_space",
    "crossing_worms",
    "dataset_scores",
    "instances",
    "load",
    "max_steps",
    "measure_objects",
    "observation_space",
    "plot",
    "read_folder",
    "read_stacks",
    "render",
    "reset",
    "sample_dataset",
    "score_files",
    "scores",
    "step",
    "touching_cells",
    "traits",
    "version",
]
