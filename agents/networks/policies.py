"""Networks from an observation to one number for each action, chosen by the observation's space."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import orthogonal
from jax.typing import DTypeLike

from agents.networks.architectures import Architecture
from agents.networks.conv import Conv
from agents.networks.dense import Dense, product
from agents.networks.own import NetworkFactory, OwnNetwork
from agents.networks.textures import Memo, pooled_textures
from jaxenv import coding
from jaxenv.core import Discrete, InputError, spaces, threefry
from jaxenv.core.types import PyTree, Spaces, Tree, Weights

_SMALLEST_IMAGE = 32
_QP_KNOTS = 10
_MASKED = -1e9  # stands in for minus infinity, which times 0 is NaN


@dataclass(frozen=True)
class Network:
    """Maps observations, with any leading axes, to float32 (..., outputs).

    Attributes:
        space: the observation space.
        outputs: how many numbers to give.
        hidden: widths of the dense layers.
        architecture: "paper" is the coding paper's network, which ignores `hidden`.
        dtype: what the convolutions compute in. The dense layers that follow them stay float32,
            as bfloat16 cannot tell the values of neighboring QPs apart.
        own: a user's network, in place of ours.
        layer_norm: normalize each dense layer and use ReLU, as Q-learning needs; otherwise tanh.
        dueling: add one shared value to mean-free outputs. A user's network gives it first, as
            one more output.
        output_scale: the initial size of the last layer's weights.
    """

    space: Spaces
    outputs: int
    hidden: tuple[int, ...]
    architecture: Architecture
    dtype: DTypeLike
    own: NetworkFactory | None
    layer_norm: bool = True
    dueling: bool = False
    output_scale: float = 0.01

    def init(self, key: jax.Array) -> Weights:
        """Fresh weights."""
        batch = jax.tree.map(lambda leaf: leaf[None], spaces.zeros(self.space))
        if self.own is None:
            return dict(_Layers(self).init(threefry.unrolled(key), batch))
        return OwnNetwork(self.own, self.outputs + self.dueling).init(key, batch)

    def apply(
        self, weights: Weights, observation: Tree, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """With a key it is training: the paper's network, or a user's, then uses its dropout."""
        first, first_space = jax.tree.leaves(observation)[0], jax.tree.leaves(self.space)[0]
        leading = jnp.shape(first)[: jnp.ndim(first) - len(first_space.shape)]
        batch = jax.tree.map(
            lambda leaf, space: jnp.reshape(leaf, (-1, *space.shape)), observation, self.space
        )
        outputs: PyTree
        if self.own is None:
            outputs = _Layers(self).apply(weights, batch, dropout_key)[0]
        else:
            own = OwnNetwork(self.own, self.outputs + self.dueling)
            outputs = own.expecting((math.prod(leading), own.outputs), weights, batch, dropout_key)
            outputs = jnp.maximum(outputs, _MASKED)
            if self.dueling:
                value, outputs, allowed = outputs[:, :1], outputs[:, 1:], is_allowed(outputs[:, 1:])
                mean = (outputs * allowed).sum(-1) / jnp.maximum(allowed.sum(-1), 1)
                outputs = value + outputs - mean[:, None]
        return outputs.reshape(*leading, self.outputs)

    def play(self, weights: Weights, batch: Tree, bands: int) -> tuple[jax.Array, Memo | None]:
        """`apply` on one batch, and what lets `replay` convolve one of `bands` bands of a block."""
        is_ours = self.own is None and self.architecture == "small"
        if is_ours and bands > 1 and isinstance(batch, coding.Observation):
            return _Layers(self).apply(weights, batch, bands=bands)  # type: ignore[return-value]
        return self.apply(weights, batch), None

    def replay(
        self, weights: Weights, batch: Tree, bands: int, memo: Memo | None, key: jax.Array
    ) -> jax.Array:
        """`apply` in a gradient step, on observations that were played. The key is for dropout."""
        if memo is None:
            return self.apply(weights, batch, None if self.own is None else key)
        return _Layers(self).apply(weights, batch, bands=bands, memo=memo)[0]  # type: ignore[return-value]


def is_allowed(outputs: jax.Array) -> jax.Array:
    """bool: the actions that a user's network has not masked, as with minus infinity."""
    return outputs > _MASKED / 10


