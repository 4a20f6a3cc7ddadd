"""`fit` as a notebook uses it: folders, validation, sweeps, and data that does not fit."""

import dataclasses
import json
import os
import re
import shutil
import threading
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from agents import hevc, reports, runs
from agents.cli import flags
from agents.dqn import DQN
from agents.hierarchy import Hierarchy
from agents.pqn import PQN
from agents.store.config import Member
from agents.tasks import default_agent
from agents.training import fit
from agents.training.device_engine import DeviceEngine
from agents.training.feed import Feed
from jaxenv import coding
from jaxenv.core import InputError, add_reward, platform
from jaxenv.core.errors import naming
from jaxenv.suite.task import SPLITS

pytestmark = pytest.mark.filterwarnings("ignore:total_steps")
TRAIN, TEST = toys.coding_dataset(16).split()
PARAMS, HELD_OUT = (coding.Params(each, features_only=True) for each in (TRAIN, TEST))
SMALL = {"num_envs": 8, "rollout_steps": 6, "hidden": (8,), "discount": 0.0, "dueling": False}
AGENT = PQN(coding, total_steps=48 * 20, epochs=1, minibatches=2, learning_rate=0.01, **SMALL)


def quietly(agent=AGENT, params=PARAMS, **options):
    return fit(agent, params, progress=False, **options)


def but(**changes):
    return dataclasses.replace(AGENT, **changes)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    seen = []
    result = quietly(folder=tmp_path_factory.mktemp("run"), callback=seen.append)
    assert seen == result.metrics
    return result


@pytest.fixture
def folder(first, tmp_path):
    return shutil.copytree(first.folder, tmp_path / "run")


def test_a_result_and_its_folder_go_to_evaluate_and_the_encoder(first, cli, tmp_path, tiny_model):
    run, policies, metrics = runs.load(first.folder), first.policies, first.metrics
    assert jax.device_get(first).agent == first.agent
    toys.same_trees(run.policy, jax.tree.map(lambda leaf: leaf[0], policies))
    assert (
        run.agent == first.agent == but(precision="float32").resolved(PARAMS)
        and run.metrics == metrics
    )
    assert {"learning_curve.png", "summary.json"} < {path.name for path in first.folder.iterdir()}
    TEST.save(tmp_path / "test")
    table = runs.evaluate(first, test_data=TEST).table
    assert table == runs.evaluate(first.folder, test_data=tmp_path / "test").table
    play = jax.vmap(
        lambda i: AGENT.play(first.policy, jax.random.key(0), HELD_OUT, index=i)[1].reward
    )
    assert table["agent"]["return"] == pytest.approx(
        float(play(np.arange(4)).sum(1).mean()), rel=1e-4
    )
    with pytest.raises(InputError, match="give the test data"):
        runs.evaluate(first)
    coded = [
        hevc.Encoder(each, tiny_model).encode(toys.photo()) for each in (first, run, run.folder)
    ]
    assert coded[0].stream == coded[1].stream == coded[2].stream
    assert "pqn on coding: finished" in cli("inspect", first.folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agent": but(discount=0.5)}, "discount was 0.0 and is now 0.5"),
        ({"agent": but(optimizer=optax.sgd(0.5))}, "optimizer was None and is now optax"),
        ({"agent": but(env=add_reward(coding, lambda *_: 3.5))}, r"reward was None .*3\.5"),
        ({"agent": DQN(coding, **SMALL)}, "agent was pqn and is now dqn"),
        ({"agent": but(total_steps=48)}, "has trained for 960 steps"),
        (
            {"params": PARAMS.replace(distortion_weight=0.2)},
            "distortion_weight was 0.1 and is now 0.2",
        ),
        ({"params": HELD_OUT}, "the data's fingerprint was"),
        ({"validation": HELD_OUT}, "the validation data was None"),
        ({"seeds": 2}, "seeds was 1 and is now 2"),
        ({"sweep": {"learning_rate": [1e-3]}}, "sweep was"),
        ({"init": {"other": np.ones(1)}}, "did not start from this policy"),
    ],
)
def test_a_folder_that_holds_another_run_is_refused_and_kept(folder, options, message):
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match=message):
        quietly(folder=folder, **options)
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_resumes_as_it_is_and_trains_further_when_asked(first, folder):
    again = quietly(folder=folder, callback=lambda _: pytest.fail("it trained again"))
    toys.same_trees((again.policies, again.metrics), (first.policies, first.metrics))
    further = quietly(but(total_steps=48 * 30), folder=folder)
    assert further.metrics[:20] == first.metrics
    assert [row["step"] for row in further.metrics] == [*range(48, 1441, 48)]
    toys.same_trees(runs.load(folder).policy, further.policy)
    assert not np.array_equal(*(jax.tree.leaves(each.policy)[0] for each in (first, further)))
    shutil.rmtree(folder / "checkpoints")
    toys.same_trees(quietly(but(total_steps=48 * 30), folder=folder).policies, further.policies)
    with pytest.raises(InputError, match="no checkpoint to go on from"):
        quietly(but(total_steps=48 * 40), folder=folder)


