"""Files as each format version stored them. Add a folder for a new version; never remake these."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
import toys

from agents import runs
from agents.ppo import PPO
from agents.pqn import PQN
from agents.store import migrations
from agents.training import fit
from jaxenv import coding, coloring, sequences
from jaxenv.coding import bitstream
from jaxenv.core import InputError

V1, V2, V3 = (Path(__file__).parent / name for name in ("v1", "v2", "v3"))


def test_a_coding_dataset():
    stored, arrays = coding.load(V1 / "coding.safetensors"), toys.coding_arrays(2, (1, 2))
    np.testing.assert_array_equal(stored.pixels[:, 1, ..., 0], arrays["luma"][..., 64:])
    np.testing.assert_allclose(stored.bpp, arrays["bpp"], 1e-6)
    np.testing.assert_allclose(stored.distortions["custom"], arrays["distortion"], 1e-6)
    assert stored.sensitivity.tolist() == [[1, 2], [3, 4]] and stored.names == ("0", "1")


def test_a_coloring_dataset():
    stored = coloring.load(V1 / "coloring.safetensors")
    image, labels = stored.example(1)
    assert image.shape == (12, 14, 1) and np.unique(stored.ids[1][labels]).tolist() == [
        1000,
        2000,
        3000,
    ]


def test_a_recording():
    stored = sequences.load(V1 / "recording", toys.PLAIN)
    assert (len(stored), stored.steps, stored.num_actions) == (3, 6, 3)
    assert np.flatnonzero(stored.frames(0, 0)[:, 10]).tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize("name", sorted(path.name for path in V1.glob("runs/*")))
def test_a_run_scores_as_it_did_and_its_checkpoint_opens(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    run = runs.load(f"runs/{name}")
    scores = json.loads((run.folder / "summary.json").read_text())["scores"]
    learned = "model" if name == "world_model" else "agent"
    found = runs.evaluate(run, False).table[learned]
    assert {k: found[k] for k in scores[learned]} == pytest.approx(scores[learned], rel=0.02)
    rows = run.metrics
    shutil.rmtree(run.folder / "policy")  # so that it has to come from the checkpoint
    resumed = runs.resume(run)
    assert resumed.metrics == rows
    toys.same_trees(resumed.policy, run.policy)


def test_a_newer_run_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="version 99 is newer"):
        runs.load(tmp_path)


def test_a_half_finished_run_ends_as_that_version_would_have_ended_it(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    assert "unfinished, at 16 of 48 steps" in cli("inspect", "unfinished/pqn")
    cli("train", "coding", "-o", "unfinished/pqn", "--resume")
    ours, whole = runs.load("unfinished/pqn"), runs.load("unfinished/pqn_whole")
    chex.assert_trees_all_close(ours.policies, whole.policies, atol=1e-5)
    for row, expected in zip(toys.untimed(ours.metrics), toys.untimed(whole.metrics), strict=True):
        assert row == pytest.approx(expected, rel=1e-4)


def test_a_half_finished_run_of_two_devices_ends_on_one(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    cli("train", "coding", "-o", "unfinished/dqn_two_devices", "--resume")
    steps = [row["step"] for row in runs.load("unfinished/dqn_two_devices").metrics]
    assert steps == [*range(8, 49, 8)]


def test_a_half_finished_folder_of_fit_goes_on_though_it_has_no_config(tmp_path):
    folder = shutil.copytree(V1 / "unfinished/library", tmp_path / "run")
    agent = PQN(coding, total_steps=48, num_envs=2, rollout_steps=4, hidden=(4,), minibatches=2)
    params, new = coding.Params(V1 / "coding.safetensors", features_only=True), []
    with pytest.warns(UserWarning, match="has no config.json"):
        resumed = fit(agent, params, folder=folder, callback=new.append)
    assert [row["step"] for row in new] == [32, 40, 48] and len(resumed.metrics) == 6
    assert (resumed.agent.discount, resumed.agent.dueling) == (0.99, False)  # that version's
    chex.assert_trees_all_close(resumed.policy, fit(resumed.agent, params).policy, atol=1e-5)


def test_datasets_of_version_2():
    stored, arrays = coding.load(V2 / "coding.safetensors"), toys.coding_arrays(4, (1, 1))
    assert (stored.block, stored.grid, stored.qps) == (32, (2, 2), (10, 30, 50))
    np.testing.assert_array_equal(stored.pixels[:, 3, ..., 0], arrays["luma"][:, 32:, 32:])
    assert stored.cues.ravel().tolist() == [*range(16)] and stored.names[3] == "é"
    assert stored.distortions["custom"].min() == -1
    cells = coloring.load(V2 / "coloring.safetensors")
    np.testing.assert_array_equal(cells.example(1)[1], toys.discs(16, 2, 8))
    mixed = coloring.load(V2 / "mixed.safetensors", [1])
    np.testing.assert_array_equal(mixed.example(0)[1], toys.discs(16, 2, 8)[:, :13])


def test_coded_pictures_keep_their_original_size():
    for name in ("small.hevc", "small.heic"):
        assert bitstream.decode((V2 / name).read_bytes()).shape == (130, 201, 3)


@pytest.mark.parametrize("name", ["coding", "coloring"])
def test_a_run_of_version_2_scores_as_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    scores = json.loads(Path(f"runs/{name}/summary.json").read_text())["scores"]
    found = runs.evaluate(f"runs/{name}").table["agent"]
    assert {k: found[k] for k in scores["agent"]} == pytest.approx(scores["agent"], rel=0.02)


def test_a_half_finished_run_of_version_2_ends_like_the_whole_one(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(shutil.copytree(V2, tmp_path / "v2"))
    assert "unfinished" in cli("inspect", "unfinished")
    cli("train", "coding", "-o", "unfinished", "--resume")
    ours, whole = runs.load("unfinished"), runs.load("runs/coding")
    chex.assert_trees_all_close(ours.policies, whole.policies, atol=1e-5)
    assert [row["step"] for row in ours.metrics] == [row["step"] for row in whole.metrics]


def test_a_ppo_run_of_version_2_keeps_its_raw_actions_though_it_was_trained_under_brackets(
    tmp_path, cli
):
    """That version left the Orbax folders of such a run unmerged, and could not open them."""
    folder = shutil.copytree(V2 / "runs/brackets", tmp_path / "run")
    scores = json.loads((folder / "summary.json").read_text())["scores"]
    assert runs.evaluate(folder).table["agent"] == pytest.approx(scores["agent"], rel=1e-3)
    cli("train", "gymnax:Pendulum-v1", "-o", folder, "--resume", "--total-steps", 352)
    run = runs.load(folder)
    assert not run.agent.rescale_actions and len(run.metrics) == 11


def test_a_half_finished_run_of_version_3_ends_like_the_whole_one(tmp_path):
    params = coding.Params(V2 / "coding.safetensors", features_only=True)
    folder = shutil.copytree(V3 / "unfinished", tmp_path / "run")
    resumed = fit(PPO(coding, gae_lambda=0.5), params, folder=folder)
    chex.assert_trees_all_close(resumed.policy, runs.load(V3 / "whole").policy, atol=1e-5)
    assert (resumed.agent.hidden, resumed.agent.gae_lambda, len(resumed.metrics)) == ((4,), 0.5, 6)


@pytest.mark.parametrize(("name", "task"), [("named", "coding"), ("coloring", "coloring")])
def test_a_run_of_version_3_scores_as_it_did_and_goes_on(name, task, tmp_path, monkeypatch, cli):
    shutil.copytree(V2, tmp_path / "v2")
    monkeypatch.chdir(shutil.copytree(V3 / "runs", tmp_path / "v3"))
    scores = json.loads(Path(name, "summary.json").read_text())["scores"]["agent"]
    found = runs.evaluate(name).table["agent"]
    assert {k: found[k] for k in scores} == pytest.approx(scores, rel=1e-3)
    assert "test " in cli("report", name)
    steps = 2 * runs.load(name).config["steps"]
    cli("train", task, "-o", name, "--resume", "--total-steps", steps)
    assert runs.load(name).config["steps"] == steps


def test_a_hierarchy_of_version_3_acts_as_it_did_and_goes_on_with_a_history(tmp_path, cli):
    folder = shutil.copytree(V3 / "runs/hierarchy", tmp_path / "run")
    scores = json.loads((folder / "summary.json").read_text())["scores"]["agent"]
    assert runs.evaluate(folder).table["agent"] == pytest.approx(scores, rel=1e-6)
    before = runs.load(folder).policy["input1"]
    cli("train", "gym:Pendulum-v1", "-o", folder, "--resume", "--total-steps", 700)
    after = runs.load(folder).policy["input1"]
    assert 0 < np.abs(after - before).max() < 0.1 * np.abs(before).max()


@pytest.mark.parametrize(("axes", "gaps"), [(2, 0), (3, 2)])
def test_a_coloring_run_of_version_3_groups_as_it_did(axes, gaps):
    config = json.loads((Path(__file__).parent / "v3/runs/coloring/config.json").read_text())
    config["params"]["image_axes"] = axes
    settings = migrations.upgraded(config)["settings"]
    assert (settings["gaps"], settings["reach"], settings["depth"]) == (gaps, 0, 1)


def test_a_changed_stream_of_version_3_is_scored_with_its_changes(tmp_path):
    found = runs.evaluate(shutil.copytree(V3 / "runs/stream", tmp_path / "run"))
    assert found.changes == {"length": 2, "link_rate": 0.5}
    assert found.score == pytest.approx(-0.15467, 1e-3)


def test_a_manifest_of_version_1_still_knows_its_results(tmp_path, cli):
    folder = shutil.copytree(V3 / "results", tmp_path / "results")
    assert "which are up to date" in cli("decode", folder / "coded", "-o", folder / "decoded")


def test_renamed_settings_of_version_2_keep_their_values(tmp_path):
    folder = shutil.copytree(V2 / "runs/brackets", tmp_path / "run")
    stored = json.loads((folder / "config.json").read_text())
    stored["settings"]["trace_decay"], stored["sweep"] = 0.25, {"trace_decay": [0.75]}
    (folder / "config.json").write_text(json.dumps(stored))
    run = runs.load(folder)
    assert (run.agent.gae_lambda, run.best().agent.gae_lambda) == (0.25, 0.75)
    assert runs.shipped("coloring").agent.test_time_augmentation
