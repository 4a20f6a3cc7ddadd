"""A round's work on the device: the model learns from the recording, and PPO inside the model."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Mean, Metrics
from agents.common.muon import muon
from agents.model_based.env import ImaginedGame, Params
from agents.model_based.model import SpriteModel, Step
from agents.model_based.moments import Moment
from agents.model_based.real import RealGame
from agents.ppo import PPO
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import PyTree, Weights

_MODEL_BATCH = 256


@dataclass(frozen=True, kw_only=True)
class ImaginationSettings:
    """The settings of `ModelBased`."""

    round_steps: int = auto(2000)
    """Real steps between two rounds of learning. The first round is played at random."""
    replay_ratio: int = 80
    """Recorded steps that the model learns from, for each real step."""
    imagined_ratio: int = 280
    """Steps that the agent plays inside the model, for each real step."""
    horizon: int = 64
    """An imagined episode's steps."""
    recent_steps: int = 20_000
    """Imagined episodes start from so many of the latest real steps."""
    width: int = 64
    """Of each sprite's layers in the model."""
    hidden: tuple[int, ...] = (64, 64)
    """Widths of the agent's layers."""
    model_learning_rate: float = 3e-3
    """Muon's step size for the model, at the start."""
    learning_rate: float = 2e-3
    """Adam's step size for the agent, at the start."""
    discount: float = 0.98
    """Gamma: the worth of a reward one step later."""
    entropy_weight: float = 0.01
    """The bonus for keeping the policy random."""
    epsilon: float = 0.05
    """The chance of a random action in the real game, during training."""
    sticky_actions: float = 0.0
    """An Atari game's chance of repeating the last action. Atari 100k has 0, and ALE's own 0.25."""
    atari_protocol: bool = True
    """Skip 4 frames of an Atari game, and observe the maximum of the last two, whatever its id."""

    def __post_init__(self) -> None:
        check_positive(round_steps=self.round_steps, replay_ratio=self.replay_ratio)
        check_positive(imagined_ratio=self.imagined_ratio, horizon=self.horizon, width=self.width)
        check_positive(recent_steps=self.recent_steps, model_learning_rate=self.model_learning_rate)
        check_positive(learning_rate=self.learning_rate, hidden=min(self.hidden, default=0))
        check_fraction(discount=self.discount, epsilon=self.epsilon)
        check_fraction(sticky_actions=self.sticky_actions)

    def game(self, name: str, seed: int, limit: int | None = None) -> RealGame:
        """The real game, under these settings."""
        return RealGame(name, self.sticky_actions, seed, limit, self.atari_protocol)


class Learning(NamedTuple):
    """The two learners' states."""

    model: TrainState
    agent: TrainState


def weights_of(model: TrainState) -> Weights:
    """What `SpriteModel.imagine` takes."""
    return model.policy | {"nearest": model.experience}


