import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxenv
from agents.common.actors import Collector
from agents.dqn import DQN
from agents.pqn import PQN
from agents.training import fit


def explored(allowed):
    env, params = jaxenv.make("Coding-v0")
    collector, key = Collector(env, 100, params), jax.random.key(0)
    values = jnp.tile(-jnp.abs(jnp.arange(12.0) - 6), (100, 1))
    start = collector.start(key)
    return collector.explore(start, lambda *_: (values, None, None), 1, key, 40, allowed, 1 / 6)[
        1
    ].action


def test_random_actions_are_normal_around_the_best():
    actions = explored(None)
    assert (actions.mean(), actions.std()) == pytest.approx((6, 2), abs=0.1)


def test_they_keep_to_the_allowed_actions():
    assert set(np.unique(explored(lambda values: values >= -1))) == {5, 6, 7}


@pytest.mark.parametrize("agent", [PQN, DQN])
def test_q_learning_comes_to_keep_a_budget_on_every_seed(agent, optimized):
    env, params = jaxenv.make("CodingBudget-v0")
    run = fit(agent(env, total_steps=300_000), params, seeds=3)
    for each in jaxenv.evaluate("CodingBudget-v0", run, split="validation").each:
        assert each["within_budget"] > 0.9 and each["score"] > -1  # a runaway scores about -800
