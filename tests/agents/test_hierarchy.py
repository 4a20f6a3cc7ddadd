import functools
import itertools
import signal
import threading

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toys
from gymnasium.envs.classic_control import CartPoleEnv
from hypothesis import given
from hypothesis import strategies as st

from agents.hierarchy import Hierarchy, Input, Layers, Runner, codes, history
from agents.hierarchy.image import ImageEncoder
from agents.hierarchy.screen import Screen
from agents.training import TrainingError, fit
from jaxenv.adapters.gymnax import from_gymnax
from jaxenv.core import Box, Discrete, InputError, MultiBinary
from jaxenv.sequences.sprites import Scene

KEY = jax.random.key(0)


def test_observation_codes_on_worked_examples():
    space = Box(np.array([-1, 0, 0, -np.inf, -2e5]), np.array([1, 10, 10, np.inf, 0]), (5,))
    assert codes.observation_grid(space) == (3, 3, 32)
    assert codes.encode([0, 10, -3, 1, -0.5], space).tolist() == [16, 31, 0, 27, 8, 0, 0, 0, 0]
    assert codes.encode([9, 1, 5, np.inf, -0.5], space, 32, 2)[:5].tolist() == [31, 3, 16, 31, 4]
    assert codes.observation_grid(Discrete(7)) == codes.action_grid(Discrete(7)) == (1, 1, 7)
    assert codes.encode(5, Discrete(7)).tolist() == [5]


def test_action_codes_on_worked_examples():
    vector, matrix = Box(-2, np.array([2, 13, 1]), (3,)), Box(0, 30, (2, 3))
    assert (codes.action_grid(vector), codes.action_grid(matrix)) == ((2, 2, 16), (2, 3, 16))
    np.testing.assert_allclose(codes.decode(jnp.array([0, 7, 15, 3]), vector), [-2, 5, 1], 1e-6)
    np.testing.assert_allclose(codes.decode(jnp.arange(6), matrix), [[0, 2, 4], [6, 8, 10]], 1e-6)


@pytest.mark.parametrize("shape", [(60, 90), (90, 50, 3)])
def test_an_image_column_answers_only_to_its_own_patch(shape):
    space = Box(0, 255, shape, np.uint8)
    encoder, image = ImageEncoder(space, 0.5, 8), np.zeros(shape, np.uint8)
    assert codes.observation_grid(space) == (8, 8, 16) and encoder.size == (
        shape[0] / 2,
        shape[1] / 2,
    )
    weights, dark = encoder.step(encoder.init(KEY), image, False)
    image[:12, -12:] = 255
    changed = (encoder.step(weights, image, False)[1] != dark).reshape(8, 8)
    assert changed[:2, -2:].any() and not changed[-2:].any() and not changed[:, :2].any()


def test_an_unsupported_space_is_named():
    with pytest.raises(InputError, match="MultiBinary action space"):
        codes.action_grid(MultiBinary((3, 3)))
    with pytest.raises(InputError, match=r"Box observation space of shape \(4, 4, 9\)"):
        codes.observation_grid(Box(0, 1, (4, 4, 9)))
    with pytest.raises(InputError, match="Tuple space"):
        Runner("Blackjack-v1")


@pytest.mark.parametrize(
    ("layers", "delay", "recalls"), [(1, 1, False), (2, 1, True), (3, 3, True)]
)
def test_more_layers_recall_a_cue_across_a_delay(layers, delay, recalls):
    """A trial is a cue (1 or 2), blanks, a prompt (3), the answer (the cue + 3), and a pause."""
    random, symbols = np.random.RandomState(0), []
    for cue in random.randint(1, 3, 500):
        symbols += [cue, *[0] * (delay - 1), 3, cue + 3, *[0] * random.randint(1, 3)]
    stack, symbols = Layers((Input((1, 1, 6)),), layers=layers), np.array(symbols)
    chances = jax.lax.scan(lambda state, s: stack.step(state, [s]), stack.init(KEY), symbols)[1][0]
    prompts = np.flatnonzero(symbols == 3)[-200:]
    accuracy = np.mean(chances[prompts, 0].argmax(-1) == symbols[prompts + 1])
    assert accuracy > 0.95 if recalls else accuracy < 0.62


