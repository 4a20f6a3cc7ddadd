"""Default batches and lengths that suit the hardware. A task's own are those for a CPU."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from agents.counterfactual import Counterfactual
from agents.dqn import DQN
from agents.pixel_a2c import PixelA2C
from agents.training.fitting import FEWEST_UPDATES
from agents.training.sweeps import Kind
from agents.world_model import WorldModel
from jaxenv.core import EnvParams, platform
from jaxenv.core.types import Json, PyTree

_MOST_REPEATS = 4  # more episodes of one example, side by side, add little to a gradient


def suited(
    learner: Kind, default: Kind, params: PyTree, given: Collection[str], devices: int
) -> Kind:
    """The learner with the sizes that the user has not `given` chosen for the platform.

    An accelerator gets a batch that fills each device, as far as the data can. The length then
    keeps the `default` learner's number of updates, and covers the data at least once. On any
    platform it is enough for 50 updates.
    """
    tuning = platform.tuning()
    each = (
        tuning.crops
        if isinstance(learner, Counterfactual | PixelA2C | WorldModel)
        else tuning.episodes
    )
    size = next((name for name in ("num_envs", "batch_size") if name in vars(learner)), None)
    if size is None:
        return learner
    changes: Json = {}
    if each and size not in given:
        room = _MOST_REPEATS * len(params) if isinstance(params, EnvParams) else each * devices
        changes[size] = max(vars(default)[size], min(each * devices, _power_of_two(room)))
    if each and isinstance(learner, DQN):
        factor = max(changes.get(size, learner.num_envs) // vars(default)[size], 1)
        grown = {"batch_size", "capacity", "learning_starts"} - set(given)
        changes |= {name: factor * vars(default)[name] for name in grown}
        if "capacity" in grown:  # beyond a few steps for each update, replay would only fill memory
            changes["capacity"] = min(changes["capacity"], 64 * changes.get(size, learner.num_envs))
            changes["capacity"] = max(changes["capacity"], vars(default)["capacity"])
    learner = dataclasses.replace(learner, **changes)
    if "total_steps" in given:
        return learner
    rounded, updates = learner.rounded_for(devices), FEWEST_UPDATES
    if each:
        updates = max(updates, default.num_updates(params))
        if isinstance(params, EnvParams):
            pace = rounded.episode_pace(params)
            updates = max(updates, -(-len(params) // pace.episodes) * pace.updates)
    steps = updates * rounded.steps_per_update(params)
    return dataclasses.replace(learner, total_steps=max(learner.total_steps, steps))


def _power_of_two(most: int) -> int:
    return 2 ** (most.bit_length() - 1)
