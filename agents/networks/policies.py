"""Networks from an observation to one number for each action, chosen by the observation's space."""

from __future__ import annotations

import functools
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from agents.networks.conv import Conv
from agents.networks.dense import Dense
from jaxenv import coding
from jaxenv.core import Discrete, InputError

Architecture = Literal["small", "paper"]
_SMALLEST_IMAGE = 32
_QP_KNOTS = 10


class Network(nn.Module):
    """Maps observations, with any leading axes, to float32 (..., outputs).

    Coding's tiles and other images pass through convolutions; the rest goes straight to the dense
    layers.

    Attributes:
        space: the observation space.
        outputs: how many numbers to give.
        hidden: widths of the dense layers.
        layer_norm: normalize each dense layer and use ReLU, as Q-learning needs; otherwise tanh.
        dueling: add one shared value to mean-free outputs.
        architecture: "paper" is the coding paper's network, which ignores `hidden`.
        dtype: what the convolutions compute in.
        output_scale: the initial size of the last layer's weights.
    """

    space: Any
    outputs: int
    hidden: tuple[int, ...]
    layer_norm: bool = True
    dueling: bool = False
    architecture: Architecture = "small"
    dtype: Any = jnp.float32
    output_scale: float = 0.01

    @nn.compact
    def __call__(self, observation: Any, dropout_key: jax.Array | None = None) -> jax.Array:
        """Dropout, which only the paper's network has, is on where a key is given."""
        first, first_space = jax.tree.leaves(observation)[0], jax.tree.leaves(self.space)[0]
        leading = jnp.shape(first)[: jnp.ndim(first) - len(first_space.shape)]
        batch = jax.tree.map(
            lambda leaf, space: jnp.reshape(leaf, (-1, *space.shape)), observation, self.space
        )
        is_coding = isinstance(self.space, coding.Observation)
        if self.architecture == "paper":
            if not is_coding or batch.pixels is None:
                raise InputError("the paper's network needs the coding task with its pixels")
            hidden = self._paper(batch, dropout_key)
        else:
            hidden = self._dense(self._embed_coding(batch) if is_coding else self._embed(batch))
        head = functools.partial(Dense, kernel_init=_orthogonal(self.output_scale))
        if is_coding and self.architecture == "small" and self.outputs > _QP_KNOTS:
            # Neighboring QPs pay nearly the same, so they share what is learned about them.
            outputs = head(_QP_KNOTS)(hidden) @ _smooth_basis(_QP_KNOTS, self.outputs)
        else:
            outputs = head(self.outputs)(hidden)
        if self.dueling:
            outputs = head(1)(hidden) + outputs - outputs.mean(-1, keepdims=True)
        return outputs.reshape(*leading, self.outputs)

    def _dense(self, hidden: jax.Array) -> jax.Array:
        for width in self.hidden:
            hidden = Dense(width, kernel_init=_orthogonal(2**0.5))(hidden)
            hidden = nn.relu(nn.LayerNorm()(hidden)) if self.layer_norm else nn.tanh(hidden)
        return hidden

    def _embed(self, batch: Any) -> jax.Array:
        parts = []
        for leaf, space in zip(jax.tree.leaves(batch), jax.tree.leaves(self.space), strict=True):
            if isinstance(space, Discrete):
                leaf = jax.nn.one_hot(leaf, space.n, dtype=jnp.float32)
            elif len(space.shape) in (2, 3) and min(space.shape[:2]) >= _SMALLEST_IMAGE:
                scale = float(np.max(space.high)) if leaf.dtype == jnp.uint8 else 1.0
                leaf = leaf.reshape(*leaf.shape[:3], -1).astype(self.dtype) / scale
                for features, size in ((16, 4), (32, 2), (32, 2)):
                    leaf = nn.relu(Conv(features, size, size)(leaf))
            parts.append(leaf.reshape(len(leaf), -1).astype(jnp.float32))
        return jnp.concatenate(parts, axis=-1)

    def _embed_coding(self, batch: coding.Observation) -> jax.Array:
        features = _squashed(batch.features)
        if batch.pixels is None:
            return features
        # A dense layer on 4x4 patches is a stride-4 convolution with a much cheaper gradient.
        patches = batch.pixels.reshape(-1, 16, 4, 16, 8).swapaxes(2, 3).reshape(-1, 16, 16, 32)
        hidden = nn.relu(Dense(16, dtype=self.dtype)(patches.astype(self.dtype) / 64 - 2))
        hidden = nn.relu(Conv(16, 2, 2)(hidden))
        hidden = nn.relu(Conv(16, 2, 2)(hidden))
        # Pooling forgets where things lie, which leaves less to memorize from a few photos.
        return jnp.concatenate([hidden.mean((1, 2), jnp.float32), features], axis=-1)

    def _paper(self, batch: coding.Observation, dropout_key: jax.Array | None) -> jax.Array:
        leaky = functools.partial(nn.leaky_relu, negative_slope=0.25)
        hidden = batch.pixels.astype(self.dtype) / 255
        for features, size in ((32, 5), (64, 3), (128, 3), (128, 3)):
            hidden = leaky(Conv(features, size, 2)(hidden))
        hidden = leaky(Dense(256, dtype=self.dtype)(hidden.reshape(len(hidden), -1)))
        hidden = nn.Dropout(0.5, deterministic=dropout_key is None)(hidden, rng=dropout_key)
        joined = [leaky(Dense(64)(hidden)), leaky(Dense(32)(batch.features))]
        return leaky(Dense(64)(jnp.concatenate(joined, axis=-1)))


def _squashed(features: jax.Array) -> jax.Array:
    """Coding's features at about unit size, with the position as a share of the picture."""
    position, count = features[:, 13:14], features[:, 14:15]
    share = position / jnp.maximum(count, 1)
    return jnp.concatenate([2 * features[:, :13], share, features[:, 15:] / 2], axis=-1)


def _orthogonal(scale: float) -> Any:
    return nn.initializers.orthogonal(scale)


def _smooth_basis(knots: int, outputs: int) -> np.ndarray:
    """float32 (knots, outputs): cubic B-splines, which sum to 1 at every output."""
    distance = np.abs(np.linspace(1, knots - 2, outputs) - np.arange(knots)[:, None])
    splines = np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3
    return (splines / 6).astype(np.float32)
