"""Starting and ending a run on several hosts, with JAX's own runtime."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator

import jax
from jax.experimental import multihost_utils

from agents.training.loop import StoppedError
from agents.training.storage import TrainingError
from jaxenv.core.errors import InputError, first_line


def is_detected() -> bool:
    """Whether SLURM or Cloud TPU started this process as one of several."""
    in_slurm_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1
    on_pod = "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    return in_slurm_step or on_pod or "MEGASCALE_COORDINATOR_ADDRESS" in os.environ or _on_tpu()


@contextlib.contextmanager
def joined(
    coordinator: str | None, num_processes: int | None, process_id: int | None
) -> Iterator[None]:
    """Join the other processes, if flags or the scheduler say that there are any."""
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if any(given) and not all(given) and not is_detected():
        raise InputError("give --coordinator, --num-processes and --process-id together")
    if not any(given) and not is_detected():
        yield
        return
    try:
        jax.distributed.initialize(coordinator, num_processes, process_id)
    except (ValueError, RuntimeError) as error:
        raise InputError(f"cannot join the other processes: {first_line(error)}") from error
    if jax.default_backend() == "cpu":
        # With jax 0.12, a cached program deadlocks against one that another process has compiled.
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
        wait_for_all("finished")
    except Exception as error:
        if isinstance(error, StoppedError):
            raise
        # A normal exit would wait for processes that are dead, or that wait for this one.
        message = str(error)
        if not isinstance(error, InputError | TrainingError):
            message = (
                f"lost contact with another process, or failed alone ({first_line(error)[:200]}). "
                "The last checkpoint is kept; start every process again with --resume"
            )
        print(f"jaxenv: {message}", file=sys.stderr, flush=True)
        os._exit(1)


def wait_for_all(name: str) -> None:
    """Return once every process has come this far."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def _on_tpu() -> bool:
    """A TPU VM has the chips' device files. JAX then asks the platform for the pod's layout."""
    has_chips = os.path.exists("/dev/accel0") or os.path.exists("/dev/vfio/0")
    return has_chips and importlib.util.find_spec("libtpu") is not None
