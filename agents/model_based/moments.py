"""A moment of a game, real or imagined, and the numbers that the networks read of it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.sequences.sprites import Detection

HISTORY = 4
_LONGEST_HIDDEN = 63
_NEAR = 28  # pixels
_PERIODS = np.array([128, 32, 8], np.float32)


class Moment(NamedTuple):
    """All that the model knows of a game. The newest comes first.

    Attributes:
        boxes: int16 (4, slots, 4); a sprite that is not shown keeps its last box.
        shown: bool (4, slots).
        hidden: int32 (slots,), the steps since each was shown.
        actions: int32 (3,).
        tally: int32 (2 + slots,): the game's negative and positive rewards, and how often each
            sprite has vanished. They tell when it ends.
        standing: as in `Detection`.
    """

    boxes: jax.Array
    shown: jax.Array
    hidden: jax.Array
    actions: jax.Array
    tally: jax.Array
    standing: jax.Array

    @property
    def detection(self) -> Detection:
        """The newest picture, on the host."""
        return Detection(*map(np.asarray, (self.boxes[0], self.shown[0], self.standing)))


def opening(detection: Detection) -> Moment:
    """A game's first moment."""
    boxes, shown = (jnp.stack([part] * HISTORY) for part in detection[:2])
    counts = (
        jnp.zeros(n, jnp.int32)
        for n in (len(detection.shown), HISTORY - 1, len(detection.shown) + 2)
    )
    hidden, actions, tally = counts
    return Moment(boxes, shown, hidden, actions, tally, jnp.asarray(detection.standing))


def after(moment: Moment, action: jax.Array, reward: jax.Array, detection: Detection) -> Moment:
    """The next moment."""

    def pushed(older: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.asarray(new, older.dtype)[None], older[:-1]])

    hidden = jnp.where(detection.shown, 0, jnp.minimum(moment.hidden + 1, _LONGEST_HIDDEN))
    # A sprite that is covered for a step or two has not vanished.
    events = jnp.concatenate([jnp.stack([reward < 0, reward > 0]), hidden == 3])
    return Moment(
        pushed(moment.boxes, jnp.where(detection.shown[:, None], detection.boxes, moment.boxes[0])),
        pushed(moment.shown, jnp.asarray(detection.shown)),
        hidden,
        pushed(moment.actions, action),
        moment.tally + events,
        jnp.asarray(detection.standing),
    )


def velocities(moment: Moment) -> jax.Array:
    """float32 (3, slots, 4): how each box changed in each step; 0 where either end is not shown."""
    boxes = moment.boxes.astype(jnp.float32)
    return jnp.where((moment.shown[:-1] & moment.shown[1:])[..., None], boxes[:-1] - boxes[1:], 0)


def features(moment: Moment, size: tuple[int, int], actions: int) -> jax.Array:
    """float32 (features,): places, speeds and distances, as the agent reads them."""
    shown, centers = moment.shown[0][:, None], _centers(moment)
    one, other = np.triu_indices(len(centers), 1)
    apart = jnp.where(shown[one] & shown[other], centers[one] - centers[other], 0)
    parts = [
        centers * (4 / np.array(size, np.float32)) - 2,
        _moves(moment)[:2, :, :2] / 2,
        shown,
        apart / 40,
        jnp.tanh(apart / 12),
        jax.nn.one_hot(moment.actions[:2], actions, dtype=jnp.float32),
    ]
    return jnp.concatenate([part.astype(jnp.float32).ravel() for part in parts])


def views(moment: Moment, size: tuple[int, int]) -> tuple[jax.Array, jax.Array]:
    """Two of float32 (slots, features): each sprite with what is near it, and all the others."""
    boxes, centers, moves = moment.boxes[0].astype(jnp.float32), _centers(moment), _moves(moment)
    slots, shown = len(boxes), moment.shown[0]
    others = np.nonzero(~np.eye(slots, dtype=bool))[1].reshape(slots, slots - 1)
    moves = jnp.moveaxis(moves, 0, 1)
    apart = centers[others] - centers[:, None]
    speeds = moves[:, :2, :2].reshape(slots, 4)[others] / 2
    pairs = [jnp.tanh(apart / 4), jnp.tanh(apart / 12), apart / 24, speeds]
    pairs += [boxes[others, 2:] / 8, jnp.ones_like(apart[..., :1])]
    far = jnp.concatenate(pairs, -1) * shown[others, None]
    closeness = 2 * jnp.exp(-((apart / _NEAR) ** 2).sum(-1)) * shown[:, None]
    angles = boxes[:, :2, None] * (2 * np.pi / _PERIODS)
    own = [centers * (4 / np.array(size, np.float32)) - 2, jnp.sin(angles), jnp.cos(angles)]
    own += [boxes[:, 2:] / 8, moves / 2, jnp.tanh(2 * jnp.diff(moves, axis=1)), moment.shown.T]
    own += [jnp.minimum(moment.hidden / 4, 6), moment.hidden % 2, far * closeness[..., None]]
    parts = [part.astype(jnp.float32).reshape(slots, -1) for part in own]
    return jnp.concatenate(parts, 1), far.reshape(slots, -1) / 2


def _centers(moment: Moment) -> jax.Array:
    boxes = moment.boxes[0].astype(jnp.float32)
    return boxes[:, :2] + boxes[:, 2:] / 2


def _moves(moment: Moment) -> jax.Array:
    return jnp.clip(velocities(moment) / 4, -6, 6)
