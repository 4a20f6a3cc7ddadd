"""Recording a Gymnasium environment's episodes, at random or with a trained agent."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from agents import runs
from agents.tasks import family_of
from agents.training.host import HostAgent, Player
from agents.training.progress import progress_bar
from agents.world_model import LearnedEnv, LearnedParams
from agents.world_model.real import player
from jaxenv import sequences
from jaxenv.adapters.host import first_value, from_gymnasium_space, make_env
from jaxenv.core import Discrete, InputError
from jaxenv.core.errors import check_fraction, check_seed
from jaxenv.io.files import PathLike

if TYPE_CHECKING:
    import gymnasium

__all__ = ["record"]


def record(
    env: str,
    folder: PathLike,
    episodes: int = 100,
    steps: int = 256,
    *,
    run: runs.Run | PathLike | None = None,
    epsilon: float = 0.1,
    gray: bool = False,
    seed: int = 0,
    progress: bool = True,
) -> None:
    """Write a recording that `sequences.load` reads.

    Args:
        env: the id of an environment with picture observations and discrete actions.
        folder: must not exist, or be empty.
        episodes: how many games to record.
        steps: the steps to keep of each.
        run: a `Run` or folder, of an agent that was trained on this environment or
            inside a model of it; by default the actions are random.
        epsilon: with a run, the chance of a random action.
        gray: store gray pictures, in a third of the space.
        seed: for the games and the random actions.
        progress: show progress on standard error.
    """
    check_fraction(epsilon=epsilon)
    check_seed(seed)
    name = env.removeprefix("gym:")
    game, policy = make_env(name), None
    if run is not None:
        run, random = runs.as_run(run), np.random.default_rng(seed)
        game, trained = _player(run, game, name, seed)

        def policy(picture: np.ndarray, first: bool) -> int:
            action = trained(picture, first)
            return game.action_space.sample() if random.random() < epsilon else action

    with progress_bar("recording", progress) as report:
        sequences.record(
            game, folder, episodes, steps, policy=policy, gray=gray, seed=seed, progress=report
        )


def _player(
    run: runs.Run, game: gymnasium.Env, name: str, seed: int
) -> tuple[gymnasium.Env, Player]:
    label, run, task = (
        run.label,
        runs.opened(run, family_of(run.config["environment"])),
        runs.task_of(run),
    )
    if task.name == f"gym:{name}":
        assert isinstance(run.agent, HostAgent)
        return run.agent.player(run.policy, seed)
    params = task.params() if isinstance(task.env, LearnedEnv) else None
    if not isinstance(params, LearnedParams):
        raise InputError(f"{label} was trained on {task.name}, not on gym:{name}")
    if Discrete(params.num_actions) != from_gymnasium_space(game.action_space):
        raise InputError(f"{label} plays {params.num_actions} actions, which {name} does not")
    counted = player(run.agent, run.policy, params)
    return game, lambda picture, first: counted(picture, first) + first_value(game.action_space)
