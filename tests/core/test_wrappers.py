import jax
import numpy as np
import pytest
from toys import Counter

from jaxenv.core import AutoReset, Box, Discrete, MultiBinary, rollout


@pytest.mark.parametrize("truncates", [False, True])
@pytest.mark.parametrize("num_envs", [None, 2])
def test_auto_reset_keeps_the_final_observation_and_the_kind_of_end(truncates, num_envs):
    env, action = AutoReset(Counter(3, truncates), num_envs), np.zeros(num_envs or (), int)
    steps = rollout(env, lambda *_: action, jax.random.key(0), None, 7, record=lambda _, t: t)[1]
    steps = jax.tree.map(lambda leaf: leaf.reshape(7, -1)[:, 0].tolist(), steps)
    assert steps.observation == [1, 2, 0, 1, 2, 0, 1]
    assert steps.info["final_observation"] == [1, 2, 3, 1, 2, 3, 1]
    assert (steps.truncated if truncates else steps.terminated) == [0, 0, 1, 0, 0, 1, 0]
    assert not any(steps.terminated if truncates else steps.truncated)
    assert steps.reward == [1] * 7


@pytest.mark.parametrize(
    "space",
    [
        Discrete(3),
        MultiBinary((2, 3)),
        Box(0, 255, (4,), np.uint8),
        Box(np.array([-1, -np.inf]), np.array([2, np.inf]), (2,)),
    ],
)
def test_samples_lie_in_their_space(space):
    samples = jax.vmap(space.sample)(jax.random.split(jax.random.key(0), 50))
    assert samples.dtype == space.dtype and len(np.unique(samples)) > 1
    assert all(map(space.contains, np.asarray(samples)))
    assert not space.contains(np.full(space.shape, 300))
