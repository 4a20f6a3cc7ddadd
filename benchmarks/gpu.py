"""What XLA's GPU compiler makes of each step, reset and default update, for an H100.

These are counts, not timings, and no GPU is needed. A fusion is about one kernel launch, and a
loop's body counts once. The host must read the condition of a branch, and of a loop with no fixed
count. Install JAX's CUDA plugin, at jax's own version, into a folder of its own:

    pip install --target /tmp/cuda 'jax-cuda13-plugin[with-cuda]==0.10.2'
    PYTHONPATH=/tmp/cuda JAX_PLATFORMS=cpu JAX_SKIP_CUDA_CONSTRAINTS_CHECK=1 \\
        python benchmarks/gpu.py
"""

from __future__ import annotations

import os
import re
from pathlib import Path

import jax
import numpy as np
import timing
import tyro
from jax.experimental import topologies
from jax.sharding import Mesh
from lowered import Lowered, cases

from agents.cli.common import Output
from jaxenv.core import mesh
from jaxenv.core.types import Json, PyTree

_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 minor: 0 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


def counts(lowered: Lowered) -> Json:
    """A program's instructions by kind. The loop around the updates is no read of theirs."""
    program: PyTree = lowered.program.compile()
    text = program.as_text()

    def lines(kind: str) -> list[str]:
        return re.findall(rf" {kind}\(.*", text)

    open_loops = [line for line in lines("while") if "known_trip_count" not in line]
    return {
        "fusions": len(lines("fusion")),
        "library calls": len(lines("custom-call")),
        "sorts": len(lines("sort")),
        "loops": len(lines("while")),
        "host reads": len(lines("conditional")) + len(open_loops) - (lowered.episodes is None),
        "scratch MB": round(program.memory_analysis().temp_size_in_bytes / 1e6),
    }


def main(only: str = "", output: Output = Path("results")) -> None:
    """Compile every row, and write gpu.json.

    Args:
        only: A regular expression that the rows' names must hold.
        output: The folder to write to.
    """
    os.environ["JAXENV_TUNE_FOR"] = "gpu"
    jax.devices()  # which loads the plugin
    card = topologies.get_topology_desc("h100", "cuda", target_config=_H100, topology="1x1x1")
    rows = {}
    for name, row in cases(Mesh(np.array(card.devices), (mesh.AXIS,))):
        if re.search(only, name):
            rows[name] = counts(row())
            print(f"{name}: {rows[name]}", flush=True)
    machine = f"the compiler's counts for an H100, not timings; jax {jax.__version__}"
    timing.report("gpu", rows, output, machine)


if __name__ == "__main__":
    tyro.cli(main)
