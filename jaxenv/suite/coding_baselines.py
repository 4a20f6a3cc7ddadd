"""The test episodes of the tasks on one picture, and the actions of their baselines."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from jaxenv import coding
from jaxenv.suite.episodes import Episodes, Options, constant_returns

_DRAWS = 8  # episodes of each picture, where they draw a price or a budget
_GOLDEN = (5**0.5 - 1) / 2


def episodes(params: coding.Params, sources: Sequence[str]) -> Episodes:
    """Every picture, with prices or budgets that are spread evenly over their range."""
    ranges = {"weight": params.weight_range, "budget": params.budget_range}
    drawn = {name: np.asarray(pair, float) for name, pair in ranges.items() if pair is not None}
    draws = _DRAWS if drawn else 1
    index, draw = np.divmod(np.arange(len(params) * draws, dtype=np.int32), draws)
    options = {"index": index}
    for k, (name, (low, high)) in enumerate(drawn.items()):
        share = ((draw + k * index) % draws + (index + 0.5) * _GOLDEN % 1) / draws
        options[name] = (low * (high / low) ** share).astype(np.float32)
    return Episodes(options, np.unique(sources, return_inverse=True)[1][index])


def baselines(
    train: coding.Params, tuning: Options, test: coding.Params, options: Options
) -> dict[str, np.ndarray]:
    """int (episodes, blocks) by name. The constant QP is chosen on the training pictures."""
    constant = constant_returns(coding, train, tuning, len(train.qps)).sum(0).argmax()
    best = np.asarray(optimal(test, options))
    name = "optimum" if test.budget_range is None else "Lagrangian search"
    return {f"constant QP {test.qps[constant]}": np.full(best.shape, constant), name: best}


@jax.jit
def optimal(params: coding.Params, options: Options) -> jax.Array:
    """int32 (episodes, blocks): `optimal_actions` for each episode."""
    return jax.vmap(lambda episode: coding.optimal_actions(params, **episode))(options)
