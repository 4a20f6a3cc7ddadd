"""The baselines against exhaustive search, and the agents and examples that are set beside them."""

import importlib.util
import itertools
import json
import tomllib
from pathlib import Path

import baselines
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import jaxenv
from agents import runs
from agents.all_actions import AllActions
from agents.cli import flags
from agents.es import ES, return_gradient
from agents.hevc import Encoder
from agents.training import fit
from jaxenv import coding, coloring
from jaxenv.suite import coloring_baselines, stream_baselines
from jaxenv.suite.episodes import Episodes
from jaxenv.suite.stream_baselines import Choices, Link

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
ROOT = Path(__file__).parents[2]


def distortion_of(choices, link, prices):
    level, total = link.full / 2, 0
    for picture, gain, price in zip(link.pictures[0], link.gains[0], prices, strict=True):
        level, size = min(level + gain, link.full), choices.sizes[picture, price]
        total += choices.distortions[picture, price] if size <= level else link.drop
        level -= size * (size <= level)
    return total


@settings(max_examples=25)
@given(st.integers(0, 2**31 - 1))
def test_hindsight_finds_the_best_prices_and_a_rule_reports_its_own(seed):
    random = np.random.RandomState(seed)
    sizes = np.sort(random.randint(4, 90, (5, 3))) / 128  # on the levels, so the search is exact
    choices = Choices(None, sizes, -np.sort(-random.uniform(0, 9, (5, 3))))
    link = Link(np.arange(5)[None], random.randint(50, size=(1, 5)) / 128, 1.0, 12.0)
    best = min(distortion_of(choices, link, p) for p in itertools.product(range(3), repeat=5))
    found = stream_baselines.hindsight(choices, link)[0]
    assert distortion_of(choices, link, found) == pytest.approx(best)
    prices, mean = stream_baselines.follow_rule(choices, link, 1, 2)
    assert distortion_of(choices, link, prices[0]) == pytest.approx(5 * mean)


def test_the_rules_fixed_policy_is_a_default_agents():
    env, params = jaxenv.make("Coding-v0")
    policy = {"params": unflatten_dict(load_file(stream_baselines.POLICY), sep="/")}
    cues = coding.cid22_dataset("test").cues
    seen = coding.Cues(None, np.insert(cues, 10, np.log(0.03), -1))
    theirs = AllActions(env).act(policy, seen, params)
    assert (stream_baselines.policy_actions(cues, 0.03, 12) == theirs).mean() > 0.999
    assert len(np.unique(theirs)) > 8


def test_no_other_coloring_of_whole_cells_earns_more():
    dataset, options = coloring.touching_cells(1, (24, 24), 8), {"index": np.zeros(200, np.int32)}
    params = coloring.Params(dataset, preset="cremi", ring_radii=3, ring_stride=1, score_all=True)
    best = coloring_baselines.baselines(params, options["index"][:1])
    labels, random = dataset.example(0)[1], np.random.RandomState(0)
    actions = best["optimum"].repeat(200, 0)
    for episode in actions[1:]:  # one or two cells take other bits
        for cell in random.randint(1, 9, random.randint(1, 3)):
            episode[1:, labels == cell] = random.randint(2, size=(5, 1))
    returns = Episodes.of(coloring, params, options).replay(actions)["return"]
    assert returns[0] >= returns.max() - 1e-5 and returns[0] > np.median(returns) + 0.01


def test_the_estimate_of_evolution_strategies_is_the_gradient():
    slope, noise = np.array([1.0, -2.0, 0.0]), np.random.RandomState(0).normal(size=(20_000, 3))
    returns = 5 + 0.1 * np.stack([noise @ slope, -noise @ slope], 1)
    np.testing.assert_allclose(return_gradient(returns, noise, 0.1), slope, atol=0.06)


def test_evolution_strategies_learn_to_keep_a_budget(optimized, tmp_path):
    env, params = jaxenv.make("CodingBudget-v0")
    run = fit(ES(env, total_steps=6_000_000, num_envs=512), params, folder=tmp_path)
    found = jaxenv.evaluate("CodingBudget-v0", run)
    assert found.score > 0.6 and found.within_budget > 0.9
    with pytest.raises(ValueError, match="cannot play this task"):
        jaxenv.evaluate("Coding-v0", run)
    assert runs.evaluate(tmp_path).score == found.score


def test_the_first_command_trains_the_standard_task_for_encode(cli, tmp_path, tiny_model, refused):
    run, steps = tmp_path / "first run", ("--total-steps", 60_000)
    printed = cli("train", "coding", *steps, "-o", run)
    assert "Coding-v0: mean of 1,312 unseen episodes" in printed and "optimum" in printed
    assert f"jaxenv encode photos/ -o coded/ --run '{run}'" in printed
    env, params = jaxenv.make("Coding-v0")
    same = fit(AllActions(env, total_steps=60_000), params)
    score = json.loads((run / "summary.json").read_text())["score"]
    assert jaxenv.evaluate("Coding-v0", same).score == score > 0.5
    assert "overlap" not in printed and (run / "episode.gif").exists()
    assert "Coding-v0" in cli("train", "coding", "-o", run, "--resume")
    assert "trained on Coding-v0" in refused("train", "CodingPaper-v0", "-o", run, "--resume")

    photo = np.random.RandomState(0).randint(256, size=(64, 64, 3), dtype=np.uint8)
    assert Encoder(run, tiny_model).encode(photo).stream
    assert runs.evaluate(run, test_data=coding.cid22_dataset("test")).figures["pictures"] == 164
    cheat = fit(AllActions(env, total_steps=1), jaxenv.make("Coding-v0", "test")[1])
    assert runs.evaluate(cheat).figures["overlap"] == 164


