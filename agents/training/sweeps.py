"""The members that train side by side in one program: each swept setting, with each seed."""

from __future__ import annotations

import dataclasses
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import TypeGuard, TypeVar

import jax
import numpy as np
import optax

from agents.common.gradients import GradientSettings
from agents.common.optimizers import is_made
from agents.store.config import Sweep
from agents.training.learner import BATCH_SIZES, Learner, field_names
from jaxenv.core import EnvParams, InputError
from jaxenv.core.errors import check_choice
from jaxenv.core.params import as_json
from jaxenv.core.types import Json, PyTree

Kind = TypeVar("Kind", bound=Learner)


def checked(sweep: Sweep, learner: Learner, params: object) -> dict[str, list[float]]:
    """The sweep in plain numbers, once every name and value is known to be good."""
    if not isinstance(sweep, Mapping):
        raise InputError(
            f'sweep must be a dict, as in {{"learning_rate": [1e-3, 3e-4]}}: {sweep!r}'
        )
    weights = params.weights if isinstance(params, EnvParams) else {}
    own = {name: getattr(learner, name) for name in field_names(learner)}
    plain: Json = {}
    for name, values in sweep.items():
        check_choice("setting to sweep:", name, [*own, *weights])
        if name in own and name in weights:
            raise InputError(f"cannot sweep {name}: the agent and the environment both have one")
        is_scalar = isinstance(weights.get(name), jax.Array) and not weights[name].ndim
        if not (is_scalar or _is_number(own.get(name))) or name in (*BATCH_SIZES, "total_steps"):
            raise unsweepable([name])
        listed = values if isinstance(values, list | tuple) else np.atleast_1d(values)
        plain[name] = [as_json(value) for value in listed]
        if not plain[name] or not all(map(_is_number, plain[name])):
            raise InputError(f"a sweep of {name} needs a list of numbers, not {values!r}")
        if len(set(plain[name])) < len(plain[name]):
            raise InputError(f"the sweep of {name} holds a value twice")
        for value in plain[name]:
            changed = applied(learner, params, {name: value})[1]
        if others := [k for k in weights if k != name and changed.weights[k] is not weights[k]]:
            raise InputError(
                f"cannot sweep {name} beside {others[0]}; make the parameters with {name}="
            )
    if _has_fixed_optimizer(learner) and "learning_rate" in sweep:
        factors = ", ".join(f"{rate / learner.learning_rate:g}" for rate in plain["learning_rate"])
        warnings.warn(
            f"the optimizer has its own learning rate, so the sweep scales its steps by {factors} "
            f"(each value over the agent's {learner.learning_rate:g}). To sweep the rate itself, "
            "pass the function, as in optimizer=optax.lion",
            stacklevel=3,
        )
    unused = {"weight_decay", "max_gradient_norm"} & set(sweep)
    if unused and isinstance(learner, GradientSettings) and learner.optimizer is not None:
        raise InputError(f"cannot sweep {unused.pop()}: your own optimizer does not use it")
    return plain


def applied(learner: Kind, params: object, values: Mapping[str, PyTree]) -> tuple[Kind, PyTree]:
    """The learner and the parameters with one member's values, which may be traced."""
    own = {name: value for name, value in values.items() if name in field_names(learner)}
    weights = {name: value for name, value in values.items() if name not in own}
    if "learning_rate" in own and _has_fixed_optimizer(learner):
        factor = own["learning_rate"] / learner.learning_rate
        own["optimizer"] = optax.chain(learner.optimizer, optax.scale(factor))  # type: ignore[arg-type]
    if weights and isinstance(params, EnvParams):
        params = params.replace(**weights)
    return dataclasses.replace(learner, **own) if own else learner, params


def unsweepable(names: Sequence[str]) -> InputError:
    """The error for settings that cannot be traced."""
    return InputError(
        f"cannot sweep {' and '.join(names)}: only numbers that do not shape the compiled program "
        "can share a vmap; train a run for each value"
    )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _has_fixed_optimizer(learner: object) -> TypeGuard[GradientSettings]:
    return isinstance(learner, GradientSettings) and is_made(learner.optimizer)
