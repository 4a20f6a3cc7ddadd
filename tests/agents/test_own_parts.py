"""A user's network, optimizer, environment and agent, from Python and from the command."""

import dataclasses
import json
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from flax import nnx

from agents import recording, runs
from agents.all_actions import AllActions
from agents.dqn import DQN
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.segmentation import segment
from agents.training import fit
from agents.world_model import LearnedEnv, LearnedParams, WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import InputError, add_reward

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
KEY = jax.random.key(0)
PARAMS = coding.Params(toys.coding_dataset(8), features_only=True)
SMALL = {"num_envs": 16, "rollout_steps": 6, "total_steps": 96 * 150, "learning_rate": 0.05}


class Linen(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, observation):
        return nn.Dense(self.outputs, name="mine")(observation.features[:, :11])


class NNX(nnx.Module):
    def __init__(self, outputs, rngs):
        self.mine = nnx.List([nnx.Linear(11, outputs, rngs=rngs)])

    def __call__(self, observation):
        return self.mine[0](observation.features[:, :11])


def wanted(state, action, timestep, params):
    """Outweighs the usual reward: action 3 where the mask is empty, and 20 elsewhere."""
    is_empty = coding.observe(state, params).features[10] == 0
    return 30.0 * (action == jnp.where(is_empty, 3, 20)) - timestep.reward


@pytest.mark.parametrize(
    ("kind", "network", "options"),
    [
        (PQN, Linen, {"discount": 0.0, "dueling": True, "optimizer": optax.adam}),
        (DQN, NNX, {"discount": 0.0, "optimizer": optax.adam(0.3), "capacity": 9999}),
        (PPO, NNX, {"discount": 0.0, "entropy_weight": 0.3}),
        (AllActions, Linen, {"entropy_weight": 30.0}),
    ],
)
def test_an_own_network_learns_an_own_reward(kind, network, options):
    agent = kind(add_reward(coding, wanted), network=network, **SMALL, **options)
    policy = jax.jit(agent.train)(KEY, PARAMS)[0].policy
    assert all(
        "mine" in jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(policy)
    )
    played = jax.vmap(lambda i: agent.play(policy, KEY, PARAMS, index=i)[1])(np.arange(8))
    assert played.reward.mean() > 28 and {3, 20} <= set(played.action.ravel().tolist())


def test_an_own_optimizer_takes_exactly_its_own_steps():
    def step(optimizer, **options):
        agent = PQN(coding, network=NNX, optimizer=optimizer, epochs=1, minibatches=1, **options)
        state = agent.init(KEY, PARAMS)
        after = jax.jit(agent.update)(state, PARAMS)[0].policy
        return np.hstack([x.ravel() for x in jax.tree.leaves(optax.tree.sub(after, state.policy))])

    plain = step(optax.sgd(1.0))
    np.testing.assert_allclose(step(optax.sgd, learning_rate=0.5), plain / 2, atol=1e-5)
    np.testing.assert_allclose(
        step(optax.lion(0.1, weight_decay=0)), 0.1 * np.sign(plain), atol=1e-5
    )
    assert plain.any()


def test_an_nnx_network_starts_from_each_seed_and_a_folder_says_what_to_pass(tmp_path):
    agent = PQN(coding, network=NNX, optimizer=optax.lion(1e-4), total_steps=1)
    with pytest.warns(UserWarning, match="scales its steps by 0.5, 0.0005"):
        result = fit(agent, PARAMS, seeds=2, sweep={"learning_rate": [1e-3, 1e-6]}, folder=tmp_path)
    kernels = result.policies["params"]["mine"]["0"]["kernel"]
    assert 0 < abs(kernels[0] - kernels[2]).max() < 0.01 < abs(kernels[0] - kernels[1]).max()
    with pytest.raises(InputError, match=r"pass --network .*:NNX, or give runs\.load network="):
        runs.load(tmp_path)
    run = runs.load(tmp_path, network=NNX)
    seen = coding.reset(KEY, PARAMS)[1].observation
    assert run.agent.act(run.policy, seen, PARAMS) == agent.act(result.policy, seen, PARAMS)
    with pytest.raises(InputError, match=r"optimizer was .*-0\.0001.* is now .*-0\.0002"):
        other = dataclasses.replace(agent, optimizer=optax.lion(2e-4))
        fit(other, PARAMS, seeds=2, folder=tmp_path)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Linen(30), "pass its class"),
        (lambda outputs: Linen(3), r"must give shape \(64, 30\), not \(64, 3\)"),
        (lambda outputs: outputs, "Linen or NNX module, not int"),
    ],
)
def test_a_bad_network_is_explained(network, message):
    with pytest.raises(InputError, match=message):
        fit(PQN(coding, network=network), PARAMS)


def test_an_own_pixel_network_goes_from_fit_to_segment_and_evaluate():
    bright = np.random.RandomState(0).rand(12, 4, 4).repeat(4, 1).repeat(4, 2) > 0.5
    train, test = coloring.Dataset.from_arrays(bright, bright).split()
    params = coloring.Params(train, steps=1, ring_radii=2, score_all=True)
    agent = PixelA2C(coloring, network=nn.Dense, total_steps=400, learning_rate=0.1)
    result = fit(agent, params, progress=False)
    found = segment(test.images[0], result, min_pixels=1)
    np.testing.assert_array_equal(found > 0, test.labels[0] > 0)
    report = runs.evaluate(result, test_data=test)
    assert report.table["agent"]["aji"] > 0.2 and "tuned on these images" in report.notes[0]


