"""The baselines: the best actions that hindsight can find in the tables."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxenv.coding import env
from jaxenv.coding.params import Params
from jaxenv.core.errors import InputError
from jaxenv.core.tracks import note_privileged

_BISECTIONS = 32


def optimal_actions(
    params: Params,
    index: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    budget: ArrayLike | None = None,
) -> jax.Array:
    """The best action for each CTU of a picture, int32 (CTUs,); -1 for a bad traced index.

    Without a budget no action changes a later reward, so this is exact: each CTU's best action.
    With one, it is a Lagrangian search for the lowest price of a bit that meets the budget, which
    misses the best return by at most one price step's worth of unspent bits.

    Args:
        params: the dataset and settings.
        index: int (), the picture.
        weight: the distortion weight; needed with `weight_range`.
        budget: the target in bits per pixel; needed with `budget_range`.
    """
    note_privileged("optimal_actions")
    for name, value in (("weight", weight), ("budget", budget)):
        if value is None and params.weights[f"{name}_range"] is not None:
            raise InputError(f"these Params have a {name}_range, so pass {name}=")
    return best_actions(env.initial_state(jax.random.key(0), params, index, weight, budget), params)


@jax.jit
def best_actions(state: env.State, params: Params) -> jax.Array:
    """`optimal_actions` for the episode that a fresh state begins."""
    bpp, distortion = params.data.picture(state.index)
    damage = env.distortion_weight(state, params) * distortion

    def at_price(price: ArrayLike) -> jax.Array:
        return jnp.argmin(damage + price * bpp, axis=1).astype(jnp.int32)

    def narrow(_: int, bounds: jax.Array) -> jax.Array:
        assert state.budget is not None
        middle = bounds.mean()
        fits = jnp.take_along_axis(bpp, at_price(middle)[:, None], axis=1).mean() <= state.budget
        return jnp.where(fits, bounds.at[1].set(middle), bounds.at[0].set(middle))

    price: ArrayLike = 1.0
    if state.budget is not None:
        # Above this price it is cheaper to pay for the overshoot.
        bounds = jnp.array([0, params.overshoot_weight / state.budget], jnp.float32)
        # The search ends on a tie, which rounding could break either way, so step past it.
        price = jax.lax.fori_loop(0, _BISECTIONS, narrow, bounds)[1] * (1 + 1e-4)
    return jnp.where(state.index < 0, -1, at_price(price))
