"""pyaogmaneo in a Gymnasium environment, with the hierarchy's codes, and Pong from places.

pyaogmaneo has a non-commercial license, and is never a dependency.
"""

from __future__ import annotations

import gymnasium
import numpy as np

from agents.hierarchy import codes
from jaxenv.adapters.host import from_gymnasium_space, make_env
from jaxenv.core.types import PyTree

PONG = "Pong from places"


class Places(gymnasium.ObservationWrapper):
    """The ball's place and move, the paddle's place, and the height between them."""

    def __init__(self) -> None:
        super().__init__(make_env("ALE/Pong-v5", repeat_action_probability=0.0, obs_type="ram"))
        self.observation_space, self._ball = gymnasium.spaces.Box(-1, 1, (6,)), (0, 0)

    def observation(self, memory: np.ndarray) -> np.ndarray:
        """float32 (6,), from the game's memory."""
        x, y, own = memory[[49, 54, 51]].tolist()
        numbers = x - 128, y - 125, own - 125, y - own, x - self._ball[0], y - self._ball[1]
        self._ball = x, y
        return np.divide(numbers, (80, 85, 85, 50, 12, 12), dtype=np.float32).clip(-1, 1)


def environment(name: str) -> gymnasium.Env:
    """By its Gymnasium id, or `PONG`."""
    return Places() if name == PONG else make_env(name)


class Peer:
    """Like `Runner`, with two layers of (5, 5, `cells`)."""

    def __init__(
        self,
        env: gymnasium.Env,
        seed: int,
        cells: int,
        reward_scale: float = 1,
        terminal_reward: float = 0,
    ) -> None:
        import pyaogmaneo as neo

        neo.set_num_threads(1)
        neo.set_global_state(seed + 1)
        self._env: PyTree = gymnasium.wrappers.RecordEpisodeStatistics(env)
        self._seen_grid = codes.observation_grid(from_gymnasium_space(env.observation_space))
        grid = codes.action_grid(from_gymnasium_space(env.action_space))
        signals = [
            neo.IODesc(tuple(self._seen_grid), neo.none),
            neo.IODesc(tuple(grid), neo.action),
        ]
        layers = [neo.LayerDesc(hidden_size=(5, 5, cells)) for _ in range(2)]
        self._brain, self._action = neo.Hierarchy(signals, layers), 0
        self._rewards = reward_scale, terminal_reward
        actions: PyTree = env.action_space
        is_box = isinstance(actions, gymnasium.spaces.Box)
        self._moves = np.linspace(actions.low, actions.high, 16) if is_box else range(actions.n)
        self.episodes: list[tuple[float, int]] = []
        self._env.reset(seed=seed)

    def run(self, steps: int) -> None:
        """Act and learn."""
        space, code = self._env.observation_space, np.zeros(self._seen_grid.columns, np.int32)
        bounded = np.isfinite(space.high)
        low, span = np.where(bounded, space.low, 0), np.where(bounded, space.high - space.low, 1)
        for _ in range(steps):
            seen, reward, terminated, truncated, info = self._env.step(self._moves[self._action])
            if terminated or truncated:
                self.episodes.append((float(info["episode"]["r"]), int(info["episode"]["l"])))
                seen = self._env.reset()[0]
            unit = np.where(bounded, np.clip((seen - low) / span, 0, 1), np.tanh(seen) / 2 + 0.5)
            code[: len(unit)] = unit * 31 + 0.5
            reward = self._rewards[0] * reward + self._rewards[1] * terminated
            self._brain.step([code, np.array([self._action], np.int32)], True, reward)
            self._action = int(self._brain.get_prediction_cis(1)[0])
