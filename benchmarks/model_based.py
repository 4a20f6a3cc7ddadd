"""PQN with no model, on as many real steps of a game as `--agent model-based` has.

It observes the same sprites, and is scored the same way.
Usage: python benchmarks/model_based.py [--game ALE/Pong-v5] [--seeds 0 1 2]
"""

from __future__ import annotations

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import timing
import tyro
from jax.experimental import io_callback

from agents.cli.common import Output
from agents.model_based import ModelBased, moments, scores
from agents.model_based.real import Follower, RealGame, steps_of
from agents.pqn import PQN
from agents.tasks.control import GymOptions
from jaxenv.core import Box, Discrete, TimeStep
from jaxenv.core.types import Json, PyTree
from jaxenv.sequences import sprites
from jaxenv.suite.scoring import EVALUATION_SEED

_STUDIED = 2000  # as in the model-based agent's first round
_GAMES = 20
# The best on Pong of two settings each of PQN, PPO and DQN, on another seed.
_SETTINGS: Json = {"num_envs": 8, "epochs": 8, "learning_rate": 2e-3, "discount": 0.98}
_SETTINGS |= {"td_lambda": 0.8, "exploration_fraction": 0.1, "final_epsilon": 0.02}


class HostGames:
    """Real games behind `reset` and `step`. Each starts anew by itself, so no episode ends."""

    def __init__(self, name: str, seed: int) -> None:
        self._name, self._games = name, dict[int, tuple[RealGame, Follower]]()
        game = RealGame(name, 0.0, seed)
        played = [game.step(None) for _ in range(_STUDIED)]
        pictures = np.stack([step.picture for step in played])
        ends = np.flatnonzero([step.last for step in played[:-1]]) + 1
        self.scene, self._actions = sprites.study(np.split(pictures, ends)), game.actions
        self.seen = jax.jit(
            lambda moment: moments.features(moment, pictures.shape[1:], game.actions)
        )
        self._first = np.asarray(self.seen(Follower(self.scene, pictures[0]).moment))

    def reset(self, key: jax.Array, params: None) -> tuple[jax.Array, TimeStep]:
        """The state is a game's seed."""
        seed = jax.random.randint(key, (), 0, 2**30, jnp.int32)
        return seed, self._timestep(jnp.asarray(self._first), jnp.float32(0))

    def step(self, seed: jax.Array, action: jax.Array, params: None) -> tuple[jax.Array, TimeStep]:
        """One real step."""
        shapes = jax.ShapeDtypeStruct(self._first.shape, np.float32), jnp.float32(0)
        return seed, self._timestep(*io_callback(self._play, shapes, seed, action))

    def observation_space(self, params: None) -> Box:
        """What the model-based agent observes."""
        return Box(-np.inf, np.inf, self._first.shape, np.float32)

    def action_space(self, params: None) -> Discrete:
        """The game's."""
        return Discrete(self._actions)

    def max_steps(self, params: None) -> int:
        """Never reached."""
        return 2**30

    def _play(self, seed: np.ndarray, action: np.ndarray) -> PyTree:
        if int(seed) not in self._games:
            game = RealGame(self._name, 0.0, int(seed))
            self._games[int(seed)] = game, Follower(self.scene, game.picture)
        game, follower = self._games[int(seed)]
        played = game.step(int(action))
        follower.follow(played, game.picture)
        return np.asarray(self.seen(follower.moment)), np.float32(np.sign(played.reward))

    @staticmethod
    def _timestep(seen: jax.Array, reward: jax.Array) -> TimeStep:
        return TimeStep(seen, reward, jnp.zeros((), bool), jnp.zeros((), bool), {})


def real_returns(name: str, seed: int) -> np.ndarray:
    """Train, then play new games. Returns each one's return and length."""
    env = HostGames(name, seed)
    agent = PQN(env, total_steps=ModelBased.total_steps - _STUDIED, **_SETTINGS)
    policy = jax.jit(agent.train)(jax.random.PRNGKey(seed), None)[0].policy
    choose = jax.jit(lambda moment: agent.act(policy, env.seen(moment), None))
    game = RealGame(name, 0.0, EVALUATION_SEED, GymOptions.episode_limit)
    steps = steps_of(game, Follower(env.scene, game.picture), choose, scores.EPSILON)
    played, ended = [], 0
    while ended < _GAMES:
        step, _ = next(steps)
        played.append((step.reward, step.last))
        ended += int(step.last)
    return scores.totals(*np.transpose(played))


def main(
    game: str = "ALE/Pong-v5", seeds: tuple[int, ...] = (0, 1, 2), output: Output = Path("results")
) -> None:
    """Report each seed's mean return over 20 games.

    Args:
        game: A Gymnasium id. PQN's settings were chosen on Pong.
        seeds: The seeds to train.
        output: The folder to write to.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # the callback runs programs too
    rows: dict[str, Json] = {}
    for seed in seeds:
        means = real_returns(game, seed).mean(0).tolist()
        rows[f"PQN, seed {seed}"] = dict(zip(("return", "length"), means, strict=True))
    timing.report("model_based", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
