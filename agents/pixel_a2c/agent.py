"""Policy gradients on each pixel's own reward: for places, or for the paper's network."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp

from agents.common import gradients
from agents.common.gradients import TrainState
from agents.common.metrics import Mean, Metrics
from agents.grouping.agent import ColoringAgent
from agents.networks.own import OwnNetwork
from agents.networks.unet import ImageNetwork, PixelNetwork
from agents.pixel_a2c.places import PlacesNetwork, pair_loss, places_loss, played
from jaxenv import coloring
from jaxenv.coloring import validation
from jaxenv.coloring.settings import Settings
from jaxenv.core import InputError, MultiBinary, mesh, spaces, threefry
from jaxenv.core.errors import check_choice, check_fraction, check_positive
from jaxenv.core.platform import computed_once
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Weights

_WAVE = 1.6  # times the outer ring's radius
_OF_THE_PAPER = ("network", "step_widths", "discount", "entropy_weight", "value_weight")


def discounted_returns(rewards: jax.Array, discount: float) -> jax.Array:
    """G[t] = r[t] + gamma * G[t + 1], along the leading axis of a whole episode."""

    def back(later: jax.Array, reward: jax.Array) -> tuple[jax.Array, jax.Array]:
        return reward + discount * later, reward + discount * later

    return jax.lax.scan(back, jnp.zeros_like(rewards[0]), rewards, reverse=True)[1]


def a2c_loss(
    logits: jax.Array,
    bits: jax.Array,
    advantage: jax.Array,
    entropy_weight: float,
    value_weight: float,
) -> jax.Array:
    """c * A ** 2 / 2 - A * log pi(bit) - beta * H(pi) for each pixel, with A = G - V.

    The policy's term takes A as a constant.
    """
    softplus = jax.nn.softplus(logits)
    gain = jax.lax.stop_gradient(advantage) * (bits * logits - softplus)
    gain += entropy_weight * (softplus - logits * jax.nn.sigmoid(logits))
    return value_weight * advantage**2 / 2 - gain


@dataclass(frozen=True, kw_only=True)
class PixelA2C(ColoringAgent):
    """One gradient step on each batch of whole coloring episodes. It calls only `reset` and `step`.

    Your own `network(2)` maps observations to (batch, *action shape, 2): a logit and a value. With
    it, or with any other setting that only the paper's head has, that head is the default.
    """

    head: Literal["places", "paper"] = auto("places")
    """With places, a pixel takes the bit of a random wave at the place that it points at. paper is
    the paper's actor-critic, with a logit and a value for each pixel."""
    step_widths: tuple[int, ...] = auto((24, 32))
    """paper: channels at each scale of the U-Net that runs at every step."""
    discount: float = auto(1.0)
    """paper: gamma, the worth of a reward one step later."""
    entropy_weight: float = auto(0.05)
    """paper: the bonus for keeping the policy random."""
    value_weight: float = auto(0.5)
    """paper: the weight of the critic's loss."""

    agent_name: ClassVar[str] = "pixel-a2c"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("head", self.head or "places", ("places", "paper"))
        check_positive(
            step_widths=1 if self.step_widths is None else min(self.step_widths, default=0)
        )
        check_fraction(discount=self.discount)
        if self.head == "places" and self.network is not None:
            raise InputError("your own network takes the place of the paper head, not of places")

    @property
    def groups(self) -> bool:
        """The paper's head chooses each bit by itself."""
        return self.head != "paper"

    def defaults(self, params: coloring.Params) -> Json:
        """Places need whole episodes at full resolution."""
        best, s = super().defaults(params), params.settings
        is_papers = s.half_resolution or s.warm_start_steps or not s.observe_actions
        is_papers |= any(getattr(self, name) is not None for name in _OF_THE_PAPER)
        if self.head == "places" or not (is_papers or self.head):
            return best | {"join": 0.26 if params.in_pieces or len(s.size) == 3 else 0.35}
        sizes = {"total_steps": 60_000, "num_envs": 2, "widths": (16, 32, 48, 64)}
        return sizes | {"head": "paper", "learning_rate": 2e-3}

    def init(self, key: jax.Array, params: coloring.Params) -> TrainState:
        """Fresh weights. Episodes begin and end within an update, so none is kept."""
        self = self.resolved(params)
        if self.groups:
            return super().init(key, params)
        self._action_space(params, MultiBinary)
        if params.row.labels is None:
            raise InputError("training needs a dataset with labels")
        example = spaces.zeros(self.env.observation_space(params))[None]

        def policy(key: jax.Array) -> Weights:
            if self.network is not None:
                return OwnNetwork(self.network, 2).init(key, example)
            return dict(self.unet(params).init(key, *_parts(example, params)))

        return gradients.start(self, key, policy, lambda _: ())

    def update(self, state: TrainState, params: coloring.Params) -> tuple[TrainState, Metrics]:
        """Play a batch of episodes, keeping the activations, and take one gradient step."""
        self = self.resolved(params)
        key, reset_key, play_key = threefry.split(state.key, 3)
        keys = threefry.split(reset_key, mesh.share("num_envs", self.num_envs))
        start = jax.vmap(self.env.reset, (0, None))(keys, params)
        done, dropout_key = self.share_done(state.updates, params), gradients.dropout_key(state)

        def loss_of(policy: Weights) -> tuple[jax.Array, Metrics]:
            if self.groups:
                return self._with_places(policy, start, play_key, params)
            return self._played(policy, start, play_key, dropout_key, params)

        settings = self._gradient_settings() if self.groups else self
        state, loss, metrics = gradients.step(settings, state, loss_of, done, params)
        return gradients.finish_update(state, key, ()), metrics | {"loss": Mean(loss)}

    def network_for(self, settings: Settings) -> PlacesNetwork:
        """From images to the foreground, the affinities and the places."""
        wave = _WAVE * max(*settings.ring_radii, 2)
        scale = tuple(side / wave for side in settings.spacing)
        outputs = 1 + len(self.pairs(settings).offsets) + len(scale)
        unet = ImageNetwork(self.widths, self.attention, self.depth, outputs, self.dtype, 0.05)
        return PlacesNetwork(unet, scale)

    def first_memory(self, weights: Weights, key: jax.Array, observation: jax.Array) -> PyTree:
        """With places, the colors that the episode will end with."""
        return super().first_memory(weights, key, observation) if self.groups else None

    def policy(
        self, weights: Weights, key: jax.Array, observation: jax.Array, memory: PyTree
    ) -> tuple[jax.Array, PyTree]:
        """Each pixel's next bit, uint8, with the observation's leading axes."""
        if self.groups:
            return super().policy(weights, key, observation, memory)
        params, axes = self.outline, len(self.outline.settings.size) + 1
        batch = observation.reshape(-1, *observation.shape[-axes:])
        logits, _ = self._decider(weights, batch, params)(self._changing(batch, params), None)
        bits = (logits > 0).astype(jnp.uint8)
        return bits.reshape(*observation.shape[:-axes], *logits.shape[1:]), memory

    def task_score(self, policy: Weights, params: coloring.Params) -> float:
        """The accuracy at IoU 0.5; where cells fill the image, 1 less the adapted Rand error."""
        if (self := self.resolved(params)).groups:
            return super().task_score(policy, params)
        return validation.score(params, lambda _, alone: self._last_colors(policy, alone))

    @functools.partial(jax.jit, static_argnums=0)
    def _last_colors(self, policy: Weights, params: coloring.Params) -> jax.Array:
        return self.play(policy, jax.random.key(0), params, index=0)[0].colors

    def _with_places(
        self, policy: Weights, start: PyTree, key: jax.Array, params: coloring.Params
    ) -> tuple[jax.Array, Metrics]:
        """The loss of the episodes that random waves over this policy's places play."""
        images, network = _parts(start[1].observation, params)[0], self.network_for(params.settings)
        read: PyTree = network.apply(policy, images, method="with_places")
        first, affinities, places = computed_once((read[0][..., 0], read[0][..., 1:], read[1]))
        play = jax.vmap(functools.partial(played, self.env, params))
        keys, offsets = threefry.split(key, len(images)), self.pairs(params.settings).offsets
        episodes, rewards = play(keys, start[0], *jax.lax.stop_gradient((first, places)))
        losses = jax.vmap(places_loss)(first, places, episodes)
        losses += jax.vmap(functools.partial(pair_loss, offsets=offsets))(affinities, episodes)
        return losses.mean(), {
            "reward": Mean(rewards.mean()),
            "return": Mean(rewards.sum(1).mean()),
        }

    def _played(
        self,
        policy: Weights,
        start: PyTree,
        key: jax.Array,
        dropout_key: jax.Array,
        params: coloring.Params,
    ) -> tuple[jax.Array, Metrics]:
        """The loss of the episodes that this policy plays."""
        episodes, first = start
        decide = self._decider(policy, first.observation, params)

        def play(carry: PyTree, keys: PyTree) -> tuple[PyTree, PyTree]:
            (episodes, changing), (key, dropout_key) = carry, keys
            logits, values = decide(changing, dropout_key)
            bits = jax.random.uniform(
                threefry.unrolled(key), logits.shape, jnp.float32
            ) < jax.nn.sigmoid(logits)
            episodes, timestep = jax.vmap(self.env.step, (0, 0, None))(episodes, bits, params)
            carry = episodes, self._changing(timestep.observation, params)
            return carry, (logits, values, bits, timestep.reward)

        keys = threefry.split(key, self.env.max_steps(params))
        carry = episodes, self._changing(first.observation, params)
        logits, values, bits, rewards = jax.lax.scan(
            play, carry, (keys, threefry.split(dropout_key, len(keys)))
        )[1]
        advantage = discounted_returns(rewards, self.discount) - values
        losses = a2c_loss(logits, bits, advantage, self.entropy_weight, self.value_weight)
        mask = first.info["loss_mask"]

        def total(per_pixel: jax.Array) -> jax.Array:
            return (per_pixel * mask).sum() / jnp.maximum(mask.sum(), 1)

        metrics = {"reward": Mean(total(rewards) / len(keys)), "return": Mean(total(rewards))}
        return total(losses) / len(keys), metrics

    def _decider(
        self, policy: Weights, first: jax.Array, params: coloring.Params
    ) -> Callable[[jax.Array, jax.Array | None], PyTree]:
        """From `_changing` and a dropout key to logits and values. Ours reads the image once."""
        if self.network is not None:
            own, shape = OwnNetwork(self.network, 2), (len(first), *params.settings.action_shape, 2)
            return lambda seen, key: jnp.unstack(own.expecting(shape, policy, seen, key), axis=-1)
        network = self.unet(params)
        features = network.apply(policy, _parts(first, params)[0], method="see")
        return lambda planes, _: network.apply(policy, features, planes, method="decide")

    def _changing(self, observation: jax.Array, params: coloring.Params) -> jax.Array:
        """What the network reads at every step."""
        return _parts(observation, params)[1] if self.network is None else observation

    def unet(self, params: coloring.Params) -> PixelNetwork:
        """The network that it uses unless it is given one."""
        s = params.settings
        planes = s.steps * s.observe_actions
        return PixelNetwork(
            self.widths, self.step_widths, self.attention, planes, s.half_resolution, self.dtype
        )


def _parts(observation: jax.Array, params: coloring.Params) -> tuple[jax.Array, jax.Array]:
    """The image, and the planes that change."""
    channels = params.row.images.shape[-1]
    return observation[..., :channels], observation[..., channels:]
