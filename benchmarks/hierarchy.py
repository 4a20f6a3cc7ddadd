"""The hierarchy beside pyaogmaneo, if that is installed: learning curves and speed.

Usage: python benchmarks/hierarchy.py
It stores each finished curve, and does not train that one again.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import math
from pathlib import Path

import jax
import numpy as np
import timing
import tyro
from hierarchy_peer import PONG, Peer, environment
from jax.sharding import Mesh
from loops import Job, in_turns

from agents.cli.common import Output
from agents.hierarchy import Hierarchy, Runner
from jaxenv.core import mesh, platform
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.files import write_text
from jaxenv.io.workers import core_count

_CARTPOLE = "CartPole-v1"
_STEPS = {PONG: 300_000, _CARTPOLE: 100_000, "Acrobot-v1": 100_000}
_STEPS |= {"MountainCar-v0": 100_000, "Pendulum-v1": 100_000}
_FALLING: Json = {"reward_scale": 0.0, "terminal_reward": -10.0}
_POINTS, _LAST_GAMES, _TURN = 60, 10, 1000


def learner(who: str, name: str, seed: int) -> Runner | Peer:
    """Both get the same rewards. The peer has 32 cells in Pong, and its usual 16 elsewhere."""
    rewards = _FALLING if name == _CARTPOLE else {}
    if who == "jaxenv":
        return Runner(environment(name), seed, **rewards)
    return Peer(environment(name), seed, 32 if name == PONG else 16, **rewards)


def curve(who: str, name: str, seed: int, folder: Path) -> np.ndarray:
    """float (points,): the mean return of the last ten training episodes; NaN before the first."""
    if not (path := folder / f"{name}, {who}, {seed}.json").exists():
        (agent := learner(who, name, seed)).run(_STEPS[name])
        write_text(path, json.dumps(agent.episodes))
    returns, lengths = np.transpose(json.loads(path.read_text(encoding="utf-8")))
    ended = np.searchsorted(lengths.cumsum(), _points(name), "right")
    return np.array([returns[:n][-_LAST_GAMES:].mean() if n else np.nan for n in ended])


def scanned(population: int, devices: int) -> Job:
    """A turn of steps on CartPole inside one scan, compiled for so many devices."""
    from jaxenv.adapters.gymnax import from_gymnax  # importing gymnax fixes the devices

    env, params = from_gymnax(_CARTPOLE)
    agent = Hierarchy(env, total_steps=10 * _TURN, rollout_steps=_TURN, population=population)
    some, seeds = Mesh(np.array(jax.devices()[:devices]), (mesh.AXIS,)), np.zeros(devices, np.int32)
    run = mesh.on_devices(lambda seed, params: agent.train(jax.random.key(seed), params)[1], some)
    options = platform.loop_options(jax.make_jaxpr(run)(seeds, params).jaxpr)  # as in `fit`
    program, _ = timing.compiled(run, seeds, params, compiler_options=options)
    return Job(functools.partial(program, seeds, params), population * agent.total_steps)


def speeds(with_peer: bool, population: int) -> dict[str, Json]:
    """Steps per second on CartPole, in turns."""
    looped, stepped = (Runner(_CARTPOLE, **_FALLING) for _ in range(2))
    jobs = {
        "jaxenv, in Gymnasium": Job(lambda: looped.run(_TURN), _TURN),
        "jaxenv, a call a step": Job(lambda: sum(stepped.step() for _ in range(_TURN)), _TURN),
    }
    for cells in (16, 32) * with_peer:
        peer = Peer(environment(_CARTPOLE), 0, cells, **_FALLING)
        jobs[f"pyaogmaneo, {cells} cells"] = Job(functools.partial(peer.run, _TURN), _TURN)
    shared = math.gcd(population, jax.device_count())
    for count, devices in sorted({(1, 1), (population, 1), (population, shared)}):
        jobs[f"jaxenv, {count} in a scan on {devices} devices"] = scanned(count, devices)
    return in_turns(jobs, at_least=0, rounds=3)


def main(
    seeds: int = 3,
    only: tuple[str, ...] = (*_STEPS, "speed"),
    population: int = 8,
    output: Output = Path("results"),
) -> None:
    """Train each seed in turn, in Gymnasium, and report the medians.

    Args:
        seeds: How many agents to train.
        only: Which environments, and "speed".
        population: The size of the population whose speed is measured; thousands on a GPU.
        output: The folder to write to.
    """
    with_peer, rows = importlib.util.find_spec("pyaogmaneo") is not None, dict[str, Json]()
    if "speed" in only:
        timing.report("hierarchy_speed", speeds(with_peer, population), output)
    if not (names := [name for name in _STEPS if name in only]):
        return
    figure, (axes,) = figures.panels(1, len(names), (3.2, 3))
    rivals = ("jaxenv", "pyaogmaneo")[: 1 + with_peer]
    for (axis, name), who in itertools.product(zip(axes, names, strict=True), rivals):
        curves: PyTree = [curve(who, name, seed, output / "hierarchy") for seed in range(seeds)]
        steps, median = _points(name), np.median(curves, 0)
        row = rows[f"{name}, {who}"] = {"last returns": np.array(curves)[:, -1].round(1).tolist()}
        row["median"] = round(median[-1], 1)
        if name == PONG and (median > 0).any():
            row["above 0 at"] = int(steps[np.argmax(median > 0)])
        axis.plot(steps / 1000, median, label=who)
        axis.fill_between(steps / 1000, np.min(curves, 0), np.max(curves, 0), alpha=0.2)
        axis.set(title=name, xlabel="thousands of steps")
    axes[0].set(ylabel="mean of the last ten returns")
    axes[0].legend()
    figures.save(figure, output / "hierarchy.png")
    timing.report("hierarchy", rows, output)


def _points(name: str) -> np.ndarray:
    return np.linspace(0, _STEPS[name], _POINTS + 1)[1:]


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", core_count())
    tyro.cli(main)
