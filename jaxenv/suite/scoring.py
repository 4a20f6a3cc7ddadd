"""The scorer of every task that is judged by its returns in fixed episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from jaxenv.core import Discrete, sharding, threefry
from jaxenv.core.rollouts import Policy
from jaxenv.core.types import AnyEnv, PyTree
from jaxenv.io.workers import aside
from jaxenv.suite.environment import animated
from jaxenv.suite.episodes import Entry, Episodes, Function, Options, Totals, fixed_key
from jaxenv.suite.evaluation import Evaluation, interval, mean_rows, seed_rows
from jaxenv.suite.task import SPLITS, Task

EVALUATION_SEED = 2**31 - 1
_DRAWN_TOGETHER = 2048  # episodes of random actions
Baseline = np.ndarray | Policy | float
"""Actions (episodes, steps, ...), a policy, or a known mean return."""


class Exam(NamedTuple):
    """A split's fixed episodes.

    Attributes:
        groups: int (episodes, k), the photos or scenes that each shows.
        part: gives, for some of the episodes, the parameters, `reset`'s options and the baselines.
        scale: the places, among those baselines, of the ones that score 0 and 1.
        columns: what the table shows of each episode besides its return.
        at_once: how many episodes' data may be in memory together.
        seed: of the episodes' keys.
    """

    groups: np.ndarray
    part: Callable[[np.ndarray], tuple[PyTree, Options, dict[str, Baseline]]]
    scale: tuple[int, int] | None = (1, -1)
    columns: Callable[[Totals], Totals] = lambda _: {}
    at_once: int = 2**31
    seed: int = 0


@dataclass(frozen=True)
class ByReturns:
    """A task's scorer, from what sets its `Exam` on a split. Every process must call it."""

    exam: Callable[[Task, str], Exam]

    def __call__(self, task: Task, entry: Entry, split: str) -> Evaluation:
        """Each policy's mean figures, beside the baselines'."""
        with jax.threefry_partitionable(True):
            exam = task.cache[split] = task.cache.get(split) or self.exam(task, split)
            values, names, columns = _played(task, exam, entry, split)
        count, returns, notes = len(names), values[..., 0].astype(float), tuple[str, ...]()
        rows = mean_rows(values, columns)
        own, figures, scores = returns[:, count:].mean(1), {"episodes": len(values)}, None
        if exam.scale:
            low, high = (returns[:, :count][:, place] for place in exam.scale)
            if (gap := (high - low).mean()) > 1e-6:
                scores = (returns - low[:, None]) / gap
                zero, one = (rows[:count][place]["return"] for place in exam.scale)
                rows = [{"score": (row["return"] - zero) / (one - zero)} | row for row in rows]
            else:
                notes = (f"The baseline is as good as the {names[-1]} here, so there is no score.",)
        table, each = dict(zip(names, rows, strict=False)), rows[count:]
        best = {names[-1]: table.pop(names[-1])} if exam.scale else {}
        title = f"Mean of {len(values):,} {'unseen' if split != 'train' else 'training'} episodes"
        found = Evaluation(
            f"{task.name}: m{title[1:]}" if task.summary else title,
            table | seed_rows(entry.label, each) | best,
            entry.label,
            each,
            figures,
            notes,
            own.astype(np.float32),
            interval(own, exam.groups),
            groups=exam.groups,
        )
        if scores is None or (score := found.score) is None:
            return found
        # The scale is from the same episodes, so its luck partly cancels the policy's.
        paired = scores[:, count:].T - scores[:, count:].mean(0)[:, None] * ((high - low) / gap - 1)
        return dataclasses.replace(
            found,
            figures=figures | {"score": score},
            episode_scores=paired.astype(np.float32),
            score_interval=interval(paired.mean(0), exam.groups),
        )


def keyed(
    episodes: int, baseline: Baseline | None = None, optimum: Baseline | None = None
) -> ByReturns:
    """The scorer of a task whose episodes differ by their keys alone."""

    def exam(task: Task, split: str) -> Exam:
        params = task.params(split)
        space = task.env.action_space(params)
        given = {"baseline": baseline, "optimum": optimum}
        rivals: dict[str, Baseline] = {"random": lambda key, _: space.sample(key)}
        rivals |= {name: each for name, each in given.items() if each is not None}
        return Exam(
            np.arange(episodes)[:, None],
            lambda _: (params, {}, rivals),
            None if optimum is None else (-2, -1),
            lambda totals: {"length": totals["length"]},
            seed=EVALUATION_SEED - SPLITS[::-1].index(split),
        )

    return ByReturns(exam)


def random_actions(env: AnyEnv, params: object, rows: np.ndarray, count: int) -> np.ndarray:
    """int (rows, steps, ...): the same for an episode, whichever others are asked for with it."""
    space, (chunks, places) = env.action_space(params), np.divmod(rows, _DRAWN_TOGETHER)
    shape = min(count, _DRAWN_TOGETHER), env.max_steps(params), *space.shape
    actions = space.n if isinstance(space, Discrete) else 2
    drawn = {k: np.random.RandomState(k).randint(actions, size=shape) for k in np.unique(chunks)}
    return np.concatenate([each[places[chunks == k]] for k, each in drawn.items()])


def _played(
    task: Task, exam: Exam, entry: Entry, split: str
) -> tuple[np.ndarray, Sequence[str], Sequence[str]]:
    """(episodes, baselines and then policies, columns), with the baselines' and columns' names."""
    count, names, columns = len(exam.groups), list[str](), list[str]()
    keys = threefry.split(fixed_key(exam.seed), count)

    def set_up(rows: np.ndarray) -> tuple[Episodes, dict[str, Totals]]:
        if (key := (split, rows[0], len(rows))) in task.cache:
            return task.cache[key]
        params, options, baselines = exam.part(rows)
        episodes = Episodes(task.env, params, keys[rows], options)
        found = episodes, {name: _totals(episodes, each) for name, each in baselines.items()}
        return task.cache.setdefault(key, found) if count <= exam.at_once else found

    def block(rows: np.ndarray) -> np.ndarray:
        (episodes, baselines), gif = set_up(rows), None
        if entry.folder and rows[0] == 0:
            options = {name: values[:1] for name, values in episodes.options.items()}
            first, path = episodes._replace(keys=keys[:1], options=options), entry.folder
            gif = aside(
                animated, first, entry.agent, entry.weights[entry.shown], path / "episode.gif"
            )
        totals = [*baselines.values(), *(episodes.play(entry.agent, w) for w in entry.weights)]
        shown = [{"return": each["return"]} | exam.columns(each) for each in totals]
        names[:], columns[:] = baselines, shown[0]
        if gif:
            gif.result()
        return np.array([list(each.values()) for each in shown]).transpose(2, 0, 1)

    return sharding.among_processes(block, np.arange(count), exam.at_once), names, columns


def _totals(episodes: Episodes, baseline: Baseline) -> Totals:
    if callable(baseline):
        return episodes.play(Function(baseline), None)
    if np.ndim(baseline):
        return episodes.replay(baseline)
    return {"return": (known := np.full(len(episodes.keys), baseline)), "length": known * np.nan}
