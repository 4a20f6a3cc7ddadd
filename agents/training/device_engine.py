"""A learner's state on the devices, with its programs and data."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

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
from agents.training.seating import Seating
from jaxenv.core import EnvParams, InputError, platform
from jaxenv.core.tracks import note_privileged, privileged_uses
from jaxenv.core.types import Json, PyTree, Weights
from jaxenv.io.workers import core_count


class DeviceEngine(Engine):
    """The `Engine` of compiled chunks. With `alone`, no member is shared among devices."""

    def __init__(
        self,
        learner: Learner,
        params: object,
        members: Sequence[Member],
        validation: object = None,
        gigabytes: float | None = None,
        alone: bool = False,
    ) -> None:
        self._learner, self._members = learner, members
        self._scored = None  # the training and validation data of a learner that the host scores
        if isinstance(learner, best.HasTaskScore):
            self.score_noise = best.TASK_SCORE_NOISE
            # The validation data's own settings may suit other images.
            if isinstance(params, EnvParams) and isinstance(validation, EnvParams):
                validation = params.with_source(validation.source)
            self._scored, validation = (params, validation), None
        is_dealt = len(members) > 1 and (alone or jax.device_count() == 1)
        seating = self._seating = Seating(len(members), is_dealt, learner.is_population)
        self._feed = Feed(params, gigabytes, members[0].seed, seating.devices)
        self._updates = learner.num_updates(params)
        self._batch = learner.steps_per_update(params)
        self._stay = self._feed.stay(learner.episode_pace(params), self._updates)
        swept = {
            k: _narrow(np.array([m.settings[k] for m in members])) for k in members[0].settings
        }
        self._values = seating.seated(swept, is_whole=True)
        self._states: list[PyTree] = []
        self._params: PyTree = None
        self._part = -1
        self._threads = ThreadPoolExecutor(2 * core_count())  # so that no core idles at the end

        programs = self._uncompiled = Programs.of(learner, seating.seats.shape[2], seating.devices)
        given = self._feed.layout, self._values[0]
        with self._tracing():
            traced = {"init": programs.init.trace(self._keys(0)[0], *given)}
            self._layout = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=seating.sharding),
                traced["init"].out_info,
            )
            traced["chunk"] = programs.chunk.trace(self._layout, *given, np.int32(1))
            if validation is not None:
                self._held_out = Feed(validation, devices=seating.devices)
                if self._held_out.parts > 1:
                    raise InputError("the validation data must fit the devices; give less of it")
                shares = self._held_out.shares
                counts = np.full(jax.device_count(), 2**16) if shares is None else shares.counts
                firsts = (np.cumsum(counts) - counts).astype(np.int32) * (not is_dealt)
                self._firsts = seating.put(np.repeat(firsts[:, None], programs.members, 1))
                traced["validation"] = programs.validation.trace(
                    (self._layout.policy, self._firsts), self._held_out.layout, given[1]
                )
        self._traced = traced

    def compile(self, meanwhile: Callable[[], object] = tuple) -> None:
        """Compile every program, side by side, and place the validation data."""
        options: Json = {"init": platform.single_use_options(self._layout)}
        options["chunk"], jobs = platform.loop_options(self._traced["chunk"].jaxpr.jaxpr), {}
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
        devices = 1 if self._seating.is_dealt else jax.device_count()
        return Place(devices, self._feed.rows, updates // self._stay, self._batch)

    def span(self, updates: int) -> int:
        """How many more updates the present part of the data stays for."""
        return self._stay - updates % self._stay

    def layout(self) -> Layout:
        """What a checkpoint is read into."""
        learned, running = self._parted(self._layout)
        shares, shape = self._feed.shares, self._seating.host_shape

        def stored(like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            if self._seating.is_dealt:
                return jax.ShapeDtypeStruct((1, *shape(like)), like.dtype)
            return like.update(sharding=self._seating.sharding)

        return Layout(
            {k: jax.ShapeDtypeStruct(shape(v), v.dtype) for k, v in learned.items()},
            {k: stored(jax.eval_shape(_raw, v)) for k, v in running.items()},
            [*named(self._layout)],
            shares is None or (self._feed.parts == 1 and (shares.weights == 1).all()),
        )

    def start(self, policy: Weights | None) -> None:
        """Begin with fresh weights if `policy` is None, or else give it to every member."""
        self._states = self._fresh(0)
        if policy is None:
            return
        layout, given = named(self._layout.policy), named(jax.tree.map(np.asarray, policy))
        count = len(self._members)
        stacked = {name: np.broadcast_to(x, (count, *x.shape)) for name, x in given.items()}
        for i, placed in enumerate(self._placed("the policy to start from", stacked, layout)):
            weights = with_named(self._layout.policy, placed)
            state = self._learner.with_policy(self._states[i], weights)
            if isinstance(state, TrainState) and getattr(self._learner, "optimizer", None):
                state = self._uncompiled.fresh_optimizer(state, self._params, self._values[i])
            # Each leaf is used up, so none may be shared.
            self._states[i] = jax.tree.map(jnp.copy, state)

    def restore(self, snapshot: Snapshot, updates: int) -> None:
        """Go on after so many updates."""
        learned, running = self._parted(self._layout)
        groups = self._placed("the checkpoint", snapshot.learned, learned)
        if not snapshot.running:
            self._states = list(map(with_named, self._fresh(updates), groups))
            return
        self._load(updates)
        for name, like in running.items():
            leaf = snapshot.running[name] if like.size else np.zeros(like.shape, like.dtype)
            if self._seating.is_dealt and like.size:
                parts = self._seating.seated(leaf[0])
            else:
                parts = [
                    leaf if isinstance(leaf, jax.Array) else self._seating.put(leaf) for _ in groups
                ]
            for group, part in zip(groups, parts, strict=True):
                group[name] = jax.random.wrap_key_data(part) if _is_key(like) else part
        self._states = [with_named(self._layout, group) for group in groups]

    def advance(self, done: int, updates: int) -> Metrics:
        """Train. The metrics are summed over the updates, as host arrays (members,)."""
        if done // self._stay != self._part:  # episodes and replay point into the old part
            learned, self._states = [self._parted(state)[0] for state in self._states], []
            self._states = list(map(with_named, self._fresh(done), learned))
        results = self._each("chunk", self._states, self._params, np.int32(updates))
        self._states = [state for state, _ in results]
        return self._seating.to_host([metrics for _, metrics in results], is_whole=True)

    def snapshot(self) -> Snapshot:
        """The state now. It must be copied before the next `advance`."""
        learned, running = zip(*map(self._parted, self._states), strict=True)
        raw = jax.tree.map(_raw, running)
        if self._seating.is_dealt:  # as on one device, so that any number can go on from it
            raw = [{name: leaf[None] for name, leaf in self._seating.to_host(raw).items()}]
        return Snapshot(self._seating.to_host(learned), raw[0])

    def policies(self) -> Weights:
        """The policy on the host, with a leading axis of members."""
        return self._seating.to_host([state.policy for state in self._states])

    def validate(self, policies: Weights | None = None) -> np.ndarray:
        """float32 (members,): the scores on the validation data."""
        if self._scored:
            policies = self.policies() if policies is None else policies
            return best.task_scores(self._learner, self._members, self._scored[1], policies)
        given = [(state.policy, self._firsts) for state in self._states]
        return self._seating.to_host(self._each("validation", given, self._validation), True)

    def training_scores(self) -> np.ndarray | None:
        """Of several members, each one's task score on the training data."""
        if not self._scored or len(self._members) == 1:
            return None
        return best.task_scores(self._learner, self._members, self._scored[0], self.policies())

    def close(self) -> None:
        """Stop reading ahead."""
        self._feed.close()
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _each(self, name: str, states: list[PyTree], params: object, *rest: object) -> list[PyTree]:
        """A program's results for each group. A CPU runs calls from several threads at once."""

        def run(state: PyTree, values: PyTree) -> PyTree:
            return jax.block_until_ready(self.programs[name](state, params, values, *rest))

        return list((self._threads.map if states[1:] else map)(run, states, self._values))

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        swept = list(self._members[0].settings)
        try:
            with privileged_uses() as uses:
                yield
        except (TypeError, jax.errors.NonConcreteBooleanIndexError) as error:
            whole = [name for name in swept if type(getattr(self._learner, name, None)) is int]
            if not whole and not (swept and isinstance(error, jax.errors.JAXTypeError)):
                raise
            raise sweeps.unsweepable(whole or swept) from error
        self._uncompiled.uses.update(uses)
        for function in self._uncompiled.uses:
            note_privileged(function)

    def _keys(self, updates: int) -> list[jax.Array]:
        # Raw keys, unlike typed ones, are plain arrays to Orbax and NumPy.
        keys = [jax.random.PRNGKey(member.seed) for member in self._members]
        keys = [jax.random.fold_in(key, updates) if updates else key for key in keys]
        return self._seating.seated(np.stack(keys), is_whole=True)

    def _load(self, updates: int) -> None:
        self._part, self._params = updates // self._stay, None
        is_last = (self._part + 1) * self._stay >= self._updates
        self._params = self._feed.part(self._part, read_ahead=not is_last)

    def _fresh(self, updates: int) -> list[PyTree]:
        self._load(updates)
        given = zip(self._keys(updates), self._values, strict=True)
        return [self.programs["init"](keys, self._params, values) for keys, values in given]

    def _parted(self, state: PyTree) -> tuple[Named, Named]:
        leaves = named(state)
        learned = within(leaves, *self._learner.learned_parts)
        if not learned:
            raise InputError(f"the state of {type(self._learner).__name__} needs a policy field")
        return learned, {name: leaf for name, leaf in leaves.items() if name not in learned}

    def _placed(self, what: str, leaves: Named, layout: Named) -> list[Named]:
        """Host arrays as groups. A population that has grown is filled with copies."""
        shapes = {name: self._seating.host_shape(like) for name, like in layout.items()}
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
        return self._seating.seated({k: leaves[k].astype(v.dtype) for k, v in layout.items()})


def _narrow(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


def _is_key(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: jax.Array) -> jax.Array:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
