"""What PQN, PPO, DQN and AllActions share: a batch of episodes, a network, and their defaults."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, Self, get_args

import jax

from agents.coding_layers import layers_for
from agents.common.actors import Actors, Collector, Experience, linear_epsilon
from agents.common.gradients import GradientSettings, TrainState
from agents.common.metrics import Metrics
from agents.networks.own import OwnNetwork
from agents.networks.policies import Architecture, Network, is_allowed
from agents.training.learner import Agent, Pace
from jaxenv import coding
from jaxenv.core import Discrete, EnvParams, InputError, platform
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, PyTree, Tree, Weights, traits_of

MemoryKind = Literal["none", "gru"]
_FEW_EXAMPLES = 32
_MOST_MINIBATCHES = 9


@dataclass(frozen=True, kw_only=True)
class RolloutAgent(Agent[object, TrainState], GradientSettings):
    """An agent that plays a batch of episodes with a network, a few steps in each update."""

    num_envs: int = auto(32)
    """Episodes played at once, over all devices."""
    rollout_steps: int = auto(32)
    """Steps that each episode plays in one update."""
    hidden: tuple[int, ...] = auto((128, 128))
    """Widths of the dense layers."""
    architecture: Architecture = "small"
    """On coding, small knows that QPs are ordered, plain does not, and paper is the paper's.
    linear has no hidden layer."""
    learning_rate: float = auto(GradientSettings.learning_rate)
    weight_decay: float = auto(GradientSettings.weight_decay)

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(hidden=min(self.hidden or (1,)), pixel_bands=getattr(self, "pixel_bands", 1))
        check_positive(num_envs=self.num_envs, rollout_steps=self.rollout_steps)
        check_choice("architecture", self.architecture, get_args(Architecture))
        check_choice("memory", memory := getattr(self, "memory", "none"), get_args(MemoryKind))
        if memory != "none" and self.network is not None:
            raise InputError("memory is for our network; give your own a first_memory method")

    def defaults(self, params: object) -> Json:
        """A network can memorize a tabulated dataset, so it is small and its weights decay."""
        if not (traits := traits_of(self.env, params)).tabulated:
            return super().defaults(params)
        return {"hidden": (64, 64), "weight_decay": 0.1, "discount": float(traits.linked)}

    def policy(
        self, weights: Weights, key: jax.Array, observation: Tree, memory: PyTree
    ) -> tuple[jax.Array, Tree]:
        """The action with the highest output, int32 with the observation's leading axes."""
        return self.network_for(self.outline).best(weights, observation, memory)

    def first_memory(self, weights: Weights, key: jax.Array, observation: Tree) -> Tree:
        """Its network's."""
        return self.network_for(self.outline).first_memory()

    def network_for(self, params: object, outputs: int | None = None) -> Network:
        """Its `apply(policy, observation)` gives float32 (..., outputs); by default an action's."""
        self = self.resolved(params)
        return Network(
            space := self.env.observation_space(params),
            outputs or self._action_space(params, Discrete).n,
            self.hidden,
            self.architecture,
            self.dtype,
            self.network,
            layers_for(space),
            dueling=getattr(self, "dueling", False),
            at_best=bool(getattr(self, "exploration_spread", 0)),
            gru=getattr(self, "memory", None) == "gru",
            bands=getattr(self, "pixel_bands", 1),
        )

    def collector(self, params: object) -> Collector:
        """This device's episodes."""
        return Collector(self.env, self.num_envs, params, self.network_for(params).first_memory())

    def steps_per_update(self, params: object) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.rollout_steps

    def episode_pace(self, params: object) -> Pace:
        """The episodes run side by side."""
        return Pace(self.num_envs, -(-self.env.max_steps(params) // self.rollout_steps))

    def rounded_for(self, devices: int) -> Self:
        """A copy whose episodes divide among the devices, and into any minibatches on each."""
        each, span = -(-self.num_envs // devices), 1 if _remembers(self) else self.rollout_steps
        minibatches = getattr(self, "minibatches", 1)
        while not self.num_envs * span % minibatches and each * span % minibatches:
            each += 1
        return dataclasses.replace(super().rounded_for(devices), num_envs=each * devices)


def batch_for(params: object, num_envs: int, total_steps: int) -> Json:
    """A few tabulated examples are soon memorized, so their run is smaller."""
    if isinstance(params, EnvParams) and len(params) < _FEW_EXAMPLES:
        num_envs, total_steps = num_envs // 2, total_steps // 4
    return {"num_envs": num_envs, "total_steps": total_steps}


def minibatch_defaults(agent: RolloutAgent, params: object, **changes: object) -> Json:
    """Tabulated steps are cheap, so each is used once. Without pixels, more are played."""
    if not (traits := traits_of(agent.env, params)).tabulated:
        return {}
    best = batch_for(params, 128, 400_000 if traits.pixels else 3_000_000)
    best |= {"rollout_steps": 27, "epochs": 1, "learning_rate": 2e-3}
    if traits.step_budget:  # whole updates then make exactly the budget
        best |= {"num_envs": 50 if traits.pixels else 120, "rollout_steps": 25}
    best |= changes
    span = 1 if _remembers(agent) else agent.rollout_steps or best["rollout_steps"]
    steps = (agent.num_envs or best["num_envs"]) * span
    best["minibatches"] = max(n for n in range(1, _MOST_MINIBATCHES + 1) if not steps % n)
    return best | {"pixel_bands": platform.tuning().bands}


def exploration_defaults(agent: RolloutAgent, params: object) -> Json:
    """Tabulated actions are nearly alike, so they keep being tried. QPs are tried near the best."""
    if not (traits := traits_of(agent.env, params)).tabulated:
        return {}
    # Dueling would shift a user's outputs by one, and with them any mask of actions.
    best = {"dueling": agent.network is None, "final_epsilon": 0.3}
    is_ordered = isinstance(agent.env.observation_space(params), coding.Cues)
    if is_ordered and agent.network is None and agent.architecture == "small":
        best |= {"exploration_spread": 0.09, "final_epsilon": 0.5, "weight_decay": 0.03}
        return best | {"reward_scale": 1 / traits.reward_size}
    return best | ({"final_epsilon": 0.03, "exploration_fraction": 0.1} if traits.budgeted else {})


@dataclass(frozen=True, match_args=False)
class Exploring(Protocol):
    """The settings by which PQN and DQN play."""

    final_epsilon: float
    exploration_fraction: float
    exploration_spread: float
    reward_scale: float
    rollout_steps: int
    network: Callable[..., object] | None


def explored(
    agent: Exploring,
    collector: Collector,
    actors: Actors,
    q_values: Callable[[Tree, PyTree], tuple[jax.Array, Tree, Tree]],
    key: jax.Array,
    share_done: jax.Array,
) -> tuple[Actors, Experience, Metrics]:
    """One rollout of `Collector.explore` at this point of training, with its rewards scaled."""
    epsilon = linear_epsilon(share_done, agent.final_epsilon, agent.exploration_fraction)
    allowed = is_allowed if agent.network else None
    actors, steps, metrics = collector.explore(
        actors, q_values, epsilon, key, agent.rollout_steps, allowed, agent.exploration_spread
    )
    return actors, steps._replace(reward=steps.reward * agent.reward_scale), metrics


def _remembers(agent: RolloutAgent) -> bool:
    own = agent.network and OwnNetwork(agent.network, 1).first_memory()
    return getattr(agent, "memory", "none") != "none" or own is not None
