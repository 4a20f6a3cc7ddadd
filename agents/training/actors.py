"""Many episodes played at once, and the base of the agents that learn from them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from agents.networks.policies import Architecture, Network
from agents.training.gradients import GradientLearner, TrainState
from agents.training.learner import Agent, Mean, Metrics
from jaxenv.core import AutoReset, InputError, TimeStep, mesh, spaces
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.wrappers import Wrapper


@dataclass(frozen=True)
class _StatesAsObservations(Wrapper):
    """Hands out the small state in place of the observation that `env.observe` makes of it."""

    def reset(self, key: jax.Array, params: Any) -> tuple[Any, TimeStep]:
        return self._swap(*self.env.reset(key, params))

    def step(self, state: Any, action: Any, params: Any) -> tuple[Any, TimeStep]:
        return self._swap(*self.env.step(state, action, params))

    @staticmethod
    def _swap(state: Any, timestep: TimeStep) -> tuple[Any, TimeStep]:
        return state, timestep._replace(observation=state._replace(key=None))


class Actors(NamedTuple):
    """The running episodes. `stored` is the observation, or the state that stands for it."""

    env_state: Any
    stored: Any
    episode_return: jax.Array
    episode_length: jax.Array


class Experience(NamedTuple):
    """Steps with leading axes (time, episodes). `successor` is from before any reset."""

    stored: Any
    action: jax.Array
    extra: Any
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    successor: Any
    following: Any


@dataclass(frozen=True, kw_only=True)
class BatchAgent(Agent, GradientLearner):
    """An agent with a network and a batch of episodes."""

    num_envs: int = 32
    """Episodes played at once, over all devices."""
    rollout_steps: int = 32
    """Steps that each episode plays in one update."""
    hidden: tuple[int, ...] = (128, 128)
    """Widths of the dense layers."""
    architecture: Architecture = "small"
    """paper is the coding paper's network."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(num_envs=self.num_envs, rollout_steps=self.rollout_steps)
        check_positive(hidden=min(self.hidden, default=1))
        check_choice("architecture", self.architecture, ("small", "paper"))

    def steps_per_update(self, params: Any) -> int:
        """Environment steps in one update, over all devices."""
        return self.num_envs * self.rollout_steps

    def _network(self, params: Any, outputs: int, **options: Any) -> Network:
        space = self.env.observation_space(params)
        return Network(
            space,
            outputs,
            self.hidden,
            architecture=self.architecture,
            dtype=self._dtype,
            **options,
        )

    @staticmethod
    def _weights(network: Network, key: jax.Array) -> Any:
        return network.init(key, spaces.zeros(network.space))

    @property
    def _batch(self) -> AutoReset:
        env = _StatesAsObservations(self.env) if hasattr(self.env, "observe") else self.env
        return AutoReset(env, mesh.share("num_envs", self.num_envs))

    def _observations(self, stored: Any, params: Any) -> Any:
        """The observations for a batch of what `Actors` stores."""
        if hasattr(self.env, "observe"):
            return jax.vmap(self.env.observe, (0, None))(stored, params)
        return stored

    def _start_actors(self, key: jax.Array, params: Any) -> Actors:
        env_state, timestep = self._batch.reset(key, params)
        zeros = jnp.zeros(len(timestep.reward), jnp.float32)
        return Actors(env_state, timestep.observation, zeros, zeros)

    def _collect(
        self,
        actors: Actors,
        choose: Callable[[Any, Any], tuple[jax.Array, Any]],
        noise: Any,
        params: Any,
    ) -> tuple[Actors, Experience, Metrics]:
        """Play `rollout_steps` with `choose(noise, observations) -> (actions, extra to keep)`.

        The noise has a leading axis of steps, as one draw costs far less than one at each step.
        """

        def play(actors: Actors, noise: Any) -> tuple[Actors, Any]:
            action, extra = choose(noise, self._observations(actors.stored, params))
            env_state, timestep = self._batch.step(
                actors.env_state, self._playable(action, params), params
            )
            totals = actors.episode_return + timestep.reward, actors.episode_length + 1
            step = Experience(
                actors.stored,
                action,
                extra,
                timestep.reward,
                timestep.terminated,
                timestep.truncated,
                timestep.info["final_observation"],
                timestep.observation,
            )
            running = (jnp.where(timestep.done, 0, total) for total in totals)
            return Actors(env_state, timestep.observation, *running), (step, totals)

        actors, (steps, totals) = jax.lax.scan(play, actors, noise, self.rollout_steps)
        done = steps.terminated | steps.truncated
        return actors, steps, episode_metrics(steps.reward, done, *totals)

    def _playable(self, action: jax.Array, params: Any) -> jax.Array:
        """The action as the environment gets it."""
        return action


