"""Training a world model on a recording, and training an agent inside that model."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import jax
import numpy as np

from agents.store.folder import RunFolder
from agents.tasks.base import NOT_A_FLAG, DatasetTask, agents_for
from agents.tasks.control import EpisodicTask
from agents.training import Agent, Learner, Run, config
from agents.training.host import Player
from agents.training.scores import EVALUATION_SEED, Report, Scores, episodes_report, seed_rows
from agents.world_model import LearnedEnv, LearnedParams, WorldModel, f1_by_horizon
from agents.world_model.real import player, real_games
from agents.world_model.scores import (
    CONTEXT,
    MOST_EPISODES,
    by_horizon,
    draw_curves,
    imagine,
    reward_f1,
)
from jaxenv import sequences
from jaxenv.core import InputError
from jaxenv.core.errors import check_not_negative, naming
from jaxenv.core.settings import filled, unresolved, values_of
from jaxenv.core.types import PyTree, Weights
from jaxenv.io import animation
from jaxenv.io.files import absolute, load_npy
from jaxenv.sequences.episodes import fingerprint, recorded_game

_GIF_STEPS = 60
_LONGEST_GAME = 10_000


@dataclass(frozen=True, kw_only=True)
class WorldModelTask(DatasetTask, sequences.Preparation):
    """The recording, and how its pictures become frames."""

    data: str | None = None
    """A folder from `jaxenv record`, or your own states.npy, actions.npy and rewards.npy."""
    test_data: str | None = None
    """Another recording to score on; by default a share of the episodes is held out."""
    test_fraction: float = 0.2
    """The share that is held out when there is no test data."""
    # The episodes in the order that was drawn, of which the last are held out.
    order: tuple[int, ...] | None = field(default=None, metadata=NOT_A_FLAG)

    def __post_init__(self) -> None:
        DatasetTask.__post_init__(self)
        sequences.Preparation.__post_init__(self)

    def learners(self) -> dict[str, Learner]:
        """There is one model."""
        return {"world-model": WorldModel()}

    def anchored(self) -> Self:
        """Also keep the split, which another version of JAX might draw differently."""
        task = filled(super().anchored(), values_of(self.preparation, sequences.Preparation))
        if self.test_data:
            return task
        order = np.concatenate(self._held_out(np.asarray(self._sources())))
        return dataclasses.replace(task, order=tuple(order.tolist()))

    def fingerprint(self) -> str:
        """A hash of the recording."""
        return fingerprint(self._folder)

    def training_params(self) -> sequences.Episodes:
        """The training episodes. Unusable test data fails here, early."""
        if self.test_data:
            self._read(self.test_data, np.arange(1), self._num_actions)
        return super().training_params()

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """F1 at several horizons, beside that of repeating the last frame."""
        assert isinstance(learner, WorldModel)
        data, rows = self._test_rows()
        known = self._num_actions if self.knows_its_data else None
        episodes = self._read(data, rows, known)
        curves = [f1_by_horizon(learner, policy, episodes) for policy in policies]
        each = [by_horizon(curve["model"]) for curve in curves]
        table = {"last frame": by_horizon(curves[0]["last frame"]), **seed_rows("model", each)}
        rewards = reward_f1(learner, policies[shown], episodes)
        if folder:
            draw_curves(curves[shown], folder / "f1.png")
            _draw_prediction(learner, policies[shown], episodes, folder / "prediction.gif")
        title = f"Moving pixels, by steps ahead, on {len(episodes)} unseen episodes"
        single = {"f1": {name: curve.tolist() for name, curve in curves[shown].items()}}
        notes = () if rewards is None else (f"F1 of the rewards, one step ahead: {rewards:.2f}",)
        return Report(title, table, single | {"reward_f1": rewards}, notes, each)

    @functools.cached_property
    def preparation(self) -> sequences.Preparation:
        """The settings for frames, with the training recording's choices for those left open."""
        given = sequences.Preparation(**values_of(self, sequences.Preparation))
        return (
            sequences.load(self._folder, given, indices=[0]).preparation
            if unresolved(given)
            else given
        )

    @property
    def _folder(self) -> str:
        if self.data is None:
            raise InputError("world-model needs --data DIR; make one with `jaxenv record`")
        return self.data

    @property
    def _num_actions(self) -> int:
        return self._params(np.arange(1)).num_actions

    def _params(self, rows: np.ndarray) -> sequences.Episodes:
        return self._read(self._folder, rows)

    def _sources(self) -> Sequence[str]:
        return [str(episode) for episode in range(self._length(self._folder))]

    def _length(self, path: str) -> int:
        return len(np.atleast_1d(load_npy(Path(path) / "states.npy")))

    def _held_out(self, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        count, share = len(sources), 1 - self.test_fraction
        cut = int(share * count) if 0 < share < 1 else 0
        if not 0 < cut < count:
            raise InputError(
                f"test_fraction {self.test_fraction} of {count} episodes leaves a side empty"
            )
        if self.order is not None and len(self.order) == count:
            return np.array(self.order[:cut]), np.array(self.order[cut:])
        # Format 1 stored no split, so this stays the draw that it made, whatever JAX's settings.
        with jax.threefry_partitionable(True):
            order = np.asarray(
                jax.random.permutation(jax.random.key(0, impl="threefry2x32"), count)
            )
        return order[:cut], order[cut:]

    def _test_rows(self) -> tuple[PyTree, np.ndarray]:
        data, rows = super()._test_rows()
        return data, rows[:MOST_EPISODES]

    def _hashes(self, data: sequences.Episodes | str, rows: np.ndarray) -> np.ndarray | None:
        hashes = self._read(data, rows).source.hashes
        return hashes and hashes()

    def _read(
        self, data: sequences.Episodes | str, rows: np.ndarray, num_actions: int | None = None
    ) -> sequences.Episodes:
        if isinstance(data, str):
            return sequences.load(data, self.preparation, indices=rows, num_actions=num_actions)
        return data.subset(rows)


@dataclass(frozen=True, kw_only=True)
class LearnedTask(EpisodicTask):
    """A trained world model as the environment. It is scored in the real game too."""

    horizon: int = 64
    """Imagined episodes last this many steps."""
    real_games: int = 10
    """How many real games to score on, where the recording names one; 0 plays none."""

    def __post_init__(self) -> None:
        EpisodicTask.__post_init__(self)
        check_not_negative(real_games=self.real_games)

    def anchored(self) -> Self:
        """A copy whose name finds the model from any folder."""
        return dataclasses.replace(self, name=f"model:{absolute(self._member)}")

    def learners(self) -> dict[str, Learner]:
        """Every agent for discrete actions."""
        env = LearnedEnv(self._model[0], self.horizon)
        return agents_for("model:", env, "ppo")

    def training_params(self) -> LearnedParams:
        """The model's weights, with its training episodes to start from."""
        _, task, policy = self._model
        return LearnedParams(task.training_params(), policy)

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Mean return in the real game and inside the model, beside random play's."""
        assert isinstance(learner, Agent)
        params = self.training_params()
        imagined = self._score(learner, policies, params, folder, shown)
        try:
            real = self._in_real_games([player(learner, each, params) for each in policies])
        except InputError as error:
            note = f"No real game was played: {error}. These scores may say little about it."
            return imagined._replace(title=f"{imagined.title}, inside the model", notes=(note,))

        def joined(row: Scores, inside: Scores) -> Scores:
            return row | {"return inside the model": inside["return"]}

        return Report(
            f"Mean of {self.real_games} new real games",
            {name: joined(row, imagined.table[name]) for name, row in real.table.items()},
            imagined.figures | {"real_games": self.real_games},
            (f"Inside the model, each of {self.episodes} episodes lasted {self.horizon} steps.",),
            list(map(joined, real.each, imagined.each)),
        )

    def _in_real_games(self, players: list[Player]) -> Report:
        name = recorded_game(self._model[1].data or "")
        if not self.real_games:
            raise InputError("real_games is 0")
        if not name:
            raise InputError("the recording names none")
        if ":" in name:  # Gymnasium would import that module
            raise InputError(f"a folder cannot run the code of {name}")
        games = (self.real_games, _LONGEST_GAME, EVALUATION_SEED)
        return episodes_report(np.stack([real_games(name, p, *games) for p in (None, *players)], 1))

    @functools.cached_property
    def _model(self) -> tuple[WorldModel, WorldModelTask, PyTree]:
        """The world model, the task that it was trained on, and its weights."""
        folder = RunFolder(self._member)
        stored = folder.config()
        if stored["environment"] != "world-model":
            raise InputError(
                f"{folder.path} was trained on {stored['environment']}, not world-model"
            )
        if not stored["task"] or "network" in stored["own"] or stored["agent"] != "world-model":
            raise InputError(
                f"{folder.path} was trained with your own data or network; play inside it from "
                "Python, with LearnedEnv and LearnedParams"
            )
        with naming(folder.path / "config.json"):
            model = config.with_settings(WorldModel(), stored["settings"])
            task = config.with_settings(WorldModelTask(name="world-model"), stored["task"])
        if task.fingerprint() != stored["data_fingerprint"]:
            raise InputError(f"{task.data} is not the recording that {folder.path} was trained on")
        return model, task, Run(model, stored, folder.path).policy


def _draw_prediction(
    model: WorldModel, policy: Weights, episodes: sequences.Episodes, path: Path
) -> None:
    """The truth on the left, and on the right what the model imagines from the actions alone."""
    context = min(CONTEXT, episodes.steps // 2)
    steps = min(_GIF_STEPS, episodes.steps - context)
    start = (episodes.steps - context - steps) // 2
    (truth,), (predicted,), *_ = imagine(
        model, policy, episodes, np.arange(1), start, context, steps
    )
    divider = np.full((*truth.shape[:2], 2), 128, np.uint8)
    animation.save_gif(np.concatenate([255 * truth, divider, 255 * predicted], axis=2), path, 100)
