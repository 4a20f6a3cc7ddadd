"""Gradient descent, as every neural learner does it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from agents.common.actors import Experience
from agents.common.optimizers import Optimizer, at_rate, is_made
from agents.networks.own import with_statistics, without_statistics
from jaxenv.core import InputError, mesh, platform, threefry
from jaxenv.core.errors import check_choice, check_not_negative, check_positive
from jaxenv.core.types import PyTree, Same, Tree, Weights

Aux = TypeVar("Aux")
_DROPOUT_STREAM = 2**20


class TrainState(NamedTuple):
    """Everything that training needs to go on.

    Attributes:
        policy: the network's weights; the same on every device.
        optimizer: Optax's state.
        key: the next update's randomness; different on every device.
        updates: int32 (), how many are done.
        experience: the learner's own part, such as running episodes or a replay buffer.
    """

    policy: Weights
    optimizer: optax.OptState
    key: jax.Array
    updates: jax.Array
    experience: PyTree


@dataclass(frozen=True, kw_only=True)
class GradientSettings:
    """The settings that every gradient learner has. It holds no behavior."""

    learning_rate: float = 1e-3
    """The optimizer's step size at the start."""
    anneal: bool = True
    """Lower the learning rate in a straight line, to zero at the end."""
    weight_decay: float = 0.0
    """AdamW's decoupled weight decay."""
    max_gradient_norm: float = 10.0
    """Longer gradients are scaled down to this length."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """What convolutions compute in; auto is bfloat16 on a GPU or TPU. Weights stay float32."""
    network: Callable[..., object] | None = field(default=None, metadata={"setting": False})
    """Your own: `network(outputs)` gives a Linen or NNX module over a batch of observations."""
    optimizer: Optimizer | None = field(default=None, repr=False, metadata={"setting": False})
    """Your own, in place of clipping and AdamW. An Optax transformation is used as it is; a
    function such as `optax.lion` is given the learning rate, with its annealing."""

    def __post_init__(self) -> None:
        check_positive(learning_rate=self.learning_rate, max_gradient_norm=self.max_gradient_norm)
        check_not_negative(weight_decay=self.weight_decay)
        check_choice("precision", self.precision, ("auto", "float32", "bfloat16"))
        if not (self.network is None or callable(self.network)):
            raise InputError(f"network must make a module, but is {self.network!r}")
        if not (self.optimizer is None or is_made(self.optimizer) or callable(self.optimizer)):
            raise InputError(f"optimizer must come from Optax, but is {self.optimizer!r}")

    @property
    def dtype(self) -> DTypeLike:
        """The precision, resolved for the platform."""
        return jnp.dtype(
            platform.tuning().precision if self.precision == "auto" else self.precision
        )


def start(
    settings: GradientSettings,
    key: jax.Array,
    policy: Callable[[jax.Array], Weights],
    experience: Callable[[jax.Array], object],
) -> TrainState:
    """The first state, from functions that each take a key."""
    shared, own = threefry.split(key)
    own, experience_key = threefry.split(mesh.own_key(own))
    weights = policy(shared)
    state = TrainState(weights, (), own, jnp.zeros((), jnp.int32), experience(experience_key))
    return with_fresh_optimizer(settings, state)


def with_fresh_optimizer(settings: GradientSettings, state: TrainState) -> TrainState:
    """The state with an optimizer that starts from its policy, of which some keep a copy."""
    optimizer = _optimizer(settings, settings.learning_rate)
    return state._replace(optimizer=optimizer.init(without_statistics(state.policy)))


def step(
    settings: GradientSettings,
    state: TrainState,
    loss: Callable[[Weights], tuple[jax.Array, Aux]],
    share_done: jax.Array,
    params: object,
) -> tuple[TrainState, jax.Array, Aux]:
    """One optimizer step on `loss(policy) -> (value, more)`, averaged over the devices.

    Returns:
        The state after it, and this device's value and more from before it.
    """
    (value, more), gradients = jax.value_and_grad(loss, has_aux=True)(state.policy)
    mean, gradients = mesh.mean((value, gradients), params)
    weights, trained = without_statistics(state.policy), without_statistics(gradients)

    def value_of(weights: Weights) -> jax.Array:
        """For line searches. Averaging the weights makes its gradient the devices' mean too."""
        policy = with_statistics(mesh.mean(weights), state.policy, state.policy)
        return mesh.mean(loss(policy)[0], params)

    optimizer = _optimizer(settings, settings.learning_rate * (1 - settings.anneal * share_done))
    steps, moments = optimizer.update(
        trained, state.optimizer, weights, value=mean, value_fn=value_of
    )
    policy = with_statistics(optax.apply_updates(weights, steps), state.policy, gradients)
    return state._replace(policy=policy, optimizer=moments), value, more