@dataclass(frozen=True, kw_only=True)
class OnPolicyAgent(BatchAgent):
    """An agent that learns from each rollout in shuffled minibatches, then drops it."""

    epochs: int = 4
    """Passes over each rollout."""
    minibatches: int = 4
    """Gradient steps in each pass."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(epochs=self.epochs, minibatches=self.minibatches)

    def _learn(
        self,
        state: TrainState,
        loss: Callable[[Any, Any], jax.Array],
        samples: Any,
        key: jax.Array,
        params: Any,
    ) -> tuple[TrainState, Metrics]:
        """Descend `loss(policy, minibatch)` over samples with leading axes (time, episodes)."""
        samples = _merge_time(samples)
        count = len(jax.tree.leaves(samples)[0])
        if count % self.minibatches:
            raise InputError(
                f"minibatches ({self.minibatches}) must divide num_envs * rollout_steps "
                f"on each device ({count})"
            )
        # Random high bits over each row's number: sorting one array is faster than sorting two.
        low = jnp.uint32(2 ** (count - 1).bit_length() - 1)
        lots = jax.random.bits(key, (self.epochs, count), jnp.uint32) & ~low
        orders = jnp.sort(lots | jnp.arange(count, dtype=jnp.uint32), stable=False) & low

        def descend(state: TrainState, rows: jax.Array) -> tuple[TrainState, jax.Array]:
            minibatch = jax.tree.map(lambda leaf: leaf[rows], samples)
            value, gradients = jax.value_and_grad(loss)(state.policy, minibatch)
            return self._apply(state, gradients, params), value

        state, losses = jax.lax.scan(descend, state, orders.reshape(-1, count // self.minibatches))
        return state, {"loss": Mean(losses.mean())}

    def _lambda_returns(
        self,
        steps: Experience,
        values: jax.Array,
        value_of: Callable[[Any], jax.Array],
        discount: float,
        trace_decay: float,
    ) -> jax.Array:
        """TD(lambda) targets, float32 (time, episodes).

        `values` belong to `steps.stored`, and `value_of` gives those of a batch of stored
        observations. A truncated episode bootstraps from its own final observation.
        """
        if discount == 0:
            return steps.reward
        last = value_of(jax.tree.map(lambda leaf: leaf[-1], steps.successor))
        following = jax.lax.cond(
            steps.truncated.any(),
            lambda: value_of(_merge_time(steps.successor)).reshape(values.shape),
            lambda: jnp.concatenate([values[1:], last[None]]),
        )

        def back(later: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
            reward, terminated, truncated, value = step
            future = jnp.where(truncated, value, value + trace_decay * (later - value))
            target = reward + discount * jnp.where(terminated, 0, future)
            return target, target

        inputs = steps.reward, steps.terminated, steps.truncated, following
        return jax.lax.scan(back, last, inputs, reverse=True)[1]


def episode_metrics(
    reward: jax.Array, done: jax.Array, returns: jax.Array, lengths: jax.Array
) -> Metrics:
    """The mean reward, and the return and length of the episodes that ended."""
    return {
        "reward": Mean(reward.mean()),
        "return": Mean(jnp.where(done, returns, 0).sum(), done.sum()),
        "episode_length": Mean(jnp.where(done, lengths, 0).sum(), done.sum()),
    }


def _merge_time(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), tree)