@pytest.mark.parametrize(
    ("name", "steps", "options", "bar"),
    [
        ("CartPole-v1", 10_000, {"reward_scale": 0, "terminal_reward": -10}, 100),
        ("Pendulum-v1", 50_000, {}, -900),
        ("Catch-bsuite", 10_000, {}, -0.3),
    ],
)
@pytest.mark.usefixtures("optimized")
def test_it_learns(name, steps, options, bar):
    """Random play scores about 22, -1,230 and -0.6."""
    pytest.importorskip("gymnax")
    from jaxenv.adapters.gymnax import from_gymnax

    env, params = from_gymnax(name)
    agent = Hierarchy(env, total_steps=steps, rollout_steps=steps // 4, layers=1, **options)
    assert jax.jit(agent.train)(KEY, params)[1]["return"][-1] > bar


@given(seed=st.integers(0, 9999), steps=st.integers(1, 40))
def test_a_replayed_return_stops_at_ends_gaps_and_the_newest_step(seed, steps):
    random = np.random.RandomState(seed)
    rewards = random.randn(40).astype(np.float32)
    ended, cut, skipped = random.rand(3, 40) < 0.15
    skipped[steps:], skipped[0] = True, False
    past, drawn = _replayed(
        history.Step(*[np.arange(40)[:, None]] * 2, rewards, ended, cut), ~skipped
    )
    held = np.flatnonzero(~skipped)[-16:]
    assert set(np.ravel(drawn.seen)) == set(held)
    for first, action, reward, discount, later, is_known in zip(*drawn, strict=True):
        now, total, worth = first[0], 0, 1
        while worth and now + 1 in held and (ended[now + 1] or not cut[now + 1]):
            now += 1
            total, worth = total + worth * rewards[now], 0.5 * worth * (not ended[now])
        assert (is_known, later, discount) == (now > first, now, pytest.approx(worth))
        unit = past.power**0.5
        assert reward * unit == pytest.approx(np.clip(total, -5 * unit, 5 * unit), abs=1e-5)
        assert not is_known or action == first + 1


def test_one_disaster_barely_changes_the_unit_of_a_return():
    rewards, ends = np.append(np.ones(999, np.float32), np.float32(-1e6)), np.ones(1000, bool)
    steps = history.Step(*[np.zeros((1000, 1), int)] * 2, rewards, ends, ~ends)
    past, drawn = _replayed(steps, ends)
    assert past.power == pytest.approx(1.024) and drawn.reward.min() == -5


def _replayed(steps, learn):
    return jax.device_get(_noted_and_drawn(steps, learn, 1.0))


@jax.jit
def _noted_and_drawn(steps, learn, trace_decay):
    def note(past, each):
        return history.noted(past, each[0], 0.5, each[1]), None

    past = jax.lax.scan(note, history.empty(16, 1, 1, 40), (steps, learn))[0]
    return past, history.drawn(past, 256, 0.5, trace_decay)


def test_a_replay_looks_further_with_the_chance_of_lambda():
    never = np.zeros(40, bool)
    steps = history.Step(*[np.arange(40)[:, None]] * 2, np.ones(40, np.float32), never, never)
    drawn = _noted_and_drawn(steps, ~never, 0.6)[1]
    ahead = np.ravel(drawn.later - drawn.seen)[np.ravel(drawn.seen) < 36]
    assert [np.mean(ahead > n) for n in range(3)] == pytest.approx([1, 0.6, 0.36], abs=0.04)


def test_an_atari_screen_is_read_as_its_sprites_which_the_policy_keeps():
    pytest.importorskip("ale_py")
    runner = Runner("ALE/Pong-v5", layers=1, hidden=(2, 2, 4))
    screen, rows = Screen(Scene(**runner.policy["scene"])), []
    assert screen.space.shape == (11,)
    for _ in range(60):
        runner.step()
        rows.append([*screen.read(runner.observation), runner.env.unwrapped.ale.getRAM()[49]])
    *_, x, _, _, _, move = np.array(rows)[20:45, :8].T
    assert np.corrcoef(x, np.array(rows)[20:45, -1])[0, 1] > 0.99
    np.testing.assert_allclose(move[1:], np.diff(x) * 80 / 12, atol=1e-4)
    toys.same_trees(
        Runner(runner.env, policy=runner.policy, layers=1, hidden=(2, 2, 4)).policy, runner.policy
    )
    assert "image0" in Runner(runner.env, sprites=False, layers=1, hidden=(2, 2, 4)).policy


def test_a_nan_observation_is_reported_and_never_reaches_the_weights():
    agent = Hierarchy(toys.Counter(5, nan_at=2), total_steps=20, rollout_steps=10, population=2)
    policy = jax.jit(agent.train)(KEY, None)[0].policy
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(policy))
    assert policy["input1"].any()
    with pytest.raises(TrainingError, match="NaN observation"):
        fit(agent, None, progress=False)
    env = gymnasium.make("CartPole-v1")
    broken = gymnasium.wrappers.TransformObservation(env, lambda x: x * np.nan, None)
    with pytest.raises(InputError, match="NaN observation"):
        Runner(broken).step()


