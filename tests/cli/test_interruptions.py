"""Real processes, real signals."""

import os
import random
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import jax.numpy as jnp
import pytest
import toys

from agents import runs
from agents.pqn import PQN
from agents.training import Mean, TrainingError, fit
from agents.training.folder import RunFolder

PATIENCE = 180
SMALL = ("--features-only", "--num-envs", 8, "--rollout-steps", 6, "--hidden", 8)


@pytest.fixture
def train(tmp_path):
    """Start `jaxenv train coding` in a process of its own."""
    toys.coding_dataset(16).save(tmp_path / "data")
    started = []

    def start(*arguments, devices=1):
        command = [
            sys.executable,
            "-m",
            "agents.cli",
            "train",
            "coding",
            "--data",
            tmp_path / "data",
        ]
        started.append(
            subprocess.Popen(
                [*map(str, (*command, *SMALL, *arguments))],
                env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def finished(process, status=0):
    printed = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, printed
    return printed


def wait_until(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def rows_in(run):
    return len(RunFolder(run).metrics())


def test_a_run_that_is_killed_ten_times_ends_like_an_unbroken_one(tmp_path, train):
    whole, broken, moments = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    options = ("--agent", "dqn", "--capacity", 2000, "--total-steps", 48_000, "--resume")
    finished(train(*options, "-o", whole))
    during_a_save = 0

    def saving():
        return any(broken.glob("checkpoints/*tmp*"))

    for number in (*[signal.SIGKILL] * 10, signal.SIGTERM, signal.SIGINT):
        target = rows_in(broken) + moments.randint(1, 3)
        process = train(*options, "-o", broken, "--checkpoint-seconds", 0)
        wait_until(lambda target=target: rows_in(broken) >= target, process)
        if moments.random() < 0.5:
            wait_until(saving, process)
        else:
            time.sleep(moments.uniform(0, 0.1))
        process.send_signal(number)
        printed = finished(process, -number if number == signal.SIGKILL else 128 + number)
        if number == signal.SIGKILL:
            during_a_save += saving()
        else:
            assert "--resume" in printed and "Traceback" not in printed
    finished(train(*options, "-o", broken))
    whole, broken = runs.load(whole), runs.load(broken)
    toys.same_trees(whole.policy, broken.policy)
    assert [r | {"seconds": 0} for r in whole.metrics] == [
        r | {"seconds": 0} for r in broken.metrics
    ]
    assert during_a_save


@pytest.mark.parametrize("options", [("--minibatches", 2), ("--agent", "hierarchy")])
def test_eight_devices_train_a_policy_that_loads_on_one(tmp_path, train, cli, monkeypatch, options):
    if "hierarchy" in options:
        monkeypatch.setattr(sys.modules[__name__], "SMALL", ("--features-only", "--layers", 1))
    printed = finished(train("--total-steps", 200, *options, "-o", tmp_path / "run", devices=8))
    assert cli("evaluate", tmp_path / "run").splitlines()[-1] in printed
    if "hierarchy" in options:
        members = runs.load(tmp_path / "run").policy["input1"]
        assert len({member.tobytes() for member in members}) == 8


def test_the_sharded_gradient_is_the_single_device_one():
    script = Path(__file__).with_name("sharded_gradient.py")
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    environment["PYTHONPATH"] = str(Path(toys.__file__).parent)
    subprocess.run([sys.executable, script], env=environment, check=True, timeout=PATIENCE)


def pair(train, *options):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = ("--minibatches", 2, "--coordinator", address, "--num-processes", 2, *options)
    return [train(*shared, "--process-id", i) for i in range(2)]


def test_two_processes_train_and_only_one_reports(tmp_path, train):
    leader, follower = map(finished, pair(train, "--total-steps", 480, "-o", tmp_path / "run"))
    assert "optimum" in leader and "optimum" not in follower
    assert [row["step"] for row in runs.load(tmp_path / "run").metrics] == [*range(48, 481, 48)]


@pytest.mark.parametrize("victim", [0, 1])
def test_when_one_process_dies_the_other_says_so_and_exits(tmp_path, train, victim):
    processes = pair(train, "--total-steps", 10**9, "-o", tmp_path / "run")
    wait_until(lambda: rows_in(tmp_path / "run"), processes[0])
    processes.pop(victim).kill()
    assert "lost contact with another process" in finished(processes[0], 1)


@dataclass(frozen=True)
class Diverging(PQN):
    def update(self, state, params):
        state, metrics = super().update(state, params)
        return state, metrics | {"loss": Mean(jnp.where(state.updates > 3, jnp.nan, 1))}


def checkpoints_in(folder):
    return [path.name for path in folder.glob("checkpoints/*") if path.name.isdigit()]


def test_a_nan_loss_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(TrainingError, match="the loss became NaN"):
        fit(
            Diverging(toys.Counter(), total_steps=9999), None, folder=tmp_path, checkpoint_seconds=0
        )
    assert checkpoints_in(tmp_path) == ["3"] and rows_in(tmp_path) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, train):
    import resource

    run = tmp_path / "run"
    options = ("--minibatches", 2, "--hidden", 256, 256, "--checkpoint-seconds", 0)
    process = train(*options, "--total-steps", 48 * 500, "-o", run)
    wait_until(lambda: checkpoints_in(run), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))  # writes now fail
    printed = finished(process, 1)
    assert "Is the disk full?" in printed and "Traceback" not in printed
    assert checkpoints_in(run)
    finished(train("--hidden", 256, 256, "--resume", "-o", run))
    assert rows_in(run) == 100
