"""Real processes, real signals."""

import random
import signal
import sys
import time
from dataclasses import dataclass

import jax.numpy as jnp
import pytest
import toys
from toys import finished, wait_until

from agents import cli, runs
from agents.pqn import PQN
from agents.store.folder import RunFolder
from agents.training import Mean, TrainingError, fit


def rows_in(run):
    return len(RunFolder(run).metrics())


def test_a_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(
    tmp_path, train, cli, small_run
):
    whole, broken, moments = tmp_path / "whole", tmp_path / "broken", random.Random(0)
    options = ("--agent", "dqn", "--capacity", 2000, "--total-steps", 48_000, "--resume")
    cli(*small_run, *options, "-o", whole)
    during_a_save = 0

    def saving():
        return len(checkpoints_in(broken)) < len(list(broken.glob("checkpoints/*")))

    for turn, number in enumerate((*[signal.SIGKILL] * 3, signal.SIGTERM, signal.SIGINT)):
        target = rows_in(broken) + moments.randint(1, 3)
        process = train(*options, "-o", broken, "--checkpoint-seconds", 0)
        wait_until(lambda target=target: rows_in(broken) >= target, process)
        if turn % 2 == 0:
            wait_until(saving, process, 0.002)
        else:
            time.sleep(moments.uniform(0, 0.1))
        process.send_signal(number)
        printed = finished(process, -number if number == signal.SIGKILL else 128 + number)
        if number == signal.SIGKILL:
            during_a_save += saving()
        else:
            assert "--resume" in printed and "Traceback" not in printed
    cli(*small_run, *options, "-o", broken)
    whole, broken = runs.load(whole), runs.load(broken)
    toys.same_trees(whole.policy, broken.policy)
    assert toys.untimed(whole.metrics) == toys.untimed(broken.metrics)
    assert during_a_save


STUCK = """
import pathlib, time, jax, toys

class Loading(toys.Counter):
    def default_params(self):
        pathlib.Path("stuck").touch()
        time.sleep(600)

def note(event, *_, **__):
    if "jaxpr_to_mlir" in event and pathlib.Path("traced").exists():
        pathlib.Path("stuck").touch()

class Compiling(toys.Counter):
    def reset(self, key, params):
        count, timestep = super().reset(key, params)
        x = jax.random.normal(key, (8, 8))
        for i in range(1500):
            x = jax.numpy.sort(x @ x + i)
        pathlib.Path("traced").touch()
        jax.monitoring.register_event_duration_secs_listener(note)
        return count + (x.sum() == 7), timestep
"""


@pytest.mark.parametrize("stage", ["Loading", "Compiling"])
def test_sigterm_before_training_stops_it_there(tmp_path, spawn, stage):
    (tmp_path / "slow.py").write_text(STUCK)
    process = spawn("-m", "agents.cli", "train", f"slow:{stage}", "-o", "run")
    wait_until((tmp_path / "stuck").exists, process)
    time.sleep(0.5)
    process.terminate()
    assert finished(process, 143).strip() == "jaxenv: stopped by SIGTERM; finished work is kept"
    assert not RunFolder(tmp_path / "run").exists()


def test_a_signal_within_a_compiled_import_stops_the_command(monkeypatch, capsys):
    def importing(*_):
        try:
            signal.raise_signal(signal.SIGTERM)
        except BaseException as error:
            raise ImportError("initialization failed") from error

    monkeypatch.setattr(cli, "_run", importing)
    assert cli.main(["list"]) == 143
    assert "stopped by SIGTERM" in capsys.readouterr().err


@dataclass(frozen=True)
class Diverging(PQN):
    def update(self, state, params):
        state, metrics = super().update(state, params)
        return state, metrics | {"loss": Mean(jnp.where(state.updates > 3, jnp.nan, 1))}


def checkpoints_in(folder):
    return [path.parent.name for path in folder.glob("checkpoints/*/commit_success.txt")]


def test_a_nan_loss_keeps_the_last_good_checkpoint(tmp_path):
    with pytest.raises(TrainingError, match="the loss became NaN"):
        fit(
            Diverging(toys.Counter(), total_steps=9999), None, folder=tmp_path, checkpoint_seconds=0
        )
    assert checkpoints_in(tmp_path) == ["3"] and rows_in(tmp_path) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_keeps_the_last_good_checkpoint(tmp_path, train, cli, small_run):
    import resource

    run = tmp_path / "run"
    options = ("--minibatches", 2, "--hidden", 256, 256, "--checkpoint-seconds", 0)
    process = train(*options, "--total-steps", 48 * 100, "-o", run)
    wait_until(lambda: checkpoints_in(run), process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (100_000, 100_000))  # writes now fail
    printed = finished(process, 1)
    assert "Is the disk full?" in printed and "Traceback" not in printed
    assert checkpoints_in(run)
    cli(*small_run, "--hidden", 256, 256, "--resume", "-o", run)
    assert rows_in(run) == 100
