"""The obvious call from Python and the bare command train the same way."""

import dataclasses
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import toys

import agents
import jaxenv
from agents import runs
from agents.all_actions import AllActions
from agents.cli import flags
from agents.counterfactual import Counterfactual, Supervised
from agents.dqn import DQN
from agents.es import ES
from agents.hevc.recipe import Recipe
from agents.hierarchy import Hierarchy
from agents.model_based import ModelBased
from agents.pixel_a2c import PixelA2C
from agents.ppo import PPO
from agents.pqn import PQN
from agents.store import config
from agents.tasks import task_for
from agents.tasks.learners import built_in, learners
from agents.training import fit
from agents.world_model import WorldModel
from jaxenv import coding, coloring, sequences
from jaxenv.adapters.gymnax import from_gymnax
from jaxenv.coding.build import build_dataset
from jaxenv.core import InputError, add_reward
from jaxenv.core.settings import unresolved
from jaxenv.io.workers import core_count

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
NO_SPLIT = ("--test-data", "data", "--validation-fraction", "0")
ON_CODING = (AllActions, PPO, PQN, DQN, Hierarchy, ES)


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, tiny_model):
    return build_dataset(toys.write_photos(tmp_path_factory.mktemp("photos"), 2), model=tiny_model)


def check_same(task, arguments, offered, params):
    """The first learner is the command's default, and the task has no others."""
    for learner in offered:
        chosen = () if learner is offered[0] else ("--agent", learner.agent_name)
        parsed = flags.parse([task, *arguments, *chosen])
        own = parsed.task.params()
        ours, theirs = (
            config.describe(each.resolved(data), data, None, range(1), {})
            for each, data in ((learner, params), (parsed.learner, own))
        )
        assert ours == theirs and not unresolved(learner.resolved(params))
    assert set(learners(parsed.task)) == {learner.agent_name for learner in offered}


@pytest.mark.parametrize("kind", ["paper", "recipe", "budget", "paper's budget"])
def test_on_coding(kind, recipe, tmp_path, monkeypatch, tuned_for):
    monkeypatch.chdir(tmp_path)
    data = {
        "paper": toys.coding_dataset(40),
        "paper's budget": coding.sample_dataset().subset([0, 1]),
    }
    data.get(kind, recipe).save("data")
    budget = {"budget_range": (0.1, 1)} if "budget" in kind else {}
    kinds = sorted(ON_CODING, key=lambda each: each is not ES) if budget else ON_CODING
    arguments = ("--data", "data", *NO_SPLIT, *("--budget-range", "0.1", "1") * bool(budget))
    params = coding.Params("data", **budget)
    check_same("coding", arguments, [each(coding) for each in kinds], params)


def test_on_coloring(tmp_path, monkeypatch, tuned_for):
    monkeypatch.chdir(tmp_path)
    coloring.touching_cells(3, (57, 70), 9).save("data")
    learners = [kind(coloring) for kind in (Counterfactual, Supervised, PixelA2C)]
    check_same("coloring", ("--data", "data", *NO_SPLIT), learners, coloring.Params("data"))


def test_on_a_recording(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.write_recording(tmp_path / "data")
    check_same("world-model", ("--data", "data", *NO_SPLIT), [WorldModel()], sequences.load("data"))


def test_inside_a_world_model(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "formats/v1", tmp_path / "v1"))
    task = task_for("model:runs/world_model", {})
    env, params = task.env, task.params()
    learners = [kind(env) for kind in (PPO, PQN, DQN, Hierarchy)]
    check_same("model:runs/world_model", (), learners, params)


@pytest.mark.parametrize(
    ("name", "kinds"), [("CartPole-v1", (PQN, PPO)), ("Pendulum-v1", (PPO, PQN))]
)
def test_on_gymnax(name, kinds):
    env, params = from_gymnax(name)
    check_same(
        f"gymnax:{name}",
        (),
        [kind(env) for kind in (*kinds, DQN, Hierarchy, AllActions, ES)],
        params,
    )


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("ALE/Pong-v5", (ModelBased, Hierarchy)), ("CartPole-v1", (Hierarchy, ModelBased))],
)
def test_on_gymnasium(name, kinds):
    check_same(f"gym:{name}", (), [kind(name) for kind in kinds], None)


def test_a_default_build_and_its_params_are_the_shipped_policys_recipe(recipe):
    shipped, params = runs.shipped(), coding.Params(recipe)
    task, described = Recipe.of(runs.values_of(shipped)), params.describe()
    assert (recipe.block, recipe.qps, recipe.grid, len(recipe)) == (32, task.qps, (2, 2), 8)
    for name in ("distortion", "cues_only", "num_cues", "weight_range"):
        assert described[name] == shipped.config["params"][name]
    many = params.with_source(dataclasses.replace(params.source, count=700))
    ours = AllActions(coding).resolved(many)
    assert dataclasses.replace(ours, precision=shipped.agent.precision) == shipped.agent


