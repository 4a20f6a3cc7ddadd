"""Coding for a link: pictures pass through a buffer of credit, and one that does not fit is lost.

Sizes are in bits for each pixel of one picture. The agent still picks one QP for each block.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv import coding
from jaxenv.coding.plots import block_panels
from jaxenv.coding.tables import LaneTables, Tables
from jaxenv.core import Box, Discrete, EnvParams, InputError, TimeStep, Traits, threefry
from jaxenv.core.checks import Numbers, checked_integers, checked_weight, is_traced
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.types import PyTree, select
from jaxenv.io import animation

__all__ = [
    "Params",
    "State",
    "action_space",
    "max_steps",
    "observation_space",
    "render",
    "reset",
    "step",
    "traits",
    "version",
]

version = "v0"
"""The version of the rules, to cite beside a result."""
_LINK_FEATURES = 7
_DROP_FACTOR = 3
_FLOOR = 0.02  # under a logarithm, as for the cues


class Params(EnvParams):
    """The parameters of the stream. Pass them as an argument. The four floats are pytree leaves.

    Args:
        dataset: pictures with cues and a `calibrated` table.
        link_rate: the mean credit that the link gives for each picture.
        link_sigma: the standard deviation of the log of that rate.
        capacity: the buffer holds credit for so many pictures at the mean rate.
        drop_distortion: what a dropped picture counts as; by default three times the dataset's
            mean distortion at the coarsest QP.
        length: the pictures in an episode.
        period: the rate changes after so many pictures.
    """

    weight_names = ("link_rate", "link_sigma", "capacity", "drop_distortion")
    interface = ("qps", "num_cues")
    data: Tables | LaneTables
    link_rate: jax.Array
    link_sigma: jax.Array
    capacity: jax.Array
    drop_distortion: jax.Array
    length: int
    period: int
    grid: tuple[int, int]
    qps: tuple[int, ...]
    num_cues: int

    def __init__(
        self,
        dataset: coding.Dataset,
        *,
        link_rate: float = 0.25,
        link_sigma: float = 0.5,
        capacity: float = 4.0,
        drop_distortion: float | None = None,
        length: int = 16,
        period: int = 4,
        **unknown: object,
    ) -> None:
        for name in unknown:
            check_choice("setting", name, (*self.weight_names, "length", "period"))
        if not all(isinstance(count, int) and count > 0 for count in (length, period)):
            raise InputError(f"length and period must be whole and above 0, not {length, period}")
        pictures = coding.Params(dataset, distortion="calibrated", cues_only=True)
        if drop_distortion is None:
            drop_distortion = _DROP_FACTOR * dataset.distortions["calibrated"][:, -1].mean()
        weights = zip(
            self.weight_names, (link_rate, link_sigma, capacity, drop_distortion), strict=True
        )
        super().__init__(
            source=pictures.source,
            length=length,
            period=period,
            grid=pictures.grid,
            qps=pictures.qps,
            num_cues=pictures.num_cues,
            **{name: self._checked(name, value) for name, value in weights},
        )

    @property
    def blocks(self) -> int:
        """The steps of one picture."""
        return self.grid[0] * self.grid[1]

    @property
    def periods(self) -> int:
        """How many rates an episode has."""
        return -(-self.length // self.period)

    @property
    def full(self) -> jax.Array:
        """float32 (): the most credit that the buffer holds."""
        return self.capacity * self.link_rate

    def _checked(self, name: str, value: PyTree) -> jax.Array:
        checked = checked_weight(name, value)
        if name in ("link_rate", "capacity") and not is_traced(value):
            check_positive(**{name: np.min(value)})
        return checked

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!s}" for name, value in self.weights.items())
        return f"stream.Params({len(self)} pictures, {self.length} in an episode, {shown})"


class State(NamedTuple):
    """An episode in progress. Scalars, unless a shape is given.

    Attributes:
        key: what is left of the key given to `reset`.
        pictures: int32 (length,), in the order that they are sent; -1 after a bad traced index.
        rates: float32 (periods,), the link's rate over its mean.
        time: int32, the blocks that have been coded.
        credit: float32, what the buffer holds for this picture.
        spent: float32, this picture's size so far.
        damage: float32, its distortion so far.
        dropped: int32, the pictures that did not fit.
    """

    key: jax.Array
    pictures: jax.Array
    rates: jax.Array
    time: jax.Array
    credit: jax.Array
    spent: jax.Array
    damage: jax.Array
    dropped: jax.Array


def reset(
    key: jax.Array,
    params: Params,
    pictures: ArrayLike | None = None,
    rates: ArrayLike | None = None,
) -> tuple[State, TimeStep[coding.Cues]]:
    """Start on the first block of the first picture. The buffer was half full before it.

    Args:
        key: draws whichever of the following is not given.
        params: the dataset and settings.
        pictures: int (length,), positions in the dataset.
        rates: float (periods,), the link's rate over its mean.
    """
    key, pictures_key, rates_key = threefry.split(key, 3)
    if pictures is None:
        pictures = params.draw(pictures_key, (params.length,))
    else:
        pictures = checked_integers("pictures", pictures, len(params), (params.length,))
    if rates is None:
        rates = rates_from(
            jax.random.normal(threefry.unrolled(rates_key), (params.periods,), jnp.float32), params
        )
    elif (rates := checked_weight("rates", rates)).shape != (params.periods,):
        raise InputError(f"rates must have shape ({params.periods},), not {rates.shape}")
    return _reset(key, pictures, rates, params)


def step(state: State, action: ArrayLike, params: Params) -> tuple[State, TimeStep[coding.Cues]]:
    """Code the current block at `params.qps[action]`.

    The return is minus the episode's mean distortion, and each block pays its share. If a picture
    does not fit, its last step makes its total that of a drop, and the buffer keeps its credit. A
    bad action raises `ValueError`, or gives a NaN reward if it is traced.
    """
    return _step(state, checked_integers("action", action, len(params.qps)), params)


def rates_from(normal: ArrayLike, params: Params) -> jax.Array:
    """Log-normal rates with a mean of 1, from standard normal draws."""
    return jnp.exp(params.link_sigma * normal - params.link_sigma**2 / 2)


def observation_space(params: Params) -> coding.Cues:
    """The block's cues, then seven numbers on the link and the buffer."""
    return coding.Cues(None, Box(-np.inf, np.inf, (params.num_cues + _LINK_FEATURES,)))


