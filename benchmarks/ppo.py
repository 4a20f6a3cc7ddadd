"""Training speed of PPO and PQN beside Rejax's, with the same networks and gradient steps.

Usage: pip install distrax && pip install --no-deps rejax && python benchmarks/ppo.py
(--no-deps keeps the installed gymnax and jax.)
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
from pathlib import Path

import jax
import timing
import tyro

import jaxenv
from agents.cli.common import Output
from agents.pqn import PQN
from agents.tasks import default_agent
from jaxenv.adapters.gymnax import from_gymnax
from jaxenv.core.types import Json, PyTree


def main(total_steps: int = 262_144, output: Output = Path("results")) -> None:
    """Train each learner as one compiled program, on CartPole and on CodingBudget-v0.

    Args:
        total_steps: Steps to train for, rounded up to whole updates.
        output: The folder to write to.
    """
    tasks = {"gymnax:CartPole-v1": from_gymnax("CartPole-v1")[1]}
    tasks["CodingBudget-v0"] = jaxenv.make("CodingBudget-v0")[1]
    rows = {}
    for (task, params), name in itertools.product(tasks.items(), ("ppo", "pqn")):
        family = "coding" if "Coding" in task else task  # whose batch fills an accelerator
        agent = default_agent(family, params, name, total_steps=total_steps, anneal=False)
        steps = agent.num_updates(params) * agent.steps_per_update(params)
        rows[f"{name}, {task}"] = compared(dataclasses.replace(agent, total_steps=steps), params)
    timing.report("ppo", rows, output)


def bare_gradients(agent: PyTree, key: jax.Array, params: object) -> PyTree:
    """As many as the agent takes, of the same networks."""
    policy, rows = agent.init(key, params).policy, agent.steps_per_update(params)
    space = agent.env.observation_space(params)
    count = rows // agent.minibatches
    seen = jax.tree.map(lambda box: jax.random.normal(key, (count, *box.shape)), space)

    def outputs(policy: PyTree) -> PyTree:
        if isinstance(agent, PQN):
            return agent.network_for(params).apply(policy, seen)
        actor = agent.network_for(params)
        return actor.apply(policy["actor"], seen) + agent.value(policy, seen, params)[:, None]

    steps = agent.num_updates(params) * agent.epochs * agent.minibatches
    return timing.bare_gradients(outputs, policy, steps)


def compared(agent: PyTree, params: PyTree) -> Json:
    """Steps per second of ours and, if it is installed, of Rejax."""
    trainers: Json = {"jaxenv": (lambda key, params: agent.train(key, params)[0], params)}
    if importlib.util.find_spec("rejax"):
        import rejax_peers

        trainers["Rejax"] = rejax_peers.peer_of(agent, params)
    trainers["bare gradients"] = functools.partial(bare_gradients, agent), params
    runs, row, key = {}, {}, jax.random.PRNGKey(0)
    for name, (train, data) in trainers.items():
        program, row[f"{name}, compile s"] = timing.compiled(train, key, data)
        runs[name] = functools.partial(program, key, data)
    spent = timing.in_turns(runs)
    return {f"{k}, steps/s": round(agent.total_steps / v) for k, v in spent.items()} | row


if __name__ == "__main__":
    tyro.cli(main)