def test_what_is_given_wins_over_the_recipe(recipe):
    fixed, paper = coding.Params(recipe, 0.2), coding.Params(recipe, preset="paper")
    assert fixed.weight_range is None and (fixed.distortion, fixed.cues_only) == (
        "calibrated",
        True,
    )
    assert (paper.distortion, paper.cues_only, paper.weight_range) == ("cam", False, None)
    narrowed = coding.Params(recipe).replace(distortion_weight=0.25)
    assert coding.reset(jax.random.key(0), narrowed)[0].weight == pytest.approx(0.25)
    with pytest.raises(InputError, match="make the parameters with distortion_weight="):
        fit(PPO(coding), coding.Params(recipe), sweep={"distortion_weight": [0.1, 0.2]})


def test_the_discount_follows_what_the_environment_says_of_its_steps():
    dataset, env = toys.coding_dataset(), add_reward(coding, lambda *_: 0.0)
    alone, linked = coding.Params(dataset), coding.Params(dataset, budget_range=(0.1, 1))
    assert [PQN(env).resolved(params).discount for params in (alone, linked)] == [0, 1]
    assert PQN(toys.Counter()).resolved(None).discount == 0.99
    assert PQN(env, discount=0.5).resolved(alone).discount == 0.5
    with pytest.raises(InputError, match="use es or ppo"):
        AllActions(env).init(jax.random.key(0), linked)


def test_the_hierarchy_has_no_units_to_learn_tabulated_pictures_by_heart():
    each = (coding.Params(toys.coding_dataset(), features_only=only) for only in (False, True))
    assert [Hierarchy(coding).resolved(params).units for params in each] == [0, 16]


def test_a_stored_run_and_a_starting_run_keep_their_own_settings(tmp_path):
    params = coding.Params(toys.coding_dataset(), features_only=True)
    sizes = {"num_envs": 2, "rollout_steps": 3, "total_steps": 6}
    first = fit(PQN(coding, hidden=(3,), dueling=False, **sizes), params, folder=tmp_path)
    assert fit(PQN(coding, total_steps=12), params, folder=tmp_path).agent.hidden == (3,)
    assert not fit(PQN(coding, **sizes), params, init=first).agent.dueling


def test_small_nuclei_are_kept_and_specks_are_not():
    colors = toys.discs(64, 4, 16).astype(int)
    colors[0, ::2] = 99
    assert np.unique(coloring.instances(colors)[toys.discs(64, 4, 16) > 0]).size == 16
    assert coloring.instances(colors).max() == 16


def test_a_recording_of_a_dim_game_chooses_its_own_threshold():
    states, *steps = toys.paddle_game()
    bright, dim = (sequences.Episodes(states // n, *steps, toys.PLAIN) for n in (1, 4))
    assert (bright.threshold, dim.threshold) == (89, 2)
    np.testing.assert_array_equal(dim.data.frames, bright.data.frames)
    dark = sequences.Episodes(250 - states // 4, *steps, toys.PLAIN)
    np.testing.assert_array_equal(dark.data.frames, ~bright.data.frames)


def test_a_new_built_in_environment_is_one_folder(tmp_path, monkeypatch, cli):
    manual = (Path(__file__).parents[2] / "docs" / "extending.md").read_text(encoding="utf-8")
    rules = next(block for block in manual.split("```") if "class Guess" in block)
    (tmp_path / "guess").mkdir()
    (tmp_path / "guess" / "__init__.py").write_text(
        "import jax.numpy as jnp\n"
        + rules.removeprefix("python").partition("jaxenv.testing")[0]
        + "task_name, rules = 'guess', Guess()\n"
        "reset, step, max_steps = rules.reset, rules.step, rules.max_steps\n"
        "observation_space, action_space = rules.observation_space, rules.action_space\n"
    )
    monkeypatch.setattr(jaxenv, "__path__", [*jaxenv.__path__, str(tmp_path)])
    cli("train", "guess", "--total-steps", 30_000, "--hidden", 8, "-o", tmp_path / "run")
    run = runs.load(tmp_path / "run")
    assert run.agent.env is jaxenv.guess and not run.config["own"]
    assert runs.evaluate(run).table["agent"]["return"] > 0.9


def test_a_population_gets_a_device_for_each_core(spawn, tmp_path):
    small = ("--agent", "hierarchy", "--population", 2, "--total-steps", 100, "--episodes", 1)
    command = ("-m", "agents.cli", "train", "toys:Counter", *small, "-o", "run")
    printed = spawn(*command, devices=-1).communicate()[0]
    assert f"on {min(core_count(), 2)} x cpu" in printed


def test_a_new_built_in_agent_is_one_file(tmp_path, monkeypatch, cli):
    (tmp_path / "greedy.py").write_text(
        "from agents.pqn import PQN\n"
        "class Greedy(PQN):\n"
        "    agent_name, families = 'greedy', ('coding',)\n"
    )
    monkeypatch.setattr(agents, "__path__", [*agents.__path__, str(tmp_path)])
    monkeypatch.setitem(learners.__globals__, "built_in", built_in.__wrapped__)
    small = ("--features-only", "--total-steps", 54, "--num-envs", 2, "-o", tmp_path / "run")
    cli("train", "coding", "--agent", "greedy", *small)
    assert type(runs.load(tmp_path / "run").agent).__name__ == "Greedy"
