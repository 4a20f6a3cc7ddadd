"""What the TPU compiler estimates for each step, reset and default update, on 1 and 256 v5e chips.

These are estimates, not timings, and no TPU is needed. A loop's body counts once in the bytes, so
only steps and resets are given in bytes for each episode. Install the libtpu that jax's `tpu` extra
names into a folder of its own, and run it without a network, so that it asks no server anything:

    pip install --no-deps --target /tmp/libtpu 'libtpu==0.0.42.*'
    unshare -n env PYTHONPATH=/tmp/libtpu TPU_SKIP_MDS_QUERY=1 JAX_PLATFORMS=cpu \\
        TPU_ACCELERATOR_TYPE=v5litepod-4 TPU_WORKER_HOSTNAMES=localhost python benchmarks/tpu.py
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import loops
import numpy as np
import timing
import tyro
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agents.cli import flags
from agents.cli.common import Output
from agents.tasks.control import JaxTask
from agents.training.programs import Programs
from agents.world_model import LearnedEnv, LearnedParams, WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import EnvParams, mesh, sharding
from jaxenv.core.sources import Source
from jaxenv.core.types import AnyEnv, Json, PyTree

Cases = Iterator[tuple[str, Callable[[], Json]]]
_CHIP_BYTES = 16 * 2**30
_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)
# The manual's commands. Their data fills the half of each chip that it may take.
_COMMANDS = (
    *(f"coding --agent {name}" for name in ("pqn", "dqn", "ppo", "all-actions", "hierarchy")),
    "coding --preset paper",
    "coloring",
    "coloring --agent pixel-a2c --preset cremi",
    "coloring --agent pixel-a2c --preset cremi --size 224 --widths 32 64 128 256"
    " --step-widths 64 128 --attention",
    "world-model",
)


def sized(params: object, each: int | None, devices: Mesh) -> tuple[PyTree, PyTree]:
    """Parameters with `each` examples for each device, by default 8 GB, and their layout."""
    if not isinstance(params, EnvParams):
        return params, sharding.layout(params, None, devices)
    source = params.source
    each = each or _CHIP_BYTES // 2 // source.row_bytes
    grown = params.with_source(Source(each * devices.size, source.read, source.digest))
    shares = sharding.Shares([], np.full(devices.size, each), np.ones(devices.size, np.float32))
    return grown, sharding.layout(grown, shares, devices)


def estimates(lowered: jax.stages.Lowered, episodes: int | None) -> Json:
    """The compiler's figures for one chip."""
    start = time.perf_counter()
    program: PyTree = lowered.compile()
    crossing: dict[str, int] = {}
    for shapes, kind in _COLLECTIVE.findall(program.as_text()):
        arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shapes)
        size = sum(
            int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", s))) for bits, s in arrays
        )
        crossing[kind] = crossing.get(kind, 0) + size
    moved = program.cost_analysis()["bytes accessed"]
    return {
        "kB an episode": round(moved / episodes / 1e3) if episodes else None,
        "MB moved": round(moved / 1e6),
        "scratch MB": round(program.memory_analysis().temp_size_in_bytes / 1e6),
        "GB held": timing.program_bytes(program) / 1e9,
        "collectives": ", ".join(f"{k} {v / 1e3:,.1f} kB" for k, v in crossing.items()) or None,
        "compile s": round(time.perf_counter() - start),
    }


def split(tree: object, devices: Mesh) -> PyTree:
    """Shapes whose leading axis is of devices."""
    across = NamedSharding(devices, PartitionSpec(mesh.AXIS))
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=across), tree)


def environment(
    name: str, env: AnyEnv, params: object, examples: int, batch: int, devices: Mesh
) -> Cases:
    """One reset and one step of `batch` episodes on each chip."""
    _, layout = sized(params, examples, devices)
    keys = split(jax.ShapeDtypeStruct((devices.size, batch, 2), np.uint32), devices)
    reset = jax.jit(mesh.on_devices(jax.vmap(env.reset, (0, None)), devices))
    actions = jax.eval_shape(jax.vmap(jax.vmap(env.action_space(params).sample)), keys)
    carry = split((reset.eval_shape(keys, layout)[0], actions), devices)
    step = mesh.on_devices(
        lambda both, p: jax.vmap(env.step, (0, 0, None))(both[0], both[1], p), devices
    )
    yield f"{name}, reset", lambda: estimates(reset.lower(keys, layout), batch)
    yield (
        f"{name}, step",
        lambda: estimates(jax.jit(step, donate_argnums=0).lower(carry, layout), batch),
    )


