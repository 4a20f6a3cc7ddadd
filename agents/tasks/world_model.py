"""Training a world model on a recording, and training an agent inside that model."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import jax
import numpy as np

from agents.store import config
from agents.store.folder import RunFolder
from agents.tasks.control import EpisodeOptions
from agents.tasks.data import DataOptions, Splits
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
from jaxenv.core.errors import check_not_negative, check_positive, naming
from jaxenv.core.settings import among, unresolved
from jaxenv.core.types import AnyEnv, Json, PyTree, Weights
from jaxenv.io import animation
from jaxenv.io.files import absolute, load_npy
from jaxenv.sequences.episodes import fingerprint, recorded_game
from jaxenv.suite import Evaluation, Task
from jaxenv.suite.episodes import Entry, fixed_key
from jaxenv.suite.evaluation import Scores, seed_rows
from jaxenv.suite.scoring import EVALUATION_SEED, keyed

_GIF_STEPS = 60
_LONGEST_GAME = 10_000


@dataclass(frozen=True, kw_only=True)
class RecordingOptions(DataOptions, sequences.Preparation):
    """The recording, and how its pictures become frames."""

    data: str | None = None
    """A folder from `jaxenv record`, or your own states.npy, actions.npy and rewards.npy."""
    test_data: str | None = None
    """Another recording to score on; by default a share of the episodes is held out."""
    test_fraction: float = 0.2
    """The share that is held out when there is no test data."""


@dataclass(frozen=True, kw_only=True)
class LearnedOptions(EpisodeOptions):
    """A trained world model as the environment. It is scored in the real game too."""

    horizon: int = 64
    """Imagined episodes last this many steps."""
    real_games: int = 10
    """How many real games to score on, where the recording names one; 0 plays none."""


def world_model_task(name: str, values: Json) -> Task:
    """It has no environment. The score is F1 at several horizons, beside the last frame's."""

    def no_folder(_: object) -> PyTree:
        raise InputError("world-model needs --data DIR; make one with `jaxenv record`")

    def groups(data: sequences.Episodes | str) -> list[str]:
        held = np.atleast_1d(load_npy(Path(data) / "states.npy")) if isinstance(data, str) else data
        return [str(episode) for episode in range(len(held))]

    def load(folder: str, rows: np.ndarray) -> sequences.Episodes:
        return sequences.load(folder, preparation(), indices=rows, num_actions=actions)

    @functools.cache
    def preparation() -> sequences.Preparation:
        """The training recording chooses what was left open."""
        given = sequences.Preparation(**among(values, sequences.Preparation))
        if not unresolved(given):
            return given
        return sequences.load(splits["train"].data, given, indices=[0]).preparation

    def data(split: str) -> sequences.Episodes:
        episodes = splits.read(split, np.s_[: MOST_EPISODES if split == "test" else None])
        if split == "train" and isinstance(test := values.get("test_data"), str):
            sequences.load(test, preparation(), indices=[0], num_actions=episodes.num_actions)
        return episodes

    def origin() -> Json:
        """It keeps the split too, which another version of JAX might draw differently."""
        if "test_fraction" not in values or values.get("test_data"):
            return splits.origin()
        order = np.concatenate(held_out(np.asarray(groups(splits["train"].data))))
        return splits.origin() | {"order": order.tolist()}

    actions, held_out = values.get("num_actions"), functools.partial(_held_out, values)
    splits = Splits(values, groups, load, fingerprint, no_folder, held_out)
    return Task(name, cast(AnyEnv, None), {}, data, _by_horizon, origin=origin)


