"""The interface of a learner: a frozen config with pure functions."""

from __future__ import annotations

import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from agents.common.metrics import Metrics
from agents.common.trees import named, with_named
from jaxenv.core import EnvParams, InputError, platform, rollout, threefry
from jaxenv.core.errors import check_positive
from jaxenv.core.settings import auto, fallbacks, filled, unresolved
from jaxenv.core.types import AnyEnv, Json, PyTree, Tree, Weights, traits_of

Kind = TypeVar("Kind")
Params = TypeVar("Params")
State = TypeVar("State")
BATCH_SIZES = ("num_envs", "batch_size", "population")
FEWEST_UPDATES = 50
_MOST_REPEATS = 4  # more episodes of one example, side by side, add little to a gradient


class Pace(NamedTuple):
    """So many episodes, over all devices, are played through in so many updates."""

    episodes: int
    updates: int


@dataclass(frozen=True, kw_only=True)
class Learner(ABC, Generic[Params, State]):
    """Anything that the outer loop can train. Its state is a pytree with a `policy` attribute.

    Only `init`, `update` and `steps_per_update` are needed; the rest have defaults.

    A setting that is declared with `auto` is None until it meets the environment's parameters.
    `fit`, `train`, `play` and `act` call the other methods on the `resolved` learner.
    """

    total_steps: int = auto(500_000)
    """Environment steps to train for, over all episodes and devices."""

    families: ClassVar[tuple[str, ...]] = ()
    """The tasks that offer this built-in learner, where "jax" stands for any JAX environment."""
    learned_parts: ClassVar[tuple[str, ...]] = ("policy", "optimizer", "updates")
    """The parts of the state that are the same on every device. They carry over to another number
    of devices, or to another part of the data; the rest starts afresh from `init`."""
    is_population: ClassVar[bool] = False
    """The learned parts instead have a leading axis of members, which the devices share out."""

    privileged: ClassVar[bool] = False
    """It reads labels or tables. `fit` notices a call of `action_rewards` by itself."""
    reads_crops: ClassVar[bool] = False
    """Each episode is a large image, so that fewer of them fill a device."""

    def __post_init__(self) -> None:
        check_positive(total_steps=self.total_steps)

    def defaults(self, params: Params) -> Json:
        """The best values on a CPU, for `auto` settings whose fallback is not the best here."""
        return {}

    def resolved(self, params: Params, devices: int | None = None) -> Self:
        """A copy with a value for every setting, which suits the task, the data and the hardware.

        An accelerator gets a batch that fills each device, as far as the data can. The length then
        keeps a CPU's number of updates, and covers the data at least once. On any platform it is
        enough for 50 updates. A task with a budget of steps gets just those, with a CPU's batch.
        """
        if not (open_ := unresolved(self)):
            return self
        usual = fallbacks(self)
        usual |= {name: value for name, value in self.defaults(params).items() if name in usual}
        if budget := self.step_budget(params):
            return filled(self, usual | {"total_steps": budget})
        devices, tuning = devices or jax.device_count(), platform.tuning()
        size = next((name for name in BATCH_SIZES if name in usual), None)
        each = size and (tuning.crops if self.reads_crops else tuning.episodes)
        learner = self
        if size and each:
            room = _MOST_REPEATS * len(params) if isinstance(params, EnvParams) else each * devices
            full = max(usual[size], min(each * devices, 2 ** (room.bit_length() - 1)))
            learner = filled(self, {size: full})
            learner = filled(learner, learner._grown_with_batch(usual))  # noqa: SLF001
        learner = filled(learner, usual)
        if not size or "total_steps" not in open_:
            return learner
        rounded, updates = learner.rounded_for(devices), FEWEST_UPDATES
        if each:
            updates = max(updates, dataclasses.replace(self, **usual).num_updates(params))
            if isinstance(params, EnvParams):
                pace = rounded.episode_pace(params)
                updates = max(updates, -(-len(params) // pace.episodes) * pace.updates)
        steps = max(learner.total_steps, updates * rounded.steps_per_update(params))
        return dataclasses.replace(learner, total_steps=steps)

    @abstractmethod
    def init(self, key: jax.Array, params: Params) -> State:
        """The state before any learning."""

    @abstractmethod
    def update(self, state: State, params: Params) -> tuple[State, Metrics]:
        """Gather `steps_per_update` steps and learn from them."""

    @abstractmethod
    def steps_per_update(self, params: Params) -> int:
        """Environment steps in one update, over all devices."""

    def num_updates(self, params: Params) -> int:
        """The fewest updates that reach `total_steps`, or the most that keep to a budget."""
        self = self.resolved(params)
        updates, rest = divmod(self.total_steps, self.steps_per_update(params))
        return max(updates + (rest > 0 and self.total_steps != self.step_budget(params)), 1)

    def step_budget(self, params: Params) -> int | None:
        """The steps that a standard result on its task may train for."""
        return traits_of(getattr(self, "env", None), params).step_budget

    def share_done(self, updates: jax.Array, params: Params) -> jax.Array:
        """float32 (): how much of training is done after so many updates, for schedules."""
        return jnp.minimum(updates.astype(jnp.float32) / self.num_updates(params), 1)

    def train(self, key: jax.Array, params: Params) -> tuple[State, dict[str, jax.Array]]:
        """All of training as one pure function, for `jit` and `vmap`.

        Returns:
            The last state, and each metric as float32 (updates,). An episode metric is NaN for
            an update in which no episode ended.
        """
        self = self.resolved(params)

        def advance(state: State, _: None) -> tuple[State, dict[str, jax.Array]]:
            state, metrics = self.update(state, params)
            return state, {name: jnp.float32(m.total) / m.count for name, m in metrics.items()}

        return jax.lax.scan(advance, self.init(key, params), length=self.num_updates(params))

    def validation_score(self, policy: Weights, key: jax.Array, params: Params) -> jax.Array:
        """float32 (): how well a policy does on one drawn example. Higher is better."""
        raise InputError(f"{type(self).__name__} has no validation_score, so give no validation")

    def with_policy(self, state: State, policy: Weights) -> State:
        """A fresh state that starts from other weights."""
        return with_named(state, named({"policy": policy}))

    def rounded_for(self, devices: int) -> Self:
        """A copy whose batch sizes are rounded up until they divide among the devices."""
        sizes = {name: size for name in BATCH_SIZES if (size := getattr(self, name, None))}
        return dataclasses.replace(self, **{k: v + -v % devices for k, v in sizes.items()})

    def episode_pace(self, params: Params) -> Pace:
        """How fast it goes through examples, which sets how long a part of the data stays."""
        return Pace(1, 1)

    def _grown_with_batch(self, usual: Json) -> Json:
        """Other sizes that must follow a batch larger than the `usual` one."""
        return {}


def field_names(learner: Learner) -> list[str]:
    """Its settings, and the parts that a user may replace."""
    return [each.name for each in dataclasses.fields(learner)]


@dataclass(frozen=True)
class Agent(Learner[Params, State]):
    """A learner that acts in an environment, which is its one positional argument."""

    env: AnyEnv = field(repr=False, metadata={"setting": False})
    outline: Params = field(  # type: ignore[assignment]
        default=None, kw_only=True, repr=False, compare=False, metadata={"setting": False}
    )
    """The parameters without their data, which tell `policy` the spaces. `resolved` sets it."""

    def resolved(self, params: Params, devices: int | None = None) -> Self:
        """A copy with a value for every setting, and with the `outline` of these parameters."""
        agent = copy.copy(super().resolved(params, devices))
        vars(agent)["outline"] = params.without_data() if isinstance(params, EnvParams) else params
        return agent

    def defaults(self, params: Params) -> Json:
        """A run in a slow environment is short."""
        return {"total_steps": 100_000} if traits_of(self.env, params).simulated else {}

    def policy(
        self, weights: Weights, key: jax.Array, observation: PyTree, memory: PyTree
    ) -> tuple[jax.Array, PyTree]:
        """The trained policy's action, without exploration, and its next memory.

        Every way to act, play and score calls this. An agent that needs neither the key nor a
        memory may define `act` in its place.
        """
        if type(self).act is Agent.act:
            raise InputError(f"{type(self).__name__} must define policy, or act")
        return self.act(weights, observation, self.outline), memory

    def first_memory(self, weights: Weights, key: jax.Array, observation: PyTree) -> Tree:
        """What `policy` starts an episode with, given its first observation; by default None."""
        return None

    def act(self, policy: Weights, observation: PyTree, params: Params) -> jax.Array:
        """The action for one observation, as at an episode's start. `play` keeps the memory."""
        self, key = self.resolved(params), jax.random.key(0)
        return self.policy(policy, key, observation, self.first_memory(policy, key, observation))[0]

    def play(
        self, policy: Weights, key: jax.Array, params: Params, **options: PyTree
    ) -> tuple[PyTree, PyTree]:
        """One episode with a trained policy. Options and results are those of `core.rollout`."""
        self = self.resolved(params)
        weights = jax.tree.map(jnp.asarray, policy)  # a host array takes no traced index
        first = functools.partial(self.first_memory, weights, threefry.split(key)[1])
        act = functools.partial(self.policy, weights)
        return rollout(self.env, act, key, params, memory=first, **options)

    def validation_score(self, policy: Weights, key: jax.Array, params: Params) -> jax.Array:
        """The return of one episode. A reward map counts by its mean."""
        rewards = self.play(policy, key, params)[1].reward
        return rewards.reshape(len(rewards), -1).mean(1).sum()

    def _action_space(self, params: Params, *kinds: type[Kind]) -> Kind:
        """The action space, or an error if this agent cannot handle its kind."""
        space = self.env.action_space(params)
        if not isinstance(space, kinds):
            raise InputError(
                f"{type(self).__name__} needs {' or '.join(kind.__name__ for kind in kinds)} "
                f"actions, but this environment's are {type(space).__name__}"
            )
        return space
