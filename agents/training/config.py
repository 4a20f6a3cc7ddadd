"""A run's `config.json`: what is trained on what, and whether two runs are the same."""

from __future__ import annotations

import dataclasses
import dis
import functools
import inspect
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import TypeVar

import jax
import numpy as np
import optax

import jaxenv
from agents.store.migrations import FORMAT_VERSION
from agents.training.learner import Agent, Learner
from agents.training.sweeps import Member, Sweep, members_of
from agents.training.validation import HasTaskScore
from jaxenv.core import EnvParams, sharding
from jaxenv.core.errors import InputError, check_choice
from jaxenv.core.params import as_json
from jaxenv.core.settings import fallbacks
from jaxenv.core.sources import hash_of
from jaxenv.core.types import Json, Named, Versioned
from jaxenv.core.wrappers import WithTerm
from jaxenv.io.files import content_hash

Config = TypeVar("Config")
_SAME = ("environment", "environment_version", "agent", "seed", "seeds", "sweep")
# The data's fingerprint is compared in place of its path, and room for instances is no rule.
_MAY_CHANGE = ("total_steps", "data", "test_data", "max_instances")
_DEEPEST = 4
_LIBRARIES = ("agents", "chex", "flax", "jax", "jaxenv", "numpy", "optax")
_SIZES = ("total_steps", "num_envs", "batch_size", "capacity", "learning_starts", "precision")


def describe(
    learner: Learner, params: object, validation: object, seeds: range, sweep: Sweep
) -> Json:
    """Every setting, so that a run outlives any change of defaults. `own` names a user's parts."""
    env = learner.env if isinstance(learner, Agent) else learner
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
    plain = {k: as_json(v) for k, v in settings(learner).items() if _is_plain(v)}
    for field in dataclasses.fields(learner):
        value = getattr(learner, field.name)
        if field.name not in ("env", "outline", *plain) and value is not None:
            own[field.name], parts[field.name] = identify(value), value
    code = {name: _code_hash(part) for name, part in parts.items()}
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
        "data_fingerprint": None,
        "task": None,
        "params": _describe_params(params),
        "validation": None if validation is None else _describe_params(validation),
        "settings": plain,
        "asked": {},
        "own": own,
        "code": {sys.implementation.cache_tag: code},
        "chosen_by": "task score" if isinstance(learner, HasTaskScore) else "return",
        "init": None,
    }


def differences(stored: Json, wanted: Json) -> list[str]:
    """In words, what keeps one run from being the other's continuation."""
    pairs = {name: pair for name, pair in _known(stored, wanted).items() if name in _SAME}
    if stored["task"] and wanted["task"]:
        pairs["data_fingerprint"] = stored["data_fingerprint"], wanted["data_fingerprint"]
        pairs |= _known(stored["task"], wanted["task"])
    for name, pair in _known(stored["settings"], wanted["settings"]).items():
        is_rounded = name in stored["asked"] and pair[1] == stored["asked"][name]
        if not is_rounded and not (name == "precision" and "auto" in pair):
            pairs[name] = pair
    pairs |= _paired(stored["own"], wanted["own"])
    for python in stored["code"].keys() & wanted["code"].keys():  # bytecode differs between them
        for name, pair in _known(stored["code"][python], wanted["code"][python]).items():
            if stored["own"].get(name) == wanted["own"].get(name):
                pairs[f"the code of the {name}"] = pair
    if all(before == after for name, (before, after) in pairs.items() if name not in _MAY_CHANGE):
        pairs |= _data_pairs(stored, wanted)
    return [
        f"{name} was {before} and is now {after}"
        for name, (before, after) in pairs.items()
        if before != after and name not in _MAY_CHANGE
    ]


def agent_name(learner: Learner) -> str:
    """What follows `--agent`: our name for it, or a user's `module:Name`."""
    return vars(type(learner)).get("agent_name") or qualified(learner)


def members(config: Json) -> list[Member]:
    """The members of a stored run."""
    return members_of(range(config["seed"], config["seed"] + config["seeds"]), config["sweep"])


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


