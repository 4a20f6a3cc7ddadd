"""What a coding block looks like: the mean of small convolutions over its 16x16 patches.

Pooling forgets where things lie, which leaves less to memorize from a few photos. It also lets a
gradient step convolve one band of a block, as a sample of the whole. The other bands count through
their mean from the rollout, so that only the change since then is estimated.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from agents.networks.conv import Conv
from agents.networks.dense import Dense, product
from jaxenv.core import platform

_PATCH = 16
_WIDTH = 16
_WEIGHTS = ("kernel", "bias")


class Memo(NamedTuple):
    """For each block: its band, int32 (), and the block's mean less that band's, float32 (16,)."""

    band: jax.Array
    rest: jax.Array


def pooled_textures(
    pixels: jax.Array, dtype: DTypeLike, bands: int, memo: Memo | None
) -> tuple[jax.Array, Memo | None]:
    """float32 (batch, 16) from uint8 (batch, side, side, 2). Call it inside a compact module.

    With several bands it makes a memo, or if given one, reads only the band that that names.
    """
    batch, side = pixels.shape[:2]
    bands = math.gcd(bands, side // _PATCH)
    if memo is not None:
        banded = pixels.reshape(batch, bands, -1, side, 2)
        pixels = banded.at[jnp.arange(batch), memo.band].get(mode="promise_in_bounds")
        return _textures(pixels, dtype).mean((1, 2), jnp.float32) + memo.rest, None
    textures = _textures(pixels, dtype)
    if bands == 1:
        return textures.mean((1, 2), jnp.float32), None
    means = textures.reshape(batch, bands, -1, _WIDTH).mean(2, jnp.float32)
    band = jnp.arange(batch, dtype=jnp.int32) % bands
    return means.mean(1), Memo(band, means.mean(1) - means[jnp.arange(batch), band])


def _textures(pixels: jax.Array, dtype: DTypeLike) -> jax.Array:
    """(batch, rows, columns, 16), for each patch."""
    batch, rows, columns = len(pixels), *(side // _PATCH for side in pixels.shape[1:3])
    # A dense layer on 4x4 pixels is a stride-4 convolution with a much cheaper gradient.
    layers = Dense(_WIDTH, dtype=dtype), Conv(_WIDTH, 2, 2), Conv(_WIDTH, 2, 2)
    if not platform.tuning().products and layers[0].has_variable("params", "bias"):
        # With the bytes in nested 2x2 order, each layer reads the last one's rows four at a time.
        nested = pixels.reshape(batch * rows, 2, 2, 4, columns, 2, 2, 8)
        hidden = nested.transpose(0, 4, 1, 5, 2, 6, 3, 7).reshape(-1, 32).astype(dtype) / 64 - 2
        for layer, joined in zip(layers, (4, 4, 1), strict=True):
            weights: list[jax.Array] = [layer.get_variable("params", k) for k in _WEIGHTS]
            kernel, bias = (part.astype(dtype) for part in weights)
            bias = platform.computed_once(jnp.tile(bias, joined))  # or adding it is not vectorized
            hidden = product(hidden, kernel.reshape(-1, _WIDTH)).reshape(-1, len(bias))
            hidden = nn.relu(hidden + bias)
        return platform.computed_once(hidden).reshape(batch, rows, columns, _WIDTH)
    patches = pixels.reshape(-1, 4 * rows, 4, 4 * columns, 8).swapaxes(2, 3)
    hidden = patches.reshape(-1, 4 * rows, 4 * columns, 32).astype(dtype) / 64 - 2
    for layer in layers:
        hidden = nn.relu(layer(hidden))
    return hidden
