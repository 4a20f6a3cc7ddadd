"""How far ahead a world model sees, beside repeating the last frame."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from agents.world_model.learner import Belief, WorldModel
from jaxenv.core import InputError
from jaxenv.core.types import PyTree
from jaxenv.sequences import Episodes
from jaxenv.sequences.windows import window_of

CONTEXT = 8
_STILL_SHARE = 0.9
MOST_EPISODES = 32
_MOST_STARTS = 16


def f1_by_horizon(
    model: WorldModel, policy: PyTree, episodes: Episodes, horizon: int = 20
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
    truth, predicted, last, real = (np.concatenate(part) > 0 for part in zip(*runs, strict=True))
    counted = real[..., None, None] & (truth[real].mean(0) <= _STILL_SHARE)

    def f1(guess: np.ndarray) -> np.ndarray:
        both, lit, guessed = ((counted & a).sum((0, 2, 3)) for a in (guess & truth, truth, guess))
        return 2 * both / np.maximum(lit + guessed, 1)

    return {"model": f1(predicted), "last frame": f1(last[:, None])}


@functools.partial(jax.jit, static_argnums=(0, 5, 6))
def imagine(
    model: WorldModel,
    policy: PyTree,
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