class Still(nn.Module):
    """A world model in which only the reward depends on the action."""

    width: int

    @nn.compact
    def __call__(self, memory, frame, action, imagined):
        return memory, 8.0 * frame - 4, nn.Dense(1)(action)[:, 0]


def test_an_own_world_model_pays_an_agent_whose_result_records_a_real_game(tmp_path):
    states, actions, _ = toys.paddle_game()
    episodes = sequences.Episodes(states, 5 * actions, actions, toys.PLAIN)
    model = fit(
        WorldModel(network=Still, total_steps=4800, learning_rate=0.1), episodes, progress=False
    )
    assert runs.evaluate(model, test_data=episodes).table["model"]["F1 at 1"] < 0.7
    player = PQN(LearnedEnv(model.agent, 4), total_steps=8192, discount=0.0, learning_rate=0.01)
    result = fit(player, LearnedParams(episodes, model.policy), progress=False)
    recording.record("ALE/Pong-v5", tmp_path / "game", 1, 4, run=result, epsilon=0, progress=False)
    assert np.load(tmp_path / "game/actions.npy").tolist() == [[5] * 4]


MINE = """
import dataclasses, pathlib, typing
import flax.linen as nn, jax, jax.numpy as jnp, toys
from agents.pqn import PQN
from agents.training import Agent, Mean

pathlib.Path("imported").touch()

class Parity(toys.Counter):
    version = "v7"

    def step(self, count, action, params):
        after, timestep = super().step(count, action, params)
        return after, timestep._replace(reward=timestep.reward * params * (action == count % 2))

    def default_params(self):
        return jnp.float32(2)

class Net(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, seen):
        return nn.Embed(4, self.outputs)(seen[:, 0].astype(int))

class Table(typing.NamedTuple):
    actions: jax.Array

class Found(typing.NamedTuple):
    policy: Table
    key: jax.Array

@dataclasses.dataclass(frozen=True, kw_only=True)
class Knowing(Agent):
    first: int = 1
    "The first action."

    def init(self, key, params):
        return Found(Table(jnp.array([self.first, 1, 0, 0])), jax.random.key(0))

    def update(self, state, params):
        return state, {"calls": Mean(1.0)}

    def act(self, policy, observation, params):
        return policy.actions[observation[0].astype(int)]

    def steps_per_update(self, params):
        return 10

@dataclasses.dataclass(frozen=True, kw_only=True)
class Shorter(PQN):
    rollout_steps: int = 9
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(MINE)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("mine", None)


def score_of(run):
    return json.loads((run / "summary.json").read_text())["scores"]["agent"]["return"]


def test_the_command_trains_an_own_environment_with_an_own_network(mine, cli, refused):
    own = ("--network", "mine:Net", "--optimizer", "optax:adam", "-o", "run")
    printed = cli(
        "train",
        "mine:Parity",
        "--agent",
        "ppo",
        "--total-steps",
        30_000,
        "--learning-rate",
        0.02,
        *own,
    )
    assert (
        score_of(mine / "run") == 6
        and runs.RunFolder("run").config()["environment_version"] == "v7"
    )
    del sys.modules["mine"]
    (mine / "imported").unlink()
    assert "pass --env mine:Parity --network mine:Net" in refused("evaluate", "run")
    assert "ppo on mine:Parity: finished" in cli("inspect", "run") and "test return" in cli(
        "report", "run"
    )
    assert not (mine / "imported").exists()
    assert cli("evaluate", "run", "--env", "mine:Parity", "--network", "mine:Net") in printed
    assert "--network mine:Net" in refused("train", "mine:Parity", "-o", "run", "--resume")
    assert "31,744 steps" in cli("train", "mine:Parity", "--resume", "--total-steps", 31_000, *own)


@pytest.mark.filterwarnings("error:Could not resolve")
def test_the_command_trains_an_own_agent_with_its_own_flags(mine, cli):
    command = ("train", "mine:Parity", "--agent", "mine:Knowing", "-o", "run")
    printed = cli(*command, "--first", 0, "--total-steps", 20)
    assert score_of(mine / "run") == 6
    assert cli("evaluate", "run", "--env", "mine:Parity", "--agent", "mine:Knowing") in printed
    cli(*command, "--resume", "--total-steps", 40)
    assert score_of(mine / "run") == 6 and len(runs.RunFolder("run").metrics()) == 4


def test_a_subclass_keeps_the_tasks_tuning_but_for_its_own_defaults(mine):
    from agents.cli import flags

    learner = flags.parse(["coding", "--agent", "mine:Shorter"]).learner.resolved(PARAMS)
    assert (type(learner).__name__, learner.rollout_steps, learner.discount) == ("Shorter", 9, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("mine:Partiy",), "did you mean 'Parity'"),
        (("yours:Parity",), "no module yours"),
        (("mine:Net",), "give it defaults"),
        (("mine:jax",), "lacks reset"),
        (("mine:Parity", "--agent", "mine:Net"), "subclass of agents.training.Agent"),
        (("mine:Parity", "--agent", "hierarchy", "--network", "mine:Net"), "takes no --network"),
        (("mine:Parity", "--sweep", "learning_rate"), "name=number,number"),
    ],
)
def test_a_bad_name_gets_one_line(mine, refused, arguments, message):
    assert message in refused("train", *arguments)


def test_a_folder_cannot_make_gymnasium_import_a_module(mine, first_gym_config):
    with pytest.raises(InputError, match="pass --env gym:mine:Game-v0"):
        runs.load(first_gym_config)
    assert not (mine / "imported").exists()


@pytest.fixture
def first_gym_config(tmp_path):
    config = runs.shipped().config | {"environment": "gym:mine:Game-v0", "format_version": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path