def qualified(part: object) -> str:
    """`module:Name` of a class or function, or of an object's class."""
    if isinstance(part, ModuleType):
        return part.__name__
    kind = part if inspect.isclass(part) or inspect.isfunction(part) else type(part)
    return f"{kind.__module__}:{kind.__qualname__}"


def identify(part: object) -> str:
    """A user's part by its name and the numbers in it, which tell two lambdas apart."""
    if _is_plain(part):
        return str(part)
    name = qualified(part.func if isinstance(part, functools.partial) else part)
    if name.startswith("optax") and isinstance(part, tuple):
        name = "optax"
    numbers = ", ".join(dict.fromkeys(_contents(part, "", _DEEPEST)))
    return f"{name}({numbers})" if numbers else name


def _contents(part: object, name: str, depth: int) -> Iterator[str]:
    inner: list[tuple[str, object]] = []
    if isinstance(part, int | float | np.number | np.ndarray | jax.Array):
        yield f"{name}={as_json(part)}".lstrip("=")
    elif isinstance(part, functools.partial):
        inner = [("", part.func), ("", part.args), *part.keywords.items()]
    elif isinstance(part, tuple | list):
        inner, depth = [(name, each) for each in part], depth + 1
    elif inspect.isfunction(part):
        variables = inspect.getclosurevars(part)
        inner = list(variables.nonlocals.items())
        if part.__module__.partition(".")[0] == "optax":
            yield part.__qualname__.partition(".")[0]
        else:
            inner += [("", part.__code__.co_consts), ("", part.__defaults__)]
            inner += [(k, v) for k, v in variables.globals.items() if isinstance(v, int | float)]
    elif isinstance(part, optax.MultiSteps) or (
        dataclasses.is_dataclass(part) and not inspect.isclass(part)
    ):
        inner = list(vars(part).items())
    for each_name, each in inner if depth else ():
        yield from _contents(each, each_name, depth - 1)


def _code_hash(part: object) -> str:
    """A hash of what the user's functions in a part do. Comments and line numbers do not count."""
    return content_hash(repr(list(_instructions(part, _DEEPEST))).encode())


def _instructions(part: object, depth: int) -> Iterator[object]:
    inner: Iterable[object] = ()
    if isinstance(part, CodeType):
        for each in dis.get_instructions(part):
            if isinstance(each.argval, CodeType):
                yield from _instructions(each.argval, depth)
            else:  # the order of a set changes from process to process
                is_set = isinstance(each.argval, frozenset)
                yield each.opname, sorted(map(repr, each.argval)) if is_set else each.argval
    elif inspect.isfunction(part):
        variables = inspect.getclosurevars(part)
        helpers = [v for v in variables.globals.values() if inspect.isfunction(v)]
        inner = [*variables.nonlocals.values(), *helpers]
        if part.__module__.partition(".")[0] not in _LIBRARIES:
            yield from _instructions(part.__code__, depth)
    elif isinstance(part, functools.partial):
        inner = [part.func, *part.args, *part.keywords.values()]
    elif isinstance(part, tuple | list):
        inner, depth = part, depth + 1
    elif dataclasses.is_dataclass(part) and not inspect.isclass(part):
        inner = vars(part).values()
    elif callable(part) and hasattr(part, "__wrapped__"):  # such as a jitted function
        inner = [part.__wrapped__]
    for each_part in inner if depth else ():
        yield from _instructions(each_part, depth - 1)


def _kind(value: object) -> type | None:
    kinds = (str, numbers.Real, Sequence)
    return next((kind for kind in kinds if isinstance(value, kind)), None)


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | None)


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


def _data_pairs(stored: Json, wanted: Json) -> dict[str, tuple[object, ...]]:
    before, after = stored["params"], wanted["params"]
    if before is None:  # then only its task says what they were
        before = {k: v for k, v in stored["task"].items() if k != "augment"}
        before = {} if wanted["task"] else before
    pairs: dict[str, tuple[object, ...]] = {
        "the data's fingerprint" if name == "fingerprint" else name: (before[name], after[name])
        for name in before
        if name in after
    }
    held_out = [config["validation"] for config in (stored, wanted)]
    pairs["the validation data"] = tuple(each and each.get("fingerprint") for each in held_out)
    return pairs