@pytest.mark.parametrize(
    ("given", "name", "pictures"),
    [
        ((), "Coding-v0", "7x7"),
        (("--agent", "pqn", "--sweep", "learning_rate=0.1,0.2"), "Coding-v0", "7x7"),
        (("--test-fraction", "0.25", "--preset", "default"), "Coding-v0", "7x7"),
        (("--cues-only", "--weight-range", "0.005", "1.5"), "Coding-v0", "7x7"),
        (("--test-fraction", "0.3"), "coding", "7x7"),
        (("--budget-range", "0.2", "1"), "coding", "7x7"),
        (("--sweep", "distortion_weight=0.1,0.2"), "coding", "7x7"),
        (("--features-only",), "coding", "9x9"),
        (("--distortion", "task"), "coding", "9x9"),
        (("--preset", "paper"), "coding", "9x9"),
    ],
)
def test_coding_takes_the_sample_only_for_a_setting_that_needs_it(given, name, pictures):
    task = flags.parse(["coding", *given]).task
    assert task.name == name and pictures in repr(task.params())


def test_every_task_is_listed_and_has_a_default_agent(cli, refused):
    assert [line.split()[0] for line in cli("list").splitlines()] == [*jaxenv.registered()]
    agents = [flags.parse([name]).learner.agent_name for name in jaxenv.registered()]
    assert agents == ["all-actions", "ppo", "ppo", "all-actions", *["counterfactual"] * 3]
    assert "did you mean 'CodingStream-v0'" in refused("train", "CodingStream")


@pytest.mark.parametrize(
    ("name", "words"), [("CodingStream-v0", "hindsight"), ("Coloring-v0", "segment")]
)
def test_the_other_kinds_train_by_name(name, words, cli, tmp_path):
    small = ("--widths", 8) if name == "Coloring-v0" else ("--num-envs", 8)
    assert words in cli("train", name, "--total-steps", 1, *small, "-o", tmp_path)
    assert words != "hindsight" or "price from the buffer" in cli("evaluate", tmp_path)


@pytest.mark.parametrize("name", ["ppo", "pqn"])
def test_an_example_is_one_short_file_that_learns(name, optimized):
    path = ROOT / "examples" / f"{name}.py"
    text = path.read_text(encoding="utf-8")
    assert text.count("\n") < 200 and "import agents" not in text and "from agents" not in text
    spec = importlib.util.spec_from_file_location(name, path)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    assert example.main(example.Config(total_steps=200_000)).score > 0.5


def test_our_configs_are_flags_of_the_command_and_the_script_reports_a_row(tmp_path, monkeypatch):
    for path in baselines.CONFIGS.glob("*/*.toml"):
        if "agent" in (config := tomllib.loads(path.read_text())):
            learner = flags.parse([path.parent.name, "--config", str(path)]).learner
            assert learner.agent_name == config["agent"]
    (tmp_path / "Coding-v0").mkdir()
    (tmp_path / "Coding-v0/short.toml").write_text("total_steps = 60_000\nhidden = [4]")
    monkeypatch.setattr(baselines, "CONFIGS", tmp_path)
    baselines.main(seeds=2, output=tmp_path)
    kept = sorted(tmp_path.glob("baselines/test/Coding-v0/short/*"))
    one, other = (json.loads(path.read_text()) for path in kept)
    assert one[-1]["track"] == other[-1]["track"] == "privileged"
    assert one[-1]["steps"] == 60_000 and one[0]["score"] < one[-1]["score"] != other[-1]["score"]
    assert "| short |" in (tmp_path / "baselines.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", jaxenv.registered())
def test_the_manuals_table_is_that_of_the_shipped_seeds(name):
    page = (ROOT / "docs" / "baselines.md").read_text(encoding="utf-8")
    lines = page.split(f"## {name}\n")[1].split("\n## ")[0].splitlines()
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line[:1] == "|"]
    shipped = jaxenv.suite.baselines(name)
    assert [row[0] for row in rows[2:]] == list(shipped)
    for (method, track, score, *_, seeds, steps, _), each in zip(
        rows[2:], shipped.values(), strict=True
    ):
        assert float(score.split()[0]) == pytest.approx(each.scores.mean(), abs=6e-4)
        assert (track, int(seeds), steps) == (each.track, len(each.scores), f"{each.steps:,}")
        assert (baselines.CONFIGS / name / f"{method}.toml").exists()
