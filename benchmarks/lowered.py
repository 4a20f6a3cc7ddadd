"""Each step, reset and default update, lowered for devices that need not be there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import loops
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from agents.cli import flags
from agents.tasks.control import episodic_task
from agents.tasks.learners import learners
from agents.training.programs import Programs
from agents.world_model import LearnedEnv, LearnedParams, WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.core import EnvParams, mesh, sharding
from jaxenv.core.sources import Source
from jaxenv.core.types import AnyEnv, PyTree


class Lowered(NamedTuple):
    """A program, and for a step or a reset its episodes on each device."""

    program: jax.stages.Lowered
    episodes: int | None = None


Cases = Iterator[tuple[str, Callable[[], Lowered]]]
_DATA_BYTES = 8 * 2**30
_CODING_AGENTS = ("pqn", "dqn", "ppo", "all-actions", "hierarchy")
# The manual's commands. Their data fills the half of a v5e chip that it may take.
_COMMANDS = (
    *(f"coding --no-cues-only --agent {name}" for name in _CODING_AGENTS),
    "coding --preset paper",
    "coloring",
    "coloring --agent pixel-a2c --head paper --preset cremi --size 96",
    "coloring --agent pixel-a2c --preset cremi --size 224 --widths 32 64 128 256"
    " --step-widths 64 128 --attention",
    "world-model",
)


def sized(params: object, each: int | None, devices: Mesh) -> tuple[PyTree, PyTree]:
    """Parameters with `each` examples for each device, by default 8 GB, and their layout."""
    if not isinstance(params, EnvParams):
        return params, sharding.layout(params, None, devices)
    source = params.source
    each = each or _DATA_BYTES // source.row_bytes
    grown = params.with_source(Source(each * devices.size, source.read, source.digest))
    shares = sharding.Shares([], np.full(devices.size, each), np.ones(devices.size, np.float32))
    return grown, sharding.layout(grown, shares, devices)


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
    yield f"{name}, reset", lambda: Lowered(reset.lower(keys, layout), batch)
    yield (
        f"{name}, step",
        lambda: Lowered(jax.jit(step, donate_argnums=0).lower(carry, layout), batch),
    )


def update(learner: PyTree, layout: PyTree, devices: Mesh) -> Lowered:
    """One chunk of training."""
    learner = learner.rounded_for(devices.size)
    programs = Programs(learner, 1, devices)
    keys = split(jax.ShapeDtypeStruct((devices.size, 1, 2), np.uint32), devices)
    state = split(programs.init.trace(keys, layout, {}).out_info, devices)
    return Lowered(programs.chunk.lower(state, layout, {}, np.int32(1)))


def cases(devices: Mesh) -> Cases:
    """Every row for one mesh. Nothing is lowered until a row is called."""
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

    def trained(command: str) -> Lowered:
        parsed: PyTree = flags.parse(command.split())
        params: PyTree = episodes
        task = parsed.task
        if task.env is coding:
            params = coding.Params(pictures, **task.settings)
        elif task.env is coloring:
            preset, size = task.origin()["preset"], task.settings["size"]
            params = coloring.Params(cells, size, True, preset=preset, score_all=True)
        params, layout = sized(params, None, devices)
        return update(parsed.learner.resolved(params, devices.size), layout, devices)

    def controlled(agent: str) -> Lowered:
        task = episodic_task("CartPole", {}, loops.CartPole())
        return update(learners(task)[agent].resolved(task.params(), devices.size), None, devices)

    for command in _COMMANDS:
        yield f"train {command}", functools.partial(trained, command)
    for agent in ("pqn", "dqn", "ppo"):
        yield f"train CartPole --agent {agent}", functools.partial(controlled, agent)
