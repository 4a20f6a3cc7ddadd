"""Run by a test with eight devices: one batch, learned whole and learned in eight parts."""

import jax
import numpy as np
import toys

from agents.all_actions import AllActions
from jaxenv import coding
from jaxenv.core import AutoReset, mesh

assert jax.device_count() == 8
params, key = coding.Params(toys.coding_dataset(8)), jax.random.PRNGKey(0)
agent = AllActions(coding, num_envs=8, max_gradient_norm=1e9)


def first_moment(indices, params):
    """Adam's first moment after one step, which is a tenth of the gradient that it was given."""
    state = agent.init(key, params)
    seen = jax.vmap(lambda index: coding.reset(key, params, index)[1].observation)(indices)
    gradients = jax.grad(lambda p: ((agent._logits(p, seen, params) - 1) ** 2).mean())(state.policy)
    return agent._apply(state, gradients, params).optimizer[1].mu


whole = jax.jit(first_moment)(np.arange(8), params)
shared = mesh.distribute(params)
assert shared.data.pixels.addressable_data(0).shape[0] == 1
parts = jax.jit(mesh.on_devices(first_moment, shared))(mesh.on_every_device(np.arange(1)), shared)
for one, each in zip(jax.tree.leaves(whole), jax.tree.leaves(parts), strict=True):
    assert np.any(one)
    np.testing.assert_allclose(each, np.broadcast_to(one, each.shape), rtol=1e-3, atol=1e-8)


def play(key, params):
    env = AutoReset(coding, 4)
    return env.step(env.reset(key, params)[0], np.zeros(4, int), params)[1]


program = jax.jit(mesh.on_devices(play, shared)).lower(
    mesh.on_every_device(np.asarray(key)), shared
)
text = program.compile().as_text()
assert not any(op in text for op in ("all-reduce", "all-gather", "all-to-all", "collective"))
