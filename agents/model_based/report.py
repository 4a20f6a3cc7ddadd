"""The report of a model-based run: real games first, and the model's own beside them."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import jax
import numpy as np

from agents.model_based import scores
from agents.model_based.imagination import Imagination, ImaginationSettings
from agents.model_based.real import RealGame
from agents.world_model.scores import by_horizon, draw_curves
from jaxenv.core.types import Weights
from jaxenv.io import animation
from jaxenv.suite import Evaluation
from jaxenv.suite.scoring import EVALUATION_SEED


def report(
    settings: ImaginationSettings, game: RealGame, policy: Weights, count: int, folder: Path | None
) -> Evaluation:
    """From `count` new games, and as many of random play."""
    programs, key = Imagination.of(settings, policy), jax.random.key(EVALUATION_SEED)
    games, random = scores.play(programs, policy, game, count), _at_random(game, count)
    real = scores.totals(games.steps.reward, games.steps.last)
    found = Evaluation.of_episodes(np.stack([random, real], 1), kind="real games")
    imagined = scores.imagined_returns(programs, policy, games, key)
    for row in (*found.each, found.table["agent"]):
        row["return inside the model"] = float(imagined.mean())
    seen = scores.prediction_scores(programs.model, policy, games)
    curves = {name: seen[name] for name in ("model", "last frame")}
    if folder:
        draw_curves(curves, folder / "f1.png")
        animation.save_gif(
            scores.side_by_side(programs.model, policy, games), folder / "episode.gif"
        )
    frames = (
        f"{name}: {', '.join(f'{k} {v:.2f}' for k, v in by_horizon(curve).items())}"
        for name, curve in curves.items()
    )
    events = (f"{k} {'none' if seen[k] is None else f'{seen[k]:.2f}'}" for k in ("rewards", "ends"))
    notes = (
        "In these games, which the model has not seen, the moving pixels by steps ahead:",
        *(f"  {line}" for line in frames),
        f"F1 one step ahead: {', '.join(events)}. Inside the model a reward counts as its sign.",
    )
    figures = {"episodes": count, "returns": real[:, 0].tolist()}
    figures["f1"] = seen | {name: curve.tolist() for name, curve in curves.items()}
    return dataclasses.replace(found, figures=figures, notes=notes)


def _at_random(game: RealGame, count: int) -> np.ndarray:
    rewards, last, ended = [], [], 0
    while ended < count:
        played = game.step(None)
        rewards.append(played.reward)
        last.append(played.last)
        ended += played.last
    return scores.totals(np.array(rewards), np.array(last))
