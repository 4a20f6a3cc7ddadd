import itertools
import json
import signal

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from agents import runs
from agents.model_based import ModelBased, moments, scores
from agents.model_based.atari import pooled
from agents.model_based.imagination import Imagination
from agents.model_based.model import SpriteModel
from agents.model_based.real import Follower, RealGame, stacked, steps_of
from agents.training import TrainingError, fit
from agents.world_model.scores import f1
from jaxenv import sequences
from jaxenv.core import InputError
from jaxenv.sequences import backdrops, sprites

SERVES = (6, 34)


class Falling(gymnasium.Env):
    """A dark ball falls in one of two columns. Catching it pays 1, and the third is the last."""

    observation_space = gymnasium.spaces.Box(0, 255, (48, 40), np.uint8)
    action_space = gymnasium.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.paddle, self.served = 16, 0
        self.serve()
        return self.picture(), {}

    def step(self, action):
        self.paddle = int(np.clip(self.paddle + 8 * action, 0, 32))
        self.row, reward = self.row + 6, 0.0
        if self.row > 42:
            reward = 1.0 if self.paddle <= self.column < self.paddle + 8 else -1.0
            self.serve()
        return self.picture(), reward, self.served > 3, False, {}

    def serve(self):
        self.row, self.column = 10, SERVES[self.np_random.integers(2)]
        self.served += 1

    def picture(self):
        picture = np.full((48, 40), 90, np.uint8)
        picture[6:8] = picture[1:4, 4 * self.served : 4 * self.served + 2] = 230  # wall and score
        picture[self.row : self.row + 2, self.column : self.column + 2] = 20
        picture[44:46, self.paddle : self.paddle + 8] = 160
        return picture


gymnasium.register("Falling-v0", Falling)
SMALL = {"total_steps": 1200, "round_steps": 300, "width": 32, "horizon": 12, "replay_ratio": 240}
SMALL["imagined_ratio"] = 160


def random_pictures(name, steps):
    game = RealGame(name, 0.0, 0)
    played = [game.step(None) for _ in range(steps)]
    pictures = np.stack([step.picture for step in played])
    return np.split(pictures, np.flatnonzero([step.last for step in played[:-1]]) + 1)


