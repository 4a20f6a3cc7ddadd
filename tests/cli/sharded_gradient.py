"""Run by a test with four devices: the real agents' gradients, and how the data lies.

Each agent takes one plain gradient step on all devices. Then the same program runs with nothing
averaged, which leaves each device's own step. The first must be the weighted mean of the others.
"""

import collections
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import toys
from jax.flatten_util import ravel_pytree

from agents.all_actions import AllActions
from agents.counterfactual import Counterfactual
from agents.dqn import DQN
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.store.config import Member
from agents.training.device_engine import DeviceEngine
from agents.world_model import WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import AutoReset, mesh, sharding

assert jax.device_count() == 4
key, dataset = jax.random.PRNGKey(0), toys.coding_dataset(5)
tiles, plain = coding.Params(dataset), {"optimizer": optax.sgd(1.0)}
small = plain | {"num_envs": 8, "rollout_steps": 2, "hidden": (4,)}
once = small | {"epochs": 1, "minibatches": 1}
features = coding.Params(dataset, features_only=True)
mixed = [coloring.touching_cells(1, (8, side), 2).example(0) for side in (8, 40, 9, 20, 8)]
cells = coloring.Dataset.from_arrays(*zip(*mixed, strict=True))
cells = coloring.Params(cells, 8, steps=2, split="instance", ring_radii=-1)
agents = [
    (PQN(coding, **once), tiles),
    (PPO(coding, **once), features),
    (AllActions(coding, **once), features),
    (DQN(coding, **small, capacity=64, batch_size=8, learning_starts=1), features),
    (Counterfactual(coloring, widths=(4,), **plain), cells),
    (PixelA2C(coloring, num_envs=4, widths=(4,), **plain), cells),
    (PixelA2C(coloring, num_envs=4, widths=(4,), step_widths=(4,), **plain), cells),
    (
        WorldModel(batch_size=4, window=2, width=4, **plain),
        sequences.Episodes(*toys.paddle_game(5), toys.PLAIN),
    ),
]
averaging = mesh.mean

for agent, params in agents:

    def step(key, params, averaged, agent=agent):
        def switched(tree, params):
            return jax.tree.map(
                lambda *both: jnp.where(averaged, *both), averaging(tree, params), tree
            )

        first = agent.init(key, params)
        with mock.patch.object(mesh, "mean", switched):
            after = agent.update(first, params)[0].policy
        return ravel_pytree(after)[0] - ravel_pytree(first.policy)[0]

    keys, program = mesh.on_every_device(np.asarray(key)), jax.jit(mesh.on_devices(step))
    placed = sharding.distribute(params)
    own, together = (np.asarray(program(keys, placed, averaged)) for averaged in (False, True))
    assert np.ptp(own, axis=0).max() > 1e-4, agent
    expected = np.average(own, axis=0, weights=[2, 1, 1, 1])  # five examples on four devices
    np.testing.assert_allclose(together, [expected] * 4, rtol=1e-3, atol=1e-5, err_msg=repr(agent))

# Each device holds only its own rows, and the whole never lay on one.
shared = sharding.distribute(tiles)
assert [shard.data.shape[0] for shard in shared.data.pixels.addressable_shards] == [2] * 4
assert "data" not in vars(tiles) and "placed" not in vars(tiles.source)


def play(key, params):
    env = AutoReset(coding, 400)
    state, _ = env.reset(key, params)
    return state.inner.index, env.step(state, np.zeros(400, int), params)[1]


program = jax.jit(mesh.on_devices(play)).lower(keys, shared).compile()
assert not any(
    op in program.as_text() for op in ("all-reduce", "all-gather", "all-to-all", "collective")
)
assert [set(drawn.tolist()) for drawn in program(keys, shared)[0]] == [{0, 1}, {0}, {0}, {0}]

# Every example counts once in a score, even where there are more devices than examples.
for count in (5, 3):
    agent, held_out = agents[0][0], coding.Params(dataset.subset(slice(count)), features_only=True)
    engine = DeviceEngine(agent, features, [Member(0, {})], held_out)
    engine.compile()
    engine.start(None)
    policy = jax.tree.map(lambda leaf: leaf[0], engine.policies())
    returns = [agent.play(policy, key, held_out, index=i)[1].reward.sum() for i in range(count)]
    np.testing.assert_allclose(engine.validate(), np.mean(returns), rtol=1e-5)
    shares, worth = sharding.deal(held_out), collections.Counter()
    for rows, weight in zip(shares.rows, shares.weights, strict=True):
        worth.update(dict.fromkeys(rows.tolist(), weight / len(rows)))
    np.testing.assert_allclose([worth[row] for row in range(count)], 4 / count, rtol=1e-6)
