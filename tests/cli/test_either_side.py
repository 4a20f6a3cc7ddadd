"""A run stores its task and where its data came from, so Python and the command share it."""

from pathlib import Path

import pytest
import toys

import jaxenv
from agents import runs
from agents.pixel_a2c import PixelA2C
from agents.pqn import PQN
from agents.training import fit
from agents.world_model import WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.adapters.gymnax import from_gymnax

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
SMALL = {"total_steps": 12, "num_envs": 2, "rollout_steps": 3, "minibatches": 2, "hidden": (4,)}


def on_coding(train, validation=None):
    each = [data and coding.Params(data, features_only=True) for data in (train, validation)]
    return "coding", PQN(coding, **SMALL), *each


def named():
    env, params = jaxenv.make("Coding-v0")
    return "Coding-v0", PQN(env, **SMALL), params, jaxenv.make("Coding-v0", "validation")[1]


def from_a_file():
    params = coding.Params("data", 0.3, indices=[0, 1, 2, 5], features_only=True)
    return "coding", PQN(coding, **SMALL), params, None


def cells():
    coloring.touching_cells(4, (16, 16), 3).save("cells")
    flips = coloring.Augment(affine=False, distort=False, blur=False)
    params = coloring.Params(coloring.load("cells").split()[0], 16, flips, steps=2)
    return "coloring", PixelA2C(coloring, total_steps=12, num_envs=2, widths=(8,)), params, None


def recorded():
    episodes = sequences.load(toys.write_recording(Path("games")), toys.PLAIN).subset([0, 1])
    return "world-model", WorldModel(total_steps=12, batch_size=2, width=4), episodes, None


def control():
    env, params = from_gymnax("CartPole-v1")
    return "gymnax:CartPole-v1", PQN(env, **SMALL), params, None


MADE = {
    "named": named,
    "file": from_a_file,
    "loaded": lambda: on_coding(*coding.load("data").split()[0].split()),
    "built in": lambda: on_coding(coding.sample_dataset("train")),
    "coloring": cells,
    "world model": recorded,
    "gymnax": control,
}


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.coding_dataset(8).save("data")


@pytest.mark.parametrize("kind", MADE)
def test_the_command_resumes_scores_and_reports_what_fit_made(kind, cli):
    name, agent, params, validation = MADE[kind]()
    first = fit(agent, params, validation=validation, folder="run")
    steps = 2 * first.config["steps"]
    assert "overlap" not in cli("train", name, "-o", "run", "--resume", "--total-steps", steps)
    assert runs.load("run").metrics[-1]["step"] == steps
    assert "test " in cli("report", "run")


def test_python_resumes_what_the_command_made(cli):
    small = ("--total-steps", 12, "--num-envs", 2, "--rollout-steps", 3, "--minibatches", 2)
    cli("train", "coding", "--data", "data", "--features-only", *small, "-o", "run")
    before = runs.load("run").config
    after = runs.resume("run", 24).config
    assert after["steps"] == 24 and after["task"] == before["task"] and after["validation"]


def test_data_that_was_in_memory_or_has_moved_is_given_again(cli, refused, tmp_path):
    agent, resume = PQN(coding, **SMALL), ("--resume", "--total-steps", 24)
    fit(agent, coding.Params(toys.coding_dataset(8), features_only=True), folder="a")
    fit(agent, from_a_file()[2], folder="b")
    (tmp_path / "data").rename("moved")
    toys.coding_dataset(8, seed=1).save("data")
    for run in "ab":
        assert "give that with --data" in refused("train", "coding", "-o", run, *resume)
        assert refused("train", "coding", "-o", run, *resume, "--data", "data")
        cli("train", "coding", "-o", run, *resume, "--data", "moved", "--test-data", "data")
        assert runs.load(run).config["steps"] == 24
