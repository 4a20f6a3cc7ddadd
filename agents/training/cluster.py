"""Starting and ending a run on several hosts, with JAX's own runtime."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import signal
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import platformdirs
from jax.experimental import multihost_utils

from agents.common.errors import StoppedError, TrainingError
from jaxenv.core.errors import InputError, first_line

USER_CACHE = platformdirs.user_cache_path("jaxenv") / "compiled"
_LOST_CONTACT = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|[Cc]oordination.?[Ss]ervice")


class Launch(NamedTuple):
    """The arguments of `jax.distributed.initialize`. JAX works out those that are None.

    No `local_device_ids` at all, an empty list, means every GPU that the process can see.
    """

    coordinator_address: str | None
    num_processes: int | None
    process_id: int | None
    local_device_ids: Sequence[int] | None


def launch(given: Launch, environ: Mapping[str, str], has_tpu: bool) -> Launch | None:
    """How to join the other processes, from flags and the scheduler; None if there are none."""
    address, count, rank, devices = given
    address = address or environ.get("JAX_COORDINATOR_ADDRESS")
    if count == 1 and rank in (None, 0):
        return None
    here = None  # this process's number on its node, and how many run there
    if int(environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        count = count or int(environ["OMPI_COMM_WORLD_SIZE"])
        rank = int(environ["OMPI_COMM_WORLD_RANK"]) if rank is None else rank
        here = tuple(int(environ[f"OMPI_COMM_WORLD_LOCAL_{name}"]) for name in ("RANK", "SIZE"))
        if address is None and "OMPI_MCA_orte_hnp_uri" not in environ:
            raise InputError("Open MPI 5 names no first host; add --coordinator HOST:PORT")
    elif int(environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        count = count or int(environ["SLURM_STEP_NUM_TASKS"])
        rank = int(environ["SLURM_PROCID"]) if rank is None else rank
        here = int(environ["SLURM_LOCALID"]), _slurm_tasks_here(environ)
    elif None in (address, count, rank):
        hosts = environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES")
        # Without a list of hosts, only the platform knows whether a TPU VM is part of a pod.
        may_be_pod = has_tpu and not hosts and "TPU_SKIP_MDS_QUERY" not in environ
        if not ("," in (hosts or "") or "MEGASCALE_COORDINATOR_ADDRESS" in environ or may_be_pod):
            if given[:3] != (None, None, None):
                raise InputError("give --coordinator, --num-processes and --process-id together")
            return None
    if count is not None and rank is not None and not 0 <= rank < count:
        raise InputError(f"process_id must be from 0 to {count - 1}, not {rank}")
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise InputError(f"coordinator must be HOST:PORT, not {address!r}")
    if devices is None and here and "JAX_LOCAL_DEVICE_IDS" not in environ:
        devices = _own_gpus(here[0], here[1], environ)
    return Launch(address, count, rank, devices)


@contextlib.contextmanager
def joined(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> Iterator[None]:
    """Join the other processes, if the arguments or the scheduler say that there are any.

    Enter it before anything touches a device. If the block fails, the process ends at once, as a
    normal exit would wait for processes that are dead, or that wait for this one.
    """
    given = Launch(coordinator, num_processes, process_id, local_device_ids)
    plan = launch(given, os.environ, _has_tpu())
    if plan is None or not _join(plan):
        yield
        return
    # JAX writes its cache only from process 0, so the hosts must share it, and a home folder may
    # not be shared. With jax 0.12 on CPUs, a cached program deadlocks against a compiled one.
    cache = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if jax.default_backend() == "cpu" or (cache or "").startswith(str(USER_CACHE)):
        jax.config.update("jax_enable_compilation_cache", False)
    try:
        yield
        wait_for_all("finished")
    except StoppedError:
        raise
    except Exception as error:
        if isinstance(error, InputError | TrainingError):
            message = str(error)
        elif _LOST_CONTACT.search(str(error)):
            message = (
                f"lost contact with another process ({first_line(error)[:200]}). The last "
                "checkpoint is kept; start every process again with --resume"
            )
        else:
            traceback.print_exc()
            message = f"process {jax.process_index()} failed, as shown above"
        print(f"jaxenv: {message}", file=sys.stderr, flush=True)
        os._exit(2 if isinstance(error, InputError) else 1)


def wait_for_all(name: str) -> None:
    """Return once every process has come this far."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(name)


def _join(plan: Launch) -> bool:
    """False for a TPU VM that turns out to be alone."""
    # That service takes SIGTERM for itself, and the process would then never stop.
    jax.config.update("jax_enable_preemption_service", False)
    # No Python handler runs while JAX waits for the others, which can take minutes.
    handler = signal.signal(signal.SIGTERM, signal.SIG_DFL)
    try:
        jax.distributed.initialize(*plan)
    except (ValueError, RuntimeError, OSError) as error:
        names = ("TPU_PROCESS_ADDRESSES", "TPU_WORKER_HOSTNAMES", "MEGASCALE_COORDINATOR_ADDRESS")
        only_a_guess = plan[:3] == (None, None, None) and not any(map(os.environ.get, names))
        if only_a_guess and isinstance(error, ValueError | OSError):
            return False
        raise InputError(f"cannot join the other processes: {first_line(error)}") from error
    finally:
        signal.signal(signal.SIGTERM, handler)
    return True


def _slurm_tasks_here(environ: Mapping[str, str]) -> int:
    """From a list such as "2(x3),1", for three nodes of two tasks and one of one."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if tasks:
        return tasks[int(environ.get("SLURM_NODEID", 0))]
    return -(-int(environ["SLURM_STEP_NUM_TASKS"]) // int(environ.get("SLURM_STEP_NUM_NODES", 1)))


def _own_gpus(local_rank: int, tasks: int, environ: Mapping[str, str]) -> list[int]:
    """JAX's own choice, the GPU with the task's number, is right only for one task to each GPU."""
    listed = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    visible = len(listed.split(",")) if listed else None
    binding = environ.get("SLURM_GPU_BIND") or environ.get("SLURM_TRES_BIND", "")
    is_bound = "none" not in binding and ("SLURM_GPUS_PER_TASK" in environ or bool(binding))
    if tasks == 1 or is_bound or (visible is not None and visible < tasks):
        return []
    each = (visible or tasks) // tasks
    return list(range(local_rank * each, (local_rank + 1) * each))


def _has_tpu() -> bool:
    """A TPU VM has the chips' device files."""
    has_chips = os.path.exists("/dev/accel0") or os.path.exists("/dev/vfio/0")
    return has_chips and importlib.util.find_spec("libtpu") is not None
