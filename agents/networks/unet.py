"""A U-Net for 2D and 3D, and the coloring networks that are built from it."""

from __future__ import annotations

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from agents.networks.blocks import depth_to_space, space_to_depth
from agents.networks.conv import Conv
from agents.networks.dense import Dense


class UNet(nn.Module):
    """(batch, *space, widths[0]) to the same shape, for any 2D or 3D size.

    It changes scale with dense layers on blocks of pixels, whose gradients are cheap on a CPU.

    Attributes:
        widths: channels at each scale, finest first.
        attention: gate each skip connection by the coarser path (Oktay et al., 2018).
        depth: residual blocks at each scale but the finest, on the way down and on the way up.
    """

    widths: tuple[int, ...]
    attention: bool = False
    depth: int = 1

    @nn.compact
    def __call__(self, hidden: jax.Array) -> jax.Array:
        """Compute in the dtype of the input."""

        def dense(width: int, values: jax.Array) -> jax.Array:
            return Dense(width, dtype=values.dtype)(values)

        def blocks(values: jax.Array, count: int) -> jax.Array:
            for _ in range(count):
                inner = nn.relu(nn.RMSNorm(use_scale=False, dtype=values.dtype)(values))
                values += Conv(values.shape[-1])(inner)
            return values

        skips: list[jax.Array] = []
        for width in self.widths[1:]:
            skips.append(blocks(hidden, self.depth if skips else 1))
            hidden = dense(width, space_to_depth(nn.relu(skips[-1])))
        hidden = blocks(hidden, 2 * self.depth)
        while skips:
            skip = skips.pop()
            width, space = skip.shape[-1], skip.shape[1:-1]
            coarse = depth_to_space(dense(width * 2 ** len(space), nn.relu(hidden)), space)
            if self.attention:
                skip *= 2 * nn.sigmoid(dense(1, nn.relu(dense(width, skip) + coarse)))
            hidden = blocks(skip + coarse, self.depth if skips else 1)
        return hidden


class ImageNetwork(nn.Module):
    """Numbers for each pixel of an image, from a U-Net on blocks of 2x2 pixels.

    Attributes:
        widths: of the U-Net.
        attention: use attention gates.
        depth: of the U-Net.
        outputs: how many for each pixel.
        dtype: what the U-Net computes in.
        output_scale: the size of the last layer's first weights, over the usual one.
    """

    widths: tuple[int, ...]
    attention: bool
    depth: int
    outputs: int
    dtype: DTypeLike
    output_scale: float = 1

    @nn.compact
    def __call__(self, image: jax.Array) -> jax.Array:
        """float32 (batch, *space, outputs), from float (batch, *space, channels) in 0..1."""
        space = image.shape[1:-1]
        hidden = Conv(self.widths[0])(space_to_depth(4 * image.astype(self.dtype) - 2))
        hidden = nn.RMSNorm(dtype=self.dtype)(UNet(self.widths, self.attention, self.depth)(hidden))
        first = nn.initializers.variance_scaling(self.output_scale**2, "fan_in", "truncated_normal")
        last = Dense(self.outputs * 2 ** len(space), kernel_init=first)
        return depth_to_space(last(hidden.astype(jnp.float32)), space)


class PixelNetwork(nn.Module):
    """A logit and a value for each pixel of a coloring observation.

    The image never changes within an episode, so the large U-Net reads it once (`see`), and only a
    small one runs at every step (`decide`). They work on blocks of 2x2 and 4x4 pixels.

    Attributes:
        widths: of the U-Net over the image.
        step_widths: of the U-Net over its features and the colors so far.
        attention: use attention gates in both.
        action_planes: how many of the observation's last channels are past actions.
        half_resolution: give one result for each 2x2 block.
        dtype: what the U-Nets compute in.
    """

    widths: tuple[int, ...]
    step_widths: tuple[int, ...]
    attention: bool
    action_planes: int
    half_resolution: bool
    dtype: DTypeLike

    def __call__(self, image: jax.Array, planes: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Logits and values, float32 (batch, *action shape), from an observation's two parts."""
        return self.decide(self.see(image), planes)

    @nn.compact_name_scope
    def see(self, image: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Fine and coarse features from float (batch, *space, channels) in 0..1."""
        hidden = Conv(self.widths[0])(space_to_depth(4 * image.astype(self.dtype) - 2))
        fine = nn.RMSNorm(dtype=self.dtype)(UNet(self.widths, self.attention)(hidden))
        return fine, Dense(self.step_widths[0], dtype=self.dtype)(space_to_depth(nn.relu(fine)))

    @nn.compact_name_scope
    def decide(
        self, features: tuple[jax.Array, jax.Array], planes: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Logits and values from `see`'s features and the observation's other channels."""
        (fine, coarse), space = features, planes.shape[1:-1]
        corner = planes.reshape(len(planes), -1, planes.shape[-1])[:, 0]
        played = jnp.count_nonzero(corner[:, corner.shape[1] - self.action_planes :], axis=1)
        history = space_to_depth(planes.astype(self.dtype), 4)
        hidden = coarse + Dense(self.step_widths[0], dtype=self.dtype)(history)
        hidden = nn.RMSNorm(dtype=self.dtype)(UNet(self.step_widths, self.attention)(hidden))

        steps, block = self.action_planes + 1, 2 ** len(space)
        pixels = 1 if self.half_resolution else block
        broad = jnp.tile(_StepHeads(steps, 1)(hidden, played), block * pixels)
        results = depth_to_space(broad, fine.shape[1:-1])
        results += _StepHeads(steps, pixels)(fine, played)
        results = results if self.half_resolution else depth_to_space(results, space)
        return results[..., 0], results[..., 1]


class _StepHeads(nn.Module):
    """A last layer for each step, so that the steps can split along different lines."""

    steps: int
    pixels: int

    @nn.compact
    def __call__(self, hidden: jax.Array, played: jax.Array) -> jax.Array:
        def alike(key: jax.Array) -> jax.Array:
            """The pixels of a block start with the same weights, so colors start smooth."""
            small = 0.03 * jax.random.normal(key, (self.steps, hidden.shape[-1], 2), jnp.float32)
            return jnp.tile(small, self.pixels)

        kernel = jnp.asarray(self.param("kernel", alike))[played]
        bias = self.param("bias", nn.initializers.zeros, (self.steps, 2), jnp.float32)
        bias = jnp.tile(bias, self.pixels)[played]
        bias = bias.reshape(len(hidden), *(1,) * (hidden.ndim - 2), -1)
        hidden = hidden.astype(jnp.float32)
        return jnp.einsum("b...c,bco->b...o", hidden, kernel, precision="highest") + bias
