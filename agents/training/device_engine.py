"""A learner's state on the devices, with its programs and data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from agents.common.gradients import TrainState
from agents.common.metrics import Metrics
from agents.common.trees import Named, check_fits, named, with_named, within
from agents.store.checkpoints import Layout, Place, Snapshot
from agents.store.config import Member
from agents.training import sweeps
from agents.training import validation as best
from agents.training.engine import Engine
from agents.training.feed import Feed
from agents.training.learner import Learner
from agents.training.programs import Programs
from jaxenv.core import EnvParams, InputError, mesh, platform
from jaxenv.core.types import PyTree, Same, Weights


class DeviceEngine(Engine):
    """The `Engine` of compiled chunks."""

    def __init__(
        self,
        learner: Learner,
        params: object,
        members: Sequence[Member],
        validation: object = None,
        gigabytes: float | None = None,
    ) -> None:
        self._learner, self._members = learner, members
        self._scored = None  # the training and validation data of a learner that the host scores
        if isinstance(learner, best.HasTaskScore):
            self.score_noise = best.TASK_SCORE_NOISE
            # The validation data's own settings may suit other images.
            if isinstance(params, EnvParams) and isinstance(validation, EnvParams):
                validation = params.with_source(validation.source)
            self._scored, validation = (params, validation), None
        self._feed = Feed(params, gigabytes, members[0].seed)
        self._updates = learner.num_updates(params)
        self._batch = learner.steps_per_update(params)
        self._stay = self._feed.stay(learner.episode_pace(params), self._updates)
        self._split = NamedSharding(mesh.all_devices(), PartitionSpec(mesh.AXIS))
        self._values = {
            name: _narrow(np.array([member.settings[name] for member in members]))
            for name in members[0].settings
        }
        self._state: PyTree = None
        self._params: PyTree = None
        self._part = -1

        programs = self._uncompiled = Programs(learner, len(members), mesh.all_devices())
        given = self._feed.layout, self._values
        with self._tracing():
            traced = {"init": programs.init().trace(self._keys(0), *given)}
            self._layout = jax.tree.map(
                lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self._split),
                traced["init"].out_info,
            )
            traced["chunk"] = programs.chunk().trace(self._layout, *given, np.int32(1))
            if validation is not None:
                self._held_out = Feed(validation)
                if self._held_out.parts > 1:
                    raise InputError("the validation data must fit the devices; give less of it")
                shares = self._held_out.shares
                counts = np.full(jax.device_count(), 2**16) if shares is None else shares.counts
                firsts = np.cumsum(counts, dtype=np.int32) - counts.astype(np.int32)
                self._firsts = self._on_devices(np.repeat(firsts[:, None], len(members), 1))
                traced["validation"] = programs.validation().trace(
                    (self._layout.policy, self._firsts), self._held_out.layout, self._values
                )
        self._traced = traced

    def compile(self, meanwhile: Callable[[], object] = tuple) -> None:
        """Compile every program, side by side, and place the validation data."""
        options, jobs = {"init": platform.single_use_options(self._layout)}, {}
        # Hosts tune a GPU's kernels together, so they must compile in one order.
        with ThreadPoolExecutor(None if jax.process_count() == 1 else 1) as pool:
            for name in sorted(self._traced):
                jobs[name] = pool.submit(self._traced[name].lower().compile, options.get(name))
            meanwhile()
        self.programs = {name: job.result() for name, job in jobs.items()}
        if "validation" in self.programs:
            self._validation = self._held_out.part(0)

    def place(self, updates: int) -> Place:
        """Where the update after so many is played."""
        return Place(jax.device_count(), self._feed.rows, updates // self._stay, self._batch)

    def span(self, updates: int) -> int:
        """How many more updates the present part of the data stays for."""
        return self._stay - updates % self._stay

    def layout(self) -> Layout:
        """What a checkpoint is read into."""
        learned, running = self._parted(self._layout)
        raw = {name: jax.eval_shape(_raw, leaf) for name, leaf in running.items()}
        shares = self._feed.shares
        return Layout(
            {k: jax.ShapeDtypeStruct(self._host_shape(v), v.dtype) for k, v in learned.items()},
            {k: v.update(sharding=self._split) for k, v in raw.items()},
            [*named(self._layout)],
            shares is None or (self._feed.parts == 1 and (shares.weights == 1).all()),
        )

    def start(self, policy: Weights | None) -> None:
        """Begin with fresh weights if `policy` is None, or else give it to every member."""
        self._state = self._fresh(0)
        if policy is None:
            return
        layout, given = named(self._layout.policy), named(jax.tree.map(np.asarray, policy))
        count = len(self._members)
        stacked = {name: np.broadcast_to(x, (count, *x.shape)) for name, x in given.items()}
        placed = self._placed("the policy to start from", stacked, layout)
        state = self._learner.with_policy(self._state, with_named(self._layout.policy, placed))
        if isinstance(state, TrainState) and getattr(self._learner, "optimizer", None):
            state = self._uncompiled.fresh_optimizer()(state, self._params, self._values)
        self._state = jax.tree.map(jnp.copy, state)  # each leaf is used up, so none may be shared

    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Go on after so many updates."""
        learned, running = self._parted(self._layout)
        leaves = self._placed("the checkpoint", snapshot.learned, learned)
        if not snapshot.running:
            self._state = with_named(self._fresh(updates), leaves)
            return
        self._load(updates)
        for name, like in running.items():
            leaf = snapshot.running[name] if like.size else np.zeros(like.shape, like.dtype)
            leaf = leaf if isinstance(leaf, jax.Array) else self._on_devices(leaf)
            leaves[name] = jax.random.wrap_key_data(leaf) if _is_key(like) else leaf
        self._state = with_named(self._layout, leaves)

    def advance(self, done: int, updates: int) -> Metrics:
        """Train. The metrics are summed over the updates, as host arrays (members,)."""
        if done // self._stay != self._part:  # episodes and replay point into the old part
            learned, self._state = self._parted(self._state)[0], None
            self._state = with_named(self._fresh(done), learned)
        self._state, metrics = self.programs["chunk"](
            self._state, self._params, self._values, np.int32(updates)
        )
        return mesh.first_device(metrics)

    def snapshot(self) -> Snapshot:
        """The state now. It must be copied before the next `advance`."""
        learned, running = self._parted(self._state)
        return Snapshot(self._to_host(learned), jax.tree.map(_raw, running))

    def policies(self) -> Weights:
        """The policy on the host, with a leading axis of members."""
        return self._to_host(self._state.policy)

    def validate(self, policies: Weights | None = None) -> np.ndarray:
        """float32 (members,): the scores on the validation data."""
        if self._scored:
            policies = self.policies() if policies is None else policies
            return best.task_scores(self._learner, self._members, self._scored[1], policies)
        given = (self._state.policy, self._firsts), self._validation, self._values
        return mesh.first_device(self.programs["validation"](*given))

    def training_scores(self) -> np.ndarray | None:
        """Of several members, each one's task score on the training data."""
        if not self._scored or len(self._members) == 1:
            return None
        return best.task_scores(self._learner, self._members, self._scored[0], self.policies())

    def close(self) -> None:
        """Stop reading ahead."""
        self._feed.close()

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, jax.errors.NonConcreteBooleanIndexError) as error:
            whole = [
                name for name in self._values if type(getattr(self._learner, name, None)) is int
            ]
            if not whole and not (self._values and isinstance(error, jax.errors.JAXTypeError)):
                raise
            raise sweeps.unsweepable(whole or list(self._values)) from error

    def _keys(self, updates: int) -> jax.Array:
        # Raw keys, unlike typed ones, are plain arrays to Orbax and NumPy.
        keys = [jax.random.PRNGKey(member.seed) for member in self._members]
        keys = [jax.random.fold_in(key, updates) if updates else key for key in keys]
        return mesh.on_every_device(np.stack(keys))

    def _load(self, updates: int) -> None:
        self._part, self._params = updates // self._stay, None
        is_last = (self._part + 1) * self._stay >= self._updates
        self._params = self._feed.part(self._part, read_ahead=not is_last)

    def _fresh(self, updates: int) -> PyTree:
        self._load(updates)
        return self.programs["init"](self._keys(updates), self._params, self._values)

    def _parted(self, state: PyTree) -> tuple[Named, Named]:
        leaves = named(state)
        learned = within(leaves, *self._learner.learned_parts)
        if not learned:
            raise InputError(f"the state of {type(self._learner).__name__} needs a policy field")
        return learned, {name: leaf for name, leaf in leaves.items() if name not in learned}

    def _to_host(self, tree: Same) -> Same:
        if not self._learner.is_population:
            return mesh.first_device(tree)
        shares = multihost_utils.process_allgather(tree, tiled=True)
        return jax.tree.map(lambda leaf: np.concatenate(leaf, axis=1), shares)

    def _host_shape(self, like: jax.ShapeDtypeStruct) -> tuple[int, ...]:
        devices, members, *rest = like.shape
        if self._learner.is_population:
            rest[0] *= devices
        return members, *rest

    def _placed(self, what: str, leaves: Named, layout: Named) -> Named:
        """The inverse of `_to_host`. A population that has grown is filled with copies."""
        shapes = {name: self._host_shape(like) for name, like in layout.items()}
        if self._learner.is_population:
            size = next(iter(shapes.values()))[1]
            leaves = {
                k: x[:, np.arange(size) % x.shape[1]] for k, x in leaves.items() if x.ndim > 1
            }
        empty = {name: np.zeros(shape) for name, shape in shapes.items() if 0 in shape}
        leaves = empty | leaves
        check_fits(
            what, {k: x[0] for k, x in leaves.items()}, {k: s[1:] for k, s in shapes.items()}
        )

        def spread(leaf: np.ndarray, like: jax.ShapeDtypeStruct) -> jax.Array:
            leaf = leaf.astype(like.dtype)
            if self._learner.is_population:
                return self._on_devices(np.stack(np.split(leaf, like.shape[0], axis=1)))
            return self._on_devices(np.broadcast_to(leaf, like.shape))

        return {name: spread(leaves[name], like) for name, like in layout.items()}

    def _on_devices(self, array: np.ndarray) -> jax.Array:
        return jax.make_array_from_callback(array.shape, self._split, lambda at: array[at].copy())


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
