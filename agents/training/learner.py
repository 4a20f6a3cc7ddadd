"""The interface of a learner: a frozen config with pure functions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from tyro.conf import Suppress

from jaxenv.core import InputError, rollout
from jaxenv.core.errors import check_positive


class Mean(NamedTuple):
    """A metric as a sum and a count, so that it averages rightly over updates and devices."""

    total: Any
    count: Any = 1.0


Metrics = dict[str, Mean]


@dataclass(frozen=True, kw_only=True)
class Learner(ABC):
    """Anything that the outer loop can train. Its state is a pytree with a `policy` attribute."""

    total_steps: int = 500_000
    """Environment steps to train for, over all episodes and devices."""

    def __post_init__(self) -> None:
        check_positive(total_steps=self.total_steps)

    @abstractmethod
    def init(self, key: jax.Array, params: Any) -> Any:
        """The state before any learning."""

    @abstractmethod
    def update(self, state: Any, params: Any) -> tuple[Any, Metrics]:
        """Gather `steps_per_update` steps and learn from them."""

    @abstractmethod
    def steps_per_update(self, params: Any) -> int:
        """Environment steps in one update, over all devices."""

    def num_updates(self, params: Any) -> int:
        """The fewest updates that reach `total_steps`."""
        return -(-self.total_steps // self.steps_per_update(params))

    def train(self, key: jax.Array, params: Any) -> tuple[Any, dict[str, jax.Array]]:
        """All of training as one pure function, for `jit` and `vmap`.

        Returns:
            The last state, and each metric as float32 (updates,). An episode metric is NaN for
            an update in which no episode ended.
        """

        def advance(state: Any, _: None) -> tuple[Any, dict[str, jax.Array]]:
            state, metrics = self.update(state, params)
            return state, {name: jnp.float32(m.total / m.count) for name, m in metrics.items()}

        return jax.lax.scan(advance, self.init(key, params), length=self.num_updates(params))


@dataclass(frozen=True)
class Agent(Learner):
    """A learner that acts in an environment, which is its one positional argument."""

    # Not typed as Env: the flag parser would test a module against that protocol, and fail.
    env: Suppress[Any] = field(repr=False, metadata={"setting": False})

    @abstractmethod
    def act(self, policy: Any, observation: Any, params: Any) -> Any:
        """The trained policy's action, without exploration."""

    def play(self, policy: Any, key: jax.Array, params: Any, **options: Any) -> tuple[Any, Any]:
        """One episode with a trained policy. Options and results are those of `core.rollout`."""
        return rollout(
            self.env, lambda _, seen: self.act(policy, seen, params), key, params, **options
        )

    def _action_space(self, params: Any, *kinds: type) -> Any:
        """The action space, or an error if this agent cannot handle its kind."""
        space = self.env.action_space(params)
        if not isinstance(space, kinds):
            raise InputError(
                f"{type(self).__name__} needs {' or '.join(kind.__name__ for kind in kinds)} "
                f"actions, but this environment's are {type(space).__name__}"
            )
        return space
