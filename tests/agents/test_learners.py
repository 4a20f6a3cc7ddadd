import re
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.all_actions import AllActions
from agents.common.returns import lambda_returns
from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.training.programs import Programs
from agents.world_model import WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import Box, InputError, mesh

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
    assert share_of_gap(agent, policy, test, features_only=True) > 0.5


def share_of_gap(agent, policy, test, **options):
    """0 for the best constant action, and 1 for the optimum."""
    params = coding.Params(test, **options)
    played = jax.vmap(lambda i: agent.play(policy, KEY, params, index=i)[1].reward.mean())
    rewards = test.bpp[:, :1] - test.bpp - 0.1 * test.distortions["custom"]
    constant, optimum = rewards.mean((0, 2)).max(), rewards.max(1).mean()
    return (played(np.arange(len(test))).mean() - constant) / (optimum - constant)


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize(
    ("kind", "platform"), [(PQN, "cpu"), (DQN, "cpu"), (PPO, "cpu"), (PQN, "gpu"), (DQN, "gpu")]
)
def test_values_bootstrap_through_a_time_limit_from_the_final_observation(
    kind, platform, truncates, monkeypatch
):
    """Every step pays 1, so at a discount of 0.5 a state is worth 1 only if it is the last."""
    monkeypatch.setenv("JAXENV_TUNE_FOR", platform)

    @dataclass(frozen=True)
    class Blind(toys.Counter):
        def _timestep(self, count, reward):
            timestep = super()._timestep(count, reward)
            return timestep._replace(observation=timestep.observation * 0)

    agent = kind(Blind(1, truncates), total_steps=40_000, discount=0.5, **SMALL)
    policy, seen = trained(agent, None), np.zeros(1, np.float32)
    value = (
        agent.value(policy, seen, None)
        if kind is PPO
        else agent.network_for(None).apply(policy, seen)
    )
    np.testing.assert_allclose(value.max(), 2 if truncates else 1, atol=0.1)


@dataclass(frozen=True)
class Aim(toys.Counter):
    """Pays most for the action 0.7 at the first step, 0 at the second and -0.7 at the third."""

    def step(self, count, action, params):
        after, timestep = super().step(count, action, params)
        return after, timestep._replace(
            reward=-timestep.reward * abs(action[0] - 0.7 * (1 - count))
        )

    def action_space(self, params):
        return Box(-1, 1, (1,))


def test_ppo_learns_a_continuous_action_for_several_seeds_in_one_vmap():
    agent = PPO(Aim(), total_steps=20_000, discount=0, **SMALL)
    states, metrics = jax.jit(jax.vmap(agent.train, (0, None)))(jax.random.split(KEY, 2), None)
    seen = np.float32([[0], [1], [2]])
    actions = jax.vmap(agent.act, (0, None, None))(states.policy, seen, None)[..., 0]
    np.testing.assert_allclose(actions, [[0.7, 0, -0.7]] * 2, atol=0.15)
    assert metrics["return"].shape == (2, agent.num_updates(None)) and np.ptp(actions, 0).all()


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
    options = {"preset": "cremi", "steps": 2, "ring_radii": 2, "score_all": True}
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
    first = agent.play(jax.device_get(policy), KEY, params, index=0)[1].action[0]
    assert np.mean(first == (test.labels[0] > 0)) > 0.9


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
def test_an_update_lowers_for_tpu(learner, make, monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "tpu")
    params, programs = make(), Programs(learner, 1, mesh.all_devices())
    keys = np.zeros((1, 1, 2), np.uint32)
    state = programs.init.trace(keys, params, {}).out_info
    exported = jax.export.export(programs.chunk, platforms=["tpu"])
    text = exported(state, params, {}, np.int32(1)).mlir_module()
    assert not re.search(f"{toys.UNFIT_FOR_TPU}|all_gather|all_to_all", text)
    assert ("bf16" in text) == (not isinstance(learner, Hierarchy))
    # A TPU would round the inputs of any other float32 product to bfloat16.
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    in_float32 = [line for line in products if "bf16" not in line]
    assert in_float32 or isinstance(learner, WorldModel)
    assert all("HIGHEST" in line for line in in_float32 if not isinstance(learner, PixelA2C))


def test_in_bfloat16_the_values_of_neighboring_qps_stay_apart():
    params, agent = tiles(), PQN(coding, precision="bfloat16", dueling=True)
    policy = agent.network_for(params).init(KEY)
    policy["params"]["Dense_4"]["bias"] += (
        100  # the state's value, beside which actions differ little
    )
    values = agent.network_for(params).apply(policy, coding.reset(KEY, params)[1].observation)
    assert values.min() > 99 and len(np.unique(values)) > 25


@settings(max_examples=15)
@given(
    st.integers(0, 999), st.sampled_from([0.0, 0.5, 0.99, 1.0]), st.sampled_from([0.0, 0.8, 1.0])
)
def test_lambda_returns_and_gae_follow_their_definitions(seed, gamma, lam):
    random = np.random.RandomState(seed)
    reward, value, following = random.randn(3, 9, 4).astype(np.float32)
    terminated, truncated = random.rand(2, 9, 4) < 0.2
    ended = terminated | truncated
    following[:-1] = np.where(ended[:-1], following[:-1], value[1:])
    targets = lambda_returns(reward, terminated, truncated, following, gamma, lam)
    errors = reward + gamma * following * ~terminated - value
    for t, episode in np.ndindex(reward.shape):
        last = next((k for k in range(t, 9) if ended[k, episode]), 8)
        n = np.arange(last - t + 1)
        advantage = ((gamma * lam) ** n * errors[t + n, episode]).sum()
        n_step = np.cumsum(gamma**n * reward[t + n, episode])
        n_step += gamma ** (n + 1) * (following * ~terminated)[t + n, episode]
        weights = np.append((1 - lam) * lam ** n[:-1], lam ** n[-1])
        assert targets[t, episode] == pytest.approx(weights @ n_step, abs=1e-4)
        assert targets[t, episode] - value[t, episode] == pytest.approx(advantage, abs=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_it_learns_what_only_the_pixels_show(precision, monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "cpu" if precision == "float32" else "tpu")
    arrays = toys.coding_arrays(24, (1, 2))
    arrays["luma"], arrays["masks"] = arrays["masks"], 0 * arrays["masks"]
    train, test = coding.Dataset.from_arrays(**arrays).split()
    agent = PQN(
        coding, total_steps=12_000, rollout_steps=8, epochs=1, discount=0, dueling=True, **SMALL
    )
    assert agent.dtype == precision
    assert share_of_gap(agent, trained(agent, coding.Params(train)), test) > 0.6
