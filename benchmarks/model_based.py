"""Agents with no model, on as many real steps of a game as `--agent model-based` has.

They observe the same sprites, and are scored the same way.
Usage: python benchmarks/model_based.py [--game ALE/Pong-v5] [--seeds 0 1 2]
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import timing
import tyro
from jax.experimental import io_callback

from agents.cli.common import Output
from agents.dqn import DQN
from agents.model_based import ModelBased, moments, scores, sprites
from agents.model_based.real import Follower, RealGame, steps_of
from agents.ppo import PPO
from agents.pqn import PQN
from agents.tasks.control import EVALUATION_SEED
from agents.training import Agent
from jaxenv.core import Box, Discrete, TimeStep
from jaxenv.core.types import Json, PyTree

_STUDIED = ModelBased.round_steps
_GAMES, _LONGEST_GAME = 20, 10_000
AGENTS: dict[str, Callable[..., Agent]] = {
    "PPO": functools.partial(PPO, num_envs=8, rollout_steps=32, epochs=8, discount=0.98),
    "PQN": functools.partial(PQN, num_envs=8, rollout_steps=32, epochs=8, discount=0.98),
    "DQN": functools.partial(DQN, num_envs=4, discount=0.98),
}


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


def trained(kind: Callable[..., Agent], name: str, seed: int) -> Callable[[int, float], float]:
    """Train. Returns `(games, chance of a random action) -> mean return of new games`."""
    env = HostGames(name, seed)
    agent = kind(env, total_steps=ModelBased.total_steps - _STUDIED)
    policy = jax.jit(agent.train)(jax.random.PRNGKey(seed), None)[0].policy

    @jax.jit
    def choose(moment: moments.Moment, draw: int) -> jax.Array:
        if isinstance(agent, PPO):
            return agent.draw(policy, jax.random.key(draw), env.seen(moment), None)
        return agent.act(policy, env.seen(moment), None)

    def score(games: int, epsilon: float) -> float:
        game, draws = RealGame(name, 0.0, EVALUATION_SEED, _LONGEST_GAME), itertools.count()
        follower, total, ended = Follower(env.scene, game.picture), 0.0, 0
        steps = steps_of(game, follower, lambda moment: choose(moment, next(draws)), epsilon)
        while ended < games:
            step, _ = next(steps)
            total, ended = total + float(step.reward), ended + int(step.last)
        return total / games

    return score


def main(
    game: str = "ALE/Pong-v5", seeds: tuple[int, ...] = (0, 1, 2), output: Output = Path("results")
) -> None:
    """Report each seed's mean return over 20 games.

    Args:
        game: A Gymnasium id. The agents' settings were chosen on Pong.
        seeds: The seeds to train.
        output: The folder to write to.
    """
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # the callback runs programs too
    rows: dict[str, Json] = {
        name: {f"seed {seed}": trained(kind, game, seed)(_GAMES, scores.EPSILON) for seed in seeds}
        for name, kind in AGENTS.items()
    }
    timing.report("model_based", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
