"""The scores of trained hierarchies in a Gymnasium environment."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

import numpy as np

from agents.hierarchy.host import runner_for
from agents.hierarchy.online import OnlineSettings
from jaxenv.adapters.host import from_gymnasium_space, make_env
from jaxenv.core.types import Weights
from jaxenv.io import animation
from jaxenv.suite import Evaluation
from jaxenv.suite.scoring import EVALUATION_SEED


def report(
    settings: OnlineSettings, name: str, policies: Sequence[Weights], count: int, limit: int
) -> Evaluation:
    """Mean return and length, beside those of an untrained agent, which plays at random."""

    def episodes(policy: Weights | None) -> list[tuple[float, int]]:
        env = make_env(name, max_episode_steps=limit)
        runner = runner_for(settings, env, EVALUATION_SEED, policy)
        while len(runner.episodes) < count:
            runner.step(learn=False)
        return runner.episodes

    return Evaluation.of_episodes(np.stack([episodes(policy) for policy in (None, *policies)], 1))


def frames(settings: OnlineSettings, name: str, policy: Weights, limit: int) -> list[np.ndarray]:
    """The environment's own pictures where pygame can draw them, or else its observations."""
    env = make_env(name)
    space = from_gymnasium_space(env.observation_space)
    renders = "rgb_array" in env.metadata.get("render_modes", ()) and len(space.shape) < 2
    if renders := renders and importlib.util.find_spec("pygame") is not None:
        env = make_env(name, render_mode="rgb_array")
    runner = runner_for(settings, env, EVALUATION_SEED, policy)
    found: list[np.ndarray] = []
    while not runner.episodes and len(found) < min(limit, animation.MOST_FRAMES):
        seen = runner.observation
        found.append(np.asarray(runner.render()) if renders else animation.picture_of(seen, space))
        runner.step(learn=False)
    return found
