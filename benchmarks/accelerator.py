"""The whole speed table for whatever device JAX finds, each row beside its bare loop.

It first replays the golden episodes on that device. It needs only jax, flax and optax, and runs
from a checkout that is not installed.

Usage: python benchmarks/accelerator.py [-o results]
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from agents.counterfactual import Counterfactual
from agents.pqn import PQN
from agents.training import Agent

sys.path.insert(0, str(Path(__file__).parents[1]))

import golden
import jax
import jax.numpy as jnp
import loops
import numpy as np
import timing

from agents.hierarchy import Hierarchy
from jaxenv import coding, coloring
from jaxenv.core import mesh, platform, sharding, spaces
from jaxenv.core.types import Json, PyTree, Tree, Weights

Rows = Iterator[tuple[str, Json, Json]]
# For each device: coding episodes, coloring episodes, the hierarchy's members, and pictures.
_CPU_SIZES = (1024,), 16, 4, 240
_ACCELERATOR_SIZES = (4096, 65_536), 256, 2048, 2400


def steps(pictures: coding.Params, batches: tuple[int, ...], crops: int, at_least: float) -> Rows:
    """Whole episodes at random, resets included, with every observation and reward written."""
    cells = coloring.Params(coloring.touching_cells(4, (224, 224), 20), preset="cremi")
    cases: list[PyTree] = [(coding, pictures, loops.bare_gather, batch) for batch in batches]
    for env, params, bare, each in [*cases, (coloring, cells, loops.bare_counts, crops)]:
        batch = each * jax.device_count()
        plays = functools.partial(loops.episodes, env, batch), functools.partial(bare, batch)
        given, count = sharding.distribute(params), batch * env.max_steps(params)
        jobs = {i: loops.job(play, given, count) for i, play in enumerate(plays)}
        ours, theirs = loops.in_turns(jobs, at_least).values()
        yield f"{env.task_name} steps x {batch:,}", ours, theirs


def training(pictures: coding.Params, at_least: float) -> Rows:
    """PQN and the coloring agent, each beside its network alone on a ready batch."""
    agent = PQN(coding).resolved(pictures)
    network = agent.network_for(pictures)

    def q_steps(policy: Weights, batch: Tree) -> PyTree:
        """PQN values each observation once to act, and once more to learn."""
        values, memo, _ = network.play(policy, batch)
        given = loops.keep(batch), memo, jax.random.key(0)
        return values, jax.grad(lambda p: network.replay(p, *given).sum())(policy)

    count = agent.steps_per_update(pictures) // agent.minibatches
    bare = _bare(q_steps, agent, pictures, count, count, at_least)
    yield (
        f"coding training x {agent.num_envs:,}",
        timing.training(agent, pictures, 3, at_least),
        bare,
    )

    cells = coloring.Params(coloring.touching_cells(64, (96, 96)), augment=True, preset="data")
    painter, length = (
        Counterfactual(coloring, test_time_augmentation=False).resolved(cells),
        coloring.max_steps(cells),
    )

    def pixel_steps(policy: Weights, batch: jax.Array) -> PyTree:
        return jax.grad(lambda p: painter.logits(p, batch[..., :1], cells.settings).sum())(policy)

    count = painter.num_envs
    bare = _bare(pixel_steps, painter, cells, count, count * length, at_least)
    yield f"coloring training x {count:,}", timing.training(painter, cells, 10, at_least), bare


def population(members: int, at_least: float) -> Rows:
    """Agent-steps on CartPole, beside reading and writing each member's weights once a step."""
    count = members * jax.device_count()
    agent = Hierarchy(loops.CartPole(), population=count, reward_scale=0.0, terminal_reward=-10.0)
    ours = timing.training(agent, None, 1, at_least)
    one = jax.eval_shape(Hierarchy(agent.env).init, jax.random.key(0), None).policy

    def touch(key: jax.Array, _: None) -> PyTree:
        size = sum(leaf.size for leaf in jax.tree.leaves(one))
        weights = jnp.zeros((members, size), jnp.float32) + jax.random.uniform(key, (), jnp.float32)
        return jax.lax.fori_loop(0, 100, lambda _, w: loops.keep(0.5 * w + 1), weights)

    bare = loops.measured(touch, None, 100 * count, at_least)
    yield f"hierarchy x {count:,}", ours | {"steps/s": ours["steps/s"] * count}, bare


def _bare(
    work: Callable[[PyTree, PyTree], PyTree],
    agent: Agent,
    params: object,
    batch: int,
    steps: int,
    at_least: float,
) -> Json:
    """Time `work(policy, observations)`, ten times in one program, as `steps` steps each."""
    policy = jax.eval_shape(agent.init, jax.random.key(0), params).policy
    seen = spaces.zeros(agent.env.observation_space(params))

    def repeated(key: jax.Array, _: None) -> PyTree:
        noise = jax.random.uniform(key, (), jnp.float32)
        weights = jax.tree.map(lambda like: jnp.full(like.shape, noise / 100), policy)
        each = mesh.share("batch", batch)
        given = jax.tree.map(lambda x: jnp.full((each, *x.shape), 9 * noise).astype(x.dtype), seen)

        def again(_: int, carry: PyTree) -> PyTree:
            # The last result feeds in, so that no repeat can be skipped.
            shift = sum(leaf.sum() for leaf in jax.tree.leaves(carry)) * 1e-30
            return work(jax.tree.map(lambda leaf: leaf + shift, weights), loops.keep(given))

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, weights, given))
        return jax.lax.fori_loop(0, 10, again, zeros)

    return loops.measured(repeated, None, 10 * steps, at_least)


def main(output: Path, at_least: float) -> None:
    """Check, measure, print the table and write accelerator.json."""
    start = time.perf_counter()
    golden.check_coding(golden.coding_dataset())
    for path in golden.COLORING:
        golden.check_coloring(path)
    print(f"The golden episodes match, tuned for {platform.tuning().name}", flush=True)
    batches, crops, members, count = (
        _CPU_SIZES if jax.default_backend() == "cpu" else _ACCELERATOR_SIZES
    )
    sample = coding.sample_dataset()
    pictures = coding.Params(sample.subset(np.arange(count) % len(sample)))
    table: dict[str, Json] = {}
    for rows in (
        steps(pictures, batches, crops, at_least),
        training(pictures, at_least),
        population(members, at_least),
    ):
        for name, ours, bare in rows:
            share = {"bare loop": bare["steps/s"], "of bare": ours["steps/s"] / bare["steps/s"]}
            table[name] = {"steps/s": ours["steps/s"]} | share | ours
            print(f"{name}: {ours['steps/s']:,} steps/s", flush=True)
    timing.report("accelerator", table, output)
    print(f"All of it took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("results"))
    parser.add_argument("--seconds", type=float, default=1.0, help="the least time for each figure")
    arguments = parser.parse_args()
    main(arguments.output, arguments.seconds)
