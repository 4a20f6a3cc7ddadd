"""What runs on the devices: a learner's functions over every device and member. Traced code.

Each leaf of a state has leading axes (devices, members), and so has each swept setting in `values`.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from agents.common.gradients import with_fresh_optimizer
from agents.common.metrics import Mean, Metrics
from agents.training import sweeps
from agents.training.learner import Learner
from jaxenv.core import EnvParams, mesh, platform, threefry
from jaxenv.core.spaces import Space
from jaxenv.core.types import PyTree

_EPISODES = 32  # a validation's, where the environment has no dataset
_EPISODES_AT_ONCE = 32
_MOST_REMEMBERED = 8


@dataclass(frozen=True)
class Programs:
    """Jitted functions for a group of `members` learners on each device of a mesh.

    `uses` gathers the privileged functions that they call, which only a first trace shows.
    """

    learner: Learner
    members: int
    devices: Mesh
    uses: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, learner: Learner, members: int, devices: Mesh) -> Programs:
        """Those of an earlier run where that is safe, so that JAX need not trace them again."""
        programs = cls(learner, members, devices)
        return _remembered(programs, platform.tuning()) if _cannot_change(learner) else programs

    @functools.cached_property
    def init(self) -> jax.stages.Wrapped:
        """(keys, params, values) to the state before any learning.

        Members start in turn. On a CPU a batch of orthogonal weights waits for free threads, and
        two such batches can wait for each other forever.
        """
        return self._mapped(lambda learner, key, params: learner.init(key, params), in_turn=True)

    @functools.cached_property
    def fresh_optimizer(self) -> jax.stages.Wrapped:
        """(state, params, values) to the state with an optimizer that starts from its policy."""
        return self._mapped(lambda learner, state, _: with_fresh_optimizer(learner, state))

    @functools.cached_property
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
            flat = jnp.concatenate([jnp.zeros(1), *weights], dtype=jnp.float32)
            # NaN unless all are finite. `loop_options` would take `flat * 0` for a large product.
            poison = (flat - flat).sum()
            return state, mesh.mean(metrics | {"weights": Mean(poison, jnp.float32(1))}, params)

        return self._mapped(chunk, donate_argnums=0)

    @functools.cached_property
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
        def over_members(both: PyTree, params: object, *shared: PyTree) -> PyTree:
            def one(both: PyTree) -> PyTree:
                learner, own_params = sweeps.applied(self.learner, params, both[1])
                return function(learner.resolved(own_params), both[0], own_params, *shared)

            if self.members > 1 and in_turn:
                return jax.lax.map(one, both)
            if self.members > 1:
                return jax.vmap(one)(both)
            # vmap would run both branches of every cond, even for one member.
            result = one(jax.tree.map(lambda leaf: leaf[0], both))
            return jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], result)

        def mapped(state: PyTree, params: object, values: PyTree, *shared: PyTree) -> PyTree:
            return mesh.on_devices(over_members, self.devices)((state, values), params, *shared)

        return jax.jit(mapped, donate_argnums=donate_argnums)


@functools.lru_cache(_MOST_REMEMBERED)
def _remembered(programs: Programs, _: platform.Tuning) -> Programs:
    return programs


def _cannot_change(value: object) -> bool:
    """Whether it is all jaxenv's own. A user's code may read what has changed since its trace."""
    if isinstance(value, tuple):
        return all(map(_cannot_change, value))
    if isinstance(value, Space):
        return True
    home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    if home.partition(".")[0] not in ("agents", "jaxenv", "gymnax"):
        return isinstance(value, bool | int | float | str | None)
    parts = dataclasses.fields(value) if dataclasses.is_dataclass(value) else None
    if parts is None:
        return isinstance(value, ModuleType) or home.startswith("gymnax.environments")
    kept = (getattr(value, part.name) for part in parts if part.compare)
    return type(value).__hash__ is not None and all(map(_cannot_change, kept))
