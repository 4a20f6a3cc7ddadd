"""The layers that read coding's blocks, and that know that neighboring QPs pay nearly the same."""

from __future__ import annotations

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agents.networks.conv import Conv
from agents.networks.dense import Dense, product
from agents.networks.policies import Layers
from agents.networks.textures import Memo, pooled_textures
from jaxenv import coding
from jaxenv.core.types import PyTree, Spaces

_QP_KNOTS = 10
_LEAST_SHARPNESS = 0.2


def layers_for(space: Spaces) -> type[Layers]:
    """Those that suit an observation space."""
    return CodingLayers if isinstance(space, coding.Observation) else Layers


class CodingLayers(Layers):
    """Pooled convolutions over a block's pixels, beside its features."""

    def trunk(
        self, batch: PyTree, dropout_key: jax.Array | None, bands: int, memo: Memo | None
    ) -> tuple[jax.Array, Memo | None]:
        """float32 (batch, width), and what a gradient step needs to convolve only one band."""
        if self.net.architecture == "paper":
            if batch.pixels is None:
                return super().trunk(batch, dropout_key, bands, memo)  # which refuses it
            return self._paper(batch, dropout_key), None
        hidden = batch.features if isinstance(batch, coding.Cues) else _squashed(batch.features)
        if batch.pixels is not None:
            textures, memo = pooled_textures(batch.pixels, self.net.dtype, bands, memo)
            hidden = jnp.concatenate([textures, hidden], axis=-1)
        return self.dense(hidden), memo

    def head(self, batch: PyTree, hidden: jax.Array) -> jax.Array:
        """A parabola over the QPs or else splines, so that they share what is learned."""
        kind, outputs, last = self.net.architecture, self.net.outputs, self.last
        places = jnp.linspace(-2, 2, outputs, dtype=jnp.float32)
        if kind == "linear" and outputs > 1:
            sharpness = nn.softplus(last(1)(jnp.ones_like(hidden[:, :1])))
            return -sharpness * (places - last(1)(hidden)) ** 2
        if kind == "small" and isinstance(batch, coding.Cues) and outputs > 1:
            # Cues are logs, so the linear part of its peak holds far from the data.
            # Exploring only near it, Q-learning cannot come back from a start that overspends.
            start = nn.initializers.constant(self.net.at_best)
            peak = last(1, bias_init=start)(batch.features) + nn.tanh(last(1)(hidden))
            # Values that only nearby actions teach could flatten it, and its peak would then stick.
            sharpness = nn.softplus(last(1)(hidden)) + _LEAST_SHARPNESS * self.net.at_best
            return -sharpness * (places - peak) ** 2
        if kind == "small" and outputs > _QP_KNOTS:
            return product(last(_QP_KNOTS)(hidden), _smooth_basis(_QP_KNOTS, outputs))
        return super().head(batch, hidden)

    def _paper(self, batch: coding.Observation, dropout_key: jax.Array | None) -> jax.Array:
        leaky = functools.partial(nn.leaky_relu, negative_slope=0.25)
        hidden = batch.pixels.astype(self.net.dtype) / 255
        for features, size in ((32, 5), (64, 3), (128, 3), (128, 3)):
            hidden = leaky(Conv(features, size, 2)(hidden))
        hidden = leaky(Dense(256, dtype=self.net.dtype)(hidden.reshape(len(hidden), -1)))
        hidden = nn.Dropout(0.5, deterministic=dropout_key is None)(hidden, rng=dropout_key)
        joined = [leaky(Dense(64)(hidden)), leaky(Dense(32)(batch.features))]
        return leaky(Dense(64)(jnp.concatenate(joined, axis=-1)))


def _squashed(features: jax.Array) -> jax.Array:
    """Coding's features at about unit size, with the position as a share of the picture."""
    position, count = features[:, 13:14], features[:, 14:15]
    share = position / jnp.maximum(count, 1)
    return jnp.concatenate([2 * features[:, :13], share, features[:, 15:] / 2], axis=-1)


def _smooth_basis(knots: int, outputs: int) -> jax.Array:
    """float32 (knots, outputs): cubic B-splines, which sum to 1 at every output."""
    distance = np.abs(np.linspace(1, knots - 2, outputs) - np.arange(knots)[:, None])
    splines = np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3
    return jnp.asarray(splines / 6, jnp.float32)
