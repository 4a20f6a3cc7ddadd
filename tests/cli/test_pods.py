"""Several devices and processes, on this machine, started as schedulers start them."""

import functools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from toys import finished, wait_until

from agents import runs
from agents.store import arrays
from agents.store.folder import RunFolder
from agents.training import cluster
from agents.training.cluster import Launch
from jaxenv.core import InputError

NO_FLAGS = Launch(None, None, None, None)


def rows_in(run):
    return RunFolder(run).metrics()


def stored(run):
    (path,) = (run / "checkpoints").iterdir()
    return arrays.read(path, "checkpoint")


def test_the_real_agents_gradients_are_the_mean_over_examples(spawn):
    finished(spawn(Path(__file__).with_name("sharded_gradient.py"), devices=4))


RESTORE = """
import sys
from agents.cli import main
from agents.store import arrays
from agents.training import loop
from agents.common.trees import named
import numpy as np

def compare(self, at, rows):
    stored = named(arrays.read(self.folder.path / f"checkpoints/{at.updates}", "it")["learned"])
    restored = self.engine.snapshot().learned
    assert stored.keys() == restored.keys()
    for name, leaf in stored.items():
        np.testing.assert_array_equal(restored[name][tuple(map(slice, leaf.shape))], leaf)
    print("carried", sorted({name.partition("/")[0] for name in stored}))
    return run(self, at, rows)

run, loop.Loop.run = loop.Loop.run, compare
sys.exit(main(["train", "coding", "--resume", *sys.argv[1:]]))
"""


