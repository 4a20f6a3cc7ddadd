"""The model of a game: distributions over the next boxes, the reward's sign and the end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from agents.model_based import moments
from agents.model_based.moments import Moment
from agents.networks.dense import Dense
from jaxenv.core.types import PyTree, Weights
from jaxenv.sequences.sprites import CELL, Detection

_REACHES = np.array([2, 4, 4, 64], np.float32)[:, None]  # in pixels, of each mixture component
_PLACES = np.array([0.2, 0.5, 0.8], np.float32)[:, None]  # at first, along the picture's diagonal
_PLACE_REACH, _PLACE_GAIN = 8, 16  # the gain lets a place cross the picture in one run
_COMPONENTS = len(_REACHES) + len(_PLACES)
_SHARPEST = -3.0
_TEMPERATURE = 0.2  # within a component, whose tails no game has
_DOUBT = 0.1  # an outcome this much rarer than the likeliest is the model's doubt, not chance
_PATCH = 16  # the side in cells of the scenery that a sprite can touch
_MOST_TALLIED = 32


class Step(NamedTuple):
    """Real steps. Row i + 1 follows row i unless that is a game's `last`."""

    moment: Moment
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    last: jax.Array


class Forecast(NamedTuple):
    """Of one step.

    Attributes:
        choices: log-probabilities (slots, components + 1); the last is of not being shown.
        means: (slots, components, 4), of logistic distributions over a box's four numbers.
        scales: the same shape.
        rewards: log-probabilities (3,), of -1, 0 and 1.
        ends: logits (3,), for each of those rewards.
        falls: logits (slots, 16, 16), that the scenery's cells around a sprite vanish.
    """

    choices: jax.Array
    means: jax.Array
    scales: jax.Array
    rewards: jax.Array
    ends: jax.Array
    falls: jax.Array


