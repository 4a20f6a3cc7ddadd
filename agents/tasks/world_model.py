"""Training a world model on a recording, and training an agent inside that model."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from agents import runs
from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.ppo import PPO
from agents.pqn import PQN
from agents.tasks.base import Report, Task, seed_rows
from agents.tasks.control import EpisodicTask
from agents.training import Learner
from agents.world_model import LearnedEnv, LearnedParams, WorldModel, f1_by_horizon
from agents.world_model.scores import CONTEXT, imagine
from jaxenv import sequences
from jaxenv.core import InputError, animation, figures, mesh
from jaxenv.core.files import load_npy
from jaxenv.sequences.episodes import fingerprint, split_rows

_HORIZONS = (1, 5, 10, 20)
_GIF_STEPS = 60


@dataclass(frozen=True, kw_only=True)
class WorldModelTask(Task, sequences.Preparation):
    """The recording, and how its pictures become frames."""

    data: str | None = None
    """A folder from `jaxenv record`, or your own states.npy, actions.npy and rewards.npy."""
    test_data: str | None = None
    """Another recording to score on; by default a share of the episodes is held out."""
    test_fraction: float = 0.2
    """The share that is held out when there is no test data."""

    def learners(self) -> dict[str, Learner]:
        """There is one model."""
        return {"world-model": WorldModel()}

    def fingerprint(self) -> str:
        """A hash of the recording."""
        return fingerprint(self._folder)

    def training_params(self) -> sequences.Episodes:
        """This process's part of the training episodes. Unusable test data fails here, early."""
        episodes = self._load(self._folder, mesh.own_rows(self._rows()[0]))
        if self.test_data:
            self._load(self.test_data, [0], episodes.num_actions)
        return episodes

    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """F1 at several horizons, beside that of repeating the last frame."""
        num_actions = self._load(self._folder, [0]).num_actions
        episodes = self._load(self.test_data or self._folder, self._rows()[1], num_actions)
        curves = [f1_by_horizon(learner, policy, episodes, max(_HORIZONS)) for policy in policies]

        def row(curve: np.ndarray) -> dict[str, float]:
            return {f"F1 at {h}": float(curve[h - 1]) for h in _HORIZONS if h <= len(curve)}

        table = {"last frame": row(curves[0]["last frame"])}
        table |= seed_rows("model", [row(curve["model"]) for curve in curves])
        if folder:
            _draw_curves(curves[0], folder / "f1.png")
            _draw_prediction(learner, policies[0], episodes, folder / "prediction.gif")
        title = f"Moving pixels, by steps ahead, on {len(episodes)} unseen episodes"
        return Report(title, table, {"f1": {name: c.tolist() for name, c in curves[0].items()}})

    @property
    def preparation(self) -> sequences.Preparation:
        """This task's settings for frames."""
        return sequences.Preparation(**{k: getattr(self, k) for k in vars(sequences.Preparation())})

    @property
    def _folder(self) -> str:
        if self.data is None:
            raise InputError("world-model needs --data DIR; make one with `jaxenv record`")
        return self.data

    def _rows(self) -> tuple[np.ndarray, np.ndarray | None]:
        count = len(np.atleast_1d(load_npy(Path(self._folder) / "states.npy")))
        if self.test_data:
            return np.arange(count), None
        try:
            train, test = split_rows(jax.random.key(0), count, 1 - self.test_fraction)
        except InputError as error:
            raise InputError(
                f"test_fraction {self.test_fraction} of {count} episodes leaves one side empty"
            ) from error
        return np.asarray(train), np.asarray(test)

    def _load(self, folder: str, rows: Any, num_actions: int | None = None) -> sequences.Episodes:
        return sequences.load(folder, self.preparation, indices=rows, num_actions=num_actions)


@dataclass(frozen=True, kw_only=True)
class LearnedTask(EpisodicTask):
    """A trained world model as the environment. Its scores are the model's, not the real game's."""

    horizon: int = 64
    """Imagined episodes last this many steps."""

    @property
    def anchored_name(self) -> str:
        """A name that finds the model from any folder."""
        return f"model:{os.path.abspath(self._member)}"

    def learners(self) -> dict[str, Learner]:
        """Every agent for discrete actions."""
        env = LearnedEnv(self.model_run.agent, self.horizon)
        return {
            "ppo": PPO(env, total_steps=100_000),
            "pqn": PQN(env, total_steps=100_000),
            "dqn": DQN(env, total_steps=100_000, capacity=20_000),
            "hierarchy": Hierarchy(env, total_steps=100_000),
        }

    def training_params(self) -> LearnedParams:
        """The model's weights, with its training episodes to start from."""
        run = self.model_run
        return LearnedParams(run._task.training_params(), run.policy)

    def evaluate(self, learner: Any, policies: list[Any], folder: Path | None) -> Report:
        """Mean imagined return, beside random play's."""
        return self._score(learner, policies, self.training_params(), folder)

    @functools.cached_property
    def model_run(self) -> runs.Run:
        """The world model's run."""
        return runs.opened(self._member, "world-model")


def _draw_curves(curves: dict[str, np.ndarray], path: Path) -> None:
    figure, ((axis,),) = figures.panels(1, 1, (5, 3.4))
    for name, curve in curves.items():
        axis.plot(np.arange(len(curve)) + 1, curve, marker=".", label=name)
    axis.set(xlabel="steps ahead", ylabel="F1 of the moving pixels", ylim=(0, 1))
    axis.locator_params("x", integer=True)
    axis.legend()
    figures.save(figure, path)


def _draw_prediction(model: Any, policy: Any, episodes: sequences.Episodes, path: Path) -> None:
    """The truth on the left, and on the right what the model imagines from the actions alone."""
    context = min(CONTEXT, episodes.steps // 2)
    steps = min(_GIF_STEPS, episodes.steps - context)
    start = (episodes.steps - context - steps) // 2
    (truth,), (predicted,), *_ = imagine(
        model, policy, episodes, np.arange(1), start, context, steps
    )
    divider = np.full((*truth.shape[:2], 2), 128, np.uint8)
    animation.save_gif(np.concatenate([255 * truth, divider, 255 * predicted], axis=2), path, 100)
