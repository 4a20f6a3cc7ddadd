"""Training speed beside Rejax's, with the same settings: PPO on CartPole, PQN and PPO on coding.

Usage: pip install distrax && pip install --no-deps rejax && python benchmarks/ppo.py
(--no-deps keeps the installed gymnax and jax.)
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
from pathlib import Path

import jax
import numpy as np
import timing
import tyro

from agents.cli.common import Output
from agents.ppo import PPO
from agents.tasks import default_agent
from jaxenv import coding
from jaxenv.adapters.gymnax import from_gymnax
from jaxenv.core.types import Json, PyTree


def main(total_steps: int = 262_144, output: Output = Path("results")) -> None:
    """Train each learner as one compiled program.

    Args:
        total_steps: Steps of CartPole to train for; coding takes an eighth as many.
        output: The folder to write to.
    """
    env, params = from_gymnax("CartPole-v1")
    sample = coding.sample_dataset()
    pictures = coding.Params(sample.subset(np.arange(240) % len(sample)))
    jobs: Json = {"PPO, CartPole": (PPO(env, total_steps=total_steps, anneal=False), params)}
    for name in ("pqn", "ppo"):
        agent = default_agent("coding", pictures, name, total_steps=total_steps // 8, anneal=False)
        steps = agent.num_updates(pictures) * agent.steps_per_update(pictures)
        jobs[f"{name.upper()}, coding"] = dataclasses.replace(agent, total_steps=steps), pictures
    timing.report("ppo", {name: compared(*job) for name, job in jobs.items()}, output)


def compared(agent: PyTree, params: PyTree) -> Json:
    """Steps per second of ours and, if it is installed, of Rejax."""
    trainers: Json = {"jaxenv": (lambda key, params: agent.train(key, params)[0], params)}
    if importlib.util.find_spec("rejax"):
        import rejax_peers

        peer = rejax_peers.on_coding if agent.env is coding else rejax_peers.on_cartpole
        trainers["Rejax"] = peer(agent, params)
    runs, row, key = {}, {}, jax.random.PRNGKey(0)
    for name, (train, data) in trainers.items():
        program, row[f"{name}, compile s"] = timing.compiled(train, key, data)
        runs[name] = functools.partial(program, key, data)
    spent = timing.in_turns(runs)
    return {f"{k}, steps/s": round(agent.total_steps / v) for k, v in spent.items()} | row


if __name__ == "__main__":
    tyro.cli(main)
