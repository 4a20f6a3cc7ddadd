"""The hierarchy on CartPole beside pyaogmaneo, if that is installed: learning curves and speed.

pyaogmaneo has a non-commercial license, and is never a dependency.
Usage: python benchmarks/hierarchy.py
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
import timing
import tyro
from jax.sharding import Mesh
from loops import Job, in_turns

from agents.cli.common import Output
from agents.hierarchy import Hierarchy, Runner
from jaxenv.adapters.host import make_env
from jaxenv.core import mesh
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.workers import core_count

REWARDS: Json = {"reward_scale": 0.0, "terminal_reward": -10.0}
WINDOW = 10_000


def trainer(steps: int, population: int, devices: int = 1) -> Callable[[int], PyTree]:
    """`seed -> metrics` of a whole run inside one scan, compiled for so many devices."""
    from jaxenv.adapters.gymnax import from_gymnax  # importing gymnax fixes the devices

    env, params = from_gymnax("CartPole-v1")
    agent = Hierarchy(
        env, total_steps=steps, rollout_steps=WINDOW, population=population, **REWARDS
    )
    some = Mesh(np.array(jax.devices()[:devices]), (mesh.AXIS,))
    run = mesh.on_devices(lambda seed, params: agent.train(jax.random.key(seed), params)[1], some)
    program, _ = timing.compiled(run, np.zeros(devices, np.int32), params)
    return lambda seed: program(np.full(devices, seed, np.int32), params)


def scanned(seeds: int, steps: int) -> tuple[np.ndarray, float]:
    """Mean episode lengths (seeds, windows), and steps per second."""
    run, start = trainer(steps, 1), time.perf_counter()
    lengths = [np.asarray(run(seed)["episode_length"])[0] for seed in range(seeds)]
    return np.array(lengths), seeds * steps / (time.perf_counter() - start)


def populations(size: int) -> dict[str, Json]:
    """Agent-steps per second over each agent's first window: alone, on one device, and on all."""
    jobs = {}
    for count, devices in sorted({(1, 1), (size, 1), (size, math.gcd(size, jax.device_count()))}):
        name = f"jaxenv, {count} at once" + f" on {devices} devices" * (devices > 1)
        jobs[name] = Job(functools.partial(trainer(WINDOW, count, devices), 0), count * WINDOW)
    return in_turns(jobs, at_least=0, rounds=3)


def peer(seed: int) -> Iterator[bool]:
    """pyaogmaneo with the same layers, codes and rewards: whether each step ended an episode."""
    import pyaogmaneo as neo

    neo.set_num_threads(1)
    neo.set_global_state(seed + 1)
    env: PyTree = make_env("CartPole-v1")
    low, high = env.observation_space.low, env.observation_space.high
    bounded = np.isfinite(high)
    low, span = np.where(bounded, low, 0), np.where(bounded, high - low, 1)
    signals = [neo.IODesc((2, 2, 32), neo.none), neo.IODesc((1, 1, 2), neo.action)]
    brain = neo.Hierarchy(signals, [neo.LayerDesc(hidden_size=(5, 5, 16)) for _ in range(2)])
    seen, action = env.reset(seed=seed)[0], 0
    while True:
        seen, _, terminated, truncated, _ = env.step(action)
        unit = np.where(bounded, np.clip((seen - low) / span, 0, 1), np.tanh(seen) / 2 + 0.5)
        codes = [(unit * 31 + 0.5).astype(np.int32), np.array([action], np.int32)]
        brain.step(codes, True, REWARDS["terminal_reward"] * terminated)
        action = int(brain.get_prediction_cis(1)[0])
        if terminated or truncated:
            env.reset()
        yield terminated or truncated


def peer_curves(seeds: int, steps: int) -> np.ndarray:
    """pyaogmaneo's mean episode lengths (seeds, windows)."""
    curves = []
    for seed in range(seeds):
        ends = np.flatnonzero(list(itertools.islice(peer(seed), steps)))
        lengths, windows = np.diff(ends, prepend=-1), ends // WINDOW
        curves.append([np.mean(lengths, where=windows == w) for w in range(steps // WINDOW)])
    return np.array(curves)


def in_gymnasium(with_peer: bool) -> dict[str, Json]:
    """Steps per second on the host, over two windows, in turns of a tenth of one."""
    turn, theirs = WINDOW // 10, peer(0)
    looped, stepped = (Runner("CartPole-v1", **REWARDS) for _ in range(2))
    jobs = {
        "jaxenv, in Gymnasium": Job(lambda: looped.run(turn), turn),
        "jaxenv, a call for each step": Job(lambda: sum(stepped.step() for _ in range(turn)), turn),
    }
    if with_peer:
        jobs["pyaogmaneo, in Gymnasium"] = Job(lambda: sum(itertools.islice(theirs, turn)), turn)
    return in_turns(jobs, at_least=0, rounds=20)


def main(
    seeds: int = 5,
    total_steps: int = 150_000,
    population: int = 16,
    output: Output = Path("results"),
) -> None:
    """Train each seed in turn, and report the median episode length in windows of 10,000 steps.

    Args:
        seeds: How many agents to train.
        total_steps: Steps for each, at least 10,000.
        population: The size of the population whose speed is measured; thousands on a GPU.
        output: The folder to write to.
    """
    ours, rate = scanned(seeds, total_steps)
    results = {"jaxenv, in scan": ours}
    rows: dict[str, Json] = {"jaxenv, in scan": {"steps/s": round(rate)}}
    with_peer = importlib.util.find_spec("pyaogmaneo") is not None
    if with_peer:
        results["pyaogmaneo, in Gymnasium"] = peer_curves(seeds, total_steps)
    rows |= in_gymnasium(with_peer)
    figure, ((axis,),) = figures.panels(1, 1, (5.5, 3.5))
    for name, curves in results.items():
        median, ends = np.median(curves, 0), WINDOW * (np.arange(curves.shape[1]) + 1)
        shown = {min(2, len(ends) - 1), len(ends) - 1}
        rows[name] |= {f"length by {ends[i]:,}": float(median[i]) for i in sorted(shown)}
        axis.plot(ends, median, label=name)
        axis.fill_between(ends, curves.min(0), curves.max(0), alpha=0.2)
    rows |= populations(population)
    axis.set(xlabel="steps", ylabel=f"episode length, median and range of {seeds} seeds")
    axis.legend()
    figures.save(figure, output / "hierarchy.png")
    timing.report("hierarchy", rows, output)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", core_count())
    tyro.cli(main)
