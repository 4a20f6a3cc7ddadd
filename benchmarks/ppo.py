"""Training speed of PPO and PQN beside Rejax's, with the same networks and gradient steps.

Usage: pip install distrax && pip install --no-deps rejax && python benchmarks/ppo.py
(--no-deps keeps the installed gymnax and jax.)
"""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import itertools
import time
from pathlib import Path

import jax
import numpy as np
import timing
import tyro

import jaxenv
from agents.cli.common import Output
from agents.pqn import PQN
from agents.tasks import default_agent
from agents.training import fit
from jaxenv.adapters.gymnax import from_gymnax
from jaxenv.core import platform
from jaxenv.core.types import Json, PyTree

_SEEDS = 4


def main(total_steps: int | None = None, output: Output = Path("results")) -> None:
    """Train each learner as one compiled program and through `fit`, on CartPole and a task.

    Args:
        total_steps: Steps to train for, rounded up to whole updates; by default the agent's own.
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
    """Steps per second over all seeds, of ours and, if it is installed, of Rejax."""
    key, waits = jax.random.PRNGKey(0), []
    trainers: Json = {"jaxenv": (lambda key, params: agent.train(key, params)[0], key, params)}
    if importlib.util.find_spec("rejax"):
        import rejax_peers

        train, data = rejax_peers.peer_of(agent, params)
        trainers["Rejax"] = train, key, data
        trainers["Rejax, seeds"] = train, jax.random.split(key, _SEEDS), data
    trainers["bare gradients"] = functools.partial(bare_gradients, agent), key, params

    def fitted(seeds: int) -> None:
        start = time.perf_counter()
        trained = fit(agent, params, seeds=seeds, progress=False).metrics[-1]["seconds"]
        waits.append(time.perf_counter() - start - trained)

    runs, row = {"fit": lambda: fitted(1), "fit, seeds": lambda: fitted(_SEEDS)}, {}
    ours = platform.loop_options(jax.make_jaxpr(agent.train)(key, params).jaxpr)
    for name, (train, *given) in trainers.items():
        options = {} if "Rejax" in name else ours  # Rejax gains nothing from them
        program, row[f"{name}, compile s"] = timing.compiled(
            train, *given, compiler_options=options
        )
        runs[name] = functools.partial(program, *given)
    spent = timing.in_turns(runs, rounds=3)
    row |= {"first fit's wait, s": waits[0], "a later one's": np.median(waits[2::2])}
    steps = {name: agent.total_steps * (_SEEDS if "seeds" in name else 1) for name in runs}
    return {f"{k}, steps/s": round(steps[k] / v) for k, v in spent.items()} | row


if __name__ == "__main__":
    tyro.cli(main)
