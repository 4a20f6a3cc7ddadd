"""timm's ResNets for inference, as plain JAX functions of their safetensors weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core.platform import computed_once
from jaxenv.core.types import Weights

STAGES = 4
_convolved = functools.partial(
    jax.lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"), precision="highest"
)


def convert(tensors: Mapping[str, np.ndarray]) -> Weights:
    """Arrange timm's tensors for JAX, folding each batch norm into the convolution before it."""

    def layer(conv: str, norm: str) -> Weights:
        kernel, gain, bias, mean, variance = (
            tensors[name].astype(np.float32)
            for name in (
                f"{conv}.weight",
                f"{norm}.weight",
                f"{norm}.bias",
                f"{norm}.running_mean",
                f"{norm}.running_var",
            )
        )
        scale = gain / np.sqrt(variance + 1e-5)
        kernel = kernel.transpose(2, 3, 1, 0) * scale
        turned = np.ascontiguousarray(kernel[::-1, ::-1].swapaxes(2, 3))
        return {"kernel": kernel, "turned": turned, "bias": bias - mean * scale}

    def block(name: str) -> Weights:
        depth = 3 if f"{name}.conv3.weight" in tensors else 2
        weights: Weights = {
            "layers": [layer(f"{name}.conv{i}", f"{name}.bn{i}") for i in range(1, depth + 1)]
        }
        if f"{name}.downsample.0.weight" in tensors:
            weights["shortcut"] = layer(f"{name}.downsample.0", f"{name}.downsample.1")
        return weights

    def stage(name: str) -> list[Weights]:
        count = len({key.split(".")[1] for key in tensors if key.startswith(f"{name}.")})
        return [block(f"{name}.{i}") for i in range(max(count, 1))]

    return {
        "stem": layer("conv1", "bn1"),
        "stages": [stage(f"layer{i + 1}") for i in range(STAGES)],
        "classes": tensors["fc.weight"].astype(np.float32).T,
        "class_bias": tensors["fc.bias"].astype(np.float32),
    }


def stem(weights: Weights, images: jax.Array) -> jax.Array:
    """Normalized float32 (batch, height, width, 3) to features at a quarter of the size."""
    return _max_pool(jax.nn.relu(_conv(weights["stem"], images, 2)))


def stages(weights: Weights, features: jax.Array, start: int = 0, stop: int = STAGES) -> jax.Array:
    """Run the residual stages from `start` up to `stop` on (batch, height, width, channels)."""
    for stage in range(start, stop):
        for position, block in enumerate(weights["stages"][stage]):
            features = _block(block, features, 2 if stage and not position else 1)
    return features


def logits(weights: Weights, features: jax.Array) -> jax.Array:
    """The last stage's features to float32 (batch, classes)."""
    pooled = computed_once(features).mean((1, 2))  # fused with the layers, it doubles their time
    return jnp.dot(pooled, weights["classes"], precision="highest") + weights["class_bias"]


def _block(block: Weights, features: jax.Array, stride: int) -> jax.Array:
    strided = len(block["layers"]) - 2  # a bottleneck strides in its middle layer
    branch = features
    for position, layer in enumerate(block["layers"]):
        branch = jax.nn.relu(branch) if position else branch
        branch = _conv(layer, branch, stride if position == strided else 1)
    if "shortcut" in block:
        features = _conv(block["shortcut"], features, stride)
    return jax.nn.relu(features + branch)


def _conv(layer: Weights, features: jax.Array, stride: int) -> jax.Array:
    """Its gradient uses the stored `turned` kernel, as turning one takes longer than using it."""
    margin, space = len(layer["kernel"]) // 2, features.shape[1:3]

    @jax.custom_vjp
    def convolve(features: jax.Array, layer: Weights) -> jax.Array:
        return _convolved(features, layer["kernel"], (stride, stride), [(margin, margin)] * 2)

    def backward(turned: jax.Array, change: jax.Array) -> tuple[jax.Array, None]:
        padding = [(margin, margin + (side - 1) % stride) for side in space]
        return _convolved(change, turned, (1, 1), padding, (stride, stride)), None

    convolve.defvjp(lambda features, layer: (convolve(features, layer), layer["turned"]), backward)
    return layer["bias"] + convolve(features, layer)


@jax.custom_jvp
def _max_pool(features: jax.Array) -> jax.Array:
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    return jax.lax.reduce_window(
        features, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding
    )


@_max_pool.defjvp
def _first_maximum(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """JAX's own rule, with masks in place of a scatter."""
    pooled = _max_pool(*primals)
    rows, columns = pooled.shape[1:3]

    def taps(values: jax.Array, fill: float) -> list[jax.Array]:
        # Each parity of row and column apart, so that the taps are plain slices.
        ends = 2 * rows + 1 - values.shape[1], 2 * columns + 1 - values.shape[2]
        edges = (0, 0), (1, ends[0]), (1, ends[1]), (0, 0)
        padded = jnp.pad(values, edges, constant_values=fill)
        parts = [
            jnp.unstack(each, axis=3)
            for each in jnp.unstack(
                padded.reshape(len(values), rows + 1, 2, columns + 1, 2, -1), axis=2
            )
        ]
        return [
            parts[y % 2][x % 2][:, y // 2 : y // 2 + rows, x // 2 : x // 2 + columns]
            for y, x in itertools.product(range(3), range(3))
        ]

    first = jnp.zeros(pooled.shape, jnp.int32)
    for k, tap in reversed(list(enumerate(taps(primals[0], -np.inf)))):
        first = jnp.where(tap == pooled, k, first)
    first = computed_once(first)
    chosen = (jnp.where(first == k, tap, 0) for k, tap in enumerate(taps(tangents[0], 0)))
    return pooled, functools.reduce(jnp.add, chosen)
