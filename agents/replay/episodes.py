"""A replay buffer that knows where episodes end, with a ring of steps for each environment."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxenv.core import InputError, TimeStep, platform, threefry
from jaxenv.core.errors import check_fraction, check_positive
from jaxenv.core.memory import check_memory, device_bytes
from jaxenv.core.types import PyTree, Same, Tree


class Steps(NamedTuple):
    """What is known of each step, with leading axes (environments, slots)."""

    reward: jax.Array  # float32, the one that led to the step
    final: jax.Array
    terminated: jax.Array
    age: jax.Array  # int32, steps since the episode's first


class BufferState(NamedTuple):
    """The contents. Arrays have leading axes (environments, slots) and counters (environments,).

    Two more queues share the slots' axis, so that eviction and sampling take constant time:
    `sources` lists the slots of the steps that have a successor, and `lengths` the stored lengths
    of the finished episodes.
    """

    observations: Tree
    actions: Tree
    decisions: jax.Array
    steps: Steps
    sources: jax.Array
    lengths: jax.Array
    counters: Counters


class Counters(NamedTuple):
    """int32 (environments,): the start and length of each of the three queues, and more."""

    start: jax.Array
    size: jax.Array
    source_start: jax.Array
    source_count: jax.Array
    episode_start: jax.Array
    episode_count: jax.Array
    open_size: jax.Array  # stored steps of the episode in progress
    open_age: jax.Array  # all its steps, evicted ones included


class Batch(NamedTuple):
    """Sampled transitions, with a leading axis of samples.

    Attributes:
        observation: where the action was taken.
        action: the action.
        reward: float32, the discounted sum of up to `n_steps` rewards.
        discount: float32, the factor on the successor's value; 0 after termination.
        terminated: bool, whether the successor ended its episode for good.
        successor: the observation up to `n_steps` later, in the same episode.
        decision: bool, whether the action was a real decision, not a repeated frame.
        valid: bool, all false when there was nothing to sample.
    """

    observation: Tree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    terminated: jax.Array
    successor: Tree
    decision: jax.Array
    valid: jax.Array


@dataclass(frozen=True, kw_only=True)
class EpisodeBuffer:
    """Stores each observation once, and samples transitions that never span two episodes.

    When an environment's ring is full, its oldest finished episode leaves whole. An episode that
    outgrows the ring loses its oldest steps. Everything added has a leading axis of environments.

    Attributes:
        capacity: steps in all, shared equally among the environments.
        num_envs: how many environments add to it.
        discount: applied within the n-step return, and to the successor.
        n_steps: how many rewards a transition sums, where the episode has as many.
        finished_only: leave the episodes in progress out of the samples.
    """

    capacity: int
    num_envs: int = 1
    discount: float = 0.99
    n_steps: int = 1
    finished_only: bool = False

    def __post_init__(self) -> None:
        check_positive(num_envs=self.num_envs, n_steps=self.n_steps)
        check_fraction(discount=self.discount)
        if self._slots < self._history + 1:
            raise InputError(
                f"capacity ({self.capacity}) must hold at least {self._history + 1} steps for "
                f"each of the {self.num_envs} environments"
            )

    def init(self, observation: Tree, action: Tree) -> BufferState:
        """An empty buffer, from one environment's example observation and action."""

        def build() -> BufferState:
            def slots(example: Tree) -> PyTree:
                shape = (self.num_envs, self._slots)
                return jax.tree.map(
                    lambda x: jnp.zeros((*shape, *jnp.shape(x)), jnp.result_type(x)), example
                )

            index = np.int32(0)
            steps = slots(Steps(np.float32(0), False, False, index))  # type: ignore[arg-type]
            counters = Counters(*(jnp.zeros(self.num_envs, jnp.int32) for _ in Counters._fields))
            seen, taken, decided, sources, lengths = slots(
                (observation, action, False, index, index)
            )
            return BufferState(seen, taken, decided, steps, sources, lengths, counters)

        leaves = jax.tree.leaves(jax.eval_shape(build))
        check_memory(
            f"a replay buffer of {self.capacity:,} steps",
            sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves),
            device_bytes(),
        )
        return build()

    def add_step(
        self,
        state: BufferState,
        observation: Tree,
        reward: ArrayLike = 0.0,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        where: ArrayLike = True,
    ) -> BufferState:
        """Store an observation, the reward that led to it, and whether it ends its episode.

        The scalars may be arrays (environments,). Environments where `where` is false add nothing.
        """
        where, terminated, truncated = (
            jnp.broadcast_to(jnp.asarray(flag, bool), self.num_envs)
            for flag in (where, terminated, truncated)
        )
        final = terminated | truncated
        c = self._evicted(state, where & (state.counters.size == self._slots))
        # XLA updates `lengths` in place only if the write depends on the read that eviction made.
        c = jax.lax.optimization_barrier(c)
        length = jnp.minimum(c.open_size, c.size) + 1
        slot = (c.start + c.size) % self._slots
        follows, ends = where & (c.open_size > 0), where & final
        step = Steps(jnp.asarray(reward), final, terminated, c.open_age)
        return state._replace(
            observations=self._write(state.observations, slot, observation, where),
            steps=self._write(state.steps, slot, step, where),
            sources=self._write(
                state.sources, c.source_start + c.source_count, (slot - 1) % self._slots, follows
            ),
            lengths=self._write(state.lengths, c.episode_start + c.episode_count, length, ends),
            counters=c._replace(
                size=c.size + where,
                source_count=c.source_count + follows,
                episode_count=c.episode_count + ends,
                open_size=jnp.where(ends, 0, c.open_size + where),
                open_age=jnp.where(ends, 0, c.open_age + where),
            ),
        )

    def add_action(
        self, state: BufferState, action: Tree, decision: ArrayLike = True
    ) -> BufferState:
        """Store the action taken from the newest step, and whether it was a real decision."""
        newest = state.counters.start + state.counters.size - 1
        actions, decisions = self._write(
            (state.actions, state.decisions), newest, (action, decision), True
        )
        return state._replace(actions=actions, decisions=decisions)

    def add(
        self, state: BufferState, action: Tree, timestep: TimeStep, decision: ArrayLike = True
    ) -> BufferState:
        """Store one step of a batched `AutoReset`, after `add_step` with its first observation."""
        state = self.add_action(state, action, decision)
        final_observation = timestep.info["final_observation"]
        state = self.add_step(
            state, final_observation, timestep.reward, timestep.terminated, timestep.truncated
        )
        restart = functools.partial(
            self.add_step, observation=timestep.observation, where=timestep.done
        )
        return platform.skipped_unless(timestep.done.any(), restart, state)

    def size(self, state: BufferState) -> jax.Array:
        """int32 (): the steps stored."""
        return state.counters.size.sum(dtype=jnp.int32)

    def can_sample(self, state: BufferState) -> jax.Array:
        """bool (): whether there is any transition to sample."""
        return self._sampleable(state)[1].any()

    def sample(self, state: BufferState, key: jax.Array, batch_size: int) -> Batch:
        """Draw uniformly, with replacement, from the transitions of all environments."""
        c = state.counters
        skipped, counts = self._sampleable(state)
        ends = jnp.cumsum(counts)
        # A third of randint's work, for a bias of at most the count over 2**32.
        bits = jax.random.bits(threefry.unrolled(key), (batch_size,), jnp.uint32)
        rank = (bits % jnp.maximum(ends[-1], 1).astype(jnp.uint32)).astype(jnp.int32)
        method = "compare_all" if self.num_envs <= 128 else "scan_unrolled"
        env = jnp.searchsorted(ends[:-1], rank, side="right", method=method)
        position = rank + (c.source_start + skipped + counts - ends)[env]
        first = self._read(state.sources, env, position)

        ahead = jnp.arange(1, self.n_steps + 1, dtype=jnp.int32)
        later = self._read(state.steps, env[:, None], first[:, None] + ahead)
        stored_after = ((c.start + c.size - 1)[env] - first) % self._slots
        before_end = jnp.cumsum(later.final, axis=1) == later.final
        counted = before_end & (ahead <= stored_after[:, None]) | (ahead == 1)
        span = counted.sum(1, dtype=jnp.int32)
        powers = jnp.float32(self.discount) ** np.arange(self.n_steps + 1, dtype=np.float32)
        terminated = (later.terminated & counted).any(1)
        return Batch(
            observation=self._observation(state, env, first),
            action=self._read(state.actions, env, first),
            reward=jnp.where(counted, later.reward * powers[:-1], 0).sum(1),
            discount=jnp.where(terminated, 0, jnp.asarray(powers)[span]),
            terminated=terminated,
            successor=self._observation(state, env, first + span),
            decision=self._read(state.decisions, env, first),
            valid=jnp.broadcast_to(ends[-1] > 0, batch_size),
        )

    @property
    def _slots(self) -> int:
        return self.capacity // self.num_envs

    @property
    def _history(self) -> int:
        """How many consecutive steps one sampled observation needs."""
        return 1

    def _observation(self, state: BufferState, env: jax.Array, slot: jax.Array) -> Tree:
        return self._read(state.observations, env, slot)

    def _oldest(self, state: BufferState) -> jax.Array:
        """The stored length of each environment's oldest episode, finished or not."""
        c = state.counters
        finished = self._read(state.lengths, jnp.arange(self.num_envs), c.episode_start)
        return jnp.where(c.episode_count > 0, finished, c.open_size)

    def _evicted(self, state: BufferState, full: jax.Array) -> Counters:
        c = state.counters
        whole, partly = full & (c.episode_count > 0), full & (c.episode_count == 0)
        steps = jnp.where(whole, self._oldest(state), partly)
        sources = steps - whole  # a final step has no successor
        return c._replace(
            start=(c.start + steps) % self._slots,
            size=c.size - steps,
            source_start=(c.source_start + sources) % self._slots,
            source_count=c.source_count - sources,
            episode_start=(c.episode_start + whole) % self._slots,
            episode_count=c.episode_count - whole,
            open_size=c.open_size - partly,
        )

    def _sampleable(self, state: BufferState) -> tuple[jax.Array | int, jax.Array]:
        """How many of each environment's oldest sources lack their history, and how many remain."""
        c = state.counters
        skipped: jax.Array | int = 0
        if self._history > 1:
            start_evicted = self._read(state.steps.age, jnp.arange(self.num_envs), c.start) > 0
            skipped = jnp.where(
                start_evicted, jnp.minimum(self._history, self._oldest(state)) - 1, 0
            )
        in_progress = jnp.maximum(c.open_size - 1, 0) if self.finished_only else 0
        return skipped, jnp.maximum(c.source_count - skipped - in_progress, 0)

    def _read(self, arrays: Same, env: jax.Array, slot: jax.Array) -> Same:
        slot = slot % self._slots
        return jax.tree.map(
            lambda leaf: leaf.at[env, slot].get(
                mode="promise_in_bounds", wrap_negative_indices=False
            ),
            arrays,
        )

    def _write(self, arrays: Same, slot: jax.Array, values: object, where: ArrayLike) -> Same:
        slot = jnp.where(where, slot % self._slots, self._slots)

        def write(old: jax.Array, new: ArrayLike) -> jax.Array:
            return old.at[jnp.arange(self.num_envs), slot].set(
                jnp.asarray(new).astype(old.dtype), mode="drop", wrap_negative_indices=False
            )

        return jax.tree.map(write, arrays, values)
