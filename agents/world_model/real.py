"""An agent that was trained inside a world model, in the real game."""

from __future__ import annotations

import contextlib

import jax
import numpy as np

from agents.training import Agent
from agents.training.host import Player
from agents.world_model.env import LearnedParams
from jaxenv import sequences
from jaxenv.adapters.host import first_value, make_env
from jaxenv.core.types import PyTree, Tree, Weights


def player(agent: Agent, weights: Weights, params: LearnedParams) -> Player:
    """`(picture, whether it is a game's first) -> action`."""
    agent, weights = agent.resolved(params), jax.device_put(weights)
    begin, frames, memory, key = (
        jax.jit(agent.first_memory),
        list[np.ndarray](),
        None,
        jax.random.key(0),
    )

    @jax.jit
    def act(weights: Weights, key: jax.Array, seen: jax.Array, memory: Tree) -> PyTree:
        key, own = jax.random.split(key)
        return key, *agent.policy(weights, own, seen, memory)

    def policy(picture: np.ndarray, first: bool) -> int:
        nonlocal key, memory
        frame = np.asarray(sequences.prepare(np.atleast_3d(picture), params.preparation))
        frames[:] = frame if first else frames[1], frame
        seen = np.stack(frames, axis=-1)
        key, action, memory = act(
            weights, key, seen, begin(weights, key, seen) if first else memory
        )
        return int(action)

    return policy


def real_games(name: str, policy: Player | None, count: int, limit: int, seed: int) -> np.ndarray:
    """float (count, 2): returns and lengths; of random play where the policy is None."""
    totals = np.zeros((count, 2))
    with contextlib.closing(make_env(name, max_episode_steps=limit)) as env:
        env.action_space.seed(seed)
        for game, total in enumerate(totals):
            picture, ends = env.reset(seed=None if game else seed)[0], [False]
            while not any(ends):
                if policy is None:
                    action = env.action_space.sample()
                else:
                    action = policy(picture, not total[1]) + first_value(env.action_space)
                picture, reward, *ends, _ = env.step(action)
                total += float(reward), 1
    return totals