@dataclass(frozen=True)
class Imagination:
    """The programs for one game, over a run of so many rounds."""

    settings: ImaginationSettings
    model: SpriteModel
    rounds: int = 1

    @classmethod
    def of(cls, settings: ImaginationSettings, policy: Weights, rounds: int = 1) -> Self:
        """For the game that a policy's "scene" and "actions" describe."""
        scene = policy["scene"]
        game = np.shape(scene["backdrop"]), int(policy["actions"]), bool(scene["erodes"])
        return cls(settings, SpriteModel(*game, settings.width), rounds)

    @property
    def agent(self) -> PPO:
        """The agent inside the model."""
        s, batch = self.settings, 128 * 32
        return PPO(
            ImaginedGame(self.model, s.horizon),
            total_steps=self.rounds * -(-s.round_steps * s.imagined_ratio // batch) * batch,
            num_envs=128,
            rollout_steps=32,
            epochs=2,
            hidden=s.hidden,
            learning_rate=s.learning_rate,
            discount=s.discount,
            gae_lambda=0.9,
            entropy_weight=s.entropy_weight,
            precision="float32",
        )

    @functools.partial(jax.jit, static_argnums=0)
    def start(self, key: jax.Array, recording: Step, count: jax.Array) -> Learning:
        """Fresh weights, and episodes from the `count` recorded steps."""
        model_key, agent_key = jax.random.split(key)
        first = jax.tree.map(lambda leaf: leaf[0], recording.moment)
        nearest = self.model.nearest(recording.moment)
        model = gradients.start(
            self._descent, model_key, lambda key: self.model.init(key, first), lambda _: nearest
        )
        return Learning(model, self.agent.init(agent_key, self._params(model, recording, count)))

    @functools.partial(jax.jit, static_argnums=0)
    def learn(self, state: Learning, recording: Step, count: jax.Array) -> tuple[Learning, Metrics]:
        """One round's learning from the first `count` steps of a recording."""
        s, agent = self.settings, self.agent
        updates = -(-s.round_steps * s.replay_ratio // _MODEL_BATCH)

        def loss(weights: Weights, rows: jax.Array) -> jax.Array:
            steps = jax.tree.map(lambda leaf: leaf[rows], recording)
            steps = steps._replace(last=steps.last | (rows == count - 1))
            following = jax.tree.map(lambda leaf: leaf[rows + 1], recording.moment)
            # So that it learns to do without what is far away, wherever it can.
            sees_far = np.arange(_MODEL_BATCH) % 4 > 0
            losses = jax.vmap(self.model.loss, (None, 0, 0, 0))(weights, steps, following, sees_far)
            return losses.mean()

        def fit(model: TrainState, rows: jax.Array) -> tuple[TrainState, jax.Array]:
            done = jnp.minimum(model.updates.astype(jnp.float32) / (self.rounds * updates), 1)
            model, value, _ = gradients.step(
                self._descent, model, lambda weights: (loss(weights, rows), None), done, None
            )
            return model._replace(updates=model.updates + 1), value

        key, rows_key = jax.random.split(state.model.key)
        rows = jax.random.randint(rows_key, (updates, _MODEL_BATCH), 0, count, jnp.int32)
        model = state.model._replace(key=key, experience=self.model.nearest(recording.moment))
        model, losses = jax.lax.scan(fit, model, rows)
        params = self._params(model, recording, count)
        player, played = jax.lax.scan(
            lambda player, _: agent.update(player, params),
            state.agent,
            length=agent.num_updates(params) // self.rounds,
        )
        means = {"model_loss": losses, "loss": played["loss"].total}
        means["imagined_reward"] = played["reward"].total
        return Learning(model, player), {k: Mean(jnp.mean(v)) for k, v in means.items()}

    @functools.partial(jax.jit, static_argnums=0)
    def act(self, weights: Weights, moment: Moment, seed: PyTree = None) -> jax.Array:
        """int32 (): the agent's likeliest action, or with a seed, a drawn one."""
        starts: PyTree = None, jax.tree.map(lambda leaf: leaf[None], moment), 0, 1
        seen, params = ImaginedGame(self.model, 1).seen(moment), Params(*starts)
        if seed is None:
            return self.agent.act(weights, seen, params)
        return self.agent.draw(weights, jax.random.key(seed), seen, params)

    def player(self, weights: Weights) -> Callable[[Moment], jax.Array]:
        """It draws its actions: the likeliest can keep one rally going forever."""
        weights, seeds = jax.device_put(weights), itertools.count()
        return lambda moment: self.act(weights, moment, next(seeds))

    @property
    def _descent(self) -> GradientSettings:
        clipped = GradientSettings(max_gradient_norm=1.0, weight_decay=0.03)
        rate = self.settings.model_learning_rate
        return GradientSettings(learning_rate=rate, optimizer=functools.partial(muon, clipped))

    def _params(self, model: TrainState, recording: Step, count: jax.Array) -> Params:
        first = jnp.maximum(count - self.settings.recent_steps, 0)
        return Params(weights_of(model), recording.moment, first, count)
