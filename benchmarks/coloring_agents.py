"""Training speed of the coloring agents, beside their networks' bare gradients."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

import jax
import timing
import tyro

import jaxenv
from agents.cli.common import Output
from agents.tasks import default_agent
from jaxenv.core.types import Json, PyTree


def bare_gradients(agent: PyTree, key: jax.Array, params: PyTree) -> PyTree:
    """As many as the agent takes, of the same network."""
    images = jax.random.uniform(key, (agent.num_envs, *params.settings.size, 1))
    network = agent.network_for(params.settings)
    policy, steps = agent.init(key, params).policy, agent.num_updates(params)
    return timing.bare_gradients(lambda policy: network.apply(policy, images), policy, steps)


def main(total_steps: int = 600, output: Output = Path("results")) -> None:
    """Time each agent's defaults on each coloring task, in turns with the bare gradients.

    Args:
        total_steps: Steps to train for.
        output: The folder to write to.
    """
    rows: dict[str, Json] = {}
    tasks, key = [name for name in jaxenv.registered() if "Coloring" in name], jax.random.PRNGKey(0)
    for task, name in itertools.product(tasks, ("pixel-a2c", "counterfactual")):
        params = jaxenv.make(task)[1]
        agent = default_agent(task, params, name, total_steps=total_steps).resolved(params)
        loops: Json = {
            "ours": agent.train,
            "bare gradients": functools.partial(bare_gradients, agent),
        }
        programs = {k: timing.compiled(loop, key, params)[0] for k, loop in loops.items()}
        runs = {k: functools.partial(program, key, params) for k, program in programs.items()}
        spent = timing.in_turns(runs, rounds=3)
        steps = agent.num_updates(params) * agent.steps_per_update(params)
        rows[f"{name}, {task}"] = {f"{k}, steps/s": round(steps / v) for k, v in spent.items()}
    timing.report("coloring_agents", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
