"""What `make` returns: a module's pure functions, with a task's name and its pictures."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax
import numpy as np

from jaxenv.core.types import Json, PyTree, Traits, Tree
from jaxenv.core.wrappers import Wrapper
from jaxenv.io import animation
from jaxenv.io.files import PathLike
from jaxenv.suite.episodes import Episodes, Player, step
from jaxenv.suite.runs import AnyPolicy, entry_of

_MOST_FRAMES = 120
_SHORTEST_FRAME, _USUAL_LENGTH = 50, 4000  # milliseconds


@dataclass(frozen=True, repr=False)
class Environment(Wrapper):
    """A named task's environment. It has the functions of its module, such as `jaxenv.coding`.

    Attributes:
        name: the task's.
        budget: the steps that its agents train for by default.
        changes: the settings that `make` was given; none for the standard task.
    """

    name: str
    budget: int | None
    changes: Json = field(compare=False)

    def __repr__(self) -> str:
        return f"Environment({self.name!r}{''.join(f', {k}={v}' for k, v in self.changes.items())})"

    @property
    def task_name(self) -> str:
        """What a stored run calls it."""
        return self.name

    @property
    def version(self) -> str:
        """Such as "v0"."""
        return self.name.rpartition("-")[2]

    def traits(self, params: object) -> Traits:
        """Its module's, with the task's budget of steps."""
        return super().traits(params)._replace(step_budget=self.budget)

    def animate(
        self,
        policy: AnyPolicy,
        key: jax.Array,
        params: object,
        path: PathLike | None = None,
        *,
        memory: Tree = None,
        jit: bool = True,
    ) -> np.ndarray:
        """One episode of a policy, as uint8 (frames, height, width, 3), and as a GIF at `path`.

        The policy, `memory` and `jit` are as for `evaluate`. At most 120 steps are shown.
        """
        agent, weights, *_, shown = entry_of(policy, params, memory, jit)
        return animated(Episodes(self.env, params, key[None], {}), agent, weights[shown], path)


def animated(
    episode: Episodes, agent: Player, weights: PyTree, path: PathLike | None
) -> np.ndarray:
    """`animate`. An environment that has no `render` shows its observations."""
    (env, params, *_), totals = episode, episode.play(agent, weights)
    actions, (state, timestep) = totals["actions"][0, : totals["length"][0]], episode.first(0)
    frames, gap = [], -(-len(actions) // _MOST_FRAMES)
    for t in range(len(actions) + 1):
        if t:
            state, timestep = step(env, state, actions[t - 1], params)
        if t % gap and t < len(actions):
            continue
        if render := getattr(env, "render", None):
            frames.append(render(state, params, actions[:t]))
        else:
            frames.append(animation.picture_of(timestep.observation, env.observation_space(params)))
    if path is not None:
        animation.save_gif(frames, path, max(_USUAL_LENGTH // len(frames), _SHORTEST_FRAME))
    return np.stack(frames)
