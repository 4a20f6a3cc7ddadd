"""Semantic coding: the default agents, and the table that compares one with its baselines."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

import jax
import numpy as np

from agents.dqn import DQN
from agents.tasks.base import NOT_A_FLAG, DatasetTask, agents_for
from agents.training import Agent, Learner
from agents.training.scores import Report, mean_rows, seed_rows
from jaxenv import coding
from jaxenv.coding.dataset import read_rows
from jaxenv.coding.grid import CTU, PAPER_QPS, PAPER_SIZE, grid_of
from jaxenv.coding.plots import episode_frames
from jaxenv.coding.settings import Preset
from jaxenv.core import InputError, sharding
from jaxenv.core.settings import values_of
from jaxenv.core.types import PyTree, Weights
from jaxenv.io import animation, datafile, figures
from jaxenv.suite import coding_baselines
from jaxenv.suite.episodes import Played, actions_of, constant_returns, replay

_PICTURES_AT_ONCE = 256
_PICTURES_DRAWN = 4
_MOST_PICTURES_TUNED_ON = 2048
_RANDOM_TRIES = 32


@dataclass(frozen=True, kw_only=True)
class CodingTask(DatasetTask, coding.Settings):
    """Settings of the coding environment. Their defaults are the best that the data allows."""

    preset: Literal["default", "paper"] = "default"
    """paper is the paper's reward and observation, and DQN with its network and settings."""
    # Kept with the run, so that `encode` makes its masks as the training data's were made.
    guide_model: str | None = field(default=None, metadata=NOT_A_FLAG)
    guide_input: tuple[int, int] | None = field(default=None, metadata=NOT_A_FLAG)
    grid: tuple[int, int] | None = field(default=None, metadata=NOT_A_FLAG)
    block: int = field(default=CTU, metadata=NOT_A_FLAG)
    qps: tuple[int, ...] = field(default=PAPER_QPS, metadata=NOT_A_FLAG)

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The bounds of each option of `reset` that episodes draw."""
        bounds = {"weight": self.weight_range, "budget": self.budget_range}
        return {name: pair for name, pair in bounds.items() if pair}

    @property
    def picture_size(self) -> tuple[int, int]:
        """The (height, width) of the training pictures; the paper's, where a run does not say."""
        rows, columns = self.grid or grid_of(PAPER_SIZE, PAPER_SIZE)
        return rows * self.block, columns * self.block

    def anchored(self) -> Self:
        """Also note which model made the data, and its blocks and QPs."""
        first = self._read(self.data, np.arange(1))
        made = first.provenance
        return dataclasses.replace(
            super().anchored().resolved(first, self._preset),
            guide_model=made.get("model"),
            guide_input=made.get("model_input") and tuple(made["model_input"]),
            grid=first.grid,
            block=first.block,
            qps=first.qps,
        )

    def learners(self) -> dict[str, Learner]:
        """Only a budget links the steps. Evolution strategies plan best, but not from pixels."""
        if self.preset == "paper":
            return {"dqn": DQN.paper(coding)}
        if not self.budget_range:
            return agents_for("coding", coding, "all-actions")
        task = self
        with contextlib.suppress(InputError):  # a stored run names its agent, and needs no data
            task = self.anchored()
        return agents_for("coding", coding, "es" if task.features_only or task.cues_only else "ppo")

    def params(self, dataset: coding.Dataset | str, **changes: PyTree) -> coding.Params:
        """The environment's parameters for any dataset, with this task's settings."""
        settings = values_of(self, coding.Settings) | changes
        return coding.Params(dataset, preset=self._preset, **settings)

    @property
    def _preset(self) -> Preset | None:
        return "paper" if self.preset == "paper" else None

    def training_params(self) -> coding.Params:
        """The parameters over the training pictures. Unusable test data fails here, early."""
        params = super().training_params()
        test = self.params(self.test_data) if self.test_data else params
        if test.distortion != params.distortion:
            raise InputError(
                f"{self.test_data} pays for {test.distortion!r} distortion, but the training data "
                f"for {params.distortion!r}; choose one that both have with --distortion"
            )
        _check_alike(test, params.block, params.qps)
        return params

    def evaluate(
        self, learner: Learner, policies: list[Weights], folder: Path | None, shown: int = 0
    ) -> Report:
        """Mean scores of random play, the best constant QP, the agent and the optimum."""
        assert isinstance(learner, Agent)
        (data, rows), constant = self._test_rows(), self._best_constant()
        columns = ["return", "distortion", *["budget_used"] * bool(self.budget_range), "bits_saved"]
        best_row = "Lagrangian search" if self.budget_range else "optimum"

        def scored(positions: np.ndarray) -> np.ndarray:
            dataset, episodes = self._read(data, rows[positions]), self._episodes(positions)
            params = self.params(dataset)
            _check_alike(params, self.block, self.qps)
            keys = jax.random.split(jax.random.key(0), len(positions))
            played = [
                actions_of(coding, params, Played(learner, policy), None, keys, episodes)
                for policy in policies
            ]
            optimal = coding_baselines.optimal(params, episodes)
            shape = (_RANDOM_TRIES, coding.max_steps(params))
            random = np.stack(
                [np.random.RandomState(i).randint(len(self.qps), size=shape) for i in positions], 1
            )
            tries = [*random, np.full(optimal.shape, constant), *played, optimal]
            totals = [replay(coding, params, episodes, actions) for actions in tries]
            if folder and positions[0] == 0:
                _draw(dataset, {"agent's QP": played[shown], f"{best_row} QP": optimal}, folder)
            values = np.array([[each[column] for each in totals] for column in columns]).T
            return np.hstack(
                [values[:, :_RANDOM_TRIES].mean(1)[:, None], values[:, _RANDOM_TRIES:]]
            )

        random, fixed, *each, best = mean_rows(_in_blocks(scored, np.arange(len(rows))), columns)
        constant_row = f"constant QP {self.qps[constant]}"
        table = {"random": random, constant_row: fixed, **seed_rows("agent", each), best_row: best}
        low, agent, high = (table[row]["return"] for row in (constant_row, "agent", best_row))
        share = (agent - low) / (high - low) if high - low > 1e-6 else None
        notes = ["The constant QP was chosen on these pictures."] * (not self.knows_its_data)
        if share is None:
            notes.append("A constant QP is optimal here, so there is no gap to close.")
        else:
            notes.append(
                f"The agent closed {share:.1%} of the gap from the constant QP to the {best_row}."
            )
        single = {"pictures": len(rows), "constant_qp": self.qps[constant], "gap_closed": share}
        return Report(f"Mean of {len(rows)} unseen pictures", table, single, tuple(notes), each)

    def _best_constant(self) -> int:
        """The single action with the best return on the training pictures, or on 2,048 of them."""
        data, rows = self._tuning_rows()

        def returns(part: np.ndarray) -> np.ndarray:
            params = self.params(self._read(data, part), features_only=True)
            _check_alike(params, self.block, self.qps)
            return constant_returns(coding, params, self._episodes(part), len(self.qps))

        spaced = rows[:: -(-len(rows) // _MOST_PICTURES_TUNED_ON)]
        return int(_in_blocks(returns, spaced).sum(0).argmax())

    def _episodes(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """`reset`'s options for each picture, spread evenly over any range and the same for all."""
        episodes = {"index": np.arange(len(rows), dtype=np.int32)}
        spread = (rows + 0.5) * (5**0.5 - 1) / 2 % 1
        for name, (low, high) in self.ranges.items():
            episodes[name] = (low * (high / low) ** spread).astype(np.float32)
        return episodes

    def _built_in(self) -> coding.Dataset:
        """CID22's tables; or the sample, for any setting that needs the paper's."""
        observed = self.features_only, self.observe_sensitivity or None, self.legacy_flags or None
        is_open = self.preset == "default" and self.distortion in (None, "calibrated")
        takes_cues = is_open and not any(each is not None for each in (self.cues_only, *observed))
        return coding.cid22_dataset() if takes_cues or self.cues_only else coding.sample_dataset()

    def _params(self, rows: np.ndarray) -> coding.Params:
        return self.params(self.data or self._built_in(), indices=rows)

    def _hashes(self, data: coding.Dataset | str | None, rows: np.ndarray) -> np.ndarray:
        if isinstance(data, str):
            return datafile.read_header(data, self.name).hashes(rows, read_rows)
        return self._read(data, rows).hashes()

    def _sources(self) -> Sequence[str]:
        if self.data:
            return datafile.read_header(self.data, self.name).texts("sources")
        return self._built_in().sources

    def _read(self, data: coding.Dataset | str | None, rows: np.ndarray) -> coding.Dataset:
        if isinstance(data, str):
            return coding.load(data, rows)
        return (data or self._built_in()).subset(rows)


def _check_alike(params: coding.Params, block: int, qps: tuple[int, ...]) -> None:
    if (params.block, params.qps) != (block, qps):
        raise InputError(
            f"the policy is for blocks of {block} and QPs {list(qps)}, but this data has blocks "
            f"of {params.block} and QPs {list(params.qps)}"
        )


def _in_blocks(work: Callable[[np.ndarray], np.ndarray], rows: np.ndarray) -> np.ndarray:
    """`work(rows)`, shared among the processes, with few pictures in memory at once."""

    def own(part: np.ndarray) -> np.ndarray:
        starts = range(0, len(part), _PICTURES_AT_ONCE)
        return np.concatenate([work(part[start : start + _PICTURES_AT_ONCE]) for start in starts])

    return sharding.among_processes(own, rows)


def _draw(dataset: coding.Dataset, maps: dict[str, jax.Array], folder: Path) -> None:
    shown = np.unique(np.linspace(0, len(dataset) - 1, _PICTURES_DRAWN).astype(int))
    chosen = {title: np.asarray(actions)[shown] for title, actions in maps.items()}
    figures.save(coding.render(dataset, shown, chosen), folder / "qp_maps.png")
    frames = episode_frames(dataset, 0, chosen["agent's QP"][0])
    animation.save_gif(frames, folder / "episode.gif")