class _Network(nn.Module):
    """Each sprite has layers of its own, so that a mistake about one does not spread to all."""

    width: int
    outputs: int

    @nn.compact
    def __call__(self, views: jax.Array, tally: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs = []
        for view in views:
            hidden = Dense(self.width)(view)
            for _ in range(2):
                hidden += Dense(self.width)(nn.relu(Dense(self.width)(nn.RMSNorm()(hidden))))
            last = Dense(self.outputs, kernel_init=nn.initializers.zeros)
            outputs.append(last(nn.RMSNorm()(hidden)))
        each = jnp.stack(outputs)
        # Only the end depends on the tally, so that the rest cannot learn single games by heart.
        # Ends are rare, so it has a short and steep way to them.
        counted = tally @ self.param("tally", nn.initializers.zeros, (3 * len(tally),)).reshape(
            -1, 3
        )
        ending = nn.relu(Dense(16)(views.ravel() / 4))
        return each, 16 * counted + Dense(3, kernel_init=nn.initializers.zeros)(ending) - 6


@dataclass(frozen=True)
class SpriteModel:
    """Its methods take one moment; `vmap` them for more.

    Attributes:
        size: the picture's height and width.
        actions: how many the game has.
        erodes: whether it reads and predicts the scenery.
        width: of the network's layers.
    """

    size: tuple[int, int]
    actions: int
    erodes: bool
    width: int

    def init(self, key: jax.Array, moment: Moment) -> Weights:
        """Fresh weights."""
        weights = self._network.init(key, *self._inputs(moment, jnp.zeros((), jnp.int32), True))
        places = jnp.zeros((2, len(moment.hidden), len(_PLACES), 4), jnp.float32)
        return {"params": weights["params"], "places": places}

    def forecast(
        self, weights: Weights, moment: Moment, action: jax.Array, sees_far: ArrayLike = True
    ) -> Forecast:
        """What may follow an action. Without `sees_far`, a sprite knows only what is near it."""
        inputs = self._inputs(moment, action, sees_far)
        both: PyTree = self._network.apply({"params": weights["params"]}, *inputs)
        outputs, ends = both
        slots, count = len(moment.hidden), len(_REACHES)
        choices, numbers, falls = jnp.split(
            outputs[:, 3:], [_COMPONENTS + 1, _COMPONENTS + 1 + 8 * count], axis=1
        )
        # The places of a serve are the same at every moment, or each would be learned by heart.
        numbers = numbers.reshape(slots, 2, count, 4).swapaxes(0, 1)
        shifts, scales = jnp.concatenate([numbers, _PLACE_GAIN * weights["places"]], axis=2)
        box, is_place = moment.boxes[0].astype(jnp.float32), np.arange(4) < 2
        corner = np.array([*self.size, 0, 0], np.float32)
        # A sprite flies on, or moves from where it is, or appears anywhere, or in a usual place.
        onward = box + moments.velocities(moment)[0] * is_place
        appeared = [jnp.where(is_place, share * corner, box) for share in (0.5, *_PLACES)]
        anchors = jnp.stack([onward, box, box, *appeared], axis=1)
        reaches = np.concatenate([_REACHES, np.full_like(_PLACES, _PLACE_REACH)])
        reaches = np.where(is_place, reaches, np.minimum(reaches, 4))
        scales = jax.nn.softplus(scales + np.log(reaches) - _SHARPEST - 1)
        return Forecast(
            jax.nn.log_softmax(choices),
            anchors + reaches * shifts,
            jnp.exp(scales + _SHARPEST),
            jax.nn.log_softmax(outputs[:, :3].sum(0)),
            ends,
            falls.reshape(slots, _PATCH, -1) - 4,
        )

    def loss(
        self, weights: Weights, step: Step, following: Moment, sees_far: ArrayLike
    ) -> jax.Array:
        """float32 (): minus the log-likelihood of a real step."""
        forecast = self.forecast(weights, step.moment, step.action, sees_far)
        # A logistic's mass within half a pixel, in a form that stays finite far from its mean.
        errors, sharpness = following.boxes[0][:, None] - forecast.means, 1 / forecast.scales
        masses = (
            jax.nn.log_sigmoid((errors + 0.5) * sharpness)
            + jax.nn.log_sigmoid((0.5 - errors) * sharpness)
            + jnp.log(-jnp.expm1(-sharpness))
        )
        shown = jax.nn.logsumexp(forecast.choices[:, :-1] + masses.sum(-1), axis=1)
        picture = -jnp.where(following.shown[0], shown, forecast.choices[:, -1]).sum()
        if self.erodes:
            stood, stands = (
                self._around(step.moment, m.standing) for m in (step.moment, following)
            )
            falls = optax.sigmoid_binary_cross_entropy(forecast.falls, 1 - stands)
            picture += (stood * falls).sum() / 4  # neighbors fall together
        reward = jax.nn.one_hot(jnp.sign(step.reward).astype(jnp.int32) + 1, 3, dtype=jnp.float32)
        ends = optax.sigmoid_binary_cross_entropy(
            forecast.ends, step.terminated.astype(jnp.float32)
        )
        return jnp.where(step.last, 0, picture) + (reward * (ends - forecast.rewards)).sum()

    def imagine(
        self, weights: Weights, moment: Moment, action: jax.Array, key: jax.Array | None
    ) -> tuple[Moment, jax.Array, jax.Array]:
        """A drawn next moment, reward and end; without a key, the likeliest."""
        forecast, slots = self.forecast(weights, moment, action), len(moment.hidden)
        if key is None:
            noise = jnp.full((slots + 1, 5), 0.5, jnp.float32)
            choice, reward = forecast.choices.argmax(-1), forecast.rewards.argmax()
        else:
            noise = jax.random.uniform(key, (slots + 1, 5), jnp.float32, 1e-6, 1 - 1e-6)
            # A hidden sprite may really have a small chance to appear in each step.
            choice = _drawn(forecast.choices, noise[:-1, 4], _DOUBT * moment.shown[0][:, None])
            reward = _drawn(forecast.rewards, noise[-1, 0], _DOUBT)
        logistic = jnp.log(noise / (1 - noise))
        boxes = forecast.means + _TEMPERATURE * forecast.scales * logistic[:-1, None, :4]
        boxes = jnp.where((choice[:, None] == np.arange(_COMPONENTS))[..., None], boxes, 0).sum(1)
        halves = jnp.clip(2 * boxes, 0, 2 * max(self.size) - 1).astype(jnp.int32)
        boxes = jnp.take_along_axis(weights["nearest"], halves[..., None], 2, mode="clip")[..., 0]
        standing = moment.standing
        if self.erodes:  # one draw for all cells, so that a brick falls whole
            standing &= ~self._placed(moment, forecast.falls > logistic[-1, 1])
        detection: PyTree = boxes.astype(jnp.int16), choice < _COMPONENTS, standing
        paid = reward.astype(jnp.float32) - 1
        ended = forecast.ends[reward] > logistic[-1, 2]
        return moments.after(moment, action, paid, Detection(*detection)), paid, ended

    def nearest(self, real: Moment) -> jax.Array:
        """int16 (slots, 4, half pixels): the nearest number that each box has had in these moments.

        `imagine` finds it in `weights["nearest"]`, and keeps to it, so that errors cannot drift.
        """
        boxes, numbers = real.boxes[:, 0], np.arange(max(self.size), dtype=np.float32)
        slots, parts = np.indices(boxes.shape[1:], np.int32)
        seen = jnp.zeros((*slots.shape, len(numbers)), bool)
        seen = seen.at[slots, parts, boxes].max(real.shown[:, 0, :, None])
        halves = np.arange(2 * len(numbers), dtype=np.float32)[:, None] / 2 + 0.25
        distances = jnp.where(seen[:, :, None], np.abs(halves - numbers), np.inf)
        return distances.argmin(-1).astype(jnp.int16)

    @property
    def _network(self) -> _Network:
        return _Network(self.width, 4 + _COMPONENTS + 8 * len(_REACHES) + self.erodes * _PATCH**2)

    def _inputs(
        self, moment: Moment, action: jax.Array, sees_far: ArrayLike
    ) -> tuple[jax.Array, jax.Array]:
        own, far = moments.views(moment, self.size)
        played = jax.nn.one_hot(jnp.append(action, moment.actions), self.actions, dtype=jnp.float32)
        parts = [own, far * sees_far, jnp.tile(played.ravel(), (len(own), 1))]
        if self.erodes:
            parts.append(self._around(moment, moment.standing).reshape(len(own), -1) / 2)
        tally = jnp.minimum(moment.tally, _MOST_TALLIED - 1)
        return jnp.concatenate(parts, 1), jax.nn.one_hot(
            tally, _MOST_TALLIED, dtype=jnp.float32
        ).ravel()

    @staticmethod
    def _corners(moment: Moment) -> jax.Array:
        """int32 (slots, 2): where each patch starts, in cells padded by half a patch."""
        boxes = moment.boxes[0].astype(jnp.int32)
        return (boxes[:, :2] + boxes[:, 2:] // 2) // CELL

    def _around(self, moment: Moment, standing: jax.Array) -> jax.Array:
        """float32 (slots, 16, 16): the scenery around each sprite that is shown."""
        rows, columns = jnp.moveaxis(
            self._corners(moment)[..., None] + np.arange(_PATCH, dtype=np.int32) - _PATCH // 2, 1, 0
        )
        octets = standing.at[rows[:, :, None], columns[:, None] >> 3].get(
            mode="fill", fill_value=0, wrap_negative_indices=False
        )
        bits = octets >> (7 - columns[:, None] % 8).astype(jnp.uint8) & 1
        return (bits * moment.shown[0][:, None, None]).astype(jnp.float32)

    def _placed(self, moment: Moment, patches: jax.Array) -> jax.Array:
        """The inverse of `_around`, from bool (slots, 16, 16)."""
        rows, octets = moment.standing.shape
        canvas, half = jnp.zeros((rows + _PATCH, octets + _PATCH // 4), jnp.uint8), _PATCH // 2
        placed = canvas
        for (y, x), patch, shown in zip(
            self._corners(moment), patches, moment.shown[0], strict=True
        ):
            wide = jax.lax.dynamic_slice_in_dim(
                jnp.pad(patch & shown, ((0, 0), (8, 8))), 8 - x % 8, _PATCH + 8, axis=1
            )
            placed |= jax.lax.dynamic_update_slice(canvas, jnp.packbits(wide, axis=1), (y, x // 8))
        return placed[half : half + rows, half // 8 : half // 8 + octets]


def _drawn(log_probabilities: jax.Array, uniform: jax.Array, floor: ArrayLike) -> jax.Array:
    """int32 (...): a draw among the outcomes that are at least `floor` as likely as the first."""
    odds = jnp.exp(log_probabilities - log_probabilities.max(-1, keepdims=True))
    sums = jnp.where(odds >= floor, odds, 0).cumsum(-1)
    return (sums[..., :-1] < uniform[..., None] * sums[..., -1:]).sum(-1, dtype=jnp.int32)