def test_the_runner_on_the_host_shapes_rewards_and_can_stop_learning():
    runner = Runner("CartPole-v1", reward_scale=2, layers=1, preprocess=lambda seen: seen[2:])
    for _ in range(9):  # the actor replays at every eighth step
        runner.step()
    assert runner.average_reward == pytest.approx(2 * (1 - 0.99**8), rel=1e-4)
    before = runner.policy
    while len(runner.episodes) < 3:
        runner.step(learn=False)
    toys.same_trees(runner.policy, before)
    assert before["input1"].any()


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1", "FrozenLake-v1"])
def test_a_run_is_so_many_steps(name):
    looped, stepped = (
        Runner(gymnasium.make(name, max_episode_steps=9), layers=1, terminal_reward=-1)
        for _ in range(2)
    )
    rewards = [*looped.run(20), *looped.run(10)]
    np.testing.assert_allclose(rewards, [stepped.step() for _ in range(30)])
    assert looped.episodes == stepped.episodes
    assert len(looped.episodes) >= 3
    np.testing.assert_array_equal(looped.observation, stepped.observation)
    close = functools.partial(np.testing.assert_allclose, atol=1e-4)
    jax.tree.map(close, looped.state, stepped.state)


def test_a_run_stops_at_the_environments_own_error_and_can_go_on():
    faults = []

    def seen(observation):
        calls.append(observation)
        if faults and len(calls) == 4:
            return faults.pop()(observation)
        return observation

    calls = []
    env = gymnasium.wrappers.TransformObservation(gymnasium.make("Pendulum-v1"), seen, None)
    runner = Runner(env, layers=1)
    for fault, error in (
        (lambda _: {}["key"], KeyError),
        (lambda observation: observation[:1], ValueError),
        (lambda observation: observation * np.nan, InputError),
    ):
        runner.observation = env.reset()[0]
        calls[:], faults[:] = [], [fault]
        with pytest.raises(error):
            runner.run(10)
        assert len(calls) == 4
    runner.observation = env.reset()[0]
    assert runner.run(5).shape == (5,)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(runner.policy))


def test_ctrl_c_ends_a_run_and_keeps_what_it_learned(request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def paid(reward):
        if next(calls) == 5:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return reward

    calls = itertools.count()
    runner = Runner(
        gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), paid), layers=1
    )
    with pytest.raises(KeyboardInterrupt):
        runner.run(100_000)
    played = next(calls)
    assert played < 100_000
    assert runner.state.layers.clock == played


def test_training_steps_an_unknown_environment_on_the_callers_thread():
    threads = set()

    class Bound(CartPoleEnv):
        def step(self, action):
            threads.add(threading.get_ident())
            return super().step(action)

    gymnasium.register("Bound-v0", Bound)
    fit(Hierarchy("Bound-v0", layers=1, total_steps=200, rollout_steps=4), None, progress=False)
    assert threads == {threading.get_ident()}


def test_the_cpus_layout_and_skipped_layers_change_no_result(monkeypatch):
    def trained(platform):
        monkeypatch.setenv("JAXENV_TUNE_FOR", platform)
        env, params = from_gymnax("CartPole-v1")
        agent = Hierarchy(env, population=2, layers=3, total_steps=40, rollout_steps=20)
        return jax.jit(lambda key: agent.train(key, params)[0].policy)(jax.random.key(0))

    ours, plain = trained("cpu"), trained("gpu")
    assert np.abs(plain["decoder2"]).max() > 0
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), ours, plain)


def test_seeds_that_train_side_by_side_in_gymnasium_learn_what_each_would_alone():
    agent = Hierarchy("CartPole-v1", layers=1, total_steps=400, rollout_steps=8)
    both = fit(agent, None, seeds=2, progress=False)
    alone = fit(agent, None, seed=1, progress=False)
    second = jax.tree.map(lambda leaf: leaf[1], both.policies)
    jax.tree.map(np.testing.assert_array_equal, second, alone.policy)
