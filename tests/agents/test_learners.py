import re
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import toys

from agents.all_actions import AllActions
from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.training.engine import Engine
from agents.world_model import WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import Box, InputError

KEY = jax.random.key(0)
SMALL = {"num_envs": 16, "hidden": (32,), "learning_rate": 1e-2}


def trained(agent, params):
    return jax.jit(agent.train)(KEY, params)[0].policy


@pytest.mark.parametrize(
    "agent",
    [
        PQN(coding, total_steps=30_000, discount=0, dueling=True, **SMALL),
        DQN(coding, total_steps=20_000, discount=0, dueling=True, double=True, **SMALL),
        PPO(coding, total_steps=30_000, discount=0, **SMALL),
        AllActions(coding, total_steps=30_000, **SMALL),
    ],
    ids=lambda agent: type(agent).__name__,
)
def test_it_beats_every_constant_qp_on_unseen_pictures(agent):
    train, test = toys.coding_dataset(24).split()
    policy = trained(agent, coding.Params(train, features_only=True))
    params = coding.Params(test, features_only=True)
    played = jax.vmap(lambda i: agent.play(policy, KEY, params, index=i)[1].reward.mean())
    rewards = test.bpp[:, :1] - test.bpp - 0.1 * test.distortions["custom"]
    constant, optimum = rewards.mean((0, 2)).max(), rewards.max(1).mean()
    assert played(np.arange(len(test))).mean() > (constant + optimum) / 2


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("kind", [PQN, DQN, PPO])
def test_values_bootstrap_through_a_time_limit_from_the_final_observation(kind, truncates):
    """Every step pays 1, so at a discount of 0.5 a state is worth 1 only if it is the last."""

    @dataclass(frozen=True)
    class Blind(toys.Counter):
        def _timestep(self, count, reward):
            timestep = super()._timestep(count, reward)
            return timestep._replace(observation=timestep.observation * 0)

    agent = kind(Blind(1, truncates), total_steps=40_000, discount=0.5, **SMALL)
    policy, seen = trained(agent, None), np.zeros(1, np.float32)
    value = (
        agent._critic(None).apply(policy["critic"], seen)
        if kind is PPO
        else agent._q(policy, seen, None)
    )
    np.testing.assert_allclose(value.max(), 2 if truncates else 1, atol=0.1)


@dataclass(frozen=True)
class Aim(toys.Counter):
    """Pays most for the action 0.7."""

    def step(self, count, action, params):
        count, timestep = super().step(count, action, params)
        return count, timestep._replace(reward=-timestep.reward * abs(action[0] - 0.7))

    def action_space(self, params):
        return Box(-1, 1, (1,))


def test_ppo_learns_a_continuous_action_for_several_seeds_in_one_vmap():
    agent = PPO(Aim(), total_steps=20_000, discount=0, **SMALL)
    states, metrics = jax.jit(jax.vmap(agent.train, (0, None)))(jax.random.split(KEY, 2), None)
    actions = jax.vmap(agent.act, (0, None, None))(states.policy, np.ones(1, np.float32), None)
    np.testing.assert_allclose(actions, 0.7, atol=0.1)
    assert metrics["return"].shape == (2, agent.num_updates(None)) and actions[0] != actions[1]


def test_an_agent_that_cannot_handle_a_space_says_so():
    with pytest.raises(InputError, match=r"PQN needs Discrete actions, but .* are Box"):
        PQN(Aim()).init(KEY, None)


def test_dqn_stores_no_pixels():
    params = coding.Params(toys.coding_dataset())
    state = jax.eval_shape(DQN.paper(coding).init, KEY, params)
    stored = sum(
        leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state.experience.buffer)
    )
    assert stored / 50_000 < 100


def test_the_pixel_agent_learns_to_find_the_foreground_in_3d():
    bright = (
        np.random.RandomState(0).rand(200, 4, 4, 4).repeat(2, 1).repeat(2, 2).repeat(2, 3) > 0.5
    )
    train, test = coloring.Dataset.from_arrays(bright, bright).split()
    options = {"steps": 2, "ring_radii": 2, "score_all": True}
    agent = PixelA2C(
        coloring,
        total_steps=800,
        learning_rate=1e-2,
        widths=(8, 8),
        step_widths=(8,),
        attention=True,
        discount=0,
    )
    policy, params = (
        trained(agent, coloring.Params(train, **options)),
        coloring.Params(test, **options),
    )
    first = agent.play(policy, KEY, params, index=0)[1].action[0]
    assert np.mean(first == test.labels[0]) > 0.9


def tiles():
    return coding.Params(toys.coding_dataset())


def cells():
    return coloring.Params(
        coloring.touching_cells(2, (16, 16), 3), ring_radii=2, half_resolution=True
    )


@pytest.mark.parametrize(
    ("learner", "make"),
    [
        (PQN(coding, precision="bfloat16"), tiles),
        (DQN.paper(coding, precision="bfloat16"), tiles),
        (PPO(coding), tiles),
        (AllActions(coding), tiles),
        (Hierarchy(coding), tiles),
        (PixelA2C(coloring, precision="bfloat16", widths=(8, 8), attention=True), cells),
        (
            WorldModel(precision="bfloat16"),
            lambda: sequences.Episodes(*toys.paddle_game(), toys.PLAIN),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_update_lowers_for_tpu(learner, make):
    engine = Engine(learner, make(), range(1))
    exported = jax.export.export(engine._chunk, platforms=["tpu"])
    text = exported(engine.layout(), engine.params, np.int32(1)).mlir_module()
    assert not re.search(f"{toys.UNFIT_FOR_TPU}|all_gather|all_to_all", text)
    assert ("bf16" in text) == (getattr(learner, "precision", None) == "bfloat16")
