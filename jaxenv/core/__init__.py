"""What every environment shares: its types, spaces, auto-reset and rollouts."""

from jaxenv.core.errors import InputError, InputWarning
from jaxenv.core.params import EnvParams
from jaxenv.core.rollouts import Trajectory, rollout
from jaxenv.core.settings import auto
from jaxenv.core.spaces import Box, Discrete, MultiBinary
from jaxenv.core.types import Env, HasActionRewards, Observable, TimeStep, Traits
from jaxenv.core.wrappers import AutoReset, add_reward

__all__ = [
    "AutoReset",
    "Box",
    "Discrete",
    "Env",
    "EnvParams",
    "HasActionRewards",
    "InputError",
    "InputWarning",
    "MultiBinary",
    "Observable",
    "TimeStep",
    "Traits",
    "Trajectory",
    "add_reward",
    "auto",
    "rollout",
]
