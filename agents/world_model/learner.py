"""Training the world model by truncated backpropagation through time."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.training.gradients import GradientLearner, TrainState, finish_update
from agents.training.learner import Mean, Metrics
from agents.world_model.network import BLOCK, Predictor
from jaxenv import sequences
from jaxenv.core import mesh
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.types import select

_DREAM_GOES_ON = 0.8  # so a run of the model's own frames lasts five steps on average
_FRAME_WEIGHT = 64  # few pixels move, so their mean loss is small beside the reward's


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
    dreaming: jax.Array
    episodes_key: jax.Array


@dataclass(frozen=True, kw_only=True)
class WorldModel(GradientLearner):
    """Predicts the next frame and reward. Its parameters are `sequences.Episodes`."""

    total_steps: int = 60_000
    """Frames to train on, over all devices."""
    learning_rate: float = 3e-3
    """Adam's step size at the start."""
    max_gradient_norm: float = 1.0
    """Longer gradients are scaled down to this length."""
    batch_size: int = 8
    """Episodes read at once, over all devices."""
    window: int = 6
    """Steps that a gradient flows back through."""
    width: int = 48
    """Channels of the memory."""
    dream_chance: float = 0.2
    """The chance at each step of starting to feed the model its own frames; it rises from 0."""
    lit_weight: float = 2.0
    """A lit pixel's weight in the loss; above 1 it keeps uncertain things from vanishing."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(batch_size=self.batch_size, window=self.window, width=self.width)
        check_positive(lit_weight=self.lit_weight)
        check_fraction(dream_chance=self.dream_chance)

    def steps_per_update(self, params: sequences.Episodes) -> int:
        """Frames in one update, over all devices."""
        return self.batch_size * self.window

    def init(self, key: jax.Array, params: sequences.Episodes) -> TrainState:
        """Fresh weights, and a blank memory."""
        count = mesh.share("batch_size", self.batch_size)
        belief, awake = self.blank(params, count), jnp.zeros(count, bool)
        action = jnp.zeros((count, params.num_actions), jnp.float32)
        return self._start(
            key,
            lambda key: self._network.init(key, *belief, action, awake),
            lambda key: _Reading(belief, awake, key),
        )

    def update(self, state: TrainState, params: sequences.Episodes) -> tuple[TrainState, Metrics]:
        """Learn from the next window of the current episodes, or the first of new ones."""
        key, dream_key = jax.random.split(state.key)
        belief, dreaming, episodes_key = state.experience
        round_, number = jnp.divmod(state.updates, sequences.num_windows(params, self.window))
        drawn = jax.random.fold_in(episodes_key, round_)
        batch = sequences.window(drawn, params, number, len(dreaming), self.window)
        blank = self.blank(params, len(dreaming)), jnp.zeros_like(dreaming)
        carry = select(batch.new_sequence, blank, (belief, dreaming))
        chance = self.dream_chance * self._progress(state, params)
        lots = jax.random.uniform(dream_key, (self.window, len(dreaming)), jnp.float32)
        steps = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), batch[:5])

        def loss(policy: Any) -> tuple[jax.Array, Any]:
            def step(carry: Any, inputs: Any) -> tuple[Any, jax.Array]:
                (belief, dreaming), ((seen, label, action, reward, mask), lot) = carry, inputs
                frame = select(dreaming, belief.frame, seen[..., 1].astype(jnp.uint8))
                belief, logits, paid = self._advance(policy, belief.memory, frame, action, dreaming)
                surprise = jax.nn.softplus(logits) - label * logits
                pixels = (surprise * (1 + (self.lit_weight - 1) * label)).mean((1, 2))
                error = (_FRAME_WEIGHT * pixels + (paid - reward[:, 0]) ** 2) * mask
                return (belief, lot < jnp.where(dreaming, _DREAM_GOES_ON, chance)), error.mean()

            last, errors = jax.lax.scan(step, carry, (steps, lots))
            return errors.mean(), last

        (value, carry), gradients = jax.value_and_grad(loss, has_aux=True)(state.policy)
        state = self._apply(state, gradients, params)
        return finish_update(state, key, _Reading(carry[0], carry[1], episodes_key)), {
            "loss": Mean(value)
        }

    def blank(self, params: Any, count: int) -> Belief:
        """The belief before any frame, for `count` episodes."""
        blocks = [-(-side // BLOCK) for side in params.size]
        memory = jnp.zeros((count, *blocks, self.width), jnp.float32)
        return Belief(memory, jnp.zeros((count, *params.size), jnp.uint8))

    def predict(
        self, policy: Any, belief: Belief, action: jax.Array, frame: jax.Array | None = None
    ) -> tuple[Belief, jax.Array]:
        """The belief after one-hot actions, and float32 (episodes,) rewards.

        It goes on from real frames (episodes, height, width) if they are given, and from its own
        latest prediction if not.
        """
        imagined = jnp.full(len(action), frame is None)
        seen = belief.frame if frame is None else frame
        belief, _, reward = self._advance(policy, belief.memory, seen, action, imagined)
        return belief, reward

    def _advance(self, policy: Any, *inputs: jax.Array) -> tuple[Belief, jax.Array, jax.Array]:
        memory, logits, reward = self._network.apply(policy, *inputs)  # type: ignore[misc]
        return Belief(memory, (logits > 0).astype(jnp.uint8)), logits, reward

    @property
    def _network(self) -> Predictor:
        return Predictor(self.width, self._dtype)
