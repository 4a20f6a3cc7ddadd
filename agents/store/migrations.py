"""All that is known of earlier formats of a run folder. Other code sees only today's form."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from agents.common.trees import Named
from jaxenv.core.errors import InputError, check_fields
from jaxenv.core.tracks import PRIVILEGED, REWARDS_ONLY
from jaxenv.core.types import Json, PyTree
from jaxenv.io.datafile import check_version
from jaxenv.io.files import in_bucket

FORMAT_VERSION = 4
# Before version 3. A user's subclass has another name, so an agent is known by its settings.
_BEHAVIOR: list[tuple[set[str], Json]] = [
    ({"clip", "trace_decay", "reward_scale"}, {"rescale_actions": False}),
    ({"sticky_actions", "imagined_ratio"}, {"atari_protocol": False}),
    ({"epochs", "minibatches", "architecture"}, {"pixel_bands": 1}),
]
_BEHAVIOR_IN_3: list[tuple[set[str], Json]] = [
    ({"dueling", "final_epsilon"}, {"exploration_spread": 0.0, "reward_scale": 1.0}),
    ({"dueling", "target_period"}, {"value_damping": 0.0}),
    ({"vigilance", "policy_rate"}, {"units": 0, "sprites": False}),
    ({"widths", "attention"}, {"depth": 1, "reach": 0, "join": 0.5, "sure": 3.0}),
]
_SIZES_IN_1 = ("num_envs", "batch_size", "population")
_RENAMED: list[tuple[set[str], str, str]] = [
    ({"clip", "minibatches"}, "trace_decay", "gae_lambda"),
    ({"final_epsilon", "minibatches"}, "trace_decay", "td_lambda"),
    ({"pair_weight"}, "both_ways", "test_time_augmentation"),
]
_PRIVILEGED = ("all-actions", "counterfactual", "supervised")
_STANDARD = re.compile(r"(Coding|Coloring)\w*-v0")
_ACTOR = re.compile(r"(.*layers/actors/input\d+/).*")  # of the hierarchy
_ACTOR_STATE_IN_3 = ("traces", "spread", "count")
_CROP_IN_1 = "up to 96"
_STREAM = {"length": 16, "period": 4}


def upgraded(config: Json) -> Json:
    """A stored config, checked, with the keys of the newest format."""
    check_fields(config, format_version=int)
    check_version(config["format_version"], FORMAT_VERSION)
    check_fields(config, environment=str, agent=str, seed=int, seeds=int, devices=int)
    check_fields(config, task=dict | None, settings=dict)
    check_fields(config, params=dict | None, validation=dict | None, sweep=dict | None)
    check_fields(config["settings"], total_steps=int)
    config = {"task": None, "params": None, "validation": None, "init": None} | config
    if config["format_version"] < 2:
        config = _from_version_1(config)
    check_fields(config, sweep=dict, asked=dict, own=dict)
    if config["format_version"] < 3:
        config = _from_version_2(config)
    if config["format_version"] < 4:
        config = _from_version_3(config)
    check_fields(config, code=dict, chosen_by=str, task=dict, params=dict, steps=int)
    return config


def is_judged(summary: Json, config: Json) -> bool:
    """Whether a run's stored scores are whole. Format 3 did not check a standard task's rules."""
    is_checked = any("caveats" in member for member in summary.get("members", ()))
    return "scores" in summary and (is_checked or not _STANDARD.fullmatch(config["environment"]))


def seed_scores(summary: Json) -> list[Json]:
    """Each member's row of the closing table. Format 1 has them only in that table."""
    tested = [member.get("test", {}) for member in summary.get("members", ())]
    if any(tested):
        return tested
    table = summary.get("scores", {})
    tested = [v for k, v in table.items() if re.fullmatch(r"(agent|model) \d+ of \d+", k)]
    return tested or [table[label] for label in ("agent", "model") if label in table]


def crop_size(size: PyTree, shapes: Callable[[], np.ndarray]) -> PyTree:
    """A coloring run's crop. Format 1 did not store the one that its images' `shapes` led to."""
    if size != _CROP_IN_1:
        return size
    largest = shapes().max(0)
    return np.minimum(largest + largest % 2, 96 if len(largest) == 2 else 32).tolist()


def renames_when_whole(config: Json) -> bool:
    """Whether a run's trees count without a commit file, as format 1 renamed each into place."""
    return config["format_version"] == 1


def pads_channels(config: Json) -> bool:
    """Whether a run saw images of two or four channels as three, as format 1's did."""
    return config["format_version"] == 1


def flat_state(checkpoint: Path) -> Path | None:
    """Where a checkpoint of format 1 holds its state, as one list of leaves; None for any other."""
    return path if (path := checkpoint / "default").is_dir() else None


