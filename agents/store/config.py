"""A run's `config.json`: what is trained on what, and whether two runs are the same."""

from __future__ import annotations

import dataclasses
import itertools
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

import jaxenv
from agents.store.identity import code_hash, identify, is_plain, qualified
from agents.store.migrations import FORMAT_VERSION
from jaxenv.core import EnvParams, sharding
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import as_json
from jaxenv.core.settings import fallbacks
from jaxenv.core.sources import Origin, hash_of
from jaxenv.core.tracks import PRIVILEGED, REWARDS_ONLY
from jaxenv.core.types import Json, Named, PyTree, Versioned
from jaxenv.core.wrappers import WithTerm

Sweep = Mapping[str, Sequence[float]]
Config = TypeVar("Config")
_SAME = ("environment", "environment_version", "agent", "seed", "seeds", "sweep")
# The data's fingerprint is compared in place of its path, and room for instances is no rule.
_MAY_CHANGE = ("total_steps", "data", "test_data", "origins", "max_instances")
_SIZES = ("total_steps", "num_envs", "batch_size", "capacity", "learning_starts", "precision")


class Member(NamedTuple):
    """One of the learners that trained together, and its values of the swept settings."""

    seed: int
    settings: dict[str, float]

    def __str__(self) -> str:
        return f"seed {self.seed}" + f" with {self.label}" * bool(self.settings)

    @property
    def label(self) -> str:
        """The swept settings in words."""
        return ", ".join(f"{name}={value:g}" for name, value in self.settings.items())


def describe(
    learner: PyTree, params: object, validation: object, seeds: range, sweep: Sweep
) -> Json:
    """Every setting, so that a run outlives any change of defaults. `own` names a user's parts."""
    env = getattr(learner, "env", learner)
    own: dict[str, str] = {}
    parts: dict[str, object] = {}
    while isinstance(env, WithTerm):
        own["reward"] = f"{own.get('reward', '')} {identify(env.term)}".strip()
        parts["reward"] = [parts.get("reward"), env.term]
        env = env.env
    if isinstance(env, str):
        name = f"gym:{env}"
    elif isinstance(env, Named):
        name = env.task_name
    else:
        name = qualified(env)
        own["env"] = name if env is learner else identify(env)
        parts["env"] = None if env is learner else env
    plain = {k: as_json(v) for k, v in settings(learner).items() if is_plain(v)}
    for field in dataclasses.fields(learner):
        value = getattr(learner, field.name)
        if field.name not in ("env", "outline", *plain) and value is not None:
            own[field.name], parts[field.name] = identify(value), value
    code = {name: code_hash(part) for name, part in parts.items()}
    described = _describe_params(params)
    return {
        "format_version": FORMAT_VERSION,
        "jaxenv": jaxenv.__version__,
        "environment": name,
        "environment_version": env.version if isinstance(env, Versioned) else None,
        "agent": agent_name(learner),
        "seed": seeds.start,
        "seeds": len(seeds),
        "sweep": dict(sweep),
        "devices": jax.device_count(),
        "task": _task(env, described, train=params, validation=validation),
        "params": described,
        "validation": None if validation is None else _describe_params(validation),
        "settings": plain,
        "asked": {},
        "own": own,
        "code": {sys.implementation.cache_tag: code},
        "chosen_by": "task score" if hasattr(learner, "task_score") else "return",
        "track": PRIVILEGED if learner.privileged else REWARDS_ONLY,
        "init": None,
    }


def differences(stored: Json, wanted: Json) -> list[str]:
    """In words, what keeps one run from being the other's continuation."""
    pairs = {name: pair for name, pair in _known(stored, wanted).items() if name in _SAME}
    pairs |= _shared(stored["task"], wanted["task"])
    for name, pair in _known(stored["settings"], wanted["settings"]).items():
        is_rounded = name in stored["asked"] and pair[1] == stored["asked"][name]
        if not is_rounded and not (name == "precision" and "auto" in pair):
            pairs[name] = pair
    pairs |= _paired(stored["own"], wanted["own"])
    if "env" not in stored["own"]:  # then its name says what it is
        pairs.pop("env", None)
    for python in stored["code"].keys() & wanted["code"].keys():  # bytecode differs between them
        for name, pair in _known(stored["code"][python], wanted["code"][python]).items():
            if stored["own"].get(name) == wanted["own"].get(name):
                pairs[f"the code of the {name}"] = pair
    if all(before == after for name, (before, after) in pairs.items() if name not in _MAY_CHANGE):
        for name, pair in _shared(stored["params"], wanted["params"]).items():
            pairs["the data's fingerprint" if name == "fingerprint" else name] = pair
        held_out = (each["validation"] or {} for each in (stored, wanted))
        pairs["the validation data"] = tuple(each.get("fingerprint") for each in held_out)
    return [
        f"{name} was {before} and is now {after}"
        for name, (before, after) in pairs.items()
        if before != after and name not in _MAY_CHANGE
    ]


