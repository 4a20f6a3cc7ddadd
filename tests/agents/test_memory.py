"""One policy under every way to act, with a key and a memory, and without the tables."""

from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from flax import nnx

from agents import runs
from agents.dqn import DQN
from agents.networks.policies import Layers, Network
from agents.ppo import PPO
from agents.pqn import PQN
from agents.training import Agent, fit
from jaxenv import coding
from jaxenv.core import Box, Discrete, InputError, TimeStep

KEY = jax.random.key(0)
SMALL = {"total_steps": 30_000, "num_envs": 16, "rollout_steps": 10, "hidden": (16,)}


@dataclass(frozen=True)
class Recall:
    """Shows a sign at the first of four steps, and pays for naming it at the last."""

    def reset(self, key, params):
        return self._timestep((jax.random.bernoulli(key), jnp.int32(0)), 0)

    def step(self, state, action, params):
        sign, played = state
        return self._timestep((sign, jnp.minimum(played + 1, 4)), (played == 3) & (action == sign))

    def _timestep(self, state, reward):
        sign, played = state
        seen = jnp.float32([(played == 0) * (2 * sign - 1), played / 4])
        return state, TimeStep(seen, jnp.float32(reward), played == 4, jnp.bool_(False), {})

    def observation_space(self, params):
        return Box(-1, 1, (2,))

    def action_space(self, params):
        return Discrete(2)

    def max_steps(self, params):
        return 4


class Lstm(nn.Module):
    outputs: int

    def first_memory(self):
        return jnp.zeros(8, jnp.float32), jnp.zeros(8, jnp.float32)

    @nn.compact
    def __call__(self, seen, memory):
        memory, hidden = nn.LSTMCell(8)(memory, seen)
        return nn.Dense(self.outputs)(hidden), memory


class Gru(nnx.Module):
    def __init__(self, outputs, rngs):
        self.cell, self.last = nnx.GRUCell(2, 8, rngs=rngs), nnx.Linear(8, outputs, rngs=rngs)

    def first_memory(self):
        return jnp.zeros(8, jnp.float32)

    def __call__(self, seen, memory):
        memory, hidden = self.cell(memory, seen)
        return self.last(hidden), memory


def recalled(agent, policy):
    play = jax.vmap(lambda key: agent.play(policy, key, None)[1].reward.sum())
    return play(jax.random.split(KEY, 200)).mean()


@pytest.mark.parametrize(
    ("kind", "options", "share"),
    [
        (PPO, {}, 0.5),
        (PPO, {"memory": "gru"}, 1),
        (PQN, {"memory": "gru"}, 1),
        (PPO, {"network": Lstm}, 1),
        (PQN, {"network": Gru}, 1),
    ],
)
def test_only_a_memory_recalls_the_sign(kind, options, share, tmp_path):
    agent = kind(Recall(), learning_rate=1e-2, **SMALL, **options)
    fit(agent, None, folder=tmp_path, progress=False)
    run = runs.load(tmp_path, env=Recall, network=options.get("network"))
    assert recalled(run.agent, run.policy) == pytest.approx(share, abs=0.1 * (share < 1))


def test_a_replay_gives_what_was_played_across_the_ends_of_episodes():
    network = Network(
        Box(-1, 1, (2,)), 3, (4,), "small", np.float32, None, Layers, output_scale=1, gru=True
    )
    weights, seen = network.init(KEY), jax.random.normal(KEY, (5, 2, 2), jnp.float32)
    blank = memory = jax.tree.map(lambda x: jnp.stack([x, x]), network.first_memory())
    played = []
    for step, batch in enumerate(seen):
        *results, memory = network.play(weights, batch, memory)
        memory = (
            jax.tree.map(lambda a, b: a.at[0].set(b[0]), memory, blank) if step == 2 else memory
        )
        played.append(results)
    outputs, memos = jax.tree.map(lambda *each: jnp.concatenate(each), *played)

    def replayed(seen):
        return network.replay(weights, seen.reshape(10, 2), memos, KEY, 5)

    np.testing.assert_allclose(replayed(seen), outputs, atol=1e-6)
    reaches = jax.grad(lambda seen: replayed(seen)[-2:].sum())(seen).any(-1)
    assert reaches.T.tolist() == [[False] * 3 + [True] * 2, [True] * 5]


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (lambda: DQN(Recall(), network=Lstm), "keeps no memory"),
        (lambda: PPO(Recall(), network=Lstm, memory="gru"), "first_memory"),
        (lambda: PPO(Recall(), memory="gru", num_envs=6), "must divide num_envs"),
    ],
)
def test_a_memory_that_cannot_work_is_refused(agent, cause):
    with pytest.raises(InputError, match=cause):
        jax.eval_shape(agent().train, KEY, None)


def test_a_policy_has_a_key_and_sees_no_table():
    class Drawing(Agent):
        init = update = steps_per_update = None

        def policy(self, weights, key, observation, memory):
            kinds = set(map(type, jax.tree.leaves(self.outline.data)))
            assert kinds == {jax.ShapeDtypeStruct}
            return self.env.action_space(self.outline).sample(key), memory

    steps = Drawing(coding).play({}, KEY, coding.Params(toys.coding_dataset()))[1]
    assert len(set(steps.action.tolist())) > 1
