"""The test episodes of the tasks on one picture, and the actions of their baselines."""

from __future__ import annotations

import jax
import numpy as np

from jaxenv import coding
from jaxenv.core import sharding
from jaxenv.suite.episodes import Episodes, Options, Totals
from jaxenv.suite.scoring import Baseline, Exam, random_actions
from jaxenv.suite.task import Task

_DRAWS = 8  # episodes of each picture of a named task, where they draw a price or a budget
_GOLDEN = (5**0.5 - 1) / 2
_ROUNDING = 1 + 1e-5  # sizes are added up in float32
_PICTURES_AT_ONCE = 256
_MOST_PICTURES_TUNED_ON = 2048


def exam(task: Task, split: str) -> Exam:
    """Every picture, with prices or budgets that are spread evenly over their range.

    The constant QP is chosen on the training pictures, where the task has any.
    """
    params, train = task.params(split), task.known("train")
    is_drawn = params.weight_range is not None or params.budget_range is not None
    draws = _DRAWS if task.summary and is_drawn else 1
    count, constant = len(params) * draws, _best_constant(train or params, draws)

    def part(rows: np.ndarray) -> tuple[coding.Params, Options, dict[str, Baseline]]:
        held, options = episodes(params, *np.divmod(rows, draws), draws)
        best = np.asarray(optimal(held, options))
        return held, options, {
            "random": random_actions(coding, held, rows, count),
            f"constant QP {params.qps[constant]}": np.full(best.shape, constant),
            "optimum" if params.budget_range is None else "Lagrangian search": best,
        }  # fmt: skip

    groups = params.source.group_numbers().repeat(draws)[:, None]
    return Exam(groups, part, columns=_columns, at_once=_PICTURES_AT_ONCE * draws)


def episodes(
    params: coding.Params, pictures: np.ndarray, draw: np.ndarray | int = 0, draws: int = 1
) -> tuple[coding.Params, Options]:
    """The parameters over just these pictures, and `reset`'s options for one draw of each."""
    distinct, index = np.unique(pictures, return_inverse=True)
    options = {"index": index.astype(np.int32)}
    ranges = {"weight": params.weight_range, "budget": params.budget_range}
    drawn = {name: np.asarray(pair, float) for name, pair in ranges.items() if pair is not None}
    for k, (name, (low, high)) in enumerate(drawn.items()):
        share = ((draw + k * pictures) % draws + (pictures + 0.5) * _GOLDEN % 1) / draws
        options[name] = (low * (high / low) ** share).astype(np.float32)
    return params.with_data(jax.device_put(params.source.read(distinct))), options


@jax.jit
def optimal(params: coding.Params, options: Options) -> jax.Array:
    """int32 (episodes, blocks): `optimal_actions` for each episode."""
    return jax.vmap(lambda episode: coding.optimal_actions(params, **episode))(options)


def _best_constant(params: coding.Params, draws: int) -> int:
    def returns(pictures: np.ndarray) -> np.ndarray:
        draw = np.tile(np.arange(draws), len(pictures))
        played = Episodes.of(coding, *episodes(params, pictures.repeat(draws), draw, draws))
        return played.constant_returns(len(params.qps)).reshape(len(pictures), draws, -1).sum(1)

    spaced = np.arange(0, len(params), -(-len(params) // _MOST_PICTURES_TUNED_ON))
    totals = sharding.among_processes(returns, spaced, _PICTURES_AT_ONCE)
    return int(totals.sum(0, float).argmax())


def _columns(totals: Totals) -> Totals:
    shown = {name: totals[name] for name in ("distortion", "bits_saved")}
    if (used := totals.get("budget_used")) is None:
        return shown
    return {"within_budget": used <= _ROUNDING, "budget_used": used} | shown