def learned_task(name: str, values: Json) -> Task:
    """Agents start from the model's training episodes."""
    folder, chosen = RunFolder(name.removeprefix("model:")), among(values, LearnedOptions)
    options, stored = LearnedOptions(**chosen), folder.config()
    check_positive(episodes=options.episodes)
    check_not_negative(real_games=options.real_games)
    if stored["environment"] != "world-model":
        raise InputError(f"{folder.path} was trained on {stored['environment']}, not world-model")
    trained = stored["params"] | stored["task"]
    recording = trained.get("data") or trained.get("origins", {}).get("train", {}).get("file")
    if not recording or "network" in stored["own"] or stored["agent"] != "world-model":
        raise InputError(
            f"{folder.path} was trained with your own data or network; play inside it from "
            "Python, with LearnedEnv and LearnedParams"
        )
    with naming(folder.path / "config.json"):
        model = config.with_settings(WorldModel(), stored["settings"])

    @functools.cache
    def params() -> LearnedParams:
        with naming(folder.path):
            episodes = world_model_task("world-model", trained).params()
        best = int(np.argmax(folder.scores(len(config.members(stored)))))
        return LearnedParams(episodes, jax.tree.map(lambda leaf: leaf[best], folder.policies()))

    def scorer(task: Task, entry: Entry, split: str) -> Evaluation:
        inside = keyed(options.episodes)(task, entry, split)
        game, games = recorded_game(recording), (options.real_games, _LONGEST_GAME, EVALUATION_SEED)
        if not game or not options.real_games or ":" in game:  # Gymnasium would import that module
            cause = (
                f"a folder cannot run the code of {game}" if game else "the recording names none"
            )
            cause = cause if options.real_games else "real_games is 0"
            note = f"No real game was played: {cause}. These scores may say little about it."
            title = f"{inside.title}, inside the model"
            return dataclasses.replace(inside, title=title, notes=(note,))
        players = [None, *(player(entry.agent, each, params()) for each in entry.weights)]
        totals = np.stack([real_games(game, each, *games) for each in players], 1)
        real = Evaluation.of_episodes(totals, kind="real games")

        def joined(row: Scores, imagined: Scores) -> Scores:
            return row | {"return inside the model": imagined["return"]}

        length = f"each of {options.episodes} episodes lasted {options.horizon} steps"
        return dataclasses.replace(
            real,
            table={name: joined(row, inside.table[name]) for name, row in real.table.items()},
            each=list(map(joined, real.each, inside.each)),
            figures=inside.figures | {"real_games": options.real_games},
            notes=(f"Inside the model, {length}.",),
        )

    def data(split: str) -> LearnedParams:
        """Every split imagines new episodes, so it is no overlap that they start alike."""
        source = params().source
        unmarked = params().with_source(dataclasses.replace(source, hashes=None))
        return params() if split == "train" else unmarked

    name, env = f"model:{absolute(folder.path)}", LearnedEnv(model, options.horizon)
    return Task(name, env, {}, data, scorer, origin=vars(options).copy)


def _held_out(values: Json, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, share = len(episodes), values["test_fraction"]
    cut = int((1 - share) * count) if 0 < share < 1 else 0
    if not 0 < cut < count:
        raise InputError(f"test_fraction {share} of {count} episodes leaves a side empty")
    if len(order := values.get("order") or ()) != count:
        with jax.threefry_partitionable(True):
            order = jax.random.permutation(fixed_key(0), count)
    return np.asarray(order[:cut]), np.asarray(order[cut:])


def _by_horizon(task: Task, entry: Entry, split: str) -> Evaluation:
    (model, policies, _, folder, shown), episodes = entry, task.params(split)
    curves = [f1_by_horizon(model, policy, episodes) for policy in policies]
    each = [by_horizon(curve["model"]) for curve in curves]
    table = {"last frame": by_horizon(curves[0]["last frame"]), **seed_rows("model", each)}
    rewards = reward_f1(model, policies[shown], episodes)
    if folder:
        draw_curves(curves[shown], folder / "f1.png")
        _draw_prediction(model, policies[shown], episodes, folder / "prediction.gif")
    title = f"Moving pixels, by steps ahead, on {len(episodes)} unseen episodes"
    single = {"f1": {name: curve.tolist() for name, curve in curves[shown].items()}}
    notes = () if rewards is None else (f"F1 of the rewards, one step ahead: {rewards:.2f}",)
    return Evaluation(title, table, "model", each, single | {"reward_f1": rewards}, notes)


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
