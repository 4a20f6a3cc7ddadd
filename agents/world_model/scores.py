"""How far ahead a world model sees, beside repeating the last frame."""

from __future__ import annotations

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from agents.world_model.learner import Belief, WorldModel
from jaxenv.core import InputError
from jaxenv.core.types import Weights
from jaxenv.io import figures
from jaxenv.sequences import Episodes
from jaxenv.sequences.windows import window_of

CONTEXT = 8
_STILL_SHARE = 0.9
MOST_EPISODES = 32
_MOST_STARTS = 16


def f1_by_horizon(
    model: WorldModel, policy: Weights, episodes: Episodes, horizon: int = 20
) -> dict[str, np.ndarray]:
    """F1 of the lit pixels, 1 to `horizon` steps ahead, given the true actions.

    From up to 16 evenly spaced starts in each of up to 32 episodes, the model reads 8 real steps
    and then only its own frames. Pixels that are lit in over 90% of those frames, such as Pong's
    walls, are left out.

    Returns:
        "model" and "last frame", each float (horizon,); shorter if the episodes are.
    """
    context = min(CONTEXT, episodes.steps // 2)
    horizon = min(horizon, episodes.steps - context)
    if horizon < 1:
        raise InputError(f"horizon must be above 0, not {horizon}")
    rows = jnp.arange(min(len(episodes), MOST_EPISODES))
    starts = np.unique(np.linspace(0, episodes.steps - context - horizon, _MOST_STARTS, dtype=int))
    runs = [imagine(model, policy, episodes, rows, start, context, horizon) for start in starts]
    truth, predicted, last, real = (np.concatenate(part) for part in zip(*runs, strict=True))
    guesses = {"model": predicted, "last frame": last[:, None]}
    return {name: moving_f1(guess, truth, real > 0) for name, guess in guesses.items()}


def moving_f1(guess: np.ndarray, truth: np.ndarray, is_real: np.ndarray) -> np.ndarray:
    """float (horizon,), from frames (starts, horizon, height, width) and bool (starts, horizon)."""
    guess, truth = guess > 0, truth > 0
    usual = truth[is_real].sum(0) > _STILL_SHARE * is_real.sum()
    counted = is_real[..., None, None] & ~usual
    both, lit, guessed = ((counted & a).sum((0, 2, 3)) for a in (guess & truth, truth, guess))
    return 2 * both / np.maximum(lit + guessed, 1)


def f1(guess: np.ndarray, truth: np.ndarray) -> float | None:
    """Of the values that are not 0, which must be equal; None if there is none on either side."""
    count = np.count_nonzero(guess) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(truth[guess == truth]) / count) if count else None


def reward_f1(model: WorldModel, policy: Weights, episodes: Episodes) -> float | None:
    """`f1` of the rewards' signs, one step ahead, in up to 32 episodes.

    A prediction counts from half of the smallest real reward.
    """
    guess, truth = jax.device_get(_rewards(model, policy, episodes))
    least = np.abs(truth[truth != 0]).min() if truth.any() else 1
    return f1(np.sign(guess) * (np.abs(guess) > least / 2), np.sign(truth))


def by_horizon(curve: np.ndarray) -> dict[str, float]:
    """A curve at 1, 5, 10 and 20 steps ahead."""
    return {f"F1 at {h}": float(curve[h - 1]) for h in (1, 5, 10, 20) if h <= len(curve)}


def draw_curves(curves: dict[str, np.ndarray], path: Path) -> None:
    """F1 against the steps ahead."""
    figure, ((axis,),) = figures.panels(1, 1, (5, 3.4))
    for name, curve in curves.items():
        axis.plot(np.arange(len(curve)) + 1, curve, marker=".", label=name)
    axis.set(xlabel="steps ahead", ylabel="F1 of the moving pixels", ylim=(0, 1))
    axis.locator_params("x", integer=True)
    axis.legend()
    figures.save(figure, path)


@functools.partial(jax.jit, static_argnums=0)
def _rewards(model: WorldModel, policy: Weights, episodes: Episodes) -> tuple[jax.Array, jax.Array]:
    """Predicted and real, float32 (steps, episodes), with 0 for padding."""
    rows = jnp.arange(min(len(episodes), MOST_EPISODES))

    def read(belief: Belief, time: jax.Array) -> tuple[Belief, tuple[jax.Array, jax.Array]]:
        step = window_of(episodes, rows, time, 1)
        belief, reward = model.predict(
            policy, belief, step.actions[:, 0], step.inputs[:, 0, ..., 1]
        )
        return belief, (reward * step.mask[:, 0], step.rewards[:, 0, 0] * step.mask[:, 0])

    return jax.lax.scan(read, model.blank(episodes, len(rows)), jnp.arange(episodes.steps))[1]


@functools.partial(jax.jit, static_argnums=(0, 5, 6))
def imagine(
    model: WorldModel,
    policy: Weights,
    episodes: Episodes,
    rows: jax.Array,
    start: int | jax.Array,
    context: int,
    horizon: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """Read `context` real steps from `start`, then predict `horizon` from the next real frame.

    Returns:
        True and predicted frames (episodes, horizon, height, width), the last real frame, and a
        mask (episodes, horizon) that is false for padding.
    """
    batch = window_of(episodes, rows, start, context + horizon)
    frames, actions = batch.inputs[..., 1].swapaxes(0, 1), batch.actions.swapaxes(0, 1)

    def advance(belief: Belief, step: tuple[jax.Array, ...]) -> tuple[Belief, jax.Array]:
        belief = model.predict(policy, belief, *step)[0]
        return belief, belief.frame

    known = actions[: context + 1], frames[: context + 1]
    belief, _ = jax.lax.scan(advance, model.blank(episodes, len(rows)), known)
    later = jax.lax.scan(advance, belief, (actions[context + 1 :],))[1]
    predicted = jnp.concatenate([belief.frame[None], later]).swapaxes(0, 1)
    truth = batch.labels[:, context:].astype(jnp.uint8)
    return truth, predicted, frames[context].astype(jnp.uint8), batch.mask[:, context:]
