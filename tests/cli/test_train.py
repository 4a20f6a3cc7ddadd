import json
import re

import chex
import jax
import numpy as np
import pytest
import tifffile
import toys
from PIL import Image

from agents import runs
from agents.cli import _COMMANDS, flags
from jaxenv import coding, coloring
from jaxenv.coding.build import build_dataset
from jaxenv.suite.scoring import EVALUATION_SEED

TINY = ("--total-steps", 96, "--num-envs", 4, "--rollout-steps", 6, "--minibatches", 2)


@pytest.fixture
def data(tmp_path):
    toys.coding_dataset(8).save(tmp_path / "data.safetensors")
    return tmp_path / "data.safetensors"


def table_of(printed):
    return [line for line in printed.splitlines() if "│" in line]


def test_the_main_job_leaves_a_run_that_scores_the_same_again(tmp_path, cli):
    run = tmp_path / "run"
    printed = cli(
        "train", "coding", "--no-cues-only", *TINY, "-o", run, "--tensorboard", "--profile"
    )
    assert "Warning" not in printed and "gives only 4 updates" in printed
    files = {"config.json", "metrics.jsonl", "summary.json", "learning_curve.png", "qp_maps.png"}
    assert files | {"policy", "tensorboard", "profile"} <= {path.name for path in run.iterdir()}
    summary = json.loads((run / "summary.json").read_text())
    random, constant, agent, optimum = (row["return"] for row in summary["scores"].values())
    stored, test = runs.load(run), coding.sample_dataset().split()[1]
    rewards = test.bpp[:, :1] - test.bpp - 0.1 * test.distortions["cam"]
    params = coding.Params(test)
    play = jax.vmap(lambda i: stored.agent.play(stored.policy, jax.random.key(0), params, index=i))
    played = np.take_along_axis(rewards, play(np.arange(len(test)))[1].action[:, None], 1)
    expected = played, rewards[:, summary["constant_qp"] - 22], rewards.max(1)
    sums = [each.sum(-1).mean() for each in expected]
    assert [agent, constant, optimum] == pytest.approx(sums, rel=1e-4) and random < optimum
    assert summary["steps"] == 96
    assert summary["gap_closed"] == pytest.approx((agent - constant) / (optimum - constant))
    assert table_of(cli("evaluate", run)) == table_of(printed) != []


