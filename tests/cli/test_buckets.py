"""Runs and datasets in a stand-in for a bucket, with the real clients, and in a mounted one."""

import json
import os

import pytest
import toys
from bucket import Bucket
from toys import finished, wait_until

from agents import runs

AFTERWARDS = """
import sys
from agents.cli import main
for command in sys.argv[1:]:
    print("status", main(command.split()), flush=True)
"""


@pytest.fixture
def bucket():
    with Bucket() as server:
        yield server
        server.shutdown()


def test_data_and_a_stopped_run_live_in_a_bucket(tmp_path, bucket, spawn):
    for seed in range(2):
        toys.coding_dataset(6, seed=seed).save(tmp_path / "part")
        bucket.put(f"parts/{seed}", (tmp_path / "part").read_bytes())
    (tmp_path / "part").unlink()
    small = "--features-only --num-envs 8 --rollout-steps 6 --hidden 8 --minibatches 2"
    train = "train coding --data gs://pod/data -o gs://pod/run --resume"
    process = spawn(
        *("-c", AFTERWARDS, "merge gs://pod/parts/0 gs://pod/parts/1 -o gs://pod/data"),
        f"{train} {small} --total-steps 100000000 --checkpoint-seconds 0",
        env=bucket.environ,
    )

    def checkpoints():
        names = [name.split("/") for name in list(bucket.objects)]
        return [
            int(name[2])
            for name in names
            if name[1:2] + name[3:] == ["checkpoints", "commit_success.txt"]
        ]

    wait_until(checkpoints, process)
    process.terminate()
    assert "-o gs://pod/run --resume\nstatus 143" in finished(process)
    (updates,) = checkpoints()
    bucket.put("run/checkpoints/999999/_METADATA", b"a write that was cut off")
    commands = [f"{train} --total-steps {48 * (updates + 2)} --tensorboard --profile"]
    commands += [
        "evaluate gs://pod/run",
        "inspect gs://pod/run",
        "report gs://pod/run -o gs://pod/all.png",
    ]
    commands += [
        "train coding -o gs://none/run",
        "inspect gs://pod/none",
        "train coding -o s3://b/run",
    ]
    printed = finished(spawn("-c", AFTERWARDS, *commands, env=bucket.environ))
    statuses = [line[7:] for line in printed.splitlines() if line.startswith("status")]
    assert statuses == [*"0000222"], printed
    assert "cannot write gs://none/run" in printed and "only gs:// is supported" in printed
    assert "gs://pod/none: no such file" in printed and "Saved in gs://pod/run" in printed
    assert checkpoints() == [updates + 2] and not list(tmp_path.iterdir())
    steps = [json.loads(line)["step"] for line in bucket.objects["run/metrics.jsonl"].splitlines()]
    assert steps == sorted(set(steps)) and steps[-1] == 48 * (updates + 2) and 48 * updates in steps
    parts = {name.split("/")[1] for name in bucket.objects if name.startswith("run/")}
    assert {"policy", "qp_maps.png", "summary.json", "tensorboard", "profile"} < parts
    assert not [name for name in bucket.objects if "partial" in name or "999999" in name]


def test_a_mounted_bucket_needs_no_rename_of_a_folder(tmp_path, cli, small_run, monkeypatch):
    def only_files(rename):
        def checked(source, *others, **options):
            assert not os.path.isdir(source)
            return rename(source, *others, **options)

        return checked

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, only_files(getattr(os, name)))
    options = ("--minibatches", 2, "--checkpoint-seconds", 0, "-o", tmp_path / "run", "--resume")
    for steps in (96, 192):
        cli(*small_run, *options, "--total-steps", steps)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["4"]
    assert runs.load(tmp_path / "run").policy
