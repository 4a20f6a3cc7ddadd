"""A standard score is never wrong, and never called standard when it is not."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from scipy import stats

import jaxenv
from agents import reports, runs
from agents.all_actions import AllActions
from agents.es import ES
from agents.ppo import PPO
from agents.pqn import PQN
from agents.reports.ranking import difference
from agents.tasks import default_agent
from agents.training import fit
from jaxenv import coding
from jaxenv.core import InputError
from jaxenv.suite import evaluation, registry

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
SHORT = {"total_steps": 6000, "hidden": (8,)}


def perfect(key, seen):
    return jnp.int32(seen[0] > 0)


@pytest.fixture(scope="module")
def two_seeds(tmp_path_factory):
    env, params = jaxenv.make("Coding-v0")
    return fit(PPO(env, **SHORT), params, seeds=2, folder=tmp_path_factory.mktemp("run"))


@pytest.mark.parametrize("optimum", [perfect, 1.0])
def test_a_perfect_policy_scores_1_where_reset_draws_from_its_key(optimum):
    jaxenv.register("Guess-v0", toys.Guess(), optimum=optimum)
    found = jaxenv.evaluate("Guess-v0", perfect)
    assert (found.score, found.mean_return, found.is_standard) == (1, 1, True)
    always, others = (jaxenv.evaluate("Guess-v0", lambda *_: 1, split=k) for k in ("test", "train"))
    assert abs(always.score) < 0.2 and (always.returns != others.returns).any()


def test_a_registered_task_is_trained_scored_and_resumed_by_name(
    tmp_path, monkeypatch, cli, refused
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "guessing.py").write_text(
        "import jaxenv, toys\njaxenv.register('Guess-v1', toys.Guess(), optimum=1.0, budget=30_000)"
    )
    assert "Guess-v1: mean of 256" in cli("train", "guessing:Guess-v1", "--hidden", 8, "-o", "run")
    found = runs.evaluate("run")
    assert found.score > 0.9 and found.is_standard and runs.load("run").config["steps"] <= 30_000
    more = cli("train", "Guess-v1", "-o", "run", "--resume", "--total-steps", 40_000)
    assert "beyond the budget of 30,000" in more
    del registry.TASKS["Guess-v1"]
    assert "--env MODULE:Guess-v1" in refused("evaluate", "run")


@pytest.mark.parametrize("name", ["Coding-v0", "Guess", "mine:Guess-v0"])
def test_a_name_must_be_new_and_have_a_version(name):
    with pytest.raises(InputError, match="needs a new name"):
        jaxenv.register(name, toys.Guess())


@pytest.mark.parametrize("name", jaxenv.registered())
def test_the_splits_share_nothing_and_every_agent_keeps_to_the_budget(name, monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "gpu")  # which elsewhere gets a larger batch
    splits = [{*jaxenv.make(name, k)[1].source.hashes()} for k in ("train", "validation", "test")]
    assert not any(a & b for a, b in itertools.combinations(splits, 2))
    env, params = jaxenv.make(name)
    budget = 3_000_000 if name in jaxenv.registered()[:3] else 100_000
    others = ("supervised", "pixel-a2c") if "Coloring" in name else ("ppo", "pqn", "dqn", "es")
    for agent in (default_agent(name, params, each) for each in (None, *others)):
        batch = agent.steps_per_update(params)
        assert agent.total_steps == env.budget == budget
        assert 0 <= budget - agent.num_updates(params) * batch < min(batch, budget / 50)


def test_only_the_test_split_is_standard():
    found = jaxenv.evaluate("Coding-v0", lambda *_: 5, split="validation")
    assert not found.is_standard and "the validation split" in str(found)
    assert found.mean_return != jaxenv.evaluate("Coding-v0", lambda *_: 5).mean_return


def test_a_run_of_several_seeds_is_scored_by_their_mean(two_seeds):
    found = jaxenv.evaluate("Coding-v0", two_seeds)
    each = [row["score"] for row in found.each]
    assert each[0] != each[1] and found.score == pytest.approx(np.mean(each))
    assert found.episode_scores.mean(1) == pytest.approx(each, abs=1e-5)
    assert found.is_standard and found.track == "rewards only"
    assert runs.evaluate(two_seeds.folder).table["agent"] == found.table["policy"]


def test_what_breaks_a_rule_is_said(two_seeds):
    env, params = jaxenv.make("Coding-v0")
    other = coding.Params(coding.cid22_dataset().subset([0, 1]))
    other = other.with_data(jax.tree.map(lambda x: x + 1, other.data))
    for words, trained, options in [
        ("overlap with the training data", jaxenv.make("Coding-v0", "test")[1], {}),
        ("other data", other, {}),
        ("started from another policy", params, {"init": two_seeds}),
    ]:
        run = fit(PPO(env, num_envs=120, **SHORT), trained, **options)
        (caveat,) = jaxenv.evaluate("Coding-v0", run).caveats
        assert words in caveat


def test_a_run_knows_its_track_though_its_agent_does_not_say():
    env, params = jaxenv.make("Coding-v0")
    for _ in range(2):  # the second is not traced
        assert fit(AllActions(env, **SHORT), params).config["track"] == "privileged"


@pytest.mark.parametrize("how", ["make", "replace", "sweep"])
def test_a_changed_task_is_stored_and_scored_as_that(how, tmp_path):
    env, params = jaxenv.make("CodingStream-v0", length=1, link_rate=1.0 if how == "make" else 0.25)
    sweep = {"link_rate": [1.0]} if how == "sweep" else None
    params = params.replace(link_rate=1.0) if how == "replace" else params
    run = fit(ES(env, total_steps=98, num_envs=2), params, sweep=sweep, folder=tmp_path)
    found = runs.evaluate(tmp_path)
    assert found.changes == {"length": 1, "link_rate": 1} and not found.is_standard
    assert found.score == jaxenv.evaluate(env, run, link_rate=1.0).score


def test_a_sweep_does_not_keep_the_easiest_reward(refused):
    assert "fixes its link_rate" in refused("train", "CodingStream-v0", "--sweep", "link_rate=1,2")
    params = coding.Params(coding.cid22_dataset("test"), distortion_weight=0.1)
    run = fit(PQN(coding, **SHORT), params, sweep={"distortion_weight": [1.0, 0.01]})
    with pytest.warns(UserWarning, match="its first value is taken"):
        assert run.best_member.settings == {"distortion_weight": 1} and np.argmax(run.scores) == 1


@pytest.mark.parametrize("name", ["CodingBudget-v0", "CodingPaper-v0", "Coloring-v0"])
def test_a_run_that_cannot_play_a_task_is_refused(name):
    with pytest.raises(InputError, match="cannot play"):
        jaxenv.evaluate(name, runs.shipped())


def test_a_policy_that_tracing_would_freeze_is_refused_and_plays_on_the_host():
    class Counter:
        step = 0

        def reset(self):
            self.step = 0

        def __call__(self, key, seen):
            self.step += 1
            return 2 if self.step == 1 else 10

    random = np.random.default_rng(0)
    for policy in (Counter(), lambda *_: random.integers(12), lambda _, x: int(x.features[0] > 0)):
        with pytest.raises(InputError, match="jit=False"):
            jaxenv.evaluate("CodingPaper-v0", policy)
    traced = jaxenv.evaluate("CodingPaper-v0", lambda _, x, t: (2 + 8 * (t > 0), t + 1), memory=0)
    np.testing.assert_array_equal(
        jaxenv.evaluate("CodingPaper-v0", Counter(), jit=False).returns, traced.returns
    )

    def listing(key, seen, earlier):
        earlier.append(seen)
        return 2 if len(earlier) == 1 else 10, earlier

    assert jaxenv.evaluate("CodingPaper-v0", listing, memory=[], jit=False).score == traced.score


def test_nan_weights_are_not_action_0():
    weights = jnp.full((11, 12), jnp.nan)
    with pytest.raises(InputError, match="hold NaN"):
        jaxenv.evaluate("Coding-v0", jax.jit(lambda _, x: (x.features @ weights).argmax()))


def test_the_score_does_not_depend_on_jaxs_generator_or_on_edits_of_the_data():
    def score():
        registry.TASKS["Coding-v0"].cache.clear()
        policy = lambda key, x: jax.random.randint(key, (), 2, 5) + (x.features[0] > 0)  # noqa: E731
        return jaxenv.evaluate("Coding-v0", policy).score

    before = score()
    coding.cid22_dataset("test").cues[:] = 0
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        assert score() == before


def test_an_interval_covers_the_truth_where_episodes_share_their_photos():
    random, covered, widths = np.random.RandomState(0), 0, []
    for _ in range(300):
        groups = random.permutation(np.arange(4096) % 41).reshape(256, 16)
        values = random.normal(size=41)[groups].mean(1) + random.normal(0, 0.2, 256)
        low, high = evaluation.interval(values, groups)
        covered, widths = covered + (low < 0 < high), [*widths, high - low]
    assert covered > 0.88 * 300 and np.mean(widths) == pytest.approx(4.04 / 41**0.5, 0.15)


def test_the_interquartile_mean_is_scipys_and_its_interval_follows_the_seeds():
    scores = np.random.RandomState(0).normal([[0], [1], [2]], 0.3, (3, 8))
    mean, low, high = reports.interquartile_mean(scores)
    assert mean == pytest.approx(stats.trim_mean(scores, 0.25, None)) and low < mean < high
    assert high - low < 0.4  # the tasks' own differences are not drawn again
    assert reports.interquartile_mean([[0] * 2, [1] * 10])[0] == pytest.approx(0.5)


def test_two_methods_are_compared_on_the_same_episodes():
    hard = np.random.RandomState(0).normal(size=(1, 50))
    ahead, half = difference(hard, hard + 0.1 + hard[:, ::-1] / 100, np.arange(50)[:, None])
    assert ahead == pytest.approx(0.1, abs=0.01) and half < 0.01


def test_report_scores_ranks_and_compares_what_fit_left(two_seeds, tmp_path, cli):
    env, params = jaxenv.make("Coding-v0")
    other = fit(PQN(env, **SHORT), params, folder=tmp_path / "pqn")
    overview = reports.report([two_seeds.folder, other.folder], ["ours", "theirs"])
    scores = [runs.evaluate(run).score for run in (two_seeds, other)]
    assert [row["test score"][0] for row in overview.table.values()] == pytest.approx(scores)
    assert overview.ranking["ours (rewards only)"]["IQM"][0] == pytest.approx(scores[0])
    ((ahead, _),) = overview.differences["Coding-v0"].values()
    assert ahead == pytest.approx(scores[1] - scores[0], abs=1e-5)
    printed = cli("report", two_seeds.folder, other.folder, "-o", tmp_path / "both.png")
    assert "On the same episodes" in printed and "pqn total_steps=6000" in printed
