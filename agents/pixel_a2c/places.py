"""A policy in which each pixel points at a place, and takes the bit of a random wave there.

An object's bit is arbitrary, so a network that looks the same everywhere cannot learn it. The wave
makes that choice. The merge reward then pulls an object's places together, and the split reward
pushes its neighbors' away.
"""

from __future__ import annotations

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from agents.grouping.reading import Offsets
from agents.grouping.superpixels import partners
from agents.networks.unet import ImageNetwork
from jaxenv.core import threefry
from jaxenv.core.types import AnyEnv, PyTree

_GAIN = 0.5  # of the network's offsets, in units of the reach
_SHARPNESS = 1.5  # the logit on a wave's crest; a low one keeps every pixel exploring
_APART, _SURE = 0.9, 3.0  # the distance at which two places are as likely apart; the logit at none
_LATER_WEIGHT = 4.0  # against the first step's loss
_BANDWIDTH, _SHIFTS = 0.8, 3


class PlacesNetwork(nn.Module):
    """A U-Net's foreground logit and place for each pixel.

    Attributes:
        widths: of the U-Net.
        attention: use attention gates.
        dtype: what it computes in.
        offsets: each pixel's partners.
        scale: a pixel's side along each axis, in units of the reach.
    """

    widths: tuple[int, ...]
    attention: bool
    dtype: DTypeLike
    offsets: Offsets
    scale: tuple[float, ...]

    def __call__(self, image: jax.Array) -> jax.Array:
        """float32 (batch, *space, 1 + offsets): the foreground, then the places' affinities."""
        first, places = self.places(image)
        places = _settled(jnp.moveaxis(places, -1, 0), first > 0, self.offsets)
        gaps = (jnp.square(places - partners(places, each)).sum(0) for each in self.offsets)
        return jnp.stack([first, *(_SURE * (1 - gap / _APART**2) for gap in gaps)], -1)

    @nn.compact
    def places(self, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Logits (batch, *space), and places (batch, *space, axes) that start at the pixels."""
        axes, space = len(self.scale), image.shape[1:-1]
        outputs = ImageNetwork(self.widths, self.attention, 1 + axes, self.dtype, 0.05)(image)
        own = jnp.stack(jnp.indices(space, jnp.float32), -1) * np.array(self.scale, np.float32)
        return outputs[..., 0], own + _GAIN * outputs[..., 1:]


def played(
    env: AnyEnv, params: object, key: jax.Array, state: PyTree, first: jax.Array, places: jax.Array
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """One episode: each step's wave, bits and advantages, for `places_loss`; and its rewards."""

    def step(carry: PyTree, given: tuple[jax.Array, jax.Array]) -> tuple[PyTree, PyTree]:
        (state, colors), (t, key) = carry, given
        wave_key, phase_key, bits_key = map(threefry.unrolled, threefry.split(key, 3))
        wave = jax.random.normal(wave_key, places.shape[-1:], jnp.float32)
        phase = 2 * np.pi * jax.random.uniform(phase_key, (), jnp.float32)
        chances = jax.nn.sigmoid(jnp.where(t == 0, first, _logits(places, wave, phase)))
        bits = jax.random.uniform(bits_key, first.shape, jnp.float32) < chances
        bits &= (t == 0) | (colors > 0)  # what began as background stays so
        state, timestep = env.step(state, bits, params)
        later = (timestep.reward - _of_neighbors(timestep.reward, colors)) * (colors > 0)
        kept = wave, phase, bits, jnp.where(t == 0, timestep.reward, later)
        return (state, colors | bits.astype(jnp.int32) << t), (kept, timestep.reward)

    steps, start = env.max_steps(params), (state, jnp.zeros(first.shape, jnp.int32))
    given = jnp.arange(steps, dtype=jnp.int32), threefry.split(key, steps)
    return jax.lax.scan(step, start, given)[1]


def places_loss(first: jax.Array, places: jax.Array, episode: tuple[jax.Array, ...]) -> jax.Array:
    """REINFORCE on each step's own reward, -A * log pi(bit), for one episode.

    The first step has two outcomes, so a bit that was punished is a lesson for the other one.
    """
    waves, phases, bits, advantages = episode
    wanted = (advantages[0] > 0) == bits[0]
    opening = 2 * jnp.abs(advantages[0]) * optax.sigmoid_binary_cross_entropy(first, wanted)
    logits = jax.vmap(_logits, (None, 0, 0))(places, waves[1:], phases[1:])
    later = advantages[1:] * optax.sigmoid_binary_cross_entropy(logits, bits[1:])
    return (opening + _LATER_WEIGHT * later.sum(0)).mean()


def _settled(places: jax.Array, inside: jax.Array, offsets: Offsets) -> jax.Array:
    """Mean shift among each pixel's partners, for (axes, batch, *space) places.

    A pixel on a border points between its two objects, and slides to the nearer one.
    """
    both = [*offsets, *(tuple(-n for n in each) for each in offsets)]

    def shift(_: int, places: jax.Array) -> jax.Array:
        total, weights = places / 100, jnp.float32(1 / 100)
        for each in both:
            other = partners(places, each)
            near = jnp.exp(-jnp.square(places - other).sum(0) / _BANDWIDTH**2)
            near *= partners(inside, each)
            total, weights = total + near * other, weights + near
        return total / weights

    return jax.lax.fori_loop(0, _SHIFTS, shift, places)


def _logits(places: jax.Array, wave: jax.Array, phase: jax.Array) -> jax.Array:
    return _SHARPNESS * jnp.sin(places @ wave + phase)


def _of_neighbors(reward: jax.Array, colors: jax.Array) -> jax.Array:
    """The baseline: the mean reward of the adjacent pixels that had the same color."""
    around = itertools.product((-1, 0, 1), repeat=colors.ndim)
    near = [each for each in around if 0 < np.abs(each).sum() <= 4 - colors.ndim]  # 8 or 6
    alike = [(partners(colors, each, -1) == colors).astype(jnp.float32) for each in near]
    total = sum(partners(reward, each) * same for each, same in zip(near, alike, strict=True))
    return total / jnp.maximum(sum(alike), 1)
