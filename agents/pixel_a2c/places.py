"""A policy in which each pixel points at a place, and takes the bit of a random wave there.

An object's bit is arbitrary, so a network that looks the same everywhere cannot learn it. The wave
makes that choice. The merge reward then pulls an object's places together, and the split reward
pushes its neighbors' away. One place cannot stand for a long or crossed object, so the network also
learns which pixels the same bits paid better, and objects are made from those affinities.
"""

from __future__ import annotations

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agents.grouping.losses import cross_entropy
from agents.grouping.reading import Offsets
from agents.grouping.superpixels import partners
from agents.networks.unet import ImageNetwork
from jaxenv.core import threefry
from jaxenv.core.platform import computed_once
from jaxenv.core.types import AnyEnv, PyTree

_GAIN = 0.5  # of the network's offsets, in the units of `scale`
_SHARPNESS = 1.5  # the logit on a wave's crest; a low one keeps every pixel exploring
_LATER_WEIGHT, _PAIR_WEIGHT = 4.0, 2.0  # against the first step's loss
_APART = 6  # the weight of disagreeing; two objects' pixels agree by chance half of the time


class PlacesNetwork(nn.Module):
    """A U-Net's foreground logit, affinities and place for each pixel.

    Attributes:
        unet: gives a logit, one for each partner, and a number for each axis.
        scale: a pixel's side along each axis, in units of the waves' length.
    """

    unet: ImageNetwork
    scale: tuple[float, ...]

    def __call__(self, image: jax.Array) -> jax.Array:
        """float32 (batch, *space, 1 + offsets): logits for the foreground and the affinities."""
        return self.with_places(image)[0]

    def with_places(self, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Those logits, and places (batch, *space, axes) that start at the pixels."""
        logits, moves = jnp.split(self.unet(image), [self.unet.outputs - len(self.scale)], -1)
        own = jnp.stack(jnp.indices(image.shape[1:-1], jnp.float32), -1)
        return logits, own * np.array(self.scale, np.float32) + _GAIN * moves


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
        kept = wave, phase, *computed_once((bits, jnp.where(t == 0, timestep.reward, later)))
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
    opening = 2 * jnp.abs(advantages[0]) * cross_entropy(first, wanted)
    logits = jax.vmap(_logits, (None, 0, 0))(places, waves[1:], phases[1:])
    later = advantages[1:] * cross_entropy(logits, bits[1:])
    return (opening + _LATER_WEIGHT * later.sum(0)).mean()


def pair_loss(logits: jax.Array, episode: tuple[jax.Array, ...], offsets: Offsets) -> jax.Array:
    """Cross entropy of the affinities (*space, offsets), for one episode.

    A pixel's advantage says which bit paid it better. Two pixels belong together if that is the
    same bit, and a step counts by the product of their advantages.
    """
    bits, advantages = episode[2:]
    gains = jnp.where(bits, advantages, -advantages)
    gains = computed_once(gains[1:] * (gains[0] > 0))
    gains /= jnp.sqrt(jnp.square(gains).mean()) + 1e-8
    products = [gains * partners(gains, each) for each in offsets]
    agreed, opposed = (
        computed_once(jnp.stack([nn.relu(sign * each).mean(0) for each in products], -1))
        for sign in (1, -1)
    )
    losses = (agreed + _APART * opposed) * cross_entropy(logits, 0) - agreed * logits
    return _PAIR_WEIGHT * losses.mean()


def _logits(places: jax.Array, wave: jax.Array, phase: jax.Array) -> jax.Array:
    return _SHARPNESS * jnp.sin(places @ wave + phase)


def _of_neighbors(reward: jax.Array, colors: jax.Array) -> jax.Array:
    """The baseline: the mean reward of the adjacent pixels that had the same color."""
    around = itertools.product((-1, 0, 1), repeat=colors.ndim)
    near = [each for each in around if 0 < np.abs(each).sum() <= 4 - colors.ndim]  # 8 or 6
    others = computed_once([(partners(colors, o, -1) == colors, partners(reward, o)) for o in near])
    alike = [same.astype(jnp.float32) for same, _ in others]
    total = sum(same * paid for same, paid in others)
    return total / jnp.maximum(sum(alike), 1)
