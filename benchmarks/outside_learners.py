"""Two other libraries' PPO, unmodified, on a named task: one through each adapter.

Each needs installing: `pip install stable-baselines3`, and Rejax as `ppo.py` says.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxenv
from jaxenv import coding
from jaxenv.core.types import Json, PyTree
from jaxenv.suite.episodes import Entry
from jaxenv.suite.runs import AnyPolicy

POINTS = 5


class Point(NamedTuple):
    """A policy on the way, after so many steps and seconds of training."""

    steps: int
    seconds: float
    policy: AnyPolicy | Entry
    jit: bool = True


Trainer = Callable[[int], Iterator[Point]]
"""From a seed to a learning curve's `POINTS` policies."""


def with_rejax(task: str, config: Json) -> Trainer:
    """Through the gymnax adapter. The config holds the arguments of `rejax.PPO.create`."""
    import rejax

    from jaxenv.adapters.gymnax import to_gymnax, with_one_done_flag

    env, params = to_gymnax(*jaxenv.make(task))
    part = dict.fromkeys(("total_timesteps", "eval_freq"), config["total_timesteps"] // POINTS)
    learner = rejax.PPO.create(
        env=with_one_done_flag(env),
        env_params=params,
        skip_initial_evaluation=True,
        **config | part,
    ).replace(eval_callback=lambda *_: ())
    first = learner.init_state(jax.random.PRNGKey(0))
    train = jax.jit(lambda state: learner.train(train_state=state)[0])
    jax.block_until_ready(train(train(first)))  # compiling is not timed

    def greedy(state: PyTree) -> AnyPolicy:
        def policy(key: jax.Array, observation: coding.Observation) -> jax.Array:
            seen = learner.normalize_obs(state.obs_rms_state, coding.flatten(observation))[None]
            weights = state.actor_ts.params
            return learner.actor.apply(weights, seen, method="_action_dist").mode()[0]

        return policy

    def curve(seed: int) -> Iterator[Point]:
        state, seconds = learner.init_state(jax.random.PRNGKey(seed)), 0.0
        for _ in range(POINTS):
            start = time.perf_counter()
            state = jax.block_until_ready(train(state))
            seconds += time.perf_counter() - start
            yield Point(int(state.global_step), seconds, greedy(state))

    return curve


def with_stable_baselines(task: str, config: Json) -> Trainer:
    """Through Gymnasium. The config holds the arguments of its `PPO`, and two sizes."""
    import gymnasium
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    import jaxenv.adapters.gymnasium  # noqa: F401

    settings = dict(config)
    total, count = settings.pop("total_timesteps"), settings.pop("n_envs")
    one = gymnasium.make(f"jaxenv/{task}", flatten=True)

    def curve(seed: int) -> Iterator[Point]:
        envs = DummyVecEnv([lambda: copy.deepcopy(one)] * count)
        scaled = VecNormalize(envs, gamma=settings["gamma"])
        model, seconds = PPO("MlpPolicy", scaled, seed=seed, device="cpu", **settings), 0.0

        def predict(seen: np.ndarray) -> np.ndarray:
            batch = scaled.normalize_obs(np.array(seen))
            return model.predict(batch, deterministic=True)[0].astype(np.int32)

        def policy(key: jax.Array, observation: coding.Observation) -> jax.Array:
            action, seen = jax.ShapeDtypeStruct((), jnp.int32), coding.flatten(observation)
            return jax.pure_callback(predict, action, seen, vmap_method="expand_dims")

        for _ in range(POINTS):
            start = time.perf_counter()
            model.learn(total // POINTS, reset_num_timesteps=False)
            seconds += time.perf_counter() - start
            yield Point(model.num_timesteps, seconds, policy)

    return curve