def with_names(
    leaves: list[np.ndarray], learned: Named, running: Named, order: Sequence[str], is_even: bool
) -> tuple[Named, Named]:
    """That list as the learned and the running parts of a state with this `checkpoints.Layout`."""
    order = [*dict.fromkeys(old for name in order for old in _names_in_3(name))]
    if not order or len(leaves) % len(order) or (running and len(leaves) > len(order)):
        raise InputError("the checkpoint does not fit this agent and environment")
    if order[0] in learned and leaves[0].ndim < learned[order[0]].ndim:
        # On the host, one member's leaves follow another's.
        return {name: np.stack(leaves[i :: len(order)]) for i, name in enumerate(order)}, {}
    stored = dict(zip(order, leaves, strict=False))

    def joined(leaf: np.ndarray, like: PyTree) -> np.ndarray:
        """Each device held a copy, or else its part of a population."""
        return leaf[0] if leaf.shape[1:] == like.shape or leaf.ndim < 3 else np.hstack(list(leaf))

    # It padded uneven shares in another way.
    fits = is_even and all(stored[name].shape == like.shape for name, like in running.items())
    kept = {name: stored[name] for name in running if fits}
    return {k: joined(stored[k], like) for k, like in learned.items() if k in stored}, kept


def with_history(stored: Named, learned: Named) -> Named:
    """Before format 4 a hierarchy's actor had traces. It goes on with an empty history instead."""
    fresh = {name: like for name, like in learned.items() if _ACTOR.fullmatch(name)}
    if fresh.keys() <= stored.keys():
        return stored
    kept = {name: leaf for name, leaf in stored.items() if not _ACTOR.fullmatch(name)}
    return kept | {name: np.zeros(like.shape, like.dtype) for name, like in fresh.items()}


def unmerged_parts(tree: Path) -> list[Path]:
    """The files of a tree that format 2 left in its one process's folder; none for any other.

    That happened under a name with brackets.
    """
    own = tree / "ocdbt.process_0"
    if in_bucket(tree) or (tree / "manifest.ocdbt").exists() or not own.is_dir():
        return []
    return list({path.name: path for path in (*tree.iterdir(), *own.iterdir())}.values())


def _names_in_3(name: str) -> list[str]:
    actor = _ACTOR.fullmatch(name)
    return [actor[1] + part for part in _ACTOR_STATE_IN_3] if actor else [name]


def _renamed(config: Json) -> dict[str, str]:
    """Today's names for the settings that a stored config has under earlier ones."""
    stored = config["settings"].keys()
    return {old: new for known, old, new in _RENAMED if {*known, old} <= stored}


def _keep_behavior(config: Json, table: list[tuple[set[str], Json]]) -> None:
    """Give an agent the values of later settings at which it acts as it did."""
    for known, behavior in table:
        if known <= config["settings"].keys():
            config["settings"] = behavior | config["settings"]


def _from_version_1(config: Json) -> Json:
    if "test_fraction" in (config["task"] or {}):  # it held out no validation data
        config["task"] |= {"validation_fraction": 0.0}
    task = config["task"] or {}
    if "ring_radii" in task:
        task["size"] = task["size"] or _CROP_IN_1
    facts = (
        {"block": 64, "qps": [*range(22, 52)], "cues_only": False} if "distortion" in task else {}
    )
    config["params"] = facts | {k: task[k] for k in ("weight_range", "budget_range") if k in task}
    # It stored the batch sizes as they were asked for, and not as the devices shared them.
    asked = {k: v for k, v in config["settings"].items() if k in _SIZES_IN_1 and v}
    config["settings"] |= {name: size + -size % config["devices"] for name, size in asked.items()}
    asked = {name: size for name, size in asked.items() if size % config["devices"]}
    return {"sweep": {}, "asked": asked, "own": {}} | config


def _from_version_2(config: Json) -> Json:
    _keep_behavior(config, _BEHAVIOR)
    names, task = _renamed(config), config["task"] or {}
    for part in ("settings", "sweep"):
        config[part] = {names.get(name, name): value for name, value in config[part].items()}
    if (
        "distortion" in task and "distortion" in config["params"]
    ):  # None stood for the dataset's first table
        task["distortion"] = config["params"].get("distortion")
    if "ring_radii" in task and task.get("preset") is None:
        task["preset"] = "data"
    # None stood for a setting that was left to its default.
    config["task"] = config["task"] and {k: v for k, v in task.items() if v is not None}
    return {"code": {}, "chosen_by": "return"} | config


def _from_version_3(config: Json) -> Json:
    params, task = config["params"], config["task"] or {}
    if "test_fraction" in task:
        task = {"data": None, "data_fingerprint": config.get("data_fingerprint")} | task
    if config["environment"] == "CodingStream-v0":  # its changes were not stored
        task = {name: params[name] for name, usual in _STREAM.items() if params[name] != usual}
    if config["format_version"] == 1:  # its task says all that is known of its parameters
        params |= {k: v for k, v in task.items() if k not in ("size", "augment", "data")}
    config.pop("data_fingerprint", None)
    config["settings"] |= {"head": "paper"} if "step_widths" in config["settings"] else {}
    _keep_behavior(config, _BEHAVIOR_IN_3)
    if {"widths", "attention"} <= config["settings"].keys():
        config["settings"]["gaps"] = 2.0 * (params.get("image_axes") == 3)
    track = PRIVILEGED if config["agent"] in _PRIVILEGED else REWARDS_ONLY
    known: Json = {"task": {k: v for k, v in task.items() if v is not None or k == "data"}}
    known["track"] = None if ":" in config["agent"] else track
    steps = config.get("steps", config["settings"]["total_steps"])
    if _STANDARD.fullmatch(config["environment"]):  # it rounded up to whole updates
        config["settings"]["total_steps"] = steps
    return config | known | {"steps": steps, "method": config["agent"]}
