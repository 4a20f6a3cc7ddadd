"""The real game on the host, played from what its pictures show."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np

from agents.model_based import moments
from agents.model_based.model import Step
from agents.model_based.moments import Moment
from jaxenv.adapters.host import first_value, from_gymnasium_space, make_env
from jaxenv.core import Discrete, InputError
from jaxenv.core.types import PyTree, Same
from jaxenv.sequences.backdrops import gray
from jaxenv.sequences.sprites import Scene, Tracker

if TYPE_CHECKING:
    import gymnasium

_MOST_WAITS = 8  # at a frame skip of 4, the usual 30 frames or so
_opening, _after = jax.jit(moments.opening), jax.jit(moments.after)


class Played(NamedTuple):
    """A real step, and the uint8 (height, width) picture that it was played from."""

    picture: np.ndarray
    action: int
    reward: float
    terminated: bool
    last: bool


class RealGame:
    """One game after another.

    Args:
        name: a Gymnasium id.
        sticky_actions: an Atari game's chance of repeating the last action.
        seed: for the games and the random actions.
        limit: a game is cut off after so many steps.
        protocol: as `ModelBased.atari_protocol`.

    Attributes:
        actions: how many it has.
        picture: uint8 (height, width), what it shows now.
    """

    picture: np.ndarray
    _length: int
    _waits: int

    def __init__(
        self,
        name: str,
        sticky_actions: float,
        seed: int,
        limit: int | None = None,
        protocol: bool = True,
    ) -> None:
        self._env = make_game(name, sticky_actions, protocol)
        self.actions = int(cast("gymnasium.spaces.Discrete", self._env.action_space).n)
        self._random, self._limit = np.random.default_rng(seed), limit
        self._begin(seed)

    def step(self, action: int | None, epsilon: float = 0.0) -> Played:
        """Play an action; a random one for None, or with a chance of `epsilon`."""
        if action is None or self._random.random() < epsilon:
            action = int(self._random.integers(self.actions))
        action = 0 if self._length < self._waits else action
        seen, reward, terminated, truncated, _ = self._env.step(
            action + first_value(self._env.action_space)
        )
        self._length += 1
        last = bool(terminated or truncated or self._length == self._limit)
        played = Played(self.picture, action, float(reward), bool(terminated), last)
        if last:
            self._begin(None)
        else:
            self.picture = picture_of(self._env, seen)
        return played

    def close(self) -> None:
        """Close the environment."""
        self._env.close()

    def _begin(self, seed: int | None) -> None:
        self.picture, self._length = picture_of(self._env, self._env.reset(seed=seed)[0]), 0
        # An Atari game always starts the same way, so it is left alone for a random while.
        self._waits = int(self._random.integers(_MOST_WAITS)) if _is_atari(self._env) else 0


class Follower:
    """Keeps the moment of a real game.

    Attributes:
        moment: the present one.
        tracker: reads the pictures.
    """

    def __init__(self, scene: Scene, picture: np.ndarray) -> None:
        self._scene, self.tracker = scene, Tracker(scene)
        self.begin(picture)

    def begin(self, picture: np.ndarray) -> None:
        """Start a game."""
        if picture.shape != self._scene.backdrop.shape:
            raise InputError(
                f"the policy knows pictures of {self._scene.backdrop.shape}, not {picture.shape}"
            )
        self.tracker.restart()
        self.moment: Moment = _opening(self.tracker.see(picture))

    def follow(self, played: Played, picture: np.ndarray) -> Step:
        """Go on to the picture after a step. Returns that step, on the host."""
        numbers: PyTree = np.int32(played.action), np.float32(played.reward)
        ends: PyTree = np.bool_(played.terminated), np.bool_(played.last)
        step = Step(Moment(*map(np.asarray, self.moment)), *numbers, *ends)  # type: ignore[arg-type]
        if played.last:
            self.begin(picture)
        else:
            self.moment = _after(self.moment, *numbers, self.tracker.see(picture))
        return step


def steps_of(
    game: RealGame, follower: Follower, choose: Callable[[Moment], jax.Array], epsilon: float
) -> Iterator[tuple[Step, np.ndarray]]:
    """Endless play: each step, with the picture that it was played from."""
    while True:
        played = game.step(int(choose(follower.moment)), epsilon)
        yield follower.follow(played, game.picture), played.picture


def stacked(rows: list[Same]) -> Same:
    """One tree of host arrays with a leading axis."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *rows)


def picture_of(env: gymnasium.Env, observation: np.ndarray) -> np.ndarray:
    """uint8 (height, width): what the agent sees of a game from `make_game`."""
    return np.array(env.pooled if hasattr(env, "pooled") else gray(observation))


def make_game(name: str, sticky_actions: float | None, protocol: bool) -> gymnasium.Env:
    """An environment with pictures and discrete actions. Sticky actions of None are the id's."""
    env = make_env(name)
    seen, actions = env.observation_space, from_gymnasium_space(env.action_space)
    shape = seen.shape or ()
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)) or seen.dtype != np.uint8:
        raise InputError(
            f"model-based needs gray or RGB pictures of bytes, but {name} gives {seen}"
        )
    if not isinstance(actions, Discrete):
        raise InputError(f"model-based needs discrete actions, but {name} takes {env.action_space}")
    if not _is_atari(env):
        return env
    env.close()
    sticky = {} if sticky_actions is None else {"repeat_action_probability": sticky_actions}
    if not protocol:
        return make_env(name, **sticky)
    from agents.model_based.atari import FrameSkip

    return FrameSkip(make_env(name, frameskip=1, **sticky))


def _is_atari(env: gymnasium.Env) -> bool:
    return type(env.unwrapped).__name__ == "AtariEnv"
