"""An actor's latest steps, as codes in a ring, and the returns that followed them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from agents.hierarchy.fields import take
from jaxenv.core.platform import computed_once

# Multiples of this pair spread evenly over a square of 32 bits, so drawing needs no key.
_SPREAD = np.array([[3242174889], [2447445414]], np.uint32)
_MOST_AHEAD = 48
_RECENT, _LARGEST = 4096, 5.0  # the steps that set a return's unit; the most units that count


class Step(NamedTuple):
    """Int codes (columns,) of what is `seen` now, and of the `action` that led to it; and scalars.

    After an episode's last action, `seen` already belongs to the next episode.
    """

    seen: jax.Array
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


class History(NamedTuple):
    """A row for each `Step` that was learned from.

    Attributes:
        seen: unsigned (rows, columns).
        action: the same.
        reward: float32 (rows,).
        ends: bool (rows, 2): whether the row says what the last one's action led to, and whether
            that ended the episode.
        steps: int32 (), how many were ever noted.
        is_unbroken: bool (); the step before this one was noted.
        running: float32 (), the episode's rewards so far, discounted back from now.
        power: float32 (), the recent mean square of that.
    """

    seen: jax.Array
    action: jax.Array
    reward: jax.Array
    ends: jax.Array
    steps: jax.Array
    is_unbroken: jax.Array
    running: jax.Array
    power: jax.Array


class Drawn(NamedTuple):
    """A batch of steps, each with the discounted rewards until `later`, in units of `power`."""

    seen: jax.Array
    action: jax.Array
    reward: jax.Array
    discount: jax.Array
    later: jax.Array
    is_known: jax.Array


def empty(rows: int, seen: int, actions: int, cells: int) -> History:
    """For codes of so many columns, with at most so many cells."""
    shapes = (rows, seen), (rows, actions), (rows,), (rows, 2), (), (), (), ()
    code = np.min_scalar_type(cells - 1)
    dtypes: tuple[DTypeLike, ...] = (
        code,
        code,
        np.float32,
        bool,
        np.int32,
        bool,
        np.float32,
        np.float32,
    )
    return History(*(jnp.zeros(*each) for each in zip(shapes, dtypes, strict=True)))


def noted(past: History, step: Step, discount: float, learn: jax.Array) -> History:
    """With one more row, if it is to `learn`. A time limit says nothing about an action."""
    rows, is_known = len(past.reward), past.is_unbroken & (step.terminated | ~step.truncated)
    row = jnp.where(learn, past.steps % rows, rows)
    new = *step[:3], jnp.stack([is_known, step.terminated])
    seen, action, reward, ends = (
        old.at[row].set(value.astype(old.dtype), mode="drop")
        for old, value in zip(past, new, strict=False)
    )
    running = learn * (discount * past.running + step.reward)
    # Rare disasters must not set the unit, or all else would drown.
    most = jnp.where(past.power > 0, _LARGEST**2 * past.power, np.inf)
    share = learn / jnp.minimum(past.steps + 1, _RECENT).astype(jnp.float32)
    power = past.power + share * (jnp.minimum(running**2, most) - past.power)
    running *= ~(step.terminated | step.truncated)
    return History(seen, action, reward, ends, past.steps + learn, learn, running, power)


def drawn(past: History, count: int, discount: float, trace_decay: float) -> Drawn:
    """So many of its steps, and more of the recent ones.

    Each looks one step further with a chance of `trace_decay`, which gives the lambda-return on
    average. None looks past an episode's end or a gap.
    """
    rows, ahead = len(past.reward), np.arange(_MOST_AHEAD, dtype=np.int32)
    held = jnp.clip(past.steps, 1, rows)
    numbers = past.steps.astype(jnp.uint32) * count + np.arange(count, dtype=np.uint32)
    age, luck = (_SPREAD * numbers).astype(jnp.float32) / 2.0**32
    first = computed_once(past.steps - 1 - (age**2 * held).astype(jnp.int32) % held)
    following = first[:, None] + 1 + ahead
    is_known, ended = jnp.unstack(take(past.ends, following % rows), axis=-1)
    stops = ~is_known | (following >= past.steps) | jnp.pad(ended[:, :-1], ((0, 0), (1, 0)))
    stops |= luck[:, None] > jnp.float32(trace_decay) ** ahead.astype(np.float32)
    length = jnp.where(stops, ahead, _MOST_AHEAD).min(1)
    later = computed_once((first + length) % rows)
    counts, worth = ahead < length[:, None], jnp.float32(discount) ** ahead.astype(np.float32)
    reward = (counts * worth * take(past.reward, following % rows)).sum(1)
    return Drawn(
        take(past.seen, first % rows),
        take(past.action, (first + 1) % rows),
        (reward * jax.lax.rsqrt(past.power + 1e-20)).clip(-_LARGEST, _LARGEST),
        jnp.float32(discount) ** length.astype(jnp.float32) * ~(counts & ended).any(1),
        take(past.seen, later),
        length > 0,
    )
