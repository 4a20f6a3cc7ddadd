"""Gradient descent, as every neural learner does it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from agents.training.learner import Learner
from jaxenv.core import InputError, mesh
from jaxenv.core.errors import check_choice, check_positive


class TrainState(NamedTuple):
    """Everything that training needs to go on.

    Attributes:
        policy: the network's weights; the same on every device.
        optimizer: Optax's state.
        key: the next update's randomness; different on every device.
        updates: int32 (), how many are done.
        experience: the learner's own part, such as running episodes or a replay buffer.
    """

    policy: Any
    optimizer: Any
    key: jax.Array
    updates: jax.Array
    experience: Any


@dataclass(frozen=True, kw_only=True)
class GradientLearner(Learner):
    """A learner that trains a network with AdamW, averaging gradients over the devices."""

    learning_rate: float = 1e-3
    """Adam's step size at the start."""
    anneal: bool = True
    """Lower the learning rate in a straight line, to zero at the end."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay."""
    max_gradient_norm: float = 10.0
    """Longer gradients are scaled down to this length."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What convolutions compute in; auto is bfloat16 on a GPU or TPU. Weights stay float32."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(learning_rate=self.learning_rate, max_gradient_norm=self.max_gradient_norm)
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        if not self.weight_decay >= 0:
            raise InputError(f"weight_decay must be 0 or above, not {self.weight_decay}")

    @property
    def _dtype(self) -> Any:
        if self.precision == "auto":
            return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        return jnp.dtype(self.precision)

    @property
    def _optimizer(self) -> optax.GradientTransformation:
        steps = optax.chain(
            optax.clip_by_global_norm(self.max_gradient_norm),
            optax.scale_by_adam(eps=1e-6),
            optax.add_decayed_weights(self.weight_decay),
        )
        return optax.flatten(steps)  # a few long operations, not many for each array

    def _start(
        self,
        key: jax.Array,
        policy: Callable[[jax.Array], Any],
        experience: Callable[[jax.Array], Any],
    ) -> TrainState:
        """The first state, from functions that each take a key."""
        shared, own = jax.random.split(key)
        own, experience_key = jax.random.split(mesh.own_key(own))
        weights = policy(shared)
        zero = jnp.zeros((), jnp.int32)
        return TrainState(
            weights, self._optimizer.init(weights), own, zero, experience(experience_key)
        )

    def _progress(self, state: TrainState, params: Any) -> jax.Array:
        """float32 (): the share of training that is done."""
        return jnp.minimum(state.updates.astype(jnp.float32) / self.num_updates(params), 1)

    def _apply(self, state: TrainState, gradients: Any, params: Any) -> TrainState:
        """One optimizer step with this device's gradients."""
        steps, optimizer = self._optimizer.update(
            mesh.mean(gradients), state.optimizer, state.policy
        )
        rate = self.learning_rate * (1 - self.anneal * self._progress(state, params))
        policy = jax.tree.map(lambda weight, step: weight - rate * step, state.policy, steps)
        return state._replace(policy=policy, optimizer=optimizer)


def finish_update(state: TrainState, key: jax.Array, experience: Any) -> TrainState:
    """Count the update and store what the next one starts from."""
    return state._replace(key=key, updates=state.updates + 1, experience=experience)