@pytest.mark.filterwarnings("ignore:total_steps")
def test_a_stopped_run_goes_on_and_learns_a_real_game_inside_its_model(tmp_path, cli, optimized):
    agent, folder = ModelBased("Falling-v0", **SMALL), tmp_path / "run"
    with pytest.raises(TrainingError):
        fit(agent, None, folder=folder, callback=lambda _: signal.raise_signal(signal.SIGTERM))
    later = []
    policy = fit(agent, None, folder=folder, callback=later.append).policy
    assert [row["step"] for row in later] == [600, 900, 1200]

    # It draws a serve from the two columns, and never blurs them into the middle.
    programs, scene = Imagination.of(agent, policy), sprites.Scene(**policy["scene"])
    game, player = RealGame("Falling-v0", 0.0, 99), programs.player(policy["agent"])
    play = steps_of(game, Follower(scene, game.picture), player, 0.05)
    steps = stacked([step for step, _ in itertools.islice(play, 900)])
    steps = jax.tree.map(lambda leaf: leaf[(steps.reward != 0) & ~steps.last], steps)
    draws = jax.vmap(programs.model.imagine, (None, None, None, 0))
    keys = jax.random.split(jax.random.key(0), (len(steps.action), 50))
    imagine = jax.jit(jax.vmap(draws, (None, 0, 0, 0)))
    served, rewards, ends = jax.device_get(
        imagine(policy["model"], steps.moment, steps.action, keys)
    )
    places = served.boxes[:, :, 0, scene.usual[:, 4].argmin(), :2]
    left, right = ((places == (10, column)).all(-1) for column in SERVES)
    assert min(left.mean(), right.mean()) > 0.3 and (left | right).mean() > 0.8
    assert (left.any(1) & right.any(1)).mean() > 0.85
    assert (rewards == steps.reward[:, None]).mean() > 0.9 and ends.mean() < 0.1

    # Frames in other colors, as in an endless game of Pong, are not scored.
    games = scores.play(programs, policy, game, 24)
    games.frames[len(games.frames) // 2 :] = 255
    curves = scores.prediction_scores(programs.model, policy, games)
    assert curves["model"][0] > 0.8 > curves["last frame"][0]

    # The command starts from that policy, and scores it.
    flags = [word for k, v in SMALL.items() for word in (f"--{k.replace('_', '-')}", v)]
    command = ("train", "gym:Falling-v0", "--agent", "model-based", *flags)
    cli(*command, "--init-from", folder, "--episodes", 8, "-o", tmp_path / "more")
    summary = json.loads((tmp_path / "more" / "summary.json").read_text())
    assert runs.load(tmp_path / "more").metrics[0]["model_loss"] < later[0]["model_loss"] + 0.5
    row = summary["scores"]["agent"]
    assert row["return"] == 3 == pytest.approx(row["return inside the model"], abs=0.6)
    assert summary["scores"]["random"]["return"] < 0
    assert summary["f1"]["rewards"] == summary["f1"]["ends"] == 1
    assert summary["f1"]["model"][0] > 0.8 > summary["f1"]["last frame"][0]
    assert Image.open(tmp_path / "more" / "episode.gif").n_frames > 10
    options = ("--episodes", 2, "--steps", 18, "--run", tmp_path / "more", "--epsilon", 0)
    cli("record", "Falling-v0", *options, "-o", tmp_path / "played")
    assert np.load(tmp_path / "played" / "rewards.npy").sum(1).tolist() == [3, 3]


def test_sprites_redraw_a_game_below_its_score():
    games = random_pictures("Falling-v0", 200)
    scene = sprites.study(games)
    assert (scene.top, scene.blank, scene.erodes, len(scene.usual)) == (8, 90, False, 2)
    tracker = sprites.Tracker(scene)
    for picture in games[0]:
        np.testing.assert_array_equal(sprites.draw(scene, tracker.see(picture))[8:], picture[8:])


def test_breakout_loses_bricks_and_needs_another_preparation_than_pong():
    games = random_pictures("ALE/Breakout-v5", 700)
    scene = sprites.study(games)
    assert scene.erodes and len(scene.usual) == 2
    tracker = sprites.Tracker(scene)
    detections = [tracker.see(picture) for picture in games[0]]
    standing = [np.unpackbits(detection.standing).sum() for detection in detections]
    assert standing[-1] < standing[0] and (np.diff(np.array(standing, int)) <= 0).all()
    assert ((sprites.draw(scene, detections[-1]) != games[0][-1])[int(scene.top) :]).mean() < 0.01

    suited = backdrops.preparation_for(*backdrops.backdrop_of(np.concatenate(games)))
    assert suited.threshold < 10 and backdrops.share_lost(games[0], suited) < 0.1
    pong = random_pictures("ALE/Pong-v5", 300)[0]
    assert backdrops.preparation_for(*backdrops.backdrop_of(pong)) == sequences.Preparation(
        threshold=89, cleared_rows=15
    )


def test_the_world_model_stores_the_threshold_that_keeps_most_of_what_moves(tmp_path, cli):
    cli("record", "Falling-v0", "--episodes", 3, "--steps", 12, "-o", tmp_path / "dark")
    small = ("--total-steps", 48, "--width", 4, "--size", 32, 32)
    cli("train", "world-model", *small, "--data", tmp_path / "dark", "-o", tmp_path / "run")
    stored, pictures = runs.load(tmp_path / "run").config, np.load(tmp_path / "dark/states.npy")
    assert stored["params"]["threshold"] != 89
    chosen, pongs = (
        backdrops.share_lost(np.stack(list(map(backdrops.gray, pictures[0]))), preparation)
        for preparation in (
            sequences.load(tmp_path / "dark").preparation,
            sequences.Preparation(threshold=89, cleared_rows=15),
        )
    )
    assert chosen < pongs - 0.1


@given(st.integers(0, 47), st.integers(0, 63), st.integers(0, 99))
def test_the_scenery_around_a_sprite_is_cut_out_and_put_back(y, x, seed):
    cells = np.random.RandomState(seed).rand(24, 32) < 0.5
    detection = sprites.Detection(
        np.int16([[y, x, 1, 1]]), np.array([True]), np.packbits(cells, axis=1)
    )
    around, placed = _cut_and_placed(detection)
    window = np.s_[y // 2 : y // 2 + 16, x // 2 : x // 2 + 16]
    padded, kept = np.pad(cells, 8), np.zeros((40, 48), bool)
    kept[window] = padded[window]
    np.testing.assert_array_equal(around[0], padded[window])
    np.testing.assert_array_equal(np.unpackbits(np.asarray(placed), axis=1), kept[8:-8, 8:-8])


@jax.jit
def _cut_and_placed(detection):
    model, moment = SpriteModel((48, 64), 2, True, 8), moments.opening(detection)
    around = model._around(moment, moment.standing)
    return around, model._placed(moment, around > 0)


@pytest.mark.parametrize("shown", [True, False])
def test_only_a_hidden_sprite_does_what_the_model_thinks_unlikely(shown, monkeypatch):
    detection = sprites.Detection(np.int16([[5, 5, 2, 2]]), np.array([shown]), np.uint8([[0]]))
    model, moment = SpriteModel((48, 64), 2, False, 8), moments.opening(detection)
    weights = model.init(jax.random.key(0), moment) | {"nearest": np.zeros((1, 4, 128), np.int16)}
    chances = np.zeros((1, 8), np.float32)  # the last is of being hidden
    chances[0, [0, -1]] = (0.95, 0.05) if shown else (0.05, 0.95)
    forecast = model.forecast(weights, moment, jnp.int32(0))
    forecast = forecast._replace(
        choices=jnp.log(chances), rewards=jnp.log(jnp.array([0.24, 0.72, 0.04]))
    )
    monkeypatch.setattr(SpriteModel, "forecast", lambda *_: forecast)
    draws = jax.vmap(lambda key: model.imagine(weights, moment, jnp.int32(0), key))
    after, rewards, _ = jax.jit(draws)(jax.random.split(jax.random.key(0), 4000))
    assert after.shown[:, 0].mean() == (1 if shown else pytest.approx(0.05, abs=0.015))
    assert rewards.max() == 0 and rewards.mean() == pytest.approx(-0.25, abs=0.03)


def test_a_hidden_sprite_keeps_its_box_and_counts_as_vanished_once():
    def detection(x, shown):
        return sprites.Detection(np.int16([[5, x, 2, 2]]), np.array([shown]), np.uint8([[0]]))

    moment = moments.after(
        moments.opening(detection(1, True)), 1, jnp.float32(2), detection(4, True)
    )
    assert moments.velocities(moment)[0, 0].tolist() == [0, 3, 0, 0]
    for _ in range(5):
        moment = moments.after(moment, 0, jnp.float32(-1), detection(0, False))
    assert moment.boxes[0, 0].tolist() == [5, 4, 2, 2] and not moments.velocities(moment).any()
    assert moment.tally.tolist() == [5, 1, 1]


def test_scores_count_whole_games_and_rewards_of_the_right_sign():
    assert scores.totals([1, 0, -1, -1, 2], [0, 1, 0, 0, 1]).tolist() == [[1, 2], [0, 3]]
    assert f1(np.array([1, -1, 0, 1]), np.array([1, 1, 0, 0])) == pytest.approx(0.4)
    assert f1(np.zeros(3), np.zeros(3)) is None


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("CartPole-v1", {}, "needs gray or RGB pictures"),
        ("Falling-v0", {"seeds": 2}, "one seed"),
        ("Falling-v0", {"init": {"weights": np.zeros(1)}}, "not a model-based agent's"),
    ],
)
def test_what_it_cannot_play_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        fit(ModelBased(name), None, **options)


