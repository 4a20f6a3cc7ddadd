"""What `make` returns: a module's pure functions, with a task's name and its pictures."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from jaxenv.core import threefry
from jaxenv.core.types import AnyEnv, Json, Named, PyTree, Tree
from jaxenv.core.wrappers import Wrapper
from jaxenv.io import animation
from jaxenv.io.files import PathLike
from jaxenv.suite.episodes import AnyPolicy, actions_of

Painter = Callable[[PyTree, PyTree, np.ndarray], np.ndarray]
_MOST_FRAMES = 120
_SHORTEST_FRAME, _USUAL_LENGTH = 80, 4000  # milliseconds


@dataclass(frozen=True, repr=False)
class Environment(Wrapper):
    """A named task's environment. It has the functions of its module, such as `jaxenv.coding`.

    Attributes:
        name: the task's.
        changes: the settings that `make` was given; none for the standard task.
    """

    name: str
    painter: Painter
    changes: Json = field(compare=False)

    def __repr__(self) -> str:
        return f"Environment({self.name!r}{''.join(f', {k}={v}' for k, v in self.changes.items())})"

    @property
    def task_name(self) -> str:
        """What a stored run calls it. With other settings it is just coding or coloring."""
        return self.env.task_name if self.changes and isinstance(self.env, Named) else self.name

    @property
    def version(self) -> str:
        """Such as "v0"."""
        return self.name.rpartition("-")[2]

    def render(self, state: PyTree, params: object, actions: ArrayLike = ()) -> np.ndarray:
        """A state as uint8 (height, width, 3). Give coding the episode's actions so far too."""
        return self.painter(jax.device_get(state), params, np.asarray(actions))

    def animate(
        self,
        policy: AnyPolicy,
        key: jax.Array,
        params: object,
        path: PathLike | None = None,
        *,
        memory: Tree = None,
    ) -> np.ndarray:
        """One episode of a policy, as uint8 (frames, height, width, 3), and as a GIF at `path`.

        The policy and its memory are as for `evaluate`. At most 120 steps are shown.
        """
        actions = np.asarray(actions_of(self, params, policy, memory, key[None], {})[0])
        states = jax.device_get(_states(self.env, key, actions, params))
        shown = [*range(0, len(actions), -(-len(actions) // _MOST_FRAMES)), len(actions)]
        frames = [
            self.render(jax.tree.map(lambda leaf, t=t: leaf[t], states), params, actions[:t])
            for t in shown
        ]
        if path is not None:
            animation.save_gif(frames, path, max(_USUAL_LENGTH // len(frames), _SHORTEST_FRAME))
        return np.stack(frames)


@functools.partial(jax.jit, static_argnums=0)
def _states(env: AnyEnv, key: jax.Array, actions: jax.Array, params: object) -> PyTree:
    """Every state of the episode that `rollout` starts with this key, without their own keys."""

    def step(state: PyTree, action: jax.Array) -> tuple[PyTree, PyTree]:
        return env.step(state, action, params)[0], state._replace(key=None)

    first, _ = env.reset(threefry.split(key)[0], params)
    return jax.lax.scan(step, first, jnp.concatenate([actions, actions[:1]]))[1]
