"""The stream's rules, against a plain statement of them."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxenv import coding
from jaxenv.coding import stream
from jaxenv.core import InputError, rollout
from jaxenv.testing import check_env

DATA = coding.cid22_dataset("test").subset(slice(6))
PARAMS = stream.Params(DATA, length=5, period=2, capacity=2, drop_distortion=70)
KEY = jax.random.key(0)


def by_the_rules(pictures, rates, actions):
    """Each picture's credit and distortion, and how many were dropped."""
    level, credits, distortions, dropped = 0.25, [], [], 0
    for number, (picture, chosen) in enumerate(zip(pictures, actions, strict=True)):
        level = min(level + 0.25 * rates[number // 2], 0.5)
        credits.append(level)
        size, distortion = (
            table[picture, chosen, np.arange(49)].mean()
            for table in (DATA.bpp, DATA.distortions["calibrated"])
        )
        fits = size <= level
        level, dropped = level - size * fits, dropped + (not fits)
        distortions.append(distortion if fits else 70)
    return np.array(credits), np.array(distortions), dropped


@jax.jit
def played(pictures, rates, actions):
    def policy(key, seen, t):
        return actions.ravel()[t], t + 1

    options = {"pictures": pictures, "rates": rates, "memory": 0, "record": lambda _, t: t}
    return rollout(stream, policy, KEY, PARAMS, **options)[1]


@settings(max_examples=40)
@given(st.integers(0, 2**31 - 1))
def test_rewards_drops_and_what_is_seen(seed):
    random = np.random.RandomState(seed)
    pictures, rates = random.randint(6, size=5), random.lognormal(0, 1, 3).astype(np.float32)
    actions = random.randint(3, 10, (5, 1)) + random.randint(3, size=(5, 49))
    credits, distortions, dropped = by_the_rules(pictures, rates, actions)
    steps = jax.device_get(played(pictures, rates, actions))
    np.testing.assert_allclose(steps.reward.reshape(5, 49).sum(1), -distortions / 5, rtol=1e-4)
    assert steps.info["dropped"][-1] == dropped and steps.terminated.sum() == 1
    starts = steps.observation.features[48:-1:49]
    np.testing.assert_array_equal(starts[:, :10], DATA.cues[pictures[1:], 0])
    np.testing.assert_allclose(np.exp(starts[:, 10]) - 0.02, rates[[0, 1, 1, 2]], rtol=1e-4)
    np.testing.assert_allclose(starts[:, 14], credits[1:] / 0.5, atol=1e-5)


def test_the_agent_never_sees_the_future():
    actions, rates = np.full((5, 49), 8), np.ones(3, np.float32)
    one = played(np.array([0, 1, 2, 3, 4]), rates, actions).observation.features
    other = played(np.array([0, 1, 5, 5, 5]), rates * [1, 3, 3], actions).observation.features
    assert (one[:97] == other[:97]).all() and (one[97] != other[97]).any()


def test_drawn_rates_are_log_normal_with_a_mean_of_one():
    rates = jax.vmap(lambda key: stream.reset(key, PARAMS)[0].rates)(jax.random.split(KEY, 4000))
    assert rates.mean() == pytest.approx(1, abs=0.02)
    assert np.log(rates).std() == pytest.approx(0.5, abs=0.02)


def test_every_layout_keeps_the_promises(tuned_for):
    check_env(stream, stream.Params(DATA, length=3, period=2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: stream.Params(DATA, link_rate=0), "link_rate must be above 0"),
        (lambda: stream.Params(DATA, length=1.5), "whole"),
        (lambda: stream.Params(DATA, link_rat=1), "did you mean 'link_rate'"),
        (lambda: stream.Params(coding.sample_dataset()), "distortion table"),
        (lambda: stream.reset(KEY, PARAMS, pictures=[0, 1, 2, 3, 6]), "pictures must be one of"),
        (lambda: stream.reset(KEY, PARAMS, rates=[1.0]), "rates must have shape"),
        (lambda: stream.step(stream.reset(KEY, PARAMS)[0], 12, PARAMS), "action"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(InputError, match=words):
        call()


def test_a_bad_traced_action_or_picture_poisons_the_reward():
    good, rates = (np.zeros(5, int), np.full((5, 49), 8)), np.ones(3, np.float32)
    assert np.isnan(played(good[0] + 6, rates, good[1]).reward).all()
    assert np.isnan(played(good[0], rates, good[1] + 4).reward).all()
