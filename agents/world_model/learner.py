"""Training the world model by truncated backpropagation through time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from agents.common import gradients
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Mean, Metrics
from agents.networks.own import OwnNetwork
from agents.training.learner import Learner, Pace
from agents.world_model.network import BLOCK, Predictor
from jaxenv import sequences
from jaxenv.core import mesh
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import PyTree, Weights, select

_KEEP_FREE_RUNNING = 0.8  # so teacher forcing stays off for five steps on average
_FRAME_WEIGHT = 64  # few pixels move, so their mean loss is small beside the reward's


def prediction_loss(
    logits: jax.Array, lit: jax.Array, predicted: jax.Array, reward: jax.Array, lit_weight: float
) -> jax.Array:
    """64 * the frame's mean binary cross-entropy + (predicted reward - reward) ** 2, (episodes,).

    Lit pixels count `lit_weight` times.
    """
    cross_entropy = jax.nn.softplus(logits) - lit * logits
    pixels = (cross_entropy * (1 + (lit_weight - 1) * lit)).mean((1, 2))
    return _FRAME_WEIGHT * pixels + (predicted - reward) ** 2


class Belief(NamedTuple):
    """What the model carries from step to step, with a leading axis of episodes.

    Attributes:
        memory: float32 (height / 8, width / 8, channels).
        frame: uint8 (height, width) of 0 and 1, its latest prediction.
    """

    memory: jax.Array
    frame: jax.Array


class _Reading(NamedTuple):
    """Where training is in its batch of episodes."""

    belief: Belief
    free_running: jax.Array
    episodes_key: jax.Array


@dataclass(frozen=True, kw_only=True)
class WorldModel(Learner[sequences.Episodes, TrainState], GradientSettings):
    """Predicts the next frame and reward. Its parameters are `sequences.Episodes`.

    Your own `network(width)` gives a module with the arguments and results of `Predictor`.
    """

    total_steps: int = auto(60_000)
    """Frames to train on, over all devices."""
    learning_rate: float = 3e-3
    """Adam's step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    batch_size: int = auto(8)
    """Episodes read at once, over all devices."""
    window: int = 6
    """Steps that a gradient flows back through."""
    width: int = 48
    """Channels of the memory."""
    dream_chance: float = 0.2
    """The chance at each step of leaving teacher forcing for its own frames; it rises from 0."""
    lit_weight: float = 2.0
    """A lit pixel's weight in the loss; above 1 it keeps uncertain things from vanishing."""

    agent_name: ClassVar[str] = "world-model"
    task_name: ClassVar[str] = "world-model"
    reads_crops = True

    def __post_init__(self) -> None:
        Learner.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(batch_size=self.batch_size, window=self.window, width=self.width)
        check_positive(lit_weight=self.lit_weight)
        check_fraction(dream_chance=self.dream_chance)

    def init(self, key: jax.Array, params: sequences.Episodes) -> TrainState:
        """Fresh weights, and a blank memory."""
        self = self.resolved(params)
        count = mesh.share("batch_size", self.batch_size)
        belief, free_running = self.blank(params, count), jnp.zeros(count, bool)
        action = jnp.zeros((count, params.num_actions), jnp.float32)
        return gradients.start(
            self,
            key,
            lambda key: self._network.init(key, *belief, action, free_running),
            lambda key: _Reading(belief, free_running, key),
        )

    def update(self, state: TrainState, params: sequences.Episodes) -> tuple[TrainState, Metrics]:
        """Learn from the next window of the current episodes, or the first of new ones."""
        self = self.resolved(params)
        key, noise_key = jax.random.split(state.key)
        belief, free_running, episodes_key = state.experience
        count, done = len(free_running), self.share_done(state.updates, params)
        round_, number = jnp.divmod(state.updates, sequences.num_windows(params, self.window))
        drawn = jax.random.fold_in(episodes_key, round_)
        batch = sequences.window(drawn, params, number, count, self.window)
        blank = self.blank(params, count), jnp.zeros(count, bool)
        carry = select(batch.new_sequence, blank, (belief, free_running))
        noise = jax.random.uniform(noise_key, (self.window, count), jnp.float32)
        given = carry, batch, noise, self.dream_chance * done, gradients.dropout_key(state)
        state, loss, carry = gradients.step(
            self, state, lambda policy: self._unrolled(policy, *given), done, params
        )
        reading = _Reading(carry[0], carry[1], episodes_key)
        return gradients.finish_update(state, key, reading), {"loss": Mean(loss)}

    def validation_score(
        self, policy: Weights, key: jax.Array, params: sequences.Episodes
    ) -> jax.Array:
        """Minus the loss over one episode, leaving teacher forcing as at the end of training."""
        self = self.resolved(params)
        episode_key, noise_key = jax.random.split(key)
        noise = jax.random.uniform(noise_key, (params.steps, 1), jnp.float32)
        carry = self.blank(params, 1), jnp.zeros(1, bool)
        episode = sequences.sample(episode_key, params, 1)
        return -self._unrolled(policy, carry, episode, noise, self.dream_chance)[0]

    def steps_per_update(self, params: sequences.Episodes) -> int:
        """Frames in one update, over all devices."""
        self = self.resolved(params)
        return self.batch_size * self.window

    def episode_pace(self, params: sequences.Episodes) -> Pace:
        """Each update reads one window of every episode in the batch."""
        return Pace(self.batch_size, sequences.num_windows(params, self.window))

    def _unrolled(
        self,
        policy: Weights,
        carry: PyTree,
        batch: sequences.Window,
        noise: jax.Array,
        chance: float | jax.Array,
        dropout_key: jax.Array | None = None,
    ) -> tuple[jax.Array, PyTree]:
        """The mean loss over a window, with scheduled sampling, and the carry after it."""

        def step(carry: PyTree, inputs: PyTree) -> tuple[PyTree, jax.Array]:
            (belief, free_running), ((seen, lit, action, reward, mask), coin, key) = carry, inputs
            frame = select(free_running, belief.frame, seen[..., 1].astype(jnp.uint8))
            belief, logits, predicted = self.advance(
                policy, belief.memory, frame, action, free_running, key=key
            )
            loss = prediction_loss(logits, lit, predicted, reward[:, 0], self.lit_weight) * mask
            return (belief, coin < jnp.where(free_running, _KEEP_FREE_RUNNING, chance)), loss.mean()

        steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch[:5])
        keys = None if dropout_key is None else jax.random.split(dropout_key, len(noise))
        last, losses = jax.lax.scan(step, carry, (steps, noise, keys))
        return losses.mean(), last

    def blank(self, params: sequences.Episodes, count: int) -> Belief:
        """The belief before any frame, for `count` episodes."""
        blocks = [-(-side // BLOCK) for side in params.size]
        memory = jnp.zeros((count, *blocks, self.width), jnp.float32)
        return Belief(memory, jnp.zeros((count, *params.size), jnp.uint8))

    def predict(
        self, policy: Weights, belief: Belief, action: jax.Array, frame: jax.Array | None = None
    ) -> tuple[Belief, jax.Array]:
        """The belief after one-hot actions, and float32 (episodes,) rewards.

        It goes on from real frames (episodes, height, width) if they are given, and from its own
        latest prediction if not.
        """
        imagined = jnp.full(len(action), frame is None)
        seen = belief.frame if frame is None else frame
        belief, _, reward = self.advance(policy, belief.memory, seen, action, imagined)
        return belief, reward

    def advance(
        self, policy: Weights, *inputs: jax.Array, key: jax.Array | None = None
    ) -> tuple[Belief, jax.Array, jax.Array]:
        """The belief, the frame's logits and the reward, from the arguments of `Predictor`."""
        training = {} if self.network is None else {"key": key}
        memory, logits, reward = self._network.apply(policy, *inputs, **training)
        return Belief(memory, (logits > 0).astype(jnp.uint8)), logits, reward

    @property
    def _network(self) -> PyTree:
        if self.network is None:
            return Predictor(self.width, self.dtype)
        return OwnNetwork(self.network, self.width)
