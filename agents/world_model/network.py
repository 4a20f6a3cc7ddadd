"""One step of the world model: a gated convolutional memory over blocks of 8x8 pixels."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from agents.networks import Conv
from agents.networks.blocks import depth_to_space, space_to_depth
from agents.networks.dense import Dense
from jaxenv.core.types import PyTree

BLOCK = 8
_RARELY_ON = -4.0  # the logit that an unlit pixel starts with


class Predictor(nn.Module):
    """(memory, frame, action) to (memory, the next frame's logits, the reward).

    Attributes:
        width: channels of the memory.
        dtype: what the convolutions compute in.
    """

    width: int
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, memory: jax.Array, frame: jax.Array, action: jax.Array, imagined: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Every argument and result has a leading axis of episodes.

        Args:
            memory: float32 (height / 8, width / 8, channels).
            frame: (height, width) of 0 and 1.
            action: float32 (actions,), one-hot.
            imagined: bool (); the frame is the model's own prediction, and so less to be trusted.
        """
        width, blocks = self.width, space_to_depth(frame[..., None].astype(self.dtype), BLOCK)

        def dense(features: int, values: jax.Array, **options: PyTree) -> jax.Array:
            return Dense(features, dtype=self.dtype, **options)(values)

        # The action scales features as well as shifting them, as it decides which way things move.
        given = jnp.concatenate([action, imagined[:, None]], axis=1)
        scale, shift = jnp.split(dense(2 * width, given)[:, None, None], 2, axis=-1)
        place = self.param("place", nn.initializers.normal(0.1), memory.shape[1:], jnp.float32)
        seen = nn.relu(dense(2 * width, 3 * blocks))
        mixed = dense(width, jnp.concatenate([seen, memory.astype(self.dtype)], axis=-1))
        mixed = nn.RMSNorm(dtype=self.dtype)(mixed + place.astype(self.dtype))
        hidden = mixed + Conv(width)(nn.relu(mixed))
        hidden = nn.RMSNorm(dtype=self.dtype)(hidden) * (1 + scale) + shift
        hidden += Conv(width)(nn.relu(hidden))
        hidden = nn.relu(dense(2 * width, nn.RMSNorm(dtype=self.dtype)(hidden)))

        gate, candidate = jnp.split(dense(2 * width, hidden).astype(jnp.float32), 2, axis=-1)
        memory += nn.sigmoid(gate + 1) * (nn.tanh(candidate) - memory)
        change = dense(BLOCK**2, hidden, kernel_init=nn.initializers.zeros)
        logits = depth_to_space(
            3 * change + dense(BLOCK**2, blocks) + _RARELY_ON, frame.shape[1:], BLOCK
        )
        rewards = dense(1, hidden, kernel_init=nn.initializers.zeros).mean((1, 2, 3), jnp.float32)
        return memory, logits[..., 0].astype(jnp.float32), rewards