def test_the_precision_that_was_resolved_outlives_a_change_of_platform(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "tpu")
    quietly(params=coding.Params(TRAIN, features_only=True), folder=tmp_path)
    monkeypatch.setenv("JAXENV_TUNE_FOR", "cpu")
    further = quietly(but(total_steps=48 * 21), folder=tmp_path)
    assert further.agent.precision == runs.load(tmp_path).agent.precision == "bfloat16"


@pytest.mark.parametrize(("rows", "is_small"), [(8, True), (2**15, False)])
def test_only_a_loop_of_small_products_keeps_to_one_thread(rows, is_small):
    def loop(x):
        return jax.lax.fori_loop(0, 3, lambda _, x: jax.jit(jnp.dot)(x, jnp.eye(8)), x)

    options = platform.loop_options(jax.make_jaxpr(loop)(jnp.ones((rows, 8))).jaxpr)
    assert bool(options) == is_small
    assert jax.jit(loop, compiler_options=options)(jnp.ones((rows, 8))).min() == 1


def test_fine_tuning_starts_from_the_given_policy(first):
    frozen = DQN(coding, total_steps=48, optimizer=optax.set_to_zero(), capacity=96, **SMALL)
    for init in (first.policy, first, first.folder):
        toys.same_trees(quietly(frozen, init=init).policy, first.policy)
    with pytest.raises(InputError, match=r"Dense_0/bias is \(8,\) there, and \(9,\) here"):
        quietly(but(hidden=(9,)), init=first)


@dataclass(frozen=True, kw_only=True)
class Peaking(PQN):
    """Counts its updates in a weight, and is scored best after six."""

    def update(self, state, params):
        after, metrics = super().update(state, params)
        after.policy["params"]["Dense_0"]["bias"] = (
            0 * state.policy["params"]["Dense_0"]["bias"] + after.updates
        )
        return after, metrics

    def validation_score(self, policy, key, params):
        return -abs(policy["params"]["Dense_0"]["bias"][0] - 6)


def test_the_best_policy_is_kept_through_an_interruption(tmp_path):
    def stop(row):
        if row["step"] == 48 * 12:
            raise KeyboardInterrupt

    agent = Peaking(coding, total_steps=48 * 20, **SMALL)
    options = {"validation": HELD_OUT, "folder": tmp_path, "checkpoint_seconds": 0}
    with pytest.raises(KeyboardInterrupt):
        quietly(agent, callback=stop, **options)
    result = quietly(agent, **options)
    scores = [row["validation"] for row in result.metrics]
    assert scores[1::2] == [-abs(n - 6) for n in range(2, 21, 2)] and not any(scores[::2])
    assert runs.load(tmp_path, agent=Peaking).policy["params"]["Dense_0"]["bias"][0] == 6
    assert json.loads((tmp_path / "summary.json").read_text())["members"][0]["policy_step"] == 288
    (curve,) = (axis.lines[0] for axis in result.plot().axes if axis.get_title() == "validation")
    assert curve.get_ydata().tolist() == scores[1::2]


