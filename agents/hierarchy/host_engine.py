"""Training runs of the hierarchy in a Gymnasium environment."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from agents.common.metrics import Mean, Metrics
from agents.common.trees import check_fits, named, with_named
from agents.hierarchy.host import Runner, runner_for
from agents.hierarchy.online import OnlineSettings
from agents.store.checkpoints import Layout, Snapshot
from agents.training.engine import Engine
from jaxenv.core.types import Weights
from jaxenv.io.workers import in_parallel

_FAMILIES = ("box2d", "classic_control", "toy_text")
_ON_ANY_THREAD = ("ale_py.", *(f"gymnasium.envs.{family}." for family in _FAMILIES))


class HostEngine(Engine):
    """The `Engine` of a Gymnasium environment: a runner for each member.

    Such an environment cannot be stored, so a resumed run starts a new episode.
    """

    def __init__(
        self, variants: Sequence[OnlineSettings], env: str, seeds: Sequence[int], steps: int
    ) -> None:
        self._steps = steps
        pairs = zip(variants, seeds, strict=True)
        self._runners = [runner_for(settings, env, seed) for settings, seed in pairs]

    def start(self, policy: Weights | None) -> None:
        """Give any policy's first member to every runner."""
        if policy is None:
            return
        first = jax.tree.map(lambda leaf: leaf[0], policy)
        shapes = {name: leaf.shape for name, leaf in named(self._runners[0].policy).items()}
        check_fits("the policy to start from", named(first), shapes)
        for runner in self._runners:
            runner.state = runner.state.holding(first)

    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Give each runner its agent."""
        shapes = {name: leaf.shape for name, leaf in self.snapshot().learned.items()}
        check_fits("the checkpoint", snapshot.learned, shapes)
        for i, runner in enumerate(self._runners):
            own = {name: jnp.array(leaf[i]) for name, leaf in snapshot.learned.items()}
            runner.state = with_named(runner.state, own)

    def layout(self) -> Layout:
        """The runners' state."""
        learned = self.snapshot().learned
        return Layout(learned, {}, [*learned])

    def advance(self, done: int, updates: int) -> Metrics:
        """Train. The metrics are host arrays (members,)."""

        def trained(runner: Runner) -> np.ndarray:
            runner.episodes, steps = [], updates * self._steps
            rewards = runner.run(steps) if is_free else [runner.step() for _ in range(steps)]
            totals = np.reshape(runner.episodes, (-1, 2)).sum(0)
            return np.r_[np.mean(rewards), runner.average_reward, totals, len(runner.episodes)]

        is_free = _runs_on_any_thread(self._runners[0])
        rows = list((in_parallel if is_free and self._runners[1:] else map)(trained, self._runners))
        reward, average, returns, lengths, ended = np.array(rows, float).T
        return {
            "reward": Mean(reward, np.ones(len(rows))),
            "average_reward": Mean(average, np.ones(len(rows))),
            "return": Mean(returns, ended),
            "episode_length": Mean(lengths, ended),
        }

    def snapshot(self) -> Snapshot:
        """Every runner's agent."""
        states = (runner.state for runner in self._runners)
        return Snapshot(named(jax.tree.map(lambda *each: np.stack(each), *states)), {})

    def policies(self) -> Weights:
        """The weights on the host, with leading axes (members, a population of one)."""
        policies = (runner.policy for runner in self._runners)
        return jax.tree.map(lambda *each: np.stack(each)[:, None], *policies)

    def close(self) -> None:
        """Close the environments."""
        for runner in self._runners:
            runner.env.close()


def _runs_on_any_thread(runner: Runner) -> bool:
    """Whether its environment is known to allow the compiled loop, and other members beside it."""
    spec = runner.env.spec
    if spec is None or spec.additional_wrappers:
        return False
    return str(spec.entry_point).startswith(_ON_ANY_THREAD)
