"""Semantic coding: the default agents, and the table that compares one with its yardsticks."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from tyro.conf import Suppress

from agents.all_actions import AllActions
from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.ppo import PPO
from agents.pqn import PQN
from agents.tasks.base import DatasetTask, Report, seed_rows
from agents.training import Agent, Learner
from jaxenv import coding
from jaxenv.coding.grid import MIN_QP, NUM_ACTIONS
from jaxenv.coding.plots import episode_frames
from jaxenv.core import InputError, animation, figures, mesh

_PICTURES_AT_ONCE = 256
_PICTURES_DRAWN = 4


@dataclass(frozen=True, kw_only=True)
class CodingTask(DatasetTask):
    """Settings of the coding environment."""

    preset: Literal["default", "paper"] = "default"
    """paper is DQN with the paper's network and settings."""
    distortion: str | None = None
    """Which table to pay for: cam (the paper's), task, masked_error or squared_error."""
    distortion_weight: float = 0.1
    """The price of one unit of distortion."""
    weight_range: tuple[float, float] | None = None
    """Draw the distortion weight for each episode, so that one policy covers a whole curve."""
    budget_range: tuple[float, float] | None = None
    """Draw a target size for each episode, in bits per pixel."""
    overshoot_weight: float = 1.0
    """The price of overshooting the target by one CTU's share of it."""
    observe_sensitivity: bool = False
    """Show the agent how much each CTU matters to the classifier."""
    features_only: bool = False
    """Hide the pixels."""
    legacy_flags: bool = False
    """Reproduce the published environment's slip in features 0, 2 and 3."""
    # Kept with the run, so that `encode` makes its masks as the training data's were made.
    guide_model: Suppress[str | None] = None

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The bounds of each option of `reset` that episodes draw."""
        bounds = {"weight": self.weight_range, "budget": self.budget_range}
        return {name: pair for name, pair in bounds.items() if pair}

    def anchored(self) -> Self:
        """Also note which classifier made the data."""
        model = self._load([0]).provenance.get("model")
        return dataclasses.replace(super().anchored(), guide_model=model)

    def learners(self) -> dict[str, Learner]:
        """Only a budget links one step to the next, so only then is the discount above 0."""
        if self.preset == "paper":
            return {"dqn": DQN.paper(coding)}
        discount = 1.0 if self.budget_range else 0.0
        steps = 400_000 if self.data else 100_000  # longer, and the small sample is memorized
        batch: dict[str, Any] = {"num_envs": 128, "rollout_steps": 27, "hidden": (64, 64)}
        values: dict[str, Any] = {"discount": discount, "dueling": True, "final_epsilon": 0.3}
        once: dict[str, Any] = {"epochs": 1, "minibatches": 9, "learning_rate": 2e-3}
        learners: dict[str, Learner] = {
            "pqn": PQN(coding, total_steps=steps, weight_decay=0.1, **batch, **values, **once),
            "dqn": DQN(
                coding,
                total_steps=steps // 2,
                num_envs=64,
                rollout_steps=2,
                hidden=(64, 64),
                batch_size=256,
                weight_decay=0.1,
                **values,
            ),
            "ppo": PPO(coding, total_steps=steps, discount=discount, **batch, **once),
            "all-actions": AllActions(coding, total_steps=steps, weight_decay=0.1, **batch, **once),
            "hierarchy": Hierarchy(coding, total_steps=100_000, discount=discount),
        }
        return {"ppo": learners["ppo"]} | learners if self.budget_range else learners

    def params(self, dataset: coding.Dataset, **changes: Any) -> coding.Params:
        """The environment's parameters for any dataset, with this task's settings."""
        names = list(inspect.signature(coding.Params).parameters)[1:]
        return coding.Params(dataset, **{name: getattr(self, name) for name in names} | changes)

    def training_params(self) -> coding.Params:
        """This process's part of the training pictures. Unusable test data fails here, early."""
        params = self.params(self._load(mesh.own_rows(self._rows()[0])))
        if self.test_data:
            table = self.params(coding.load(self.test_data, [0])).distortion
            if table != params.distortion:
                raise InputError(
                    f"{self.test_data} pays for {table!r} distortion, but the training data for "
                    f"{params.distortion!r}; choose one that both have with --distortion"
                )
        return params

    def evaluate(self, learner: Agent, policies: list[Any], folder: Path | None) -> Report:
        """Mean scores of random play, the best constant QP, the agent and the optimum."""
        dataset = self._test_set()
        params, episodes = self.params(dataset), self._episodes(np.arange(len(dataset)))
        shape = (len(dataset), coding.max_steps(params))

        def scores(actions: Any) -> dict[str, float]:
            totals = _replay(params, episodes, jnp.asarray(actions, jnp.int32))
            return {name: float(total.mean()) for name, total in sorted(totals.items())[::-1]}

        constant = self._best_constant()
        played = [_play(learner, policy, params, episodes) for policy in policies]
        optimal = jax.vmap(lambda episode: coding.optimal_actions(params, **episode))(episodes)
        random = np.random.RandomState(0).randint(NUM_ACTIONS, size=(32, *shape))
        constant_row = f"constant QP {MIN_QP + constant}"
        best_row = "Lagrangian search" if self.budget_range else "optimum"
        table = {
            "random": scores(random),
            constant_row: scores(np.full((1, *shape), constant)),
            **seed_rows("agent", [scores(actions[None]) for actions in played]),
            best_row: scores(optimal[None]),
        }
        low, agent, high = (table[row]["return"] for row in (constant_row, "agent", best_row))
        share = (agent - low) / (high - low) if high - low > 1e-6 else None
        if folder:
            shown = np.unique(np.linspace(0, len(dataset) - 1, _PICTURES_DRAWN).astype(int))
            maps = {"agent's QP": played[0][shown], f"{best_row} QP": optimal[shown]}
            figures.save(coding.render(dataset, shown, maps), folder / "qp_maps.png")
            frames = episode_frames(dataset, 0, np.asarray(played[0][0]))
            animation.save_gif(frames, folder / "episode.gif")
        note = "A constant QP is optimal here, so there is no gap to close."
        if share is not None:
            note = (
                f"The agent closed {share:.1%} of the gap from the constant QP to the {best_row}."
            )
        return Report(
            f"Mean of {len(dataset)} unseen pictures",
            table,
            {"pictures": len(dataset), "constant_qp": MIN_QP + constant, "gap_closed": share},
            (note,),
        )

    def _best_constant(self) -> int:
        """The single action with the best return on the training pictures."""
        rows = self._rows()[0]
        returns = np.zeros(NUM_ACTIONS)
        for start in range(0, len(rows), _PICTURES_AT_ONCE):
            part = rows[start : start + _PICTURES_AT_ONCE]
            params = self.params(self._load(part), features_only=True)
            shape = (NUM_ACTIONS, len(part), coding.max_steps(params))
            actions = np.broadcast_to(np.arange(NUM_ACTIONS, dtype=np.int32)[:, None, None], shape)
            returns += _replay(params, self._episodes(part), actions)["return"].sum(1)
        return int(returns.argmax())

    def _episodes(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """`reset`'s options for each picture, spread evenly over any range and the same for all."""
        episodes = {"index": np.arange(len(rows), dtype=np.int32)}
        spread = (rows + 0.5) * (5**0.5 - 1) / 2 % 1
        for name, (low, high) in self.ranges.items():
            episodes[name] = (low * (high / low) ** spread).astype(np.float32)
        return episodes

    def _built_in(self) -> coding.Dataset:
        return coding.sample_dataset()

    def _load_file(self, path: str, rows: Any) -> coding.Dataset:
        return coding.load(path, rows)


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: Any, params: coding.Params, episodes: Any) -> jax.Array:
    """int32 (pictures, CTUs): the agent's actions."""

    def episode(options: Any) -> jax.Array:
        return agent.play(policy, jax.random.key(0), params, **options)[1].action

    return jax.lax.map(episode, episodes, batch_size=_PICTURES_AT_ONCE)


@jax.jit
def _replay(params: coding.Params, episodes: Any, actions: jax.Array) -> dict[str, jax.Array]:
    """The return and final info, each (tries, pictures), of actions (tries, pictures, CTUs)."""

    def step(state: coding.State, action: jax.Array) -> tuple[coding.State, Any]:
        state, timestep = coding.step(state, action, params)
        return state, (timestep.reward, timestep.info)

    def episode(options: Any, actions: jax.Array) -> dict[str, jax.Array]:
        state, _ = coding.reset(jax.random.key(0), params, **options)
        rewards, info = jax.lax.scan(step, state, actions)[1]
        return {"return": rewards.sum()} | {name: sums[-1] for name, sums in info.items()}

    return jax.vmap(jax.vmap(episode), (None, 0))(episodes, actions)