def test_a_run_stopped_on_four_devices_goes_on_with_three_and_ends_on_two(tmp_path, train, spawn):
    run = tmp_path / "run"
    process = train("--minibatches", 2, "--total-steps", 10**8, "-o", run, devices=4)
    wait_until(lambda: rows_in(run), process)
    process.terminate()
    finished(process, 143)
    stopped, parts = rows_in(run)[-1]["step"], stored(run)
    assert parts["learned"]["updates"] == [stopped // 48] and "key" in parts["running"]

    printed = finished(spawn("-c", RESTORE, "-o", run, "--total-steps", stopped + 540, devices=3))
    assert "num_envs is rounded up from 8 to 9" in printed
    assert "carried ['optimizer', 'policy', 'updates']" in printed
    finished(spawn("-c", RESTORE, "-o", run, "--total-steps", stopped + 1140, devices=2))
    config, steps = (
        json.loads((run / "config.json").read_text()),
        [row["step"] for row in rows_in(run)],
    )
    assert (config["devices"], config["settings"]["num_envs"], config["asked"]) == (
        2,
        10,
        {"num_envs": 8},
    )
    assert steps[-1] == stopped + 1140 and stopped in steps and stopped + 540 in steps
    assert 0 < min(np.diff(steps)) <= max(np.diff(steps)) <= 250 * 48
    assert stored(run)["learned"]["updates"] == [stopped // 48 + 20]


def test_a_population_is_shared_out_again_and_scores_on_one_device(tmp_path, spawn, cli):
    toys.coding_dataset(8).save(data := tmp_path / "data")
    run, options = tmp_path / "run", ("--agent", "hierarchy", "--layers", 1, "--features-only")
    command = ("-m", "agents.cli", "train", "coding", "--data", data, *options)
    finished(spawn(*command, "--total-steps", 200, "-o", run, devices=4))
    assert len({member.tobytes() for member in runs.load(run).policy["input1"]}) == 4
    printed = finished(spawn("-c", RESTORE, "-o", run, "--total-steps", 400, devices=3))
    assert "carried ['minds']" in printed and len(runs.load(run).policy["input1"]) == 6
    assert cli("evaluate", run).splitlines()[-1] in printed


def slurm(rank, port):
    names = "JOB_ID STEP_NODELIST NTASKS STEP_NUM_TASKS PROCID LOCALID STEP_TASKS_PER_NODE NODEID"
    values = 7, "127.0.0.1", 2, 2, rank, 0, "1(x2)", rank
    variables = {
        f"SLURM_{name}": str(value) for name, value in zip(names.split(), values, strict=True)
    }
    return variables | {"JAX_COORDINATOR_PORT": str(port)}


def pair(start, *arguments):
    shared = ("--coordinator", f"127.0.0.1:{toys.free_port()}", "--num-processes", 2)
    return [start(*arguments, *shared, "--process-id", rank) for rank in range(2)]


def test_two_slurm_tasks_train_in_parts_share_the_scoring_and_one_process_goes_on(
    tmp_path, train, cli
):
    run, port = tmp_path / "run", toys.free_port()
    options = ("--minibatches", 2, "--data-memory", 8e-6, "--test-fraction", 0.3, "-o", run)
    tasks = [train(*options, "--total-steps", 480, env=slurm(rank, port)) for rank in range(2)]
    leader, follower = map(finished, tasks)
    assert "optimum" in leader and "optimum" not in follower and "on 2 x cpu" in leader
    assert stored(run)["progress"]["part"] > 0
    alone = runs.evaluate(run).table
    for row, scores in json.loads((run / "summary.json").read_text())["scores"].items():
        assert scores == pytest.approx(alone[row], rel=1e-4, abs=1e-5)
    cli("train", "coding", "-o", run, "--resume", "--total-steps", 960, "--num-processes", 1)
    assert [row["step"] for row in rows_in(run)] == [*range(48, 961, 48)]


def test_whole_members_are_dealt_out_and_end_the_same_wherever_they_train(
    tmp_path, train, small_run, cli
):
    """Three seeds on two devices, and then on two processes as on two GPUs, against one device."""
    same = ("--seeds", 3, "--no-anneal", "--minibatches", 2, "--total-steps")
    cli(*small_run, *same, 480, "-o", tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "pod")
    finished(train(*same, 480, "-o", tmp_path / "two", devices=2))
    for part in ("learned", "running", "best"):
        toys.same_trees(*(stored(tmp_path / name)[part] for name in ("one", "two")))
    further = ("--resume", *same, 960, "-o")
    on_gpus = functools.partial(train, env={"JAXENV_TUNE_FOR": "gpu"})
    list(map(finished, pair(on_gpus, *further, tmp_path / "pod")))
    cli(*small_run, *further, tmp_path / "two")
    ours, theirs = ([row["loss"] for row in rows_in(tmp_path / name)] for name in ("two", "pod"))
    assert len(ours) == 60 and ours == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_says_so_and_exits(tmp_path, spawn, victim):
    small = ("--num-envs", 2, "--rollout-steps", 4, "--hidden", 4, "--total-steps", 10**9)
    processes = pair(spawn, "-m", "agents.cli", "train", "toys:Counter", *small, "-o", "run")
    wait_until(lambda: rows_in(tmp_path / "run"), processes[0])
    processes.pop(victim).kill()
    assert "lost contact with another process" in finished(processes[0], 1)


def test_a_bug_in_one_process_shows_its_traceback(tmp_path, spawn):
    (tmp_path / "mine.py").write_text(
        "import jax, toys\n"
        "class Buggy(toys.Counter):\n"
        "    def max_steps(self, params):\n"
        "        return 3 // (1 - jax.process_index())\n"
    )
    _, buggy = pair(spawn, "-m", "agents.cli", "train", "mine:Buggy", "-o", "run")
    printed = finished(buggy, 1)
    assert 'mine.py", line 4' in printed and "ZeroDivisionError" in printed
    assert "process 1 failed" in printed and "lost contact" not in printed


def step(tasks, local, **more):
    basics = {"SLURM_STEP_NUM_TASKS": "8", "SLURM_PROCID": "5", "SLURM_NODEID": "1"}
    return basics | {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_LOCALID": str(local)} | more


MPI = {
    f"OMPI_COMM_WORLD_{k}": v
    for k, v in (("SIZE", "8"), ("RANK", "5"), ("LOCAL_RANK", "1"), ("LOCAL_SIZE", "4"))
}


@pytest.mark.parametrize(
    ("environ", "gpus"),
    [
        (step("1(x8)", 0, CUDA_VISIBLE_DEVICES="0,1,2,3"), []),  # a task for each node
        (step("7,1", 0, CUDA_VISIBLE_DEVICES="0,1,2,3"), []),
        (step("4(x2)", 1, CUDA_VISIBLE_DEVICES="0,1,2,3"), [1]),  # a task for each GPU
        (step("2(x4)", 1, CUDA_VISIBLE_DEVICES="0,1,2,3"), [2, 3]),
        (step("4(x2)", 3, CUDA_VISIBLE_DEVICES="0"), []),  # bound, as by --gpus-per-task=1
        (step("2(x4)", 1, CUDA_VISIBLE_DEVICES="0,1", SLURM_GPUS_PER_TASK="2"), []),
        (
            step(
                "2(x4)",
                1,
                CUDA_VISIBLE_DEVICES="0,1",
                SLURM_GPUS_PER_TASK="1",
                SLURM_GPU_BIND="none",
            ),
            [1],
        ),
        (step("4(x2)", 1, JAX_LOCAL_DEVICE_IDS="3"), None),
        (MPI | {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1"}, [1]),
    ],
)
def test_each_task_gets_its_own_gpus(environ, gpus):
    assert cluster.launch(NO_FLAGS, environ, has_tpu=False) == (None, 8, 5, gpus)


@pytest.mark.parametrize(
    ("given", "environ", "has_tpu", "joins"),
    [
        (NO_FLAGS, {"SLURM_NTASKS": "8"}, False, False),  # a batch script, outside of srun
        (Launch(None, 1, None, None), step("4(x2)", 1), False, False),
        (Launch("host:1", 1, 0, None), {}, False, False),
        (NO_FLAGS, {"TPU_WORKER_HOSTNAMES": "localhost"}, True, False),
        (NO_FLAGS, {"TPU_SKIP_MDS_QUERY": "1"}, True, False),
        (NO_FLAGS, {"TPU_WORKER_HOSTNAMES": "a,b"}, True, True),
        (NO_FLAGS, {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_COORDINATOR_ADDRESS": "a"}, True, True),
        (NO_FLAGS, {}, True, True),
        (Launch("host:1", None, None, None), MPI, False, True),
    ],
)
def test_a_process_that_is_alone_joins_nothing(given, environ, has_tpu, joins):
    assert (cluster.launch(given, environ, has_tpu) is not None) == joins


@pytest.mark.parametrize(
    ("given", "environ", "message"),
    [
        (Launch(None, 2, None, None), {}, "together"),
        (Launch("host", 2, 0, None), {}, "HOST:PORT"),
        (Launch("host:1", 2, 2, None), {}, "from 0 to 1"),
        (NO_FLAGS, MPI, "add --coordinator"),
    ],
)
def test_a_bad_launch_is_explained(given, environ, message):
    with pytest.raises(InputError, match=message):
        cluster.launch(given, environ, has_tpu=False)


def test_a_tpu_that_the_platform_knows_no_pod_of_trains_alone(monkeypatch):
    def no_cluster(*_):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(cluster, "_has_tpu", lambda: True)
    monkeypatch.setattr(jax.distributed, "initialize", no_cluster)
    with cluster.joined():
        assert jax.process_count() == 1
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "a,b")
    with pytest.raises(InputError, match="cannot join"), cluster.joined():
        pass