def action_space(params: Params) -> Discrete:
    """An action for each of `params.qps`."""
    return Discrete(len(params.qps))


def max_steps(params: Params) -> int:
    """The blocks of all the pictures, which is the length of every episode."""
    return params.length * params.blocks


def traits(params: Params) -> Traits:
    """The buffer links every step to the later ones."""
    return Traits(
        linked=True, tabulated=True, truncates=False, budgeted=True, reward_size=3.2 / params.length
    )


def render(state: State, params: Params, actions: Numbers = ()) -> np.ndarray:
    """uint8 (height, width, 3): the picture that is being sent, the buffer and the link."""
    state = jax.device_get(state._replace(key=None))  # type: ignore[arg-type]
    number = min(int(state.time) // params.blocks, params.length - 1)
    rate = float(state.rates[number // params.period])
    bars = {
        f"picture {number + 1}, {int(state.dropped)} dropped": state.time / max_steps(params),
        "credit in the buffer": (state.credit - state.spent) / params.full,
        f"link {rate * float(params.link_rate):.2f} bpp": min(rate / params.capacity, 1),
    }
    own = np.asarray(actions)[number * params.blocks :]
    return animation.sheet(block_panels(params, state.pictures[number], own), bars)


@jax.jit
def _reset(
    key: jax.Array, pictures: jax.Array, rates: jax.Array, params: Params
) -> tuple[State, TimeStep[coding.Cues]]:
    zero, none = jnp.zeros((), jnp.float32), jnp.zeros((), jnp.int32)
    credit = _topped_up(params.full / 2, rates[0], params)
    state = State(key, pictures, rates, none, credit, zero, zero, none)
    return state, _timestep(state, jnp.where(pictures.min() < 0, jnp.nan, zero), params)


@jax.jit
def _step(state: State, action: jax.Array, params: Params) -> tuple[State, TimeStep[coding.Cues]]:
    number, position = jnp.divmod(state.time, params.blocks)
    index = _at(state.pictures, number)
    _, bpp, distortion = params.data.costs(index, position, action)
    spent, cost = state.spent + bpp / params.blocks, distortion / params.blocks
    is_last = position == params.blocks - 1
    is_dropped = is_last & (spent > state.credit)
    cost = jnp.where(is_dropped, params.drop_distortion - state.damage, cost)
    left = jnp.where(is_dropped, state.credit, state.credit - spent)
    following = _topped_up(left, _at(state.rates, (number + 1) // params.period), params)
    advanced = state._replace(
        time=state.time + 1,
        credit=jnp.where(is_last, following, state.credit),
        spent=jnp.where(is_last, 0, spent),
        damage=jnp.where(is_last, 0, state.damage + cost),
        dropped=state.dropped + is_dropped,
    )
    reward = jnp.where((action < 0) | (index < 0), jnp.nan, -cost / params.length)
    playing = number < params.length
    state = select(playing, advanced, state)
    return state, _timestep(state, jnp.where(playing, reward, 0), params)


def _topped_up(credit: jax.Array, rate: jax.Array, params: Params) -> jax.Array:
    return jnp.minimum(credit + rate * params.link_rate, params.full)


def _timestep(state: State, reward: jax.Array, params: Params) -> TimeStep[coding.Cues]:
    number, position = jnp.divmod(state.time, params.blocks)
    _, cues = params.data.seen(_at(state.pictures, number), position)
    room = jnp.maximum(state.credit - state.spent, 0) / params.link_rate
    left, later = 1 - position / params.blocks, jnp.maximum(params.length - 1 - number, 0)
    link = [
        jnp.log(_at(state.rates, number // params.period) + _FLOOR),
        1 - number % params.period / params.period,
        later / params.length,
        left,
        room / params.capacity,
        jnp.log(jnp.minimum(room / left, 1) + _FLOOR),
        jnp.log((room + later) / (left + later) + _FLOOR),
    ]
    playing = number < params.length
    features = jnp.concatenate([cues[: params.num_cues], jnp.array(link, jnp.float32)])
    seen = coding.Cues(None, jnp.where(playing, features, 0))
    return TimeStep(seen, reward, ~playing, jnp.zeros((), bool), {"dropped": state.dropped})


def _at(values: jax.Array, position: jax.Array) -> jax.Array:
    return jnp.asarray(values).at[position].get(mode="clip", wrap_negative_indices=False)
