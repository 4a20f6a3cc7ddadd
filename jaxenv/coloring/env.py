"""The rules of instance coloring, as traced functions."""

from __future__ import annotations

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.coloring import augment, geometry
from jaxenv.coloring.counting import histogram, lookup
from jaxenv.coloring.params import Params
from jaxenv.coloring.rewards import Tally, either_bit, next_tally, rewards, start_tally
from jaxenv.coloring.settings import Settings
from jaxenv.core import threefry
from jaxenv.core.checks import Numbers, checked_integers, is_traced
from jaxenv.core.errors import InputError
from jaxenv.core.platform import computed_once
from jaxenv.core.spaces import Box, MultiBinary
from jaxenv.core.tracks import note_privileged
from jaxenv.core.types import TimeStep, Traits, select

_CANDIDATES = 64


class State(NamedTuple):
    """An episode in progress.

    Attributes:
        key: what is left of the key given to `reset`.
        image: uint8 (*size, channels), the crop.
        colors: uint8 (*size), or uint16 beyond 8 steps; bit `t` is the action of step `t`.
        played: int32 (), steps so far, warm start included.
        loss_mask: bool, shaped like an action; where an agent's loss should count.
        valid: bool (); false after a bad traced index or id, or with too many instances.
        geometry: internal; None without labels.
        tally: internal.
    """

    key: jax.Array
    image: jax.Array
    colors: jax.Array
    played: jax.Array
    loss_mask: jax.Array
    valid: jax.Array
    geometry: geometry.Geometry | None
    tally: Tally | None


def reset(
    key: jax.Array, params: Params, index: ArrayLike | None = None, scored: Numbers | None = None
) -> tuple[State, TimeStep[jax.Array]]:
    """Start on a crop.

    Args:
        key: draws the image, the crop, the scored instances and the loss mask.
        params: the dataset and settings.
        index: int (); take this image as it is, cropped at its center or resized.
        scored: int (any length,); the ids, as in your labels, of the instances to score. 0 pads.

    A bad index or id, or a crop with more than `max_instances` instances, raises `ValueError`.
    Under `jit` it gives NaN rewards instead.
    """
    if index is not None:
        index = checked_integers("index", index, len(params))
    if scored is not None:
        scored = _checked_ids(scored, index, params)
    state, timestep = _reset(key, params, index, scored)
    if not is_traced(state.valid) and not state.valid:
        raise InputError(
            f"this crop has more than max_instances={params.settings.max_instances} instances; "
            "raise that setting"
        )
    return state, timestep


def step(state: State, action: ArrayLike, params: Params) -> tuple[State, TimeStep[jax.Array]]:
    """Write one bit of every pixel's color.

    The action is a map of 0 and 1, and the reward a float32 map of the same shape: the crop's, or
    half of it with `half_resolution`. Other values raise `ValueError`, or give a NaN reward if
    they are traced. After the last step, a step changes nothing and pays 0.
    """
    action = checked_integers("action", action, 2, params.settings.action_shape)
    return _step(state, action, params)


def action_rewards(state: State, action: ArrayLike, params: Params) -> jax.Array:
    """float32 (*size, 2): what `step` would pay each pixel for a 0 and for a 1.

    A reward depends on the other pixels' bits too, so those are taken from `action`. It needs
    labels, and full resolution.
    """
    note_privileged("action_rewards")
    if params.settings.half_resolution or state.geometry is None:
        raise InputError("action_rewards needs a dataset with labels, and no half_resolution")
    action = checked_integers("action", action, 2, params.settings.action_shape)
    return _action_rewards(state, action, params)


def observation_space(params: Params) -> Box:
    """float32 (*size, channels): the image, the end plane, then colors and actions if observed."""
    s = params.settings
    channels = params.row.images.shape[-1] + 1 + s.observe_colors + s.steps * s.observe_actions
    return Box(-1.0, 1.0, (*s.size, channels))


def action_space(params: Params) -> MultiBinary:
    """A bit for each pixel, or for each 2x2 block with `half_resolution`."""
    return MultiBinary(params.settings.action_shape)


def max_steps(params: Params) -> int:
    """The length of every episode, after any warm start."""
    return params.settings.last_step - params.settings.warm_start_steps