def update(learner: PyTree, layout: PyTree, devices: Mesh) -> Json:
    """One chunk of training."""
    learner = learner.rounded_for(devices.size)
    programs = Programs(learner, 1, devices)
    keys = split(jax.ShapeDtypeStruct((devices.size, 1, 2), np.uint32), devices)
    state = split(programs.init().trace(keys, layout, {}).out_info, devices)
    weights = sum(leaf.size * 4 for leaf in jax.tree.leaves(state.policy)) / devices.size
    row = estimates(programs.chunk().lower(state, layout, {}, np.int32(1)), None)
    return row | {"weights kB": round(weights / 1e3, 1)}


def cases(devices: Mesh) -> Cases:
    """Every row for one mesh. Nothing is compiled until a row is called."""
    pictures, cells = coding.sample_dataset(), coloring.touching_cells(2, (512, 512), 200)
    crops = coloring.touching_cells(2, (256, 256), 20)
    random = np.random.RandomState(0)
    frames = random.randint(256, size=(1, 257, 96, 96), dtype=np.uint8)
    episodes = sequences.Episodes(frames, *np.zeros((2, 1, 256), int), num_actions=6)
    policy = jax.jit(WorldModel().init)(jax.random.key(0), episodes).policy
    environments: PyTree = (
        ("coding, 240 pictures", coding, coding.Params(pictures), 240, 4096),
        ("coding, 10,000 pictures", coding, coding.Params(pictures), 10_000, 4096),
        (
            "coloring, 20 instances",
            coloring,
            coloring.Params(crops, augment=True, preset="cremi"),
            1000,
            32,
        ),
        (
            "coloring, 200 instances",
            coloring,
            coloring.Params(cells, augment=True, preset="cremi"),
            1000,
            32,
        ),
        ("learned Pong", LearnedEnv(WorldModel()), LearnedParams(episodes, policy), 1000, 256),
    )
    for each in environments:
        yield from environment(*each, devices)  # type: ignore[call-arg]

    def trained(command: str) -> Json:
        parsed: PyTree = flags.parse(command.split())
        params: PyTree = episodes
        if parsed.task.name == "coding":
            params = parsed.task.params(pictures)
        elif parsed.task.name == "coloring":
            preset = parsed.task.preset
            size = parsed.task.size or (None if preset == "data" else 96)
            params = coloring.Params(cells, size, True, preset=preset, score_all=True)
        params, layout = sized(params, None, devices)
        return update(parsed.learner.resolved(params, devices.size), layout, devices)

    def controlled(agent: str) -> Json:
        task = JaxTask(name="CartPole", env=loops.CartPole())
        default = task.learners()[agent]
        return update(default.resolved(task.training_params(), devices.size), None, devices)

    for command in _COMMANDS:
        yield f"train {command}", lambda command=command: trained(command)  # type: ignore[misc]
    for agent in ("pqn", "dqn", "ppo"):
        yield f"train CartPole --agent {agent}", lambda agent=agent: controlled(agent)  # type: ignore[misc]


def main(
    only: str = "", chips: tuple[int, ...] = (1, 256), output: Output = Path("results")
) -> None:
    """Compile every row, and write tpu.json. All of it takes about half an hour on one core.

    Args:
        only: A regular expression that the rows' names must hold.
        chips: 1, 256 or both.
        output: The folder to write to.
    """
    os.environ["JAXENV_TUNE_FOR"] = "tpu"
    rows = {}
    for count in chips:
        topology = topologies.get_topology_desc("v5e:2x2" if count <= 4 else "v5e:16x16", "tpu")
        for name, row in cases(Mesh(np.array(topology.devices[:count]), (mesh.AXIS,))):
            if re.search(only, name):
                rows[f"{count} x {name}"] = measured = row()
                print(f"{count} x {name}: {measured}", flush=True)
    machine = f"the compiler's estimates for each v5e chip, not timings; jax {jax.__version__}"
    timing.report("tpu", rows, output, machine)


if __name__ == "__main__":
    tyro.cli(main)
