"""The result of a step, and what an environment must and may offer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxenv.core.errors import InputError
from jaxenv.core.spaces import Space

PyTree: TypeAlias = Any
"""A nesting of arrays that the code takes apart in a way that Python's types cannot follow."""
Tree: TypeAlias = "ArrayLike | Sequence[Tree] | Mapping[str, Tree] | None"
"""Arrays in tuples, lists and dicts, such as an observation."""
Spaces: TypeAlias = "Space | Sequence[Spaces] | Mapping[str, Spaces] | None"
"""The same of spaces."""
Weights: TypeAlias = dict[str, PyTree]
"""A policy or a network: arrays by name, in nested dicts. A user's agent may keep any pytree."""
Json: TypeAlias = dict[str, Any]
"""What `json.loads` gives for an object."""

Same = TypeVar("Same")
"""A pytree that comes back in the structure that it was given in."""
State = TypeVar("State")
Params = TypeVar("Params", contravariant=True)
Action = TypeVar("Action", contravariant=True)
Observation = TypeVar("Observation", covariant=True)
SomeState = TypeVar("SomeState", contravariant=True)


class TimeStep(NamedTuple, Generic[Observation]):
    """What `reset` and `step` return beside the state.

    Attributes:
        observation: an array or a pytree of arrays.
        reward: float32; a scalar, or a map where every pixel acts. 0 after `reset`.
        terminated: bool (); the task is over, and there is nothing to bootstrap from.
        truncated: bool (); a time limit cut the episode short.
        info: named arrays, with the same keys at every step.
    """

    observation: Observation
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: dict[str, PyTree]

    @property
    def done(self) -> jax.Array:
        """Whether the episode has ended, either way."""
        return self.terminated | self.truncated


@runtime_checkable
class Env(Protocol[State, Action, Observation, Params]):
    """A module or hashable object with these pure functions. `params` is a pytree."""

    def reset(self, key: jax.Array, params: Params) -> tuple[State, TimeStep[Observation]]:
        """Start an episode."""

    def step(
        self, state: State, action: Action, params: Params
    ) -> tuple[State, TimeStep[Observation]]:
        """Play one action. Never resets: after the end it changes nothing and pays 0."""

    def observation_space(self, params: Params) -> Spaces:
        """A space, or a pytree of spaces shaped like the observation."""

    def action_space(self, params: Params) -> Space:
        """The space of one action."""

    def max_steps(self, params: Params) -> int:
        """The most steps that an episode can last."""


AnyEnv: TypeAlias = Env[PyTree, PyTree, PyTree, PyTree]


@runtime_checkable
class Observable(Protocol[SomeState, Observation, Params]):
    """An environment whose state is a small named tuple with a `key`. Agents store that state."""

    def observe(self, state: SomeState, params: Params) -> Observation:
        """The observation of a state."""


@runtime_checkable
class HasActionRewards(Protocol[SomeState, Params]):
    """An environment that can say what every action would pay."""

    def action_rewards(self, state: SomeState, params: Params) -> jax.Array:
        """float32 (actions,)."""


class Traits(NamedTuple):
    """What an environment tells agents about itself, so that they can choose their defaults.

    Attributes:
        linked: an action can change later rewards.
        tabulated: rewards are looked up in tables that were measured on a dataset's examples.
        pixels: the observation holds pixels of those examples.
        simulated: each step runs a neural network, and so is slow.
        truncates: an episode may be cut off before it terminates.
        budgeted: the steps draw on one budget, and overspending costs more than any step pays.
        step_budget: the steps that a standard result may train for, on any platform.
        reward_size: about how large its rewards are, beside those of coding with a budget.
    """

    linked: bool = True
    tabulated: bool = False
    pixels: bool = False
    simulated: bool = False
    truncates: bool = True
    budgeted: bool = False
    step_budget: int | None = None
    reward_size: float = 1


@runtime_checkable
class HasTraits(Protocol[Params]):
    """An environment that says what kind it is."""

    def traits(self, params: Params) -> Traits:
        """With these parameters."""


def traits_of(env: object, params: object) -> Traits:
    """An environment's own, or else those of a control task."""
    return env.traits(params) if isinstance(env, HasTraits) else Traits()


def default_params_of(env: object) -> object:
    """What an environment's `default_params()` gives; None if it has no such function."""
    return getattr(env, "default_params", lambda: None)()


def checked_env(env: object) -> AnyEnv:
    """An environment, or an error that names the functions that it lacks."""
    functions = "reset", "step", "observation_space", "action_space", "max_steps"
    if missing := [name for name in functions if not hasattr(env, name)]:
        raise InputError(f"{env} is not an environment: it lacks {', '.join(missing)}")
    return cast(AnyEnv, env)


@runtime_checkable
class Versioned(Protocol):
    """An environment to cite. The version rises when the rules change; a run stores it."""

    @property
    def version(self) -> str:
        """Such as "v0"."""


@runtime_checkable
class Named(Protocol):
    """One of our own environments, which a stored run finds again without importing user code."""

    @property
    def task_name(self) -> str:
        """What follows `jaxenv train`."""


def select(condition: ArrayLike, if_true: State, if_false: State) -> State:
    """`jnp.where` over two pytrees, matching the condition to each leaf's leading axes."""

    def choose(a: jax.Array, b: jax.Array) -> jax.Array:
        if a is b:
            return a
        trailing = (1,) * (jnp.ndim(a) - jnp.ndim(condition))
        return jnp.where(jnp.reshape(condition, jnp.shape(condition) + trailing), a, b)

    return jax.tree.map(choose, if_true, if_false)