@pytest.mark.parametrize("name", ["ALE/Breakout-v5", "BreakoutNoFrameskip-v4", "Breakout-v4"])
def test_an_atari_step_is_four_frames_under_any_name(name):
    game = RealGame(name, 0.0, 0)
    before = game._env.unwrapped.ale.getFrameNumber()
    for _ in range(20):
        game.step(0)
    assert game._env.unwrapped.ale.getFrameNumber() - before == 80


def test_pooling_shows_what_flickers_and_smears_nothing():
    earlier, last = np.full((2, 40, 40), 50, np.uint8)
    earlier[2:10, 2:4] = last[8:16, 2:4] = 200
    earlier[30:34, 30:34] = 200
    expected = last.copy()
    expected[30:34, 30:34] = 200
    np.testing.assert_array_equal(pooled(earlier, last), expected)
    game = RealGame("ALE/Asteroids-v5", 0.0, 0)
    assert np.mean([(game.step(0).picture[20:] > 0).sum() for _ in range(50)]) > 1000


def test_what_found_no_sprite_is_counted_across_games():
    games = random_pictures("Falling-v0", 200)
    follower = Follower(sprites.study(games), games[0][0])
    crowded = games[0][0].copy()
    crowded[20:30:3, 4:40:3] = 255
    follower.tracker.see(crowded)
    follower.begin(games[1][0])
    assert follower.tracker.left_out >= 40