def agent_name(learner: object) -> str:
    """What follows `--agent`: our name for it, or a user's `module:Name`."""
    return vars(type(learner)).get("agent_name") or qualified(learner)


def method(learner: PyTree) -> str:
    """The agent, with whatever was given in place of its defaults."""
    given = [
        f"{each.name}={identify(value)}"
        for each in dataclasses.fields(learner)
        if each.name not in ("env", "outline")
        and (value := getattr(learner, each.name)) != each.default
    ]
    return " ".join([agent_name(learner), *given])


def members(config: Json) -> list[Member]:
    """Every combination of the swept settings with every seed, which changes fastest."""
    sweep, seeds = config["sweep"], range(config["seed"], config["seed"] + config["seeds"])
    grid = itertools.product(*sweep.values())
    return [Member(seed, dict(zip(sweep, each, strict=True))) for each in grid for seed in seeds]


def narrowed(config: Json, chosen: Sequence[Member]) -> Json:
    """The config of a run of these members alone: one of them, or every seed of one setting."""
    alone: Json = config | {"seed": chosen[0].seed, "seeds": len(chosen), "sweep": {}}
    for section in ("settings", "params", "task"):
        own = {k: v for k, v in chosen[0].settings.items() if k in alone[section]}
        alone[section] = alone[section] | own
    return alone


def settings(config: object) -> Json:
    """The fields of a task or learner that are flags."""
    assert dataclasses.is_dataclass(config)
    fields = [field for field in dataclasses.fields(config) if field.metadata.get("setting", True)]
    return {field.name: getattr(config, field.name) for field in fields}


def without_sizes(stored: Json) -> Json:
    """Of a learner's stored settings, those that suit other data and hardware too."""
    return {name: value for name, value in stored.items() if name not in _SIZES}


def with_settings(config: Config, values: Mapping[str, object]) -> Config:
    """A task or learner with stored settings."""
    known = settings(config)
    known |= {k: v for k, v in fallbacks(config).items() if k in known}  # type: ignore[arg-type]
    for name, value in values.items():
        check_choice("setting", name, known)
        if len({_kind(known[name]), _kind(value)} - {None}) > 1:
            raise InputError(f"{name} must be like {known[name]!r}, not {value!r}")
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def _kind(value: object) -> type | None:
    kinds = (str, numbers.Real, Sequence)
    return next((kind for kind in kinds if isinstance(value, kind)), None)


def _task(env: object, described: Json, **splits: object) -> Json:
    """What was changed of a named task; or else where the data came from."""
    if isinstance(env, Named) and (changes := getattr(env, "changes", None)) is not None:
        return {name: described.get(name, as_json(value)) for name, value in changes.items()}
    origins = {k: v.source.origin for k, v in splits.items() if isinstance(v, EnvParams)}
    known = {split: _describe_origin(origin) for split, origin in origins.items() if origin}
    return {"origins": known} if known else {}


def _describe_origin(origin: Origin) -> Json:
    """Its rows are stored as (start, stop) of each run."""
    spans = np.split(origin.rows, np.flatnonzero(np.diff(origin.rows) != 1) + 1)
    return origin._asdict() | {"rows": [[int(span[0]), int(span[-1]) + 1] for span in spans]}


def _describe_params(params: object) -> Json:
    if not isinstance(params, EnvParams):
        return {"fingerprint": hash_of(params)}
    fingerprint = params.source.fingerprint
    everyones = sharding.gathered(np.array(int(fingerprint[:7], 16), np.int32))
    # Processes that were each given a part may come back as another number, with other parts.
    is_whole = (everyones == everyones[0]).all()
    return params.describe() | ({"fingerprint": fingerprint} if is_whole else {})


def _paired(before: Json, after: Json) -> dict[str, tuple[object, ...]]:
    return {name: (before.get(name), after.get(name)) for name in before | after}


def _known(before: Json, after: Json) -> dict[str, tuple[object, ...]]:
    """`_paired`, without the settings that are newer than the run."""
    return {name: pair for name, pair in _paired(before, after).items() if name in before}


def _shared(before: Json, after: Json) -> dict[str, tuple[object, ...]]:
    return {name: (before[name], after[name]) for name in before if name in after}
