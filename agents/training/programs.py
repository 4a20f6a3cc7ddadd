"""What runs on the devices: a learner's functions over every device and member. Traced code.

Each leaf of a state has leading axes (devices, members). `values` holds each swept setting as an
array (members,).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from agents.common.gradients import with_fresh_optimizer
from agents.common.metrics import Mean, Metrics
from agents.training import sweeps
from agents.training.learner import Learner
from jaxenv.core import EnvParams, mesh, threefry
from jaxenv.core.types import PyTree

_EPISODES = 32  # a validation's, where the environment has no dataset
_EPISODES_AT_ONCE = 32


@dataclass(frozen=True)
class Programs:
    """Jitted functions for `members` learners on a mesh."""

    learner: Learner
    members: int
    devices: Mesh

    def init(self) -> jax.stages.Wrapped:
        """(keys, params, values) to the state before any learning.

        Members start in turn. On a CPU a batch of orthogonal weights waits for free threads, and
        two such batches can wait for each other forever.
        """
        return self._mapped(lambda learner, key, params: learner.init(key, params), in_turn=True)

    def fresh_optimizer(self) -> jax.stages.Wrapped:
        """(state, params, values) to the state with an optimizer that starts from its policy."""
        return self._mapped(lambda learner, state, _: with_fresh_optimizer(learner, state))

    def chunk(self) -> jax.stages.Wrapped:
        """(state, params, values, updates) to (state, summed metrics). It uses up the state."""

        def chunk(
            learner: Learner, state: PyTree, params: object, updates: jax.Array
        ) -> tuple[PyTree, Metrics]:
            @jax.jit  # so that finding the metrics' shapes does not trace it a second time
            def update(state: PyTree) -> tuple[PyTree, Metrics]:
                state, metrics = learner.update(state, params)
                return state, jax.tree.map(jnp.float32, metrics)

            def advance(_: int, carry: tuple[PyTree, Metrics]) -> tuple[PyTree, Metrics]:
                state, metrics = update(carry[0])
                return state, jax.tree.map(jnp.add, carry[1], metrics)

            zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), update.eval_shape(state)[1])
            # The count is traced, so a shorter last chunk does not compile again.
            state, metrics = jax.lax.fori_loop(0, updates, advance, (state, zeros))
            weights = [x.ravel() for x in jax.tree.leaves(state.policy) if x.dtype.kind == "f"]
            poison = (jnp.concatenate([jnp.zeros(1), *weights], dtype=jnp.float32) * 0).sum()
            return state, mesh.mean(metrics | {"weights": Mean(poison, jnp.float32(1))}, params)

        return self._mapped(chunk, donate_argnums=0)

    def validation(self) -> jax.stages.Wrapped:
        """((policy, each device's first example's number), params, values) to the mean score."""

        def score(learner: Learner, state: PyTree, params: PyTree) -> jax.Array:
            (policy, first), has_data = state, isinstance(params, EnvParams)
            count = len(params) if has_data else -(-_EPISODES // mesh.size())
            rows = jnp.arange(count, dtype=jnp.int32)

            def one(row: jax.Array) -> jax.Array:
                # An example keeps its key, so that scores compare over time and over devices.
                key = threefry.fold_in(jax.random.key(0), first + row)
                return learner.validation_score(
                    policy, key, params.only(row) if has_data else params
                )

            batches = -(-count // _EPISODES_AT_ONCE)
            size = -(-count // batches)  # equal batches compile once
            padded = jnp.resize(rows, (batches * size,))
            scores = jax.lax.map(one, padded, batch_size=size)[:count]
            real = rows < (params.shard.rows[0] if has_data and params.shard is not None else count)
            return mesh.mean(scores.mean(where=real), params)

        return self._mapped(score)

    def _mapped(
        self,
        function: Callable[..., PyTree],
        donate_argnums: int | None = None,
        in_turn: bool = False,
    ) -> jax.stages.Wrapped:
        def over_members(state: PyTree, params: object, values: PyTree, *shared: PyTree) -> PyTree:
            def one(state: PyTree, values: PyTree) -> PyTree:
                learner, own_params = sweeps.applied(self.learner, params, values)
                return function(learner, state, own_params, *shared)

            if self.members > 1 and in_turn:
                return jax.lax.map(lambda both: one(*both), (state, values))
            if self.members > 1:
                return jax.vmap(one)(state, values)
            # vmap would run both branches of every cond, even for one member.
            result = one(*jax.tree.map(lambda leaf: leaf[0], (state, values)))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

        return jax.jit(mesh.on_devices(over_members, self.devices), donate_argnums=donate_argnums)
