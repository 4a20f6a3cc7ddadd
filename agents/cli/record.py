"""`jaxenv record`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tyro.conf import Positional

from agents import runs
from agents.cli.common import Output, command
from agents.hierarchy.host import runner_for
from agents.training.progress import progress_bar
from jaxenv import sequences
from jaxenv.adapters.host import make_env
from jaxenv.core import InputError
from jaxenv.core.errors import check_fraction, check_seed

Policy = Callable[[np.ndarray, bool], int]


@command("record")
def record(
    env: Positional[str],
    output: Output,
    episodes: int = 100,
    steps: int = 256,
    run: Path | None = None,
    epsilon: float = 0.1,
    gray: bool = False,
    seed: int = 0,
) -> None:
    """Record episodes of a Gymnasium environment with picture observations.

    Example: jaxenv record ALE/Pong-v5 --episodes 200 --gray -o pong/

    Args:
        env: The environment's id.
        output: The folder to make.
        episodes: How many games to record.
        steps: The steps to keep of each.
        run: Play with this run's agent, trained on gym:ENV or on model:RUN; by default at random.
        epsilon: With --run, the chance of a random action.
        gray: Store gray pictures, in a third of the space.
        seed: The seed of the games and the random actions.
    """
    check_fraction(epsilon=epsilon)
    check_seed(seed)
    name = env.removeprefix("gym:")
    game, policy = make_env(name), None
    if run:
        trained, random = _trained_policy(runs.load(run), name, seed), np.random.default_rng(seed)

        def policy(picture: np.ndarray, first: bool) -> int:
            action = trained(picture, first)
            return game.action_space.sample() if random.random() < epsilon else action

    with progress_bar("recording") as report:
        sequences.record(
            game, output, episodes, steps, policy=policy, gray=gray, seed=seed, progress=report
        )
    print(f"Wrote {episodes} episodes of up to {steps} steps to {output}")


def _trained_policy(run: runs.Run, name: str, seed: int) -> Policy:
    if run._task.name == f"gym:{name}":
        runner = runner_for(run.agent, name, seed, run.policy)
        return lambda picture, _: runner.choose(picture, learn=False)
    if not run._task.name.startswith("model:"):
        raise InputError(f"{run.folder} was trained on {run._task.name}, not on gym:{name}")
    preparation, params = run._task.model_run._task.preparation, run._task.training_params()
    if params.num_actions != getattr(make_env(name).action_space, "n", None):
        raise InputError(f"{run.folder} plays {params.num_actions} actions, which {name} does not")
    act, weights = jax.jit(run.agent.act), jax.device_put(run.policy)
    frames: list[Any] = []

    def policy(picture: np.ndarray, first: bool) -> int:
        frame = sequences.prepare(np.atleast_3d(picture), preparation)
        frames[:] = frame if first else frames[1], frame
        return int(act(weights, np.stack(frames, axis=-1), params))

    return policy