class _Layers(nn.Module):
    """Coding's tiles and other images pass through convolutions; the rest goes to dense layers."""

    net: Network

    @nn.compact
    def __call__(
        self,
        batch: PyTree,
        dropout_key: jax.Array | None = None,
        bands: int = 1,
        memo: Memo | None = None,
    ) -> tuple[jax.Array, Memo | None]:
        is_coding = isinstance(self.net.space, coding.Observation)
        if self.net.architecture == "paper":
            if not is_coding or batch.pixels is None:
                raise InputError("the paper's network needs the coding task with its pixels")
            hidden = self._paper(batch, dropout_key)
        elif is_coding:
            hidden = batch.features if isinstance(batch, coding.Cues) else _squashed(batch.features)
            if batch.pixels is not None:
                textures, memo = pooled_textures(batch.pixels, self.net.dtype, bands, memo)
                hidden = jnp.concatenate([textures, hidden], axis=-1)
            hidden = self._dense(hidden)
        else:
            hidden = self._dense(self._embed(batch))
        head = functools.partial(Dense, kernel_init=orthogonal(self.net.output_scale))
        if isinstance(batch, coding.Cues) and self.net.outputs > 1:
            outputs = self._peak(batch.features, hidden)
        elif is_coding and self.net.architecture == "small" and self.net.outputs > _QP_KNOTS:
            # Neighboring QPs pay nearly the same, so they share what is learned about them.
            outputs = product(head(_QP_KNOTS)(hidden), _smooth_basis(_QP_KNOTS, self.net.outputs))
        else:
            outputs = head(self.net.outputs)(hidden)
        return _dueling(head(1)(hidden), outputs) if self.net.dueling else outputs, memo

    def _peak(self, cues: jax.Array, hidden: jax.Array) -> jax.Array:
        """A parabola over the QPs. Cues are logs, so its linear part holds far from the data."""
        head = functools.partial(Dense, 1, kernel_init=orthogonal(self.net.output_scale))
        peak, sharpness = head()(cues) + nn.tanh(head()(hidden)), nn.softplus(head()(hidden))
        places = jnp.linspace(-2, 2, self.net.outputs, dtype=jnp.float32)
        return -sharpness * (places - peak) ** 2

    def _dense(self, hidden: jax.Array) -> jax.Array:
        for width in self.net.hidden:
            hidden = Dense(width, kernel_init=orthogonal(2**0.5))(hidden)
            hidden = nn.relu(nn.LayerNorm()(hidden)) if self.net.layer_norm else nn.tanh(hidden)
        return hidden

    def _embed(self, batch: Tree) -> jax.Array:
        parts = []
        for leaf, space in zip(
            jax.tree.leaves(batch), jax.tree.leaves(self.net.space), strict=True
        ):
            if isinstance(space, Discrete):
                leaf = jax.nn.one_hot(leaf, space.n, dtype=jnp.float32)
            elif len(space.shape) in (2, 3) and min(space.shape[:2]) >= _SMALLEST_IMAGE:
                scale = float(np.max(space.high)) if leaf.dtype == jnp.uint8 else 1.0
                leaf = leaf.reshape(*leaf.shape[:3], -1).astype(self.net.dtype) / scale
                for features, size in ((16, 4), (32, 2), (32, 2)):
                    leaf = nn.relu(Conv(features, size, size)(leaf))
            parts.append(leaf.reshape(len(leaf), -1).astype(jnp.float32))
        return jnp.concatenate(parts, axis=-1)

    def _paper(self, batch: coding.Observation, dropout_key: jax.Array | None) -> jax.Array:
        leaky = functools.partial(nn.leaky_relu, negative_slope=0.25)
        hidden = batch.pixels.astype(self.net.dtype) / 255
        for features, size in ((32, 5), (64, 3), (128, 3), (128, 3)):
            hidden = leaky(Conv(features, size, 2)(hidden))
        hidden = leaky(Dense(256, dtype=self.net.dtype)(hidden.reshape(len(hidden), -1)))
        hidden = nn.Dropout(0.5, deterministic=dropout_key is None)(hidden, rng=dropout_key)
        joined = [leaky(Dense(64)(hidden)), leaky(Dense(32)(batch.features))]
        return leaky(Dense(64)(jnp.concatenate(joined, axis=-1)))


def _dueling(value: jax.Array, advantages: jax.Array) -> jax.Array:
    return value + advantages - advantages.mean(-1, keepdims=True)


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
