import dataclasses
import functools

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from agents.coding_layers import CodingLayers
from agents.networks import conv
from agents.networks.blocks import depth_to_space, space_to_depth
from agents.networks.dense import Dense
from agents.networks.policies import Network
from jaxenv import coding
from jaxenv.core import Box


@pytest.mark.parametrize(
    ("space", "size", "stride"),
    [
        ((7, 8), 3, 1),
        ((9, 8), 5, 2),
        ((5, 7), 2, 3),
        ((4, 5, 6), 3, 2),
        ((4, 5, 6), 3, 1),
        ((3, 2, 4), 2, 1),
    ],
)
def test_the_fast_gradient_is_the_true_one_under_vmap(space, size, stride):
    random = np.random.RandomState(0)
    inputs = np.float32(random.randn(2, 3, *space, 2))
    kernels = np.float32(random.randn(2, *(size,) * len(space), 2, 4))

    def gradients(convolve):
        loss = jax.grad(lambda x, k: jax.numpy.sin(convolve(x, k, stride)).sum(), (0, 1))
        return jax.jit(jax.vmap(loss))(inputs, kernels)

    for ours, true in zip(gradients(conv.convolve), gradients(conv.plain), strict=True):
        np.testing.assert_allclose(ours, true, atol=1e-3)


@pytest.mark.parametrize("space", [(5, 8), (3, 4, 5)])
def test_folding_gathers_blocks_and_unfolding_undoes_it(space):
    values = np.arange(np.prod(space) * 2).reshape(1, *space, 2)
    folded, corner = space_to_depth(values), values[(0, *[slice(2)] * len(space))]
    np.testing.assert_array_equal(folded.reshape(-1, corner.size)[0], corner.ravel())
    np.testing.assert_array_equal(depth_to_space(folded, space), values)


def test_blocks_that_do_not_overlap_give_the_convolution():
    inputs, layer = np.float32(np.random.RandomState(0).randn(2, 4, 6, 3)), conv.Conv(5, 2, 2)
    outputs, weights = layer.init_with_output(jax.random.key(0), inputs)
    np.testing.assert_allclose(
        outputs, conv.plain(inputs, weights["params"]["kernel"], 2), atol=1e-5
    )


@pytest.mark.parametrize(
    ("ours", "flaxs"),
    [
        (conv.Conv(4, 3, 2), nn.Conv(4, (3, 3), 2)),
        (conv.Conv(4, 2, 2), nn.Conv(4, (2, 2), 2)),
        (Dense(4), nn.Dense(4)),
    ],
)
def test_forward_mode_and_second_derivatives_are_flaxs(ours, flaxs):
    inputs = np.float32(np.random.RandomState(0).randn(2, 6, 4, 3))
    weights, other = (ours.init(jax.random.key(seed), inputs) for seed in (0, 1))

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(layer):
        gradient = jax.grad(lambda w, x: jax.numpy.sin(layer.apply(w, x)).sum())
        at, along = (weights, inputs), (other, inputs[::-1])
        return jax.jvp(layer.apply, at, along), jax.jvp(gradient, at, along)

    chex.assert_trees_all_close(derivatives(ours), derivatives(flaxs), atol=1e-3)


def test_one_band_gives_the_played_outputs_and_an_unbiased_gradient():
    """An episode's place in the batch picks its band, and any block is as likely at each place."""
    space = coding.Observation(Box(0, 255, (64, 64, 2), np.uint8), Box(-1, 1, (15,)))
    network, random = (
        Network(space, 3, (8,), "small", np.float32, None, CodingLayers),
        np.random.RandomState(0),
    )
    blocks = random.randint(256, size=(4, 64, 64, 2)) * np.linspace(0, 1, 64)[:, None, None]
    samples = np.uint8(blocks), np.float32(random.randn(4, 15)), np.float32(random.randn(4, 3))
    weights = jax.jit(network.init)(jax.random.key(0))

    @functools.partial(jax.jit, static_argnums=1)
    def gradient(shift, bands):
        *seen, targets = (jax.numpy.roll(each, shift, 0) for each in samples)
        banded = dataclasses.replace(network, bands=bands)
        played, memo, _ = banded.play(weights, batch := coding.Observation(*seen))

        def loss(w):
            outputs = banded.replay(w, batch, memo, None)
            return jax.numpy.square(outputs - targets).sum(), outputs - played

        gradients, change = jax.grad(loss, has_aux=True)(weights)
        return ravel_pytree(gradients["params"]["Conv_0"])[0], ravel_pytree(gradients)[0], change

    exact = gradient(0, 1)
    convolutions, whole, changes = map(
        np.stack, zip(*(gradient(i, 4) for i in range(4)), strict=True)
    )
    np.testing.assert_allclose(changes, 0, atol=1e-5)
    np.testing.assert_allclose(whole.mean(0), exact[1], atol=1e-5)
    error = np.linalg.norm(convolutions - exact[0], axis=1) / np.linalg.norm(exact[0])
    assert error.min() > 0.05 and np.linalg.norm(
        convolutions.mean(0) - exact[0]
    ) < 1e-3 * np.linalg.norm(exact[0])