def traits(params: Params) -> Traits:
    """What agents choose their defaults from."""
    return Traits(linked=True, pixels=True, truncates=False)


def _checked_ids(
    scored: Numbers, index: jax.Array | None, params: Params
) -> jax.Array | np.ndarray:
    if index is None or params.data.ids is None:
        raise InputError("scored needs an index, and a dataset with labels")
    ids = jnp.asarray(scored) if is_traced(scored) else np.asarray(scored)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(f"scored must be a list of ids, not {ids.dtype} {ids.shape}")
    if not is_traced((ids, index, params.data.ids)):
        known = np.isin(ids.astype(np.uint32), np.asarray(params.data.ids)[int(index)])
        if not known.all():
            raise InputError(f"scored names id {ids[~known][0]}, which image {index} does not have")
    return ids.astype(np.uint32)


@jax.jit
def _reset(
    key: jax.Array, params: Params, index: jax.Array | None, ids: jax.Array | None
) -> tuple[State, TimeStep[jax.Array]]:
    s = params.settings
    key, *others = threefry.split(key, 4)
    pick_key, crop_key, label_key = map(threefry.unrolled, others)
    if index is None:
        index = _drawn(pick_key, params)
        image, labels = augment.random_crop(crop_key, params.data, index, s)
    else:
        image, labels = augment.fitted(params.data, jnp.maximum(index, 0), s)
    colors = jnp.zeros(s.size, jnp.uint8 if s.steps <= 8 else jnp.uint16)
    played = jnp.int32(s.warm_start_steps)
    state = State(
        key, image, colors, played, jnp.zeros(s.action_shape, bool), index >= 0, *[None] * 2
    )
    if labels is not None:
        state = _with_labels(label_key, state, labels, index, ids, params)
    zeros = jnp.zeros(s.action_shape, jnp.float32)
    maps = dict.fromkeys(_reward_names(s), zeros) | {
        "reward": jnp.where(state.valid, zeros, jnp.nan)
    }
    return state, _timestep(state, maps, s)


def _drawn(key: jax.Array, params: Params) -> jax.Array:
    """int32 (): an image. Scores count objects, so aimed crops favor the images that hold more."""
    share, ids = params.settings.object_share, params.data.ids
    if not share or ids is None:
        return params.draw(key)
    rows = params.draw(key, (_CANDIDATES,))  # not all rows, or a reset would grow with the dataset
    counts = jnp.count_nonzero(ids[rows], axis=1).astype(jnp.float32)
    weights = share * counts + (1 - share) * counts.mean()
    return rows[jax.random.categorical(jax.random.fold_in(key, 1), jnp.log(weights))]


def _with_labels(
    key: jax.Array,
    state: State,
    labels: jax.Array,
    index: jax.Array,
    ids: jax.Array | None,
    params: Params,
) -> State:
    s = params.settings
    draw_key, mask_key, warm_key = jax.random.split(key, 3)
    assert params.data.ids is not None
    known, valid = jnp.tile(params.data.ids[index], s.layers), state.valid
    labels = computed_once(labels)
    areas = histogram(labels, len(known), s.products)
    scored, slots = None, s.scored_seeds * (1 + s.scored_neighbors)
    if ids is not None:
        named = known[:, None] == ids
        scored, slots = named.any(1), max(slots, len(ids))
        valid &= named.any(0).all()
    if len(known) > s.max_instances + 1:  # number the crop's own instances, to keep tables small
        present = (areas > 0).at[0].set(True)
        valid &= present.sum() <= s.max_instances + 1
        numbers = jnp.minimum(jnp.cumsum(present, dtype=jnp.int32) - 1, s.max_instances)
        labels = lookup(numbers, labels, s.products)
        kept = jnp.nonzero(present, size=s.max_instances + 1, fill_value=len(known))[0]
        areas, scored = jax.tree.map(
            lambda values: values.at[kept].get(mode="fill", fill_value=0), (areas, scored)
        )
    slots = s.max_instances if s.score_all else min(slots, s.max_instances)
    built = geometry.build(draw_key, labels, areas, scored, slots, s)

    share = jnp.where(built.scored, areas, 0).sum() / math.prod(s.size)
    sampled_background = jax.random.uniform(mask_key, s.size, jnp.float32) < share
    mask = jnp.where(labels > 0, lookup(built.scored, labels, s.products), sampled_background)
    colors = state.colors
    if s.warm_start_steps:
        drawn = jax.random.randint(warm_key, areas.shape, 0, 2**s.warm_start_steps, jnp.int32)
        colors = lookup((drawn | 1).at[0].set(0), labels, s.products).astype(colors.dtype)
    return state._replace(
        colors=colors,
        loss_mask=_blocks(mask).any((1, 3)) if s.half_resolution else mask,
        valid=valid,
        geometry=built,
        tally=start_tally(built, colors, s),
    )