def minibatch_steps(
    settings: GradientSettings,
    state: TrainState,
    loss: Callable[[Weights, Same, jax.Array], jax.Array],
    samples: Same,
    orders: jax.Array,
    share_done: jax.Array,
    params: object,
) -> tuple[TrainState, jax.Array]:
    """A step on `loss(policy, minibatch, dropout key)` for each row of `orders`, and the mean loss.

    The samples have leading axes (time, episodes), and `orders` comes from `shuffled`.
    """
    samples = merge_time(samples)

    def one(state: TrainState, drawn: tuple[jax.Array, jax.Array]) -> tuple[TrainState, jax.Array]:
        minibatch, key = jax.tree.map(lambda leaf: leaf[drawn[0]], samples), drawn[1]
        state, value, _ = step(
            settings, state, lambda policy: (loss(policy, minibatch, key), None), share_done, params
        )
        return state, value

    keys = threefry.split(dropout_key(state), len(orders))
    state, losses = jax.lax.scan(one, state, (orders, keys))
    return state, losses.mean()


def dropout_key(state: TrainState) -> jax.Array:
    """This update's key for a user's network. It leaves the learner's own draws as they are."""
    return threefry.fold_in(state.key, _DROPOUT_STREAM)


def shuffled(key: jax.Array, count: int, epochs: int, minibatches: int) -> jax.Array:
    """uint32 (epochs * minibatches, count / minibatches): each epoch holds every row once."""
    if count % minibatches:
        raise InputError(
            f"minibatches ({minibatches}) must divide num_envs * rollout_steps "
            f"on each device ({count})"
        )
    # Random high bits over each row's number: sorting one array is faster than sorting two.
    low = jnp.uint32(2 ** (count - 1).bit_length() - 1)
    noise = jax.random.bits(threefry.unrolled(key), (epochs, count), jnp.uint32) & ~low
    orders = jnp.sort(noise | jnp.arange(count, dtype=jnp.uint32), stable=False) & low
    return orders.reshape(-1, count // minibatches)


def minibatch_rows(key: jax.Array, steps: Experience, epochs: int, minibatches: int) -> jax.Array:
    """`shuffled` rows of a rollout. With a memory, a minibatch holds some episodes' every step."""
    length, episodes = steps.reward.shape
    if not jax.tree.leaves(steps.memory):
        return shuffled(key, length * episodes, epochs, minibatches)
    if episodes % minibatches:
        raise InputError(
            f"with a memory, minibatches ({minibatches}) must divide num_envs on each device "
            f"({episodes})"
        )
    times = episodes * jnp.arange(length, dtype=jnp.uint32)[:, None]
    return (times + shuffled(key, episodes, epochs, minibatches)[:, None]).reshape(
        epochs * minibatches, -1
    )


def finish_update(state: TrainState, key: jax.Array, experience: object) -> TrainState:
    """Count the update and store what the next one starts from."""
    return state._replace(key=key, updates=state.updates + 1, experience=experience)


def merge_time(tree: Same) -> Same:
    """Leading axes (time, episodes) as one."""
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)


def _optimizer(
    settings: GradientSettings, rate: float | jax.Array
) -> optax.GradientTransformationExtraArgs:
    if settings.optimizer is not None:
        return at_rate(settings.optimizer, rate)
    directions = optax.flatten(  # a few long operations, not many for each array
        optax.chain(
            optax.clip_by_global_norm(settings.max_gradient_norm),
            optax.scale_by_adam(eps=1e-6),
            optax.add_decayed_weights(settings.weight_decay),
        )
    )

    def update(
        gradients: Tree, state: PyTree, weights: Weights | None = None, **_: object
    ) -> PyTree:
        steps, state = directions.update(gradients, state, weights)
        return jax.tree.map(lambda step: -rate * step, steps), state

    return optax.GradientTransformationExtraArgs(directions.init, update)  # type: ignore[arg-type]
