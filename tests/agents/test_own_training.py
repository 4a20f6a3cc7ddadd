"""Dropout, running statistics, masks, bounds and any optimizer, with a researcher's own parts."""

import dataclasses
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from flax import nnx

from agents import reports, runs
from agents.common import gradients
from agents.dqn import DQN
from agents.networks.own import OwnNetwork
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.store import config
from agents.training import TrainingError, fit
from jaxenv import coding, coloring
from jaxenv.core import Box, Discrete, InputError, TimeStep

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
KEY = jax.random.key(0)


@dataclass(frozen=True)
class Largest:
    """One step: pick the largest of four numbers near 50. The smallest is forbidden."""

    forbidden = 0.0

    def reset(self, key, params):
        seen, no = 50 + jax.random.normal(key, (4,), jnp.float32), jnp.bool_(False)
        return (seen, no), TimeStep(seen, jnp.float32(0), no, no, {})

    def step(self, state, action, params):
        (seen, over), yes = state, jnp.bool_(True)
        reward = jnp.where(over, 0, self.reward(seen, action)).astype(jnp.float32)
        return (seen, yes), TimeStep(seen, reward, yes, ~yes, {})

    def reward(self, seen, action):
        return jnp.where(action == seen.argmin(), self.forbidden, action == seen.argmax())

    def observation_space(self, params):
        return Box(-jnp.inf, jnp.inf, (4,))

    def action_space(self, params):
        return Discrete(4)

    def max_steps(self, params):
        return 1


class Strict(Largest):
    forbidden = np.nan


class Flagged(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, seen, train: bool):
        seen = nn.BatchNorm(use_running_average=not train, momentum=0.8)(seen)
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=not train)(seen))


class Fixed(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, seen):
        seen = nn.BatchNorm(momentum=0.8)(seen, False)
        return nn.Dense(self.outputs)(nn.Dropout(0.1, deterministic=False)(seen))


class Open(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, seen):
        return nn.Dense(self.outputs)(nn.Dropout(0.1)(nn.BatchNorm(momentum=0.8)(seen)))


class Stateful(nnx.Module):
    def __init__(self, outputs, rngs):
        self.norm, self.drop = (
            nnx.BatchNorm(4, momentum=0.8, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )
        self.last, self.count = nnx.Linear(4, outputs, rngs=rngs), nnx.Variable(jnp.int32(0))

    def __call__(self, seen):
        self.count[...] += 1
        return self.last(self.drop(self.norm(seen)))


@pytest.mark.parametrize("factory", [Flagged, Fixed, Open, Stateful])
def test_dropout_and_batch_statistics_are_for_training_alone(factory):
    network, batch = OwnNetwork(factory, 4), jax.random.normal(KEY, (32, 4)) + 5
    weights, other = network.init(KEY, batch[:1]), jax.random.PRNGKey(1)
    trained = [network.apply(weights, batch, key=key) for key in (KEY, KEY, other)]
    assert (trained[0] == trained[1]).all() and (trained[0] != trained[2]).any()
    np.testing.assert_allclose(
        network.apply(weights, batch)[:1], network.apply(weights, batch[:1]), atol=1e-5
    )
    settings = gradients.GradientSettings(weight_decay=100.0)
    state = gradients.start(settings, KEY, lambda _: weights, lambda _: ())

    def loss(policy):  # two passes count as one step
        return sum(network.apply(policy, batch + k, key=KEY).sum() for k in (-1, 1)), None

    statistics = gradients.step(settings, state, loss, 0, None)[0].policy["running"]["statistics"]
    (mean,) = (v for k, v in jax.tree.leaves_with_path(statistics) if "mean" in str(k))
    np.testing.assert_allclose(mean, 0.2 * batch.mean(0), rtol=1e-5)


@pytest.mark.parametrize(("kind", "network"), [(PPO, Flagged), (PQN, Stateful), (DQN, Fixed)])
def test_a_network_with_running_statistics_learns_and_is_stored(kind, network, tmp_path):
    agent = kind(Largest(), network=network, total_steps=20_000, learning_rate=0.02)
    fit(agent, None, folder=tmp_path, progress=False)
    run, seen = runs.load(tmp_path, env=Largest, network=network), jax.random.normal(KEY, (200, 4))
    assert (run.agent.act(run.policy, 50 + seen, None) == seen.argmax(1)).mean() > 0.8


def test_a_pixel_network_keeps_running_statistics_too():
    params = coloring.Params(coloring.touching_cells(2, (8, 8), 2), steps=2, ring_radii=2)
    agent = PixelA2C(coloring, network=Open)
    state = jax.jit(lambda key: agent.update(agent.init(key, params), params)[0])(KEY)
    assert state.policy["running"]["statistics"]["batch_stats"]["BatchNorm_0"]["mean"][0] > 0.01


class Remembering(nnx.Module):
    def __init__(self, outputs, rngs):
        self.last, self.memory = nnx.Linear(4, outputs, rngs=rngs), nnx.Variable(jnp.zeros((1, 4)))

    def __call__(self, seen):
        self.memory = nnx.Variable(self.memory[...] + seen)
        return self.last(self.memory[...])


def test_a_memory_for_each_sample_is_refused():
    with pytest.raises(InputError, match="keeps memory for each sample"):
        fit(PPO(Largest(), network=Remembering), None)


class Masked(nn.Module):
    outputs: int

    @nn.compact
    def __call__(self, seen):
        values = nn.Dense(self.outputs)(seen - 50)
        is_forbidden = jnp.arange(4 - self.outputs, 4) == seen.argmin(-1)[:, None]
        return jnp.where(is_forbidden & (self.outputs > 1), -jnp.inf, values)


@pytest.mark.parametrize(("kind", "options"), [(PPO, {}), (PQN, {"dueling": True}), (DQN, {})])
def test_masked_actions_are_never_played_and_the_rest_are_learned(kind, options):
    agent = kind(Strict(), network=Masked, total_steps=20_000, learning_rate=0.02, **options)
    assert fit(agent, None, progress=False).scores[0] > 0.7


@dataclass(frozen=True)
class Dial(Largest):
    low: float
    high: float
    best: float
    dtype: type = np.float32

    def reward(self, seen, action):
        return -jnp.abs(action[0] - self.best) / min(self.high - self.low, 4)

    def action_space(self, params):
        return Box(self.low, self.high, (1,), self.dtype)


@pytest.mark.parametrize(
    ("dial", "tolerance"),
    [
        (Dial(1e-4, 3e-4, 2.6e-4), 2e-5),
        (Dial(900, np.inf, 902), 0.3),
        (Dial(-99, -95, -96, np.int32), 0),
    ],
)
def test_ppo_explores_a_box_wherever_it_lies(dial, tolerance):
    agent = PPO(dial, total_steps=30_000, learning_rate=0.01, hidden=(4,))
    policy = jax.jit(agent.train)(KEY, None)[0].policy
    assert abs(agent.act(policy, jnp.full(4, 50.0), None)[0] - dial.best) <= tolerance


def minimized(optimizer, steps=40):
    """Two numbers after some annealed steps toward (1, -2)."""
    settings = gradients.GradientSettings(optimizer=optimizer, learning_rate=0.2)

    def loss(policy):
        return ((policy["w"] - jnp.array([1.0, -2.0])) ** 2).sum(), None

    def step(state, done):
        return gradients.step(settings, state, loss, done, None)[0], None

    state = gradients.start(settings, KEY, lambda _: {"w": jnp.full(2, 0.5)}, lambda _: ())
    return jax.lax.scan(step, state, jnp.arange(steps) / steps)[0].policy["w"]


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.MultiSteps(optax.sgd(0.2), 2),
        lambda rate: optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(2 * rate), 2),
        lambda rate: optax.lookahead(optax.sgd(2 * rate), 3, 0.5),
        lambda rate: optax.apply_if_finite(optax.sgd(rate), 3),
        lambda rate: optax.chain(optax.sgd(rate), optax.contrib.reduce_on_plateau()),
        optax.lbfgs(),
        optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9)),
        optax.polyak_sgd(),
        optax.contrib.sam(optax.sgd(0.2), optax.sgd(0.01), opaque_mode=True),
        optax.contrib.schedule_free_sgd,
    ],
)
def test_any_optimizer_and_wrapper_reaches_the_minimum(optimizer):
    np.testing.assert_allclose(minimized(optimizer), [1, -2], atol=0.1)


