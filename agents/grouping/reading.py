"""From an image to logits, and from those to objects.

These programs take no agent, so that training, scoring and `segment` compile each only once.
"""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agents.grouping import superpixels
from agents.grouping.superpixels import Pairs
from agents.networks.own import OwnNetwork
from jaxenv.core.types import Weights

Offsets = tuple[superpixels.Offset, ...]
_SMALLEST_SIDE = 256


@jax.jit(static_argnums=0)
def outputs(
    network: nn.Module | OwnNetwork,
    policy: Weights,
    images: jax.Array,
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """float32 (batch, *space, outputs), from float32 (batch, *space, channels) in 0..1."""
    if isinstance(network, OwnNetwork):
        return network.expecting((*images.shape[:-1], network.outputs), policy, images, dropout_key)
    return jnp.asarray(network.apply(policy, images))


@jax.jit(static_argnums=(0, 1))
def both_ways(
    network: nn.Module | OwnNetwork, offsets: Offsets, policy: Weights, images: jax.Array
) -> jax.Array:
    """The mean of the `outputs` for the images and for their half turns."""
    axes = range(1, images.ndim - 1)
    turned = jnp.flip(outputs(network, policy, jnp.flip(images, axes)), axes)
    first, *pairs = jnp.unstack(turned, axis=-1)
    # Turned around, a pair is seen from its other pixel.
    turned = jnp.stack([first, *map(superpixels.partners, pairs, offsets)], -1)
    return (outputs(network, policy, images) + turned) / 2


def objects(
    logits: np.ndarray, pairs: Pairs, join: float, sure: float, certain: float
) -> np.ndarray:
    """int32 (*space): `superpixels.objects`. A 2D image is padded to one of a few squares."""
    sides = space = logits.shape[:-1]
    if len(space) == 2:
        sides = (max(2 ** (max(space) - 1).bit_length(), _SMALLEST_SIDE),) * 2
    edges = [(0, more) for more in np.subtract((*sides, logits.shape[-1]), logits.shape)]
    found = _objects(np.pad(logits, edges, constant_values=np.nan), pairs, join, sure, certain)
    return np.asarray(found)[tuple(map(slice, space))]


@jax.jit(static_argnums=1)
def _objects(
    logits: jax.Array, pairs: Pairs, join: float, sure: float, certain: float
) -> jax.Array:
    return superpixels.objects(logits, pairs, join, sure, certain)[0]