def _advanced(state: State, action: jax.Array, s: Settings) -> tuple[State, jax.Array, jax.Array]:
    """The next state, the step's number, and whether the episode was still going."""
    playing = state.played < s.last_step
    t = jnp.minimum(state.played, s.last_step - 1)
    bits = (action > 0) & playing
    if s.half_resolution:
        bits = bits.repeat(2, 0).repeat(2, 1)
    colors = state.colors | (bits.astype(jnp.int32) << t).astype(state.colors.dtype)
    state = state._replace(colors=colors, played=state.played + playing)
    if state.tally is not None and state.geometry is not None:
        tally = next_tally(state.tally, state.geometry, bits, t, s)
        state = state._replace(tally=select(playing, tally, state.tally))
    return state, t, playing


@jax.jit
def _action_rewards(state: State, action: jax.Array, params: Params) -> jax.Array:
    state, t, playing = _advanced(state, action, params.settings)
    assert state.geometry is not None
    paid = either_bit(state.geometry, state.colors, state.tally, t, params)
    return jnp.where(playing, jnp.where((state.valid & (action >= 0))[..., None], paid, jnp.nan), 0)


@jax.jit
def _step(state: State, action: jax.Array, params: Params) -> tuple[State, TimeStep[jax.Array]]:
    s = params.settings
    state, t, playing = _advanced(state, action, s)
    maps = dict.fromkeys(_reward_names(s), jnp.zeros(s.size, jnp.float32))
    if state.geometry is not None:
        maps = rewards(state.geometry, state.colors, state.tally, t, params)
    if s.half_resolution:
        maps = {name: _blocks(values).mean((1, 3)) for name, values in maps.items()}
    maps["reward"] = jnp.where(state.valid & (action >= 0), maps["reward"], jnp.nan)
    return state, _timestep(state, {k: jnp.where(playing, v, 0) for k, v in maps.items()}, s)


def _reward_names(s: Settings) -> tuple[str, ...]:
    return ("reward", "split", "merge") if s.reward_parts else ("reward",)


def _blocks(values: jax.Array) -> jax.Array:
    return values.reshape(values.shape[0] // 2, 2, values.shape[1] // 2, 2)


def _timestep(state: State, maps: dict[str, jax.Array], s: Settings) -> TimeStep[jax.Array]:
    info = maps | {"loss_mask": state.loss_mask}
    reward, terminated = info.pop("reward"), state.played >= s.last_step
    return TimeStep(_observe(state, s), reward, terminated, jnp.zeros((), bool), info)


def _observe(state: State, s: Settings) -> jax.Array:
    """Each channel is chosen by its number, which is much faster than joining along a last axis."""
    shades, colors = state.image.shape[-1], state.colors.astype(jnp.int32)[..., None]
    first_action = shades + 1 + s.observe_colors
    channel = np.arange(first_action + s.steps * s.observe_actions, dtype=np.int32)
    t = np.maximum(channel - first_action, 0)
    planes = jnp.where(t < state.played, 2 * (colors >> t & 1) - 1, 0).astype(jnp.float32)
    planes = jnp.where(channel == shades, state.played >= s.steps, planes)
    if s.observe_colors:
        share = colors.astype(jnp.float32) / (2**s.steps - 1)
        planes = jnp.where(channel == shades + 1, share, planes)
    for k in range(shades):
        planes = jnp.where(
            channel == k, state.image[..., k, None].astype(jnp.float32) / 255, planes
        )
    return planes