def test_a_toml_file_stands_for_flags_and_seeds_train_together(tmp_path, cli, refused, data):
    config, run = tmp_path / "run.toml", tmp_path / "run"
    text = (
        '\ufeffagent = "ppo"\r\nseeds = 2\r\n[task]\r\nbudget-range = [0.1, 1]\r\ntotal_steps = 1e6'
    )
    config.write_bytes(text.encode())
    command = ("train", "coding", "--data", data, "--features-only", "--config", config, *TINY)
    assert "Lagrangian search" in cli(*command, "-o", run)
    stored = runs.load(run)
    assert (stored.agent.total_steps, stored.agent.discount, len(stored.members)) == (96, 1, 2)
    assert stored.metrics[-1]["loss"] != stored.metrics[-2]["loss"]

    assert "pass --resume" in refused(*command, "-o", run)
    assert "clip was 0.2 and is now 0.3" in refused(*command, "-o", run, "--resume", "--clip", 0.3)
    toys.coding_dataset(8, seed=1).save(data)
    assert "is not the data that this run was trained on" in refused(
        "train", "coding", "-o", run, "--resume"
    )
    config.write_text("lerning_rate = 1")
    assert "did you mean 'learning_rate'" in refused(*command)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("train", "codeing"), "did you mean 'coding'"),
        (("train", "coding", "--total-step", 1), "did you mean '--total-steps'"),
        (("train", "coding", "--total-steps", 0), "total_steps must be above 0"),
        (("train", "coding", "--data", "none"), "none: no such file"),
        (("train", "coding", "--agent", "dqn", "--capacity", 10**12), "GB of memory"),
        (("train", "coloring", "--agent", "pqn"), "pixel-a2c"),
        (("train", "world-model"), "needs --data"),
        (("train", "gym:Nothing-v0"), "cannot make Nothing-v0"),
        (("evaluate", "."), "not a run folder"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(
    tmp_path, monkeypatch, refused, arguments, message
):
    monkeypatch.chdir(tmp_path)
    assert message in refused(*arguments)
    assert not list(tmp_path.iterdir())


def test_coloring_from_training_to_label_files(tmp_path, cli):
    coloring.touching_cells(4, (32, 32), 3).save(tmp_path / "cells")
    small = (
        "--agent",
        "pixel-a2c",
        "--widths",
        8,
        "--step-widths",
        8,
        "--steps",
        2,
        "--ring-radii",
        2,
        "--augment",
        "none",
    )
    run = tmp_path / "run"
    printed = cli(
        "train", "coloring", "--data", tmp_path / "cells", "--total-steps", 8, *small, "-o", run
    )
    assert [row.split("│")[1].strip() for row in table_of(printed)] == 3 * [
        "Otsu",
        "watershed",
        "first step",
        "agent",
    ]
    (tmp_path / "cells").unlink()
    Image.fromarray(toys.photo(45, 70)).save(tmp_path / "slide.png")
    segment = ("segment", "--run", run, "-o", tmp_path, "--tile", 32, "--min-pixels", 1)
    count = int(re.findall(r"(\d+) instances?", cli(*segment, tmp_path / "slide.png"))[0])
    labels = tifffile.imread(tmp_path / "slide_labels.tif")
    assert (labels.shape, labels.dtype, labels.max()) == ((45, 70), np.uint16, count) and count
    assert Image.open(tmp_path / "slide_overlay.png").size == (70, 45)
    cell, stored = coloring.touching_cells(1, (32, 32), 3, seed=5).images[0], runs.load(run)
    tifffile.imwrite(tmp_path / "cell.tif", cell[..., 0])
    cli(*segment, tmp_path / "cell.tif", "--diameter", runs.values_of(stored)["diameter"])
    seen = coloring.Dataset.from_arrays([cell], intensity=runs.values_of(stored)["intensity"])
    params = coloring.Params(seen, steps=2)
    colors = stored.agent.play(stored.policy, jax.random.key(0), params, index=0)[0].colors
    written = tifffile.imread(tmp_path / "cell_labels.tif")
    np.testing.assert_array_equal(written, coloring.instances(colors, 1))
    tifffile.imwrite(tmp_path / "stack.tif", np.zeros((5, 8, 8), "u1"), metadata={"axes": "ZYX"})
    cli(*segment, tmp_path / "stack.tif")  # a 2D run joins its slices
    assert tifffile.imread(tmp_path / "stack_labels.tif").shape == (5, 8, 8)


def test_a_world_model_then_an_agent_inside_it_then_a_recording_by_that_agent(tmp_path, cli):
    pong, model, agent = tmp_path / "pong", tmp_path / "model", tmp_path / "agent"
    cli("record", "ALE/Pong-v5", "--episodes", 3, "--steps", 8, "--gray", "-o", pong)
    small = ("--total-steps", 48, "--width", 4, "--size", 32, 32, "--cleared-rows", 5)
    assert "last frame" in cli("train", "world-model", "--data", pong, *small, "-o", model)
    assert (model / "prediction.gif").exists() and (model / "f1.png").exists()
    inside = ("--horizon", 4, "--episodes", 2, "--real-games", 1)
    assert "overlap" not in cli("train", f"model:{model}", *TINY, *inside, "-o", agent)
    scores = json.loads((agent / "summary.json").read_text())["scores"]["agent"]
    stored, keys = runs.load(agent), jax.random.split(jax.random.key(EVALUATION_SEED), 2)
    play = jax.vmap(stored.agent.play, (None, 0, None))
    rewards = jax.jit(play)(stored.policy, keys, runs.task_of(stored).params())[1].reward
    assert scores["return inside the model"] == pytest.approx(
        float(rewards.sum(1).mean()), rel=1e-3
    )
    assert scores["return"] in range(-21, -15) and scores["length"] > 700  # one whole real game
    (pong / "recording.json").write_text('{"format_version": 1, "environment": "os:Pong-v0"}')
    assert "No real game was played: a folder cannot run" in cli("evaluate", agent)
    options = ("--episodes", 1, "--steps", 4, "--run", agent, "--epsilon", 0)
    for seed in "01":
        cli("record", "ALE/Pong-v5", *options, "--seed", seed, "-o", tmp_path / seed)
    toys.same_trees(*(np.load(tmp_path / seed / "actions.npy") for seed in "01"))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("gymnax:CartPole-v1", ("--episodes", 2, "--population", 2)),
        ("gym:ALE/Pong-v5", ("--episodes", 1, "--episode-limit", 30)),
        ("gym:Pendulum-v1", ("--episodes", 1)),
        ("coding", ()),
    ],
)
def test_the_hierarchy_trains_saves_and_records(tmp_path, cli, data, env, options):
    if env.startswith("gymnax"):
        pytest.importorskip("gymnax")
    run, options = tmp_path / "run", options or ("--data", data)
    command = ("train", env, "--agent", "hierarchy", "--layers", 1, "--total-steps", 200, *options)
    printed = cli(*command, "-o", run)
    assert Image.open(run / "episode.gif").n_frames > 1
    assert table_of(cli("train", env, "-o", run, "--resume")) == table_of(printed)
    assert len(runs.load(run).metrics) == 2