@pytest.mark.parametrize(("last", "kept"), [(0.86, 10), (0.84, 4)])
def test_the_last_policy_wins_unless_a_task_score_beats_it_clearly(last, kept):
    class Scored(Peaking):
        def task_score(self, policy, params):
            return {4: 0.9, 5: 0.895, 10: last}.get(int(policy["params"]["Dense_0"]["bias"][0]), 0)

    run = quietly(Scored(coding, total_steps=480, **SMALL), validation=HELD_OUT)
    assert run.policy["params"]["Dense_0"]["bias"][0] == kept


def test_the_command_validates_on_data_that_neither_trains_nor_tests(tmp_path):
    sources = [str(i // 2) for i in range(60)]
    coding.Dataset.from_arrays(**toys.coding_arrays(60, (1, 1)), sources=sources).save(
        tmp_path / "d"
    )
    task = flags.parse(["coding", "--data", str(tmp_path / "d")]).task
    train, validation, test = ({*task.params(split).source.groups()} for split in SPLITS)
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (
        20,
        2,
        8,
        30,
    )
    assert (len(task.params()), len(task.params("validation"))) == (40, 4)


def test_members_start_in_turn_as_two_batches_of_orthogonal_weights_can_deadlock(monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", "gpu")  # which trains them in one vmap
    engine = DeviceEngine(AGENT.resolved(PARAMS), PARAMS, [Member(k, {}) for k in range(3)])
    text = engine._traced["init"].lower().as_text()
    assert set(re.findall(r'geqrf.*num_batch_dims = "(\d)"', text)) == {"0"}


def test_a_second_fit_is_not_traced_again_unless_a_users_code_may_have_changed(first, monkeypatch):
    price = [0.0]
    own = but(env=add_reward(coding, lambda *_: price[0]), total_steps=96)
    rewards = [quietly(own).metrics[0]["reward"]]
    price[0] = 5.0
    assert quietly(own).metrics[0]["reward"] == pytest.approx(rewards[0] + 5)
    quietly()
    monkeypatch.setattr(PQN, "update", None)
    toys.same_trees(quietly().policy, first.policy)
    dearer = quietly(params=PARAMS.replace(distortion_weight=3.0))
    assert dearer.metrics[0]["reward"] < first.metrics[0]["reward"]


def test_each_member_of_a_sweep_is_the_run_that_it_would_be_alone(first, tmp_path):
    sweep = {"learning_rate": [0.01, 1e-9], "distortion_weight": [0.1, 0.3]}
    result = quietly(seeds=2, sweep=sweep, validation=HELD_OUT, folder=tmp_path)
    assert len(result.members) == 8 and result.members[3] == (
        1,
        {"learning_rate": 0.01, "distortion_weight": 0.3},
    )
    other = quietly(params=PARAMS.replace(distortion_weight=0.3), seed=1)
    for i, alone in ((0, first), (3, other)):
        losses = ([row["loss"] for row in rows] for rows in (result.metrics[i::8], alone.metrics))
        np.testing.assert_allclose(*losses, rtol=1e-3)
    toys.same_trees(jax.tree.map(lambda leaf: leaf[0], quietly(seeds=3).policies), first.policy)
    best = result.best(distortion_weight=0.3)
    assert best.agent.learning_rate == 0.01 and best.params.distortion_weight == np.float32(0.3)
    assert best.scores == [max(result.scores[i] for i in (2, 3, 6, 7))]
    stored = runs.load(tmp_path).best(distortion_weight=0.3)
    toys.same_trees(stored.policy, best.policy)
    for each in (best, stored):
        scored = runs.evaluate(each, test_data=TEST).table["agent"]["return"]
        assert scored == pytest.approx(best.scores[0], rel=1e-4)
    with pytest.warns(UserWarning, match="changes the reward"):
        result.best()
    tables = reports.report([tmp_path]).tables
    assert list(tables) == [f"coding, distortion_weight {w}" for w in (0.1, 0.3)]
    table = tables["coding, distortion_weight 0.3"]
    assert len(table) == 2 and all(row["seeds"] == 2 for row in table.values())
    turned = dict(reversed(sweep.items()))
    again = quietly(seeds=2, sweep=turned, validation=HELD_OUT, folder=tmp_path)
    assert (again.members, again.scores) == (result.members, result.scores)
    assert table[f"{tmp_path} learning_rate=0.01, distortion_weight=0.3"]["best validation"][
        0
    ] == pytest.approx(np.mean(result.scores[2:4]))


@pytest.mark.parametrize(
    ("agent", "sweep"),
    [
        (
            DQN(coding, total_steps=480, capacity=96, learning_starts=1, **SMALL),
            {"discount": [0, 0.9]},
        ),
        (Hierarchy(coding, total_steps=40, rollout_steps=20, layers=1), {"policy_rate": [0.1, 9]}),
        (but(optimizer=optax.lion), {"learning_rate": [1e-3, 1e-2]}),
    ],
)
def test_other_settings_sweep_too(agent, sweep):
    leaves = jax.tree.leaves(quietly(agent, sweep=sweep).policies)
    assert not all(np.allclose(leaf[0], leaf[1]) for leaf in leaves)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"learning_rat": [1]}, "did you mean 'learning_rate'"),
        ({"learning_rate": [-1]}, "must be above 0"),
        ({"learning_rate": []}, "needs a list of numbers"),
        ({"distortion_weight": [np.nan]}, "finite number"),
        ({"num_envs": [8, 16]}, "cannot sweep num_envs"),
        ({"epochs": [1, 2]}, "cannot sweep epochs"),
        ({"dueling": [0, 1]}, "cannot sweep dueling"),
    ],
)
def test_a_bad_sweep_is_explained(sweep, message):
    with pytest.raises(InputError, match=message):
        quietly(sweep=sweep)


