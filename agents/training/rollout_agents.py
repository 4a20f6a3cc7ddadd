"""What PQN, PPO, DQN and AllActions share: their settings, and the best values of those."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Literal, Self, get_args

from agents.common.gradients import GradientSettings, TrainState
from agents.networks.architectures import Architecture
from agents.networks.own import OwnNetwork
from agents.training.learner import Agent, Pace
from jaxenv.core import EnvParams, InputError, platform
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.settings import auto
from jaxenv.core.types import Json, traits_of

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
    """paper is the coding paper's network."""
    learning_rate: float = auto(GradientSettings.learning_rate)
    weight_decay: float = auto(GradientSettings.weight_decay)

    def __post_init__(self) -> None:
        Agent.__post_init__(self)
        GradientSettings.__post_init__(self)
        check_positive(hidden=min(self.hidden or (1,)))
        check_choice("architecture", self.architecture, get_args(Architecture))
        check_positive(num_envs=self.num_envs, rollout_steps=self.rollout_steps)

    def defaults(self, params: object) -> Json:
        """A network can memorize a tabulated dataset, so it is small and its weights decay."""
        traits = traits_of(self.env, params)
        if not traits.tabulated:
            return super().defaults(params)
        best = {"hidden": (64, 64), "weight_decay": 0.1, "discount": float(traits.linked)}
        return best | self._batch(params, 128, 400_000)

    def steps_per_update(self, params: object) -> int:
        """Environment steps in one update, over all devices."""
        self = self.resolved(params)
        return self.num_envs * self.rollout_steps

    def episode_pace(self, params: object) -> Pace:
        """The episodes run side by side."""
        return Pace(self.num_envs, -(-self.env.max_steps(params) // self.rollout_steps))

    def _batch(self, params: object, num_envs: int, total_steps: int) -> Json:
        """A few examples are soon memorized, so their run is smaller."""
        if isinstance(params, EnvParams) and len(params) < _FEW_EXAMPLES:
            num_envs, total_steps = num_envs // 2, total_steps // 4
        return {"num_envs": num_envs, "total_steps": total_steps}


@dataclass(frozen=True, kw_only=True)
class OnPolicyAgent(RolloutAgent):
    """An agent that learns from each rollout in minibatches, and then drops it."""

    epochs: int = auto(4)
    """Passes over each rollout."""
    minibatches: int = auto(4)
    """Gradient steps in each pass."""
    pixel_bands: int = auto(1)
    """On coding, a gradient step convolves one of so many bands of a block, and takes the rest
    from the rollout. 1 gives the exact gradient."""
    memory: Literal["none", "gru"] = "none"
    """gru lets the network remember earlier steps of an episode."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(epochs=self.epochs, minibatches=self.minibatches)
        check_positive(pixel_bands=self.pixel_bands)
        check_choice("memory", self.memory, ("none", "gru"))
        if self.memory != "none" and self.network is not None:
            raise InputError("memory is for our network; give your own a first_memory method")

    @property
    def remembers(self) -> bool:
        """Whether its network is recurrent."""
        own = self.network and OwnNetwork(self.network, 1).first_memory()
        return self.memory != "none" or own is not None

    def defaults(self, params: object) -> Json:
        """Tabulated steps are cheap, so each is used once. Without pixels, more are played."""
        best, traits = super().defaults(params), traits_of(self.env, params)
        if not traits.tabulated:
            return best
        best |= {} if traits.pixels else self._batch(params, 128, 3_000_000)
        best |= {"rollout_steps": 27, "epochs": 1, "learning_rate": 2e-3}
        span = 1 if self.remembers else self.rollout_steps or best["rollout_steps"]
        steps = (self.num_envs or best["num_envs"]) * span
        best["minibatches"] = max(n for n in range(1, _MOST_MINIBATCHES + 1) if not steps % n)
        return best | {"pixel_bands": platform.tuning().bands}

    def rounded_for(self, devices: int) -> Self:
        """A copy whose episodes divide among the devices, and into minibatches on each."""
        each, span = -(-self.num_envs // devices), 1 if self.remembers else self.rollout_steps
        is_even = not self.num_envs * span % self.minibatches
        while is_even and each * span % self.minibatches:
            each += 1
        return dataclasses.replace(self, num_envs=each * devices)
