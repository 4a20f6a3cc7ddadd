"""Two outside learners, unmodified, train on coding: one through each adapter.

Usage: python examples/outside_learners.py sb3     (after pip install stable-baselines3)
   or: python examples/outside_learners.py rejax   (install it as benchmarks/ppo.py says)
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxenv import coding
from jaxenv.core import rollout

# General-purpose networks do better on the 15 features than on 8,207 unscaled values.
SETTINGS: dict[str, Any] = {"features_only": True, "distortion": "task"}
TRAIN, TEST = coding.sample_dataset("train"), coding.sample_dataset("test")


def with_stable_baselines() -> float:
    """PPO through the Gymnasium adapter; its mean return on the unseen pictures."""
    import gymnasium
    from stable_baselines3 import PPO

    import jaxenv.adapters.gymnasium  # noqa: F401

    train, test = (
        gymnasium.make("jaxenv/Coding-v0", dataset=dataset, flatten=True, **SETTINGS)
        for dataset in (TRAIN, TEST)
    )
    model, total = PPO("MlpPolicy", train, gamma=0.0, seed=0).learn(20_000), 0.0
    for index in range(len(TEST)):
        seen, done = test.reset(options={"index": index})[0], False
        while not done:
            seen, reward, done, *_ = test.step(model.predict(seen, deterministic=True)[0])
            total += float(reward)
    return total / len(TEST)


def with_rejax() -> float:
    """PPO through the gymnax adapter; its mean return on the unseen pictures."""
    import rejax

    from jaxenv.adapters.gymnax import to_gymnax, with_one_done_flag

    env, params = to_gymnax(coding, coding.Params(TRAIN, **SETTINGS))
    learner = rejax.PPO.create(
        env=with_one_done_flag(env),
        env_params=params,
        gamma=0.0,
        learning_rate=3e-3,
        normalize_observations=True,
    )
    act = learner.make_act(jax.jit(learner.train)(jax.random.PRNGKey(0))[0])
    return mean_return(lambda key, seen: act(coding.flatten(seen), key))


def mean_return(policy: Callable[..., object]) -> float:
    """Of a JAX policy, on the unseen pictures."""
    params, key = coding.Params(TEST, **SETTINGS), jax.random.key(0)
    play = jax.vmap(lambda index: rollout(coding, policy, key, params, index=index)[1].reward.sum())
    return float(play(np.arange(len(TEST))).mean())


if __name__ == "__main__":
    learners = {"sb3": with_stable_baselines, "rejax": with_rejax}
    if sys.argv[1:] not in ([name] for name in learners):
        sys.exit(__doc__)
    at_random = mean_return(lambda key, _: jax.random.randint(key, (), 0, 30))
    print(f"random: {at_random:.1f}, trained: {learners[sys.argv[1]]():.1f}")