def test_the_interval_is_students():
    """With two degrees of freedom, t is 4.303 in the tables."""
    assert reports.interval(np.array([1.0, 2, 3])) == pytest.approx((2, 4.303 / 3**0.5), rel=1e-3)


@pytest.mark.parametrize("name", ["[2026] lab", os.fsdecode(b"caf\xe9")])
def test_a_run_opens_and_goes_on_under_any_folder_name(first, tmp_path, name):
    quietly(but(total_steps=48), folder=tmp_path / name)
    toys.same_trees(quietly(folder=tmp_path / name).policy, runs.load(tmp_path / name).policy)


def test_of_several_seeds_the_best_is_used_and_named(tmp_path, tiny_model):
    result = quietly(seeds=3, validation=HELD_OUT, folder=tmp_path)
    best = int(np.argmax(result.scores))
    assert best and f"is seed {best}" in repr(result)
    for policy in (result.policy, runs.load(tmp_path).policy):
        toys.same_trees(policy, jax.tree.map(lambda leaf: leaf[best], result.policies))
    with pytest.warns(UserWarning, match=f"using seed {best}"):
        toys.same_trees(hevc.Encoder(tmp_path, tiny_model).run.policy, result.policy)
    assert f"that of seed {best}" in runs.evaluate(result, test_data=TEST).notes[0]


@pytest.mark.parametrize("suffix", ["png", "pdf", "svg"])
def test_a_report_replaces_only_a_report(first, tmp_path, cli, refused, suffix):
    command = ("report", first.folder, "-o", path := tmp_path / f"figure.{suffix}")
    shutil.copy(first.folder / "learning_curve.png", path)
    assert "--overwrite" in refused(*command)
    cli(*command, "--overwrite"), cli(*command)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": None}, "its seeds is null"),
        ({"settings": {"total_steps": 9, "discount": "high"}}, "discount must be like 0.99"),
    ],
)
def test_a_damaged_config_is_named_and_our_own_faults_are_not(folder, change, message):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(InputError, match=f"config.json: {message}"):
        runs.load(folder)
    with pytest.raises(KeyError), naming(path):
        _ = {}["ours"]


def test_one_update_warns_and_still_draws_a_point():
    with pytest.warns(UserWarning, match="only 1 updates"):
        result = quietly(but(total_steps=1))
    assert all(axis.lines[0].get_marker() == "o" for axis in result.plot().axes)


