"""Networks from an observation to one number for each action, chosen by the observation's space."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import NamedTuple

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
from jaxenv.core.types import PyTree, Spaces, Tree, Weights, select

_SMALLEST_IMAGE = 32
_QP_KNOTS = 10
_GRU_WIDTH = 32
_MASKED = -1e9  # stands in for minus infinity, which times 0 is NaN


class Memory(NamedTuple):
    """A recurrent network's `state`, and a bool for whether an episode has just begun."""

    state: Tree
    is_fresh: jax.Array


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
        gru: a GRU follows our dense layers. A user's network has a memory if it has `first_memory`.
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
    gru: bool = False

    def init(self, key: jax.Array) -> Weights:
        """Fresh weights."""
        batch, memory = jax.tree.map(
            lambda x: x[None], (spaces.zeros(self.space), self.first_memory())
        )
        if self.own is None:
            return dict(
                _Layers(self).init(threefry.unrolled(key), batch, state=memory and memory.state)
            )
        return self._own.init(key, batch, *(memory or ())[:1])

    def first_memory(self) -> Memory | None:
        """That of one episode; None for a network that has none."""
        ours = jnp.zeros(_GRU_WIDTH, jnp.float32) if self.gru else None
        state = ours if self.own is None else self._own.first_memory()
        return None if state is None else Memory(state, jnp.ones((), bool))

    def apply(
        self, weights: Weights, observation: Tree, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """`step` for a network without memory."""
        return self.step(weights, observation, None, dropout_key)[0]

    def step(
        self,
        weights: Weights,
        observation: Tree,
        memory: Memory | None,
        dropout_key: jax.Array | None = None,
    ) -> tuple[jax.Array, Memory | None]:
        """The outputs and the next memory, which takes the observation's leading axes.

        With a key it is training: the paper's network, or a user's, then uses its dropout.
        """
        first, first_space = jax.tree.leaves(observation)[0], jax.tree.leaves(self.space)[0]
        leading = jnp.shape(first)[: jnp.ndim(first) - len(first_space.shape)]
        batch = jax.tree.map(
            lambda leaf, space: jnp.reshape(leaf, (-1, *space.shape)), observation, self.space
        )
        if memory is None and self.first_memory():
            raise InputError("this agent keeps no memory; a recurrent network needs ppo, pqn or es")

        def flat(leaf: jax.Array) -> jax.Array:
            own = leaf.shape[memory.is_fresh.ndim if memory else 0 :]
            return jnp.broadcast_to(leaf, (*leading, *own)).reshape(-1, *own)

        state = memory and jax.tree.map(flat, memory.state)
        outputs, state = self._outputs(weights, batch, state, dropout_key)
        outputs, state = jax.tree.map(lambda x: x.reshape(*leading, *x.shape[1:]), (outputs, state))
        return outputs, memory and Memory(state, jnp.zeros(leading, bool))

    def play(
        self, weights: Weights, batch: Tree, bands: int, memory: Memory | None = None
    ) -> tuple[jax.Array, Memo | Memory | None, Memory | None]:
        """`step` on one batch, with what `replay` needs of it in the middle.

        That is the memory before it, or what lets it convolve one of `bands` bands of a block.
        """
        is_ours = self.own is None and self.architecture == "small" and memory is None
        if is_ours and bands > 1 and isinstance(batch, coding.Observation):
            return _Layers(self).apply(weights, batch, bands=bands)  # type: ignore[return-value]
        outputs, following = self.step(weights, batch, memory)
        return outputs, memory, following

    def replay(
        self,
        weights: Weights,
        batch: Tree,
        bands: int,
        memo: Memo | Memory | None,
        key: jax.Array,
        steps: int = 1,
    ) -> jax.Array:
        """The outputs in a gradient step, on observations that were played. The key is for dropout.

        With a memory the batch is (steps * episodes), and the gradient goes back through time.
        """
        if memo is None:
            return self.apply(weights, batch, None if self.own is None else key)
        if not isinstance(memo, Memory):
            return _Layers(self).apply(weights, batch, bands=bands, memo=memo)[0]  # type: ignore[return-value]

        def one(memory: Memory, given: PyTree) -> tuple[PyTree, jax.Array]:
            seen, played, key = given
            memory = select(played.is_fresh, played, memory)
            outputs, following = self.step(weights, seen, memory, None if self.own is None else key)
            return following, outputs

        seen, played = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:]), (batch, memo))
        start = jax.tree.map(lambda leaf: leaf[0], played)
        outputs = jax.lax.scan(one, start, (seen, played, threefry.split(key, steps)))[1]
        return outputs.reshape(-1, self.outputs)

    @property
    def _own(self) -> OwnNetwork:
        assert self.own is not None
        return OwnNetwork(self.own, self.outputs + self.dueling)

    def _outputs(
        self, weights: Weights, batch: Tree, state: Tree, dropout_key: jax.Array | None
    ) -> tuple[jax.Array, Tree]:
        if self.own is None:
            return _Layers(self).apply(weights, batch, dropout_key, state=state)[::2]  # type: ignore[return-value]
        shape = len(jax.tree.leaves(batch)[0]), self._own.outputs
        if state is None:
            outputs = self._own.expecting(shape, weights, batch, dropout_key)
        else:
            outputs, state = self._own.remembering(shape, weights, batch, state, dropout_key)
        outputs = jnp.maximum(outputs, _MASKED)
        if self.dueling:
            value, outputs, allowed = outputs[:, :1], outputs[:, 1:], is_allowed(outputs[:, 1:])
            mean = (outputs * allowed).sum(-1) / jnp.maximum(allowed.sum(-1), 1)
            outputs = value + outputs - mean[:, None]
        return outputs, state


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
        state: jax.Array | None = None,
    ) -> tuple[jax.Array, Memo | None, jax.Array | None]:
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
        if state is not None:
            state = nn.GRUCell(_GRU_WIDTH)(state, hidden)[0]
            hidden = jnp.concatenate([hidden, state], axis=-1)
        head = functools.partial(Dense, kernel_init=orthogonal(self.net.output_scale))
        if isinstance(batch, coding.Cues) and self.net.outputs > 1:
            outputs = self._peak(batch.features, hidden)
        elif is_coding and self.net.architecture == "small" and self.net.outputs > _QP_KNOTS:
            # Neighboring QPs pay nearly the same, so they share what is learned about them.
            outputs = product(head(_QP_KNOTS)(hidden), _smooth_basis(_QP_KNOTS, self.net.outputs))
        else:
            outputs = head(self.net.outputs)(hidden)
        return _dueling(head(1)(hidden), outputs) if self.net.dueling else outputs, memo, state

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
