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
from pathlib import Path

import jax
import numpy as np
import timing
import tyro
from jax.experimental import topologies
from jax.sharding import Mesh
from lowered import cases

from agents.cli.common import Output
from jaxenv.core import mesh
from jaxenv.core.types import Json, PyTree

_COLLECTIVE = re.compile(
    r"= (.*?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)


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
                rows[f"{count} x {name}"] = measured = estimates(*row())
                print(f"{count} x {name}: {measured}", flush=True)
    machine = f"the compiler's estimates for each v5e chip, not timings; jax {jax.__version__}"
    timing.report("tpu", rows, output, machine)


if __name__ == "__main__":
    tyro.cli(main)
