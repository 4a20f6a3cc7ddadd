"""The one convolution layer, whose gradient stays fast inside `lax.scan` on a CPU.

In a loop body, XLA's CPU backend runs only channels-last convolutions on its fast path, and the
gradient that JAX derives uses other layouts. So both backward convolutions are written here as
channels-last ones.
"""

from __future__ import annotations

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

from agents.networks.blocks import fold
from agents.networks.dense import product

_LAYOUTS = {2: ("NHWC", "HWIO", "NHWC"), 3: ("NDHWC", "DHWIO", "NDHWC")}


class Conv(nn.Module):
    """A 2D or 3D convolution with "SAME" padding, on (batch, *space, channels).

    Attributes:
        features: output channels.
        size: the kernel's length on every axis.
        stride: the stride on every axis.
    """

    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        """Compute in the dtype of the inputs; the weights stay float32."""
        shape = (*(self.size,) * (inputs.ndim - 2), inputs.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.he_normal(), shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, (self.features,), jnp.float32)
        kernel = kernel.astype(inputs.dtype)
        if self.size == self.stride and not any(side % self.size for side in inputs.shape[1:-1]):
            # Blocks that do not overlap are a matrix product, whose gradient is far cheaper.
            outputs = product(fold(inputs, self.size), kernel.reshape(-1, self.features))
        else:
            outputs = convolve(inputs, kernel, self.stride)
        return outputs + bias.astype(inputs.dtype)


def _plain(inputs: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    axes = inputs.ndim - 2
    return lax.conv_general_dilated(
        inputs, kernel, (stride,) * axes, "SAME", dimension_numbers=_LAYOUTS[axes]
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(inputs: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """(batch, *space, in) with a kernel (*sizes, in, out) to (batch, *ceil(space/stride), out)."""
    return _plain(inputs, kernel, stride)


def _forward(inputs: jax.Array, kernel: jax.Array, stride: int) -> tuple[jax.Array, Any]:
    return _plain(inputs, kernel, stride), (inputs, kernel)


def _backward(stride: int, saved: Any, cotangent: jax.Array) -> Any:
    def derived(inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array) -> Any:
        return jax.vjp(lambda x, k: _plain(x, k, stride), inputs, kernel)[1](cotangent)

    channels_last = functools.partial(_channels_last_gradients, stride=stride)
    return lax.platform_dependent(*saved, cotangent, cpu=channels_last, default=derived)


def _channels_last_gradients(
    inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array, stride: int
) -> tuple[jax.Array, jax.Array]:
    axes = inputs.ndim - 2
    lengths, sizes = inputs.shape[1:-1], kernel.shape[:-2]
    strides, ones = (stride,) * axes, (1,) * axes
    before = [low for low, _ in lax.padtype_to_pads(lengths, sizes, strides, "SAME")]
    spans = [(length - 1) * stride + 1 for length in cotangent.shape[1:-1]]
    geometry = list(zip(lengths, sizes, before, spans, strict=True))

    # The barriers stop XLA from folding the transposes back into a slow layout.
    flipped = lax.optimization_barrier(jnp.flip(kernel, range(axes)).swapaxes(-1, -2))
    padding = [(size - 1 - low, length + low - span) for length, size, low, span in geometry]
    for_inputs = lax.conv_general_dilated(
        cotangent, flipped, ones, padding, strides, dimension_numbers=_LAYOUTS[axes]
    )

    images, filters = lax.optimization_barrier(
        (inputs.swapaxes(0, -1), jnp.moveaxis(cotangent, 0, -2))
    )
    padding = [(low, span + size - 1 - length - low) for length, size, low, span in geometry]
    for_kernel = lax.conv_general_dilated(
        images, filters, ones, padding, None, strides, dimension_numbers=_LAYOUTS[axes]
    )
    return for_inputs, jnp.moveaxis(lax.optimization_barrier(for_kernel), 0, -2)


convolve.defvjp(_forward, _backward)
