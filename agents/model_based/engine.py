"""The rounds of model-based training, as the outer loop drives them."""

from __future__ import annotations

import functools
import itertools
import warnings

import jax
import numpy as np

from agents.common.metrics import Mean, Metrics
from agents.common.trees import check_fits, named, nested, with_named, within
from agents.model_based.imagination import Imagination, ImaginationSettings, Learning, weights_of
from agents.model_based.model import Step
from agents.model_based.moments import Moment
from agents.model_based.real import Follower, stacked, steps_of
from agents.store.checkpoints import Snapshot
from agents.training.engine import Engine
from jaxenv.core import InputError
from jaxenv.core.types import PyTree, Weights
from jaxenv.sequences import sprites

_MOST_LEFT_OUT = 0.1


class RoundEngine(Engine):
    """The `Engine` of `ModelBased`. A real game cannot be stored, so a resumed run starts anew."""

    def __init__(self, settings: ImaginationSettings, name: str, seed: int, rounds: int) -> None:
        self._settings, self._name, self._seed, self._rounds = settings, name, seed, rounds
        self._game = settings.game(name, seed)
        self._given: PyTree = None
        self._count, self._running, self._has_warned = 0, np.zeros(2), False

    def span(self, updates: int) -> int:
        """One round at a time, so that a signal is soon answered."""
        return 1

    def start(self, policy: Weights | None) -> None:
        """Keep any policy for the first round."""
        self._given = policy
        if policy is None:
            return
        if not isinstance(policy, dict) or "scene" not in policy:
            raise InputError("the policy to start from is not a model-based agent's")
        self._begin(policy)

    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Go on with the stored recording and learners."""
        stored = {name: leaf[0] for name, leaf in snapshot.learned.items()}
        self._game.close()
        self._game = self._settings.game(self._name, self._seed + updates * 2**32)
        self._begin(nested(stored))
        steps = nested(stored)["recording"]
        self._record(Step(**steps | {"moment": Moment(**steps["moment"])}))
        self._recording.last[self._count - 1] = True
        learned = named(nested(within(stored, "learning"))["learning"])
        self._state = self._fresh()
        check_fits("the checkpoint", learned, {k: v.shape for k, v in named(self._state).items()})
        self._state = with_named(self._state, learned)

    def advance(self, done: int, updates: int) -> Metrics:
        """One round. The return is that of the real games that ended in it."""
        steps = self._played() if done else self._first_round()
        self._record(steps)
        if not done:
            self._state = self._fresh()
        self._state, learned = self._programs.learn(self._state, self._recording, self._count)
        ended = []
        for reward, last in zip(steps.reward.tolist(), steps.last.tolist(), strict=True):
            self._running = self._running + np.array([reward, 1])
            if last:
                ended.append(self._running)
                self._running = np.zeros(2)
        returns, lengths = np.reshape(ended, (-1, 2)).sum(0)
        metrics = {"reward": Mean(steps.reward.mean()), "return": Mean(returns, len(ended))}
        metrics |= {"episode_length": Mean(lengths, len(ended))} | learned
        return jax.tree.map(lambda leaf: np.array([leaf], float), metrics)

    def snapshot(self) -> Snapshot:
        """The scene, both learners and the recording."""
        recording = jax.tree.map(lambda leaf: leaf[: self._count], self._recording)
        state = self._described | {"learning": self._state, "recording": recording}
        return Snapshot({k: np.array(leaf)[None] for k, leaf in named(state).items()}, {})

    def policies(self) -> Weights:
        """The scene, the model and the agent, with a leading axis of one member."""
        weights = {"model": weights_of(self._state.model), "agent": self._state.agent.policy}
        return jax.tree.map(lambda leaf: np.array(leaf)[None], self._described | weights)

    def close(self) -> None:
        """Close the game."""
        self._game.close()

    def _begin(self, policy: Weights) -> None:
        if policy["actions"] != self._game.actions:
            raise InputError(f"the policy plays {policy['actions']} actions: {self._name} does not")
        self._described = {name: policy[name] for name in ("scene", "actions")}
        self._programs = Imagination.of(self._settings, policy, self._rounds)
        self._follower = Follower(sprites.Scene(**policy["scene"]), self._game.picture)

    def _first_round(self) -> Step:
        """Random play, which shows what the game looks like."""
        played = [self._game.step(None) for _ in range(self._settings.round_steps)]
        pictures = np.stack([*(step.picture for step in played), self._game.picture])
        if self._given is None:
            games = np.split(pictures, np.flatnonzero([step.last for step in played]) + 1)
            scene = sprites.study(games)._asdict()
            self._begin({"scene": scene, "actions": np.array(self._game.actions, np.int32)})
        self._follower.begin(pictures[0])
        return stacked(list(map(self._follower.follow, played, pictures[1:])))

    def _played(self) -> Step:
        choose = functools.partial(self._programs.act, self._state.agent.policy)
        play = steps_of(self._game, self._follower, choose, self._settings.epsilon)
        return stacked([step for step, _ in itertools.islice(play, self._settings.round_steps)])

    def _record(self, steps: Step) -> None:
        if not self._count:
            rows = self._rounds * self._settings.round_steps + 1
            self._recording = jax.tree.map(lambda x: np.zeros((rows, *x.shape[1:]), x.dtype), steps)
        for whole, part in zip(*map(jax.tree.leaves, (self._recording, steps)), strict=True):
            whole[self._count : self._count + len(part)] = part
        self._count += len(steps.action)
        tracker = self._follower.tracker
        if tracker.left_out > _MOST_LEFT_OUT * tracker.seen and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"{tracker.left_out / tracker.seen:.0%} of what moves in {self._name} vanishes: "
                f"the model follows {len(self._follower.moment.hidden)} sprites, as many as the "
                f"first round showed and at most {sprites.MOST_SPRITES}",
                stacklevel=2,
            )
        tracker.left_out = tracker.seen = 0  # each round is judged alone

    def _fresh(self) -> Learning:
        state = self._programs.start(jax.random.PRNGKey(self._seed), self._recording, self._count)
        if self._given is None:
            return state
        weights = named({name: {"policy": self._given[name]} for name in state._fields})
        weights.pop("model/policy/nearest", None)
        own = within(named(state), "model/policy", "agent/policy")
        check_fits("the policy to start from", weights, {k: v.shape for k, v in own.items()})
        return with_named(state, weights)
