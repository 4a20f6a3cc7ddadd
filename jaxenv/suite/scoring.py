"""One score for any policy on a named task."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
from etils import epy

from jaxenv.core import Discrete, InputError, threefry
from jaxenv.core.checks import checked_integers
from jaxenv.core.spaces import Space
from jaxenv.core.types import Json, Tree
from jaxenv.suite.environment import Environment
from jaxenv.suite.episodes import AnyPolicy, Episodes, Totals, actions_of, replay
from jaxenv.suite.tasks import TASKS, make

with epy.lazy_imports():
    from scipy import special

_ROUNDING = 1 + 1e-5  # sizes are added up in float32


@dataclass(frozen=True, repr=False)
class Evaluation:
    """What `evaluate` gives. Print it for a table.

    The intervals are at 95%, over the test episodes. Those of one photo count as one sample.

    Attributes:
        task: its name.
        changes: the settings that differ from the standard task's.
        score: 0 at the simple baseline, and 1 at the optimum. It may be negative.
        score_interval: (low, high).
        returns: float32 (episodes,).
        return_interval: (low, high), for their mean.
        table: the "return", the "score" and any other figure of the "policy" and each baseline.
    """

    task: str
    changes: Json
    score: float
    score_interval: tuple[float, float]
    returns: np.ndarray
    return_interval: tuple[float, float]
    table: dict[str, dict[str, float]]

    @property
    def is_standard(self) -> bool:
        """Whether the score can stand beside published ones."""
        return not self.changes

    @property
    def mean_return(self) -> float:
        """Over the test episodes."""
        return self.table["policy"]["return"]

    @property
    def within_budget(self) -> float | None:
        """The share of episodes that kept their budget; None for a task without one."""
        return self.table["policy"].get("within_budget")

    @property
    def summary(self) -> str:
        """The score and the return in one sentence, with their intervals."""
        (a, b), (c, d) = self.score_interval, self.return_interval
        return (
            f"Score {self.score:.3f} ({a:.3f} to {b:.3f}), "
            f"return {self.mean_return:.4g} ({c:.4g} to {d:.4g}), with 95% intervals."
        )

    def __repr__(self) -> str:
        lines = [f"{self.task}, {len(self.returns):,} test episodes", self.summary]
        if self.changes:
            changed = ", ".join(f"{name}={value}" for name, value in self.changes.items())
            lines.append(f"This is not the standard task: {changed}")
        lines.append(" " * 22 + "".join(f"{k.replace('_', ' '):>15}" for k in self.table["policy"]))
        for label, row in self.table.items():
            lines.append(f"{label:22}" + "".join(f"{value:15.3f}" for value in row.values()))
        return "\n".join(lines)


class _Test(NamedTuple):
    env: Environment
    params: object
    episodes: Episodes
    random: Totals
    baselines: dict[str, Totals]


def evaluate(
    task: str | Environment, policy: AnyPolicy, *, memory: Tree = None, **settings: object
) -> Evaluation:
    """Score a policy on a task's fixed test episodes. The same policy always gets the same score.

    Args:
        task: a name, or an environment from `make`, which brings the settings that it was given.
        policy: `(key, observation) -> action` for one episode, which runs under `jit` and `vmap`;
            or a run, from `fit` or `runs.load`.
        memory: a policy's first memory, as arrays. The policy is then
            `(key, observation, memory) -> (action, memory)`.
        **settings: as for `make`.
    """
    if isinstance(task, Environment):
        settings, task = task.changes | settings, task.name
    trained = getattr(getattr(policy, "agent", None), "env", None)
    if isinstance(trained, Environment) and task in TASKS and trained.name != task:
        raise InputError(f"this run was trained on {trained.name}, so it cannot play {task}")
    env, params, episodes, random, baselines = (
        _test(task, settings) if settings else _standard(task)
    )
    keys = threefry.split(jax.random.key(0), len(episodes.groups))
    actions = np.asarray(actions_of(env, params, policy, memory, keys, episodes.options))
    space = env.action_space(params)
    checked_integers("the policy's action", actions, _count(space), actions.shape)
    own = replay(env.env, params, episodes.options, actions)
    (_, zero), *_, (best, highest) = baselines.items()
    gaps = highest["return"] - zero["return"].astype(float)
    if not gaps.mean() > 0:
        raise InputError(f"with these settings the baseline is as good as the {best}; change them")

    def row(totals: Totals) -> dict[str, float]:
        found = {"score": (totals["return"] - zero["return"]).mean(dtype=float) / gaps.mean()}
        found["return"] = totals["return"].mean(dtype=float)
        if "budget_used" in totals:
            found["within_budget"] = (totals["budget_used"] <= _ROUNDING).mean()
        if "dropped" in totals:
            found["dropped"] = totals["dropped"].mean()
        return {name: float(value) for name, value in found.items()}

    table = {k: row(v) for k, v in ({"policy": own, "random": random} | baselines).items()}
    score, returns = table["policy"]["score"], own["return"]
    surplus = (returns - zero["return"] - score * gaps) / gaps.mean()
    intervals = (_interval(values, episodes.groups) for values in (score + surplus, returns))
    return Evaluation(task, settings, score, next(intervals), returns, next(intervals), table)


@functools.cache
def _standard(name: str) -> _Test:
    return _test(name, {})


def _test(name: str, settings: Json) -> _Test:
    (env, params), train = make(name, "test", **settings), make(name, "train", **settings)[1]
    task, space = TASKS[name], env.action_space(params)
    tuning, episodes = (
        task.kind.scoring.episodes(each, task.data(split).sources)
        for each, split in ((train, "train"), (params, "test"))
    )
    actions = task.kind.scoring.baselines(train, tuning.options, params, episodes.options)
    shape = len(episodes.groups), env.max_steps(params), *space.shape
    play = functools.partial(replay, env.env, params, episodes.options)
    random = play(np.random.RandomState(0).randint(_count(space), size=shape))
    return _Test(env, params, episodes, random, {k: play(v) for k, v in actions.items()})


def _count(space: Space) -> int:
    return space.n if isinstance(space, Discrete) else 2


def _interval(values: np.ndarray, groups: np.ndarray) -> tuple[float, float]:
    """Student's interval for a mean, with the cluster-robust standard error."""
    mean = values.mean(dtype=float)
    sums = np.bincount(groups, values - mean)
    error = np.sqrt(np.square(sums).sum() * len(sums) / (len(sums) - 1)) / len(values)
    half = special.stdtrit(len(sums) - 1, 0.975) * error
    return float(mean - half), float(mean + half)
