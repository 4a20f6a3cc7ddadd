"""Environments that are scored on new episodes: a user's own, gymnax's and Gymnasium's."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import cast

from jaxenv.adapters.host import make_env
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import values_of
from jaxenv.core.types import AnyEnv, Json, default_params_of
from jaxenv.suite import Evaluation, Task
from jaxenv.suite.episodes import Entry
from jaxenv.suite.scoring import keyed


@dataclass(frozen=True, kw_only=True)
class EpisodeOptions:
    """A task that is scored by playing new episodes."""

    episodes: int = 100
    """How many new episodes to score on."""


@dataclass(frozen=True, kw_only=True)
class GymOptions:
    """A Gymnasium environment."""

    episodes: int | None = None
    """How many new episodes to score on; by default 10, and 20 for model-based."""
    episode_limit: int = 27_000
    """Scoring cuts an episode off after this many steps, unless the environment has a limit."""


def episodic_task(name: str, values: Json, env: AnyEnv, params: object = None) -> Task:
    """Any environment of pure functions, by default with its own parameters."""
    check_positive(episodes=(count := values.get("episodes", EpisodeOptions.episodes)))
    params = default_params_of(env) if params is None else params
    return Task(name, env, {}, lambda _: params, keyed(count), origin=lambda: {"episodes": count})


def gymnax_task(name: str, values: Json, params: object = None) -> Task:
    """A gymnax environment."""
    env, default = _gymnax(name.removeprefix("gymnax:"))
    return episodic_task(name, values, env, default if params is None else params)


def gym_task(name: str, values: Json) -> Task:
    """A Gymnasium id stands for the environment, which its agents play and score on the host."""
    game, chosen = name.removeprefix("gym:"), values_of(GymOptions(), GymOptions)
    chosen |= {key: values[key] for key in chosen if key in values}
    check_positive(**{key: value for key, value in chosen.items() if value is not None})

    def scorer(task: Task, entry: Entry, split: str) -> Evaluation:
        spec = make_env(game).spec
        limit = (spec.max_episode_steps if spec else None) or chosen["episode_limit"]
        return entry.agent.report(entry, chosen["episodes"], limit)

    return Task(name, cast(AnyEnv, game), {}, lambda _: None, scorer, origin=chosen.copy)


@functools.cache
def _gymnax(name: str) -> tuple[AnyEnv, object]:
    from jaxenv.adapters.gymnax import from_gymnax  # needs the gymnax extra

    return from_gymnax(name)