@settings(max_examples=15)
@given(st.integers(2, 11), st.integers(0, 99))
def test_parts_go_through_all_of_the_data_evenly_within_the_memory(fits, seed):
    feed = Feed(PARAMS, (fits + 0.5) * PARAMS.source.row_bytes / 1e9, seed)
    assert 2 * feed.rows <= fits and len(feed.layout) == feed.rows
    counts = np.bincount(np.hstack([feed.rows_of(part)[0] for part in range(12)]))
    assert counts.tolist() == [feed.rows] * 12
    np.testing.assert_array_equal(
        feed.part(3).data.bpp, TRAIN.bpp[feed.rows_of(3)[0]].swapaxes(1, 2)
    )


def test_a_file_trains_in_parts_that_are_read_ahead_and_resumes_exactly(tmp_path, monkeypatch):
    TRAIN.save(tmp_path / "data")
    params, reads, read = coding.Params(tmp_path / "data"), [], coding.params.read_rows

    def noting(header, rows):
        reads.append((threading.current_thread() is threading.main_thread(), rows.tolist()))
        return read(header, rows)

    def stop(row):
        if row["step"] == 48 * 8:
            raise KeyboardInterrupt

    options = {"data_memory": 6.5 * params.source.row_bytes / 1e9, "checkpoint_seconds": 0}
    monkeypatch.setattr(coding.params, "read_rows", noting)
    whole = quietly(params=params, **options)
    assert [on_main for on_main, _ in reads] == [True] + [False] * 9
    assert (
        all(len(rows) == 3 for _, rows in reads)
        and len({r for _, rows in reads for r in rows}) == 12
    )
    with pytest.raises(KeyboardInterrupt):
        quietly(params=params, folder=tmp_path / "run", callback=stop, **options)
    resumed = quietly(params=params, folder=tmp_path / "run", **options)
    toys.same_trees(resumed.policy, whole.policy)
    assert toys.untimed(resumed.metrics) == toys.untimed(whole.metrics)
    with pytest.raises(InputError, match="must hold two examples"):
        quietly(params=params, data_memory=1e-9)


@pytest.mark.parametrize("devices", [1, 256])
@pytest.mark.parametrize("pictures", [20, 180, 10**6])
def test_default_sizes_suit_the_platform_and_give_enough_updates(tuned_for, devices, pictures):
    params = PARAMS.with_source(dataclasses.replace(PARAMS.source, count=pictures))
    agent = PQN(coding).resolved(params, devices).rounded_for(devices)
    assert agent.num_updates(params) >= 50
    if pictures == 10**6:
        each = {"cpu": 0, "gpu": 4096, "tpu": 1024}[tuned_for]
        assert agent.num_envs == max(each * devices, 128, devices)
        assert tuned_for == "cpu" or agent.total_steps >= 6 * pictures
    huge = default_agent("coding", params, num_envs=65_536)
    assert huge.num_envs == 65_536 and huge.num_updates(params) >= 50
    assert default_agent("coding", params, total_steps=7).total_steps == 7


def test_importing_and_saving_change_nothing_global(spawn):
    script = """
import logging, signal, sys, warnings
import jax, flax, optax, orbax.checkpoint, PIL.Image, tifffile, matplotlib.figure
import scipy.sparse, scipy.special
import numpy as np

def state():
    loggers = [logging.getLogger(name) for name in ("", "absl", "asyncio", "tifffile")]
    logs = [(each.level, list(each.handlers), list(each.filters)) for each in loggers]
    hooks = sys.unraisablehook, signal.getsignal(signal.SIGTERM), warnings.showwarning
    return logs, hooks, list(warnings.filters), dict(jax.config.values), list(sys.path)

before = state()
import toys
from agents import runs
from agents.pqn import PQN
from agents.training import fit
from jaxenv.coloring import read_stacks
from jaxenv.io.images import read_rgb
agent = PQN(toys.Counter(), total_steps=50, num_envs=1, rollout_steps=1, minibatches=1)
fit(agent, None, folder="run")
runs.load("run", env=toys.Counter).policy
tifffile.imwrite("a.tif", np.zeros((4, 4), np.uint8))
read_stacks("a.tif"), read_rgb("a.tif")
for old, new in zip(before, state()):
    assert old == new, (old, new)
"""
    toys.finished(spawn("-c", script))