@pytest.mark.parametrize("command", _COMMANDS)
def test_each_commands_help_has_an_example(cli, command):
    assert f"Example: jaxenv {command}" in " ".join(cli(*command.split(), "--help").split())


def test_a_mistyped_command_is_named_beside_the_real_ones(cli):
    printed = cli("trian", "coding", status=2)
    assert "trian" in printed and "train, evaluate" in printed


def test_the_shipped_policy_is_fine_tuned_with_its_own_settings(tmp_path, cli, refused, tiny_model):
    photos, qps = toys.write_photos(tmp_path / "photos", 4), runs.values_of(runs.shipped())["qps"]
    build_dataset(photos, model=tiny_model, size=(64, 64), block=32, qps=qps).save(
        tmp_path / "fine"
    )
    coding.sample_dataset("test").save(tmp_path / "paper")
    wrong = ("--data", tmp_path / "paper", "--init-from", "shipped", "-o", tmp_path / "no")
    assert "distortion table" in refused("train", "coding", *wrong)
    still = (
        "--data",
        tmp_path / "fine",
        "--learning-rate",
        1e-12,
        "--total-steps",
        1,
        "--num-envs",
        2,
    )
    cli("train", "coding", "--init-from", "shipped", *still, "-o", tmp_path / "run")
    run, shipped = runs.load(tmp_path / "run"), runs.shipped()
    chex.assert_trees_all_close(run.policy, shipped.policy, atol=1e-6)
    ours, theirs = map(runs.values_of, (run, shipped))
    assert (ours["weight_range"], ours["grid"]) == (theirs["weight_range"], [2, 2])


def test_a_sweep_is_scored_and_reported_with_other_seeds_pooled(tmp_path, monkeypatch, cli, data):
    monkeypatch.chdir(tmp_path)  # a long path would wrap in the report's table
    command = ("train", "coding", "--data", data, "--features-only", *TINY)
    sweep = ("--sweep", "learning-rate=0.001,1e-2", "--seeds", 2)
    printed = cli(*command, *sweep, "-o", tmp_path / "a")
    assert "learning_rate=0.001" in printed and "which had the best" in printed
    cli(*command, "--learning-rate", 0.01, "--seed", 2, "-o", tmp_path / "b")
    rows = table_of(cli("report", "a", "b", "-o", tmp_path / "both.png"))
    assert [row.split("│")[2].strip() for row in rows] == ["2", "3"] and all(
        "±" in row for row in rows
    )
    assert Image.open(tmp_path / "both.png").width > 400
    assert table_of(cli("train", "coding", "-o", tmp_path / "a", "--resume")) == table_of(printed)


def test_the_command_keeps_its_programs_in_the_users_cache_folder(tmp_path, spawn):
    home = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_COMPILATION_CACHE_DIR": ""}
    process = spawn("-m", "agents.cli", "train", "toys:Counter", *TINY, "-o", "run", env=home)
    printed = process.communicate()[0]
    assert process.returncode == 0, printed
    assert list((tmp_path / "cache" / "jaxenv").rglob("jit_mapped*-cache"))


@pytest.mark.parametrize("task", ["coding", "coloring"])
def test_help_shows_the_defaults_that_the_run_would_use(cli, task):
    parsed, shown = (
        flags.parse([task]),
        " ".join(re.sub("[│]", "", cli("train", task, "-h")).split()),
    )
    used = parsed.learner.resolved(parsed.task.params(), 1)
    for name in ("total_steps", "num_envs"):
        found = re.search(rf"--{name.replace('_', '-')} INT .*?default: (\d+)", shown)
        assert int(found[1]) == getattr(used, name)