def test_an_injected_rate_anneals():
    np.testing.assert_allclose(
        minimized(optax.inject_hyperparams(optax.sgd), 3), minimized(optax.sgd, 3), rtol=1e-6
    )


def test_an_optimizer_that_copies_the_weights_starts_from_the_given_policy():
    still = optax.lookahead(optax.set_to_zero(), 2, 0.5)
    agent = PQN(Largest(), optimizer=still, total_steps=1024, hidden=(4,))
    policy = jax.tree.map(jnp.ones_like, jax.eval_shape(agent.init, KEY, None).policy)
    toys.same_trees(fit(agent, None, init=policy, progress=False).policy, policy)


def test_a_member_that_diverges_is_marked_and_the_rest_finish(tmp_path):
    agent = PQN(Largest(), optimizer=optax.sgd, total_steps=10_240, hidden=(4,))
    with pytest.warns(UserWarning, match=r"seed 0 with learning_rate=1e\+09 diverged"):
        result = fit(agent, None, sweep={"learning_rate": [1e9, 0.01]}, folder=tmp_path)
    run = runs.load(tmp_path, env=Largest)
    assert result.scores == run.scores and result.scores[0] == -np.inf < result.scores[1]
    toys.same_trees(run.policy, jax.tree.map(lambda leaf: leaf[1], result.policies))
    assert "learning_rate=1e+09 diverged" in runs.evaluate(run, pictures=True).notes[1]
    assert [row.get("diverged") for row in reports.report([tmp_path]).table.values()] == [1, None]
    with pytest.raises(TrainingError, match="became NaN"):
        fit(dataclasses.replace(agent, learning_rate=1e9), None)


def test_functions_that_differ_only_in_their_code_are_other_parts():
    def described(optimizer):
        return config.describe(PQN(Largest(), optimizer=optimizer), None, None, range(1), {})

    plus, same, minus = map(described, (lambda a: a + 1, lambda a: a + 1, lambda a: a - 1))
    assert not config.differences(plus, same)
    assert "the code of the optimizer" in config.differences(plus, minus)[0]


DATA = toys.coding_dataset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"params": DATA}, r"params must be .* coding\.Params"),
        ({"params": None}, "params must be"),
        ({"validation": "held_out.safetensors"}, "validation must be"),
        ({"learner": PQN}, "needs a learner"),
        ({"seeds": [0, 1]}, "seeds is how many"),
        ({"sweep": {"hidden": [(8,), (8, 8)]}}, "cannot sweep hidden"),
        ({"sweep": [{"learning_rate": 1e-3}]}, "must be a dict"),
    ],
)
def test_slips_in_a_call_of_fit_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        fit(**{"learner": PQN(coding), "params": coding.Params(DATA)} | arguments)
