"""The one convolution layer, whose gradient stays fast inside `lax.scan` on a CPU.

In a loop body, XLA's CPU backend runs only channels-last convolutions on its fast path, and the
gradient that JAX derives uses other layouts. So both backward convolutions are written here as
channels-last ones.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from agents.networks.blocks import space_to_depth
from agents.networks.dense import precision_for, product
from jaxenv.core import platform

Product = Callable[[jax.Array, jax.Array], jax.Array]
Gradient = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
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
            outputs = product(space_to_depth(inputs, self.size), kernel.reshape(-1, self.features))
        else:
            outputs = convolve(inputs, kernel, self.stride)
        return outputs + bias.astype(inputs.dtype)


def convolve(inputs: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """(batch, *space, in) with a kernel (*sizes, in, out) to (batch, *ceil(space/stride), out)."""
    forward = functools.partial(plain, stride=stride)
    if not platform.tuning().channels_last_gradients:
        return forward(inputs, kernel)
    if inputs.ndim == 5 and stride == 1:  # the fast path is 2D, so depth goes into the channels
        size, depth = len(kernel), inputs.shape[1]
        padded = jnp.pad(inputs, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * 3])
        planes = jnp.concatenate([padded[:, k : k + depth] for k in range(size)], -1)
        flat = convolve(planes.reshape(-1, *planes.shape[2:]), jnp.concatenate(kernel, -2), 1)
        return flat.reshape(*inputs.shape[:-1], -1)
    for_inputs = functools.partial(_input_gradient, stride=stride)
    for_kernel = functools.partial(_kernel_gradient, stride=stride)
    return _bilinear(forward, for_inputs, for_kernel)(inputs, kernel)


def plain(inputs: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """`convolve`, with the gradient that JAX derives."""
    axes = inputs.ndim - 2
    return lax.conv_general_dilated(
        inputs,
        kernel,
        (stride,) * axes,
        "SAME",
        dimension_numbers=_LAYOUTS[axes],
        precision=precision_for(inputs),
    )


def _bilinear(forward: Product, *gradients: Gradient) -> Product:
    """`forward(inputs, kernel)` with its own `gradient(inputs, kernel, cotangent)` for each.

    The tangent is written as each gradient's transpose. `jax.grad` transposes that again, and gets
    our gradient; `jax.jvp` works too, which a `custom_vjp` would forbid.
    """
    function = jax.custom_jvp(forward)

    def tangent(
        primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        outputs = function(*primals)
        first, *rest = (
            jax.linear_transpose(functools.partial(gradient, *primals), outputs)(change)[0]
            for gradient, change in zip(gradients, tangents, strict=True)
            if not isinstance(change, SymbolicZero)
        )
        return outputs, sum(rest, first)

    function.defjvp(tangent, symbolic_zeros=True)
    return function


def _geometry(
    inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array, stride: int
) -> list[tuple[int, int, int, int]]:
    """For each axis: the input's length, the kernel's, the first padding, the output's span."""
    lengths, sizes = inputs.shape[1:-1], kernel.shape[:-2]
    before = [low for low, _ in lax.padtype_to_pads(lengths, sizes, [stride] * len(sizes), "SAME")]
    spans = [(length - 1) * stride + 1 for length in cotangent.shape[1:-1]]
    return list(zip(lengths, sizes, before, spans, strict=True))


def _input_gradient(
    inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array, stride: int
) -> jax.Array:
    axes, geometry = inputs.ndim - 2, _geometry(inputs, kernel, cotangent, stride)
    # The barriers stop XLA from folding the transposes back into a slow layout.
    flipped = lax.optimization_barrier(jnp.flip(kernel, range(axes)).swapaxes(-1, -2))
    padding = [(size - 1 - low, length + low - span) for length, size, low, span in geometry]
    return lax.conv_general_dilated(
        cotangent, flipped, (1,) * axes, padding, (stride,) * axes, None, _LAYOUTS[axes]
    )


def _kernel_gradient(
    inputs: jax.Array, kernel: jax.Array, cotangent: jax.Array, stride: int
) -> jax.Array:
    axes, geometry = inputs.ndim - 2, _geometry(inputs, kernel, cotangent, stride)
    images = lax.optimization_barrier(inputs.swapaxes(0, -1))
    filters = lax.optimization_barrier(jnp.moveaxis(cotangent, 0, -2))
    padding = [(low, span + size - 1 - length - low) for length, size, low, span in geometry]
    gradient = lax.conv_general_dilated(
        images, filters, (1,) * axes, padding, None, (stride,) * axes, _LAYOUTS[axes]
    )
    return jnp.moveaxis(lax.optimization_barrier(gradient), 0, -2)
