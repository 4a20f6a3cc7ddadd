"""Networks from an observation to one number for each action, chosen by the observation's space."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn.initializers import Initializer, orthogonal, zeros
from jax.typing import DTypeLike

from agents.networks.conv import Conv
from agents.networks.dense import Dense
from agents.networks.own import NetworkFactory, OwnNetwork
from agents.networks.textures import Memo
from jaxenv.core import Discrete, InputError, spaces, threefry
from jaxenv.core.types import PyTree, Spaces, Tree, Weights, select

Architecture = Literal["small", "plain", "linear", "paper"]
_SMALLEST_IMAGE = 32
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
        architecture: "linear" and "paper" ignore `hidden`. What else it means is up to `layers`.
        dtype: what the convolutions compute in. The dense layers that follow them stay float32,
            as bfloat16 cannot tell the values of neighboring QPs apart.
        own: a user's network, in place of ours.
        layers: the module that ours is made of.
        layer_norm: normalize each dense layer and use ReLU, as Q-learning needs; otherwise tanh.
        dueling: add one shared value to mean-free outputs. A user's network gives it first, as
            one more output.
        at_best: that value is the best action's. The mean is unknown if far actions go untried.
        output_scale: the initial size of the last layer's weights.
        gru: a GRU follows our dense layers. A user's network has a memory if it has `first_memory`.
        bands: a gradient step convolves one of so many bands of a block; see `textures`.
    """

    space: Spaces
    outputs: int
    hidden: tuple[int, ...]
    architecture: Architecture
    dtype: DTypeLike
    own: NetworkFactory | None
    layers: type[Layers]
    layer_norm: bool = True
    dueling: bool = False
    at_best: bool = False
    output_scale: float = 0.01
    gru: bool = False
    bands: int = 1

    def init(self, key: jax.Array) -> Weights:
        """Fresh weights."""
        batch, memory = jax.tree.map(
            lambda x: x[None], (spaces.zeros(self.space), self.first_memory())
        )
        if self.own is None:
            return dict(
                self.layers(self).init(threefry.unrolled(key), batch, state=memory and memory.state)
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

    def best(self, weights: Weights, observation: Tree, memory: PyTree) -> tuple[jax.Array, Tree]:
        """The int32 place of the highest output, and the next memory."""
        outputs, memory = self.step(weights, observation, memory)
        return outputs.argmax(-1).astype(jnp.int32), memory

    def play(
        self, weights: Weights, batch: Tree, memory: Memory | None = None
    ) -> tuple[jax.Array, Memo | Memory | None, Memory | None]:
        """`step` on one batch, with what `replay` needs of it in the middle.

        That is the memory before it, or what lets it convolve one band of a block.
        """
        if self.bands > 1 and self.own is None and memory is None:
            return self.layers(self).apply(weights, batch, bands=self.bands)  # type: ignore[return-value]
        outputs, following = self.step(weights, batch, memory)
        return outputs, memory, following

    def replay(
        self,
        weights: Weights,
        batch: Tree,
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
            return self.layers(self).apply(weights, batch, bands=self.bands, memo=memo)[0]  # type: ignore[return-value]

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
            return self.layers(self).apply(weights, batch, dropout_key, state=state)[::2]  # type: ignore[return-value]
        shape = len(jax.tree.leaves(batch)[0]), self._own.outputs
        if state is None:
            outputs = self._own.expecting(shape, weights, batch, dropout_key)
        else:
            outputs, state = self._own.remembering(shape, weights, batch, state, dropout_key)
        outputs = jnp.maximum(outputs, _MASKED)
        if self.dueling:
            value, outputs, allowed = outputs[:, :1], outputs[:, 1:], is_allowed(outputs[:, 1:])
            mean = (outputs * allowed).sum(-1) / jnp.maximum(allowed.sum(-1), 1)
            outputs = value + outputs - (outputs.max(-1) if self.at_best else mean)[:, None]
        return outputs, state


def is_allowed(outputs: jax.Array) -> jax.Array:
    """bool: the actions that a user's network has not masked, as with minus infinity."""
    return outputs > _MASKED / 10


class Layers(nn.Module):
    """Images pass through convolutions, and the rest goes straight to dense layers."""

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
        hidden, memo = self.trunk(batch, dropout_key, bands, memo)
        if state is not None:
            state = nn.GRUCell(_GRU_WIDTH)(state, hidden)[0]
            hidden = jnp.concatenate([hidden, state], axis=-1)
        outputs = self.head(batch, hidden)
        if self.net.dueling:
            center = jnp.max if self.net.at_best else jnp.mean
            outputs = self.last(1)(hidden) + outputs - center(outputs, -1, keepdims=True)
        return outputs, memo, state

    def trunk(
        self, batch: PyTree, dropout_key: jax.Array | None, bands: int, memo: Memo | None
    ) -> tuple[jax.Array, Memo | None]:
        """float32 (batch, width), and no memo."""
        if self.net.architecture == "paper":
            raise InputError("the paper's network needs the coding task with its pixels")
        return self.dense(self._embed(batch)), None

    def head(self, batch: PyTree, hidden: jax.Array) -> jax.Array:
        """float32 (batch, outputs)."""
        return self.last(self.net.outputs)(hidden)

    def last(
        self, outputs: int, bias_init: Initializer = zeros
    ) -> Callable[[jax.Array], jax.Array]:
        """A layer that gives outputs, and so starts small."""
        return Dense(outputs, kernel_init=orthogonal(self.net.output_scale), bias_init=bias_init)

    def dense(self, hidden: jax.Array) -> jax.Array:
        """The hidden layers."""
        for width in () if self.net.architecture == "linear" else self.net.hidden:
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
