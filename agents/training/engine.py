"""A learner's updates compiled into chunks, over every device and seed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from agents.training.learner import Learner, Mean, Metrics
from jaxenv.core import mesh


class Engine:
    """Holds the compiled programs. Each leaf of the state has leading axes (devices, seeds)."""

    def __init__(self, learner: Learner, params: Any, seeds: range) -> None:
        self.params = mesh.distribute(params)
        self._has_members = getattr(learner, "_has_members", False)

        def chunk(state: Any, params: Any, updates: jax.Array) -> tuple[Any, Metrics]:
            def update(state: Any) -> tuple[Any, Metrics]:
                state, metrics = learner.update(state, params)
                return state, jax.tree.map(jnp.float32, metrics)

            def advance(_: int, carry: tuple[Any, Metrics]) -> tuple[Any, Metrics]:
                state, metrics = update(carry[0])
                return state, jax.tree.map(jnp.add, carry[1], metrics)

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, state)[1])
            # The count is traced, so a shorter last chunk does not compile again.
            state, metrics = jax.lax.fori_loop(0, updates, advance, (state, zeros))
            weights = [leaf for leaf in jax.tree.leaves(state.policy) if leaf.dtype.kind == "f"]
            metrics["weights"] = Mean(sum(leaf.sum() * 0 for leaf in weights), jnp.float32(1))
            return state, mesh.mean(metrics)

        # Raw keys, unlike typed ones, are plain arrays to Orbax and NumPy.
        keys = np.stack([np.asarray(jax.random.PRNGKey(seed)) for seed in seeds])
        self._keys = mesh.on_every_device(keys)
        self._init = jax.jit(mesh.on_devices(_over_seeds(learner.init, len(seeds)), self.params))
        self._chunk = jax.jit(
            mesh.on_devices(_over_seeds(chunk, len(seeds)), self.params), donate_argnums=0
        )

    def layout(self) -> Any:
        """The state's shapes, dtypes and shardings."""
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._keys.sharding),
            self._init.eval_shape(self._keys, self.params),
        )

    def check(self) -> None:
        """Trace an update, which raises any error in the config."""
        self._chunk.eval_shape(self.layout(), self.params, np.int32(1))

    def init(self) -> Any:
        """The state before any learning."""
        return self._init(self._keys, self.params)

    def advance(self, state: Any, updates: int) -> tuple[Any, Metrics]:
        """Use up a state. The metrics are summed over the updates, as host arrays (seeds,)."""
        state, metrics = self._chunk(state, self.params, np.int32(updates))
        return state, mesh.first_device(metrics)

    def policies(self, state: Any) -> Any:
        """The policy on the host, with a leading axis of seeds."""
        if not self._has_members:
            return jax.tree.map(np.array, mesh.first_device(state.policy))
        # A population differs from device to device, so its parts are joined.
        parts = multihost_utils.process_allgather(state.policy, tiled=True)
        return jax.tree.map(lambda leaf: np.concatenate(leaf, axis=1), parts)


def _over_seeds(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    def mapped(state: Any, *shared: Any) -> Any:
        if count > 1:
            return jax.vmap(lambda one: function(one, *shared))(state)
        # vmap would run both branches of every cond, even for one seed.
        result = function(jax.tree.map(lambda leaf: leaf[0], state), *shared)
        return jax.tree.map(lambda leaf: leaf[None], result)

    return mapped
