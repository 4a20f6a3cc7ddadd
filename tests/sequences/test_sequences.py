import dataclasses

import gymnasium
import jax
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxenv import sequences
from jaxenv.core import InputError

KEY = jax.random.key(0)
PONG = dict(np.load(toys.GOLDEN / "world_model/pong.npz"))


def all_frames(episodes):
    return episodes.frames(np.arange(len(episodes))[:, None], np.arange(episodes.steps + 1))


def pong(states):
    return all_frames(sequences.Episodes(states, PONG["actions"], PONG["rewards"]))


def test_golden_frames_from_every_kind_of_picture():
    states = PONG["states"]
    frames = pong(states)
    assert np.mean(frames != PONG["prepared"]) <= 1e-4
    rgb = np.where(states == 87, np.uint8([144, 72, 17]), states)
    for same in (rgb, states[..., 0], states / 255, np.float32(rgb), np.float32(rgb / 255)):
        np.testing.assert_array_equal(pong(same), frames)


@settings(max_examples=6)
@given(st.tuples(*[st.integers(1, 40)] * 4), st.integers(0, 254))
def test_preparing_is_a_rounded_bilinear_resize(sides, threshold):
    picture = np.random.RandomState(0).randint(0, 256, (*sides[:2], 1), np.uint8)
    lit = (picture[..., 0] > threshold).astype(float)
    for axis, size in enumerate(sides[2:]):
        length = lit.shape[axis]
        places = (np.arange(size) + 0.5) * length / size - 0.5
        lit = np.apply_along_axis(lambda v, p=places: np.interp(p, range(len(v)), v), axis, lit)
    preparation = sequences.Preparation(threshold=threshold, size=sides[2:], cleared_rows=0)
    np.testing.assert_array_equal(sequences.prepare(picture, preparation), lit >= 0.5 - 1e-9)


def test_everything_stays_aligned_through_the_shuffle_and_the_windows():
    stamps = np.arange(10 * 8).reshape(10, 8)  # every picture, action and reward names its step
    states = (np.arange(256) == stamps[..., None]).reshape(10, 8, 16, 16)
    episodes = sequences.Episodes(states, stamps[:, :-1], stamps[:, :-1] + 0.5, toys.PLAIN)
    train, test = sequences.split(KEY, episodes, 0.75)
    firsts = [side.data.actions[:, 0].tolist() for side in (train, test)]
    assert len(train) == 7 and sorted(firsts[0] + firsts[1]) == stamps[:, 0].tolist()
    assert firsts[0] != sorted(firsts[0]) and sequences.num_windows(train, 3) == 3
    take = jax.jit(sequences.window, static_argnums=(3, 4))
    windows = [take(KEY, train, number, 5, 3) for number in range(3)]
    assert [bool(window.new_sequence) for window in windows] == [True, False, False]
    inputs, labels, actions, rewards, mask = (
        np.concatenate(parts, 1) for parts in zip(*(window[:5] for window in windows), strict=True)
    )
    assert mask.tolist() == [[True] * 7 + [False] * 2] * 5
    assert not any(part[:, 7:].any() for part in (inputs, labels, actions, rewards))
    seen = actions.argmax(-1)[:, :7]
    assert set(seen[:, 0]) <= set(firsts[0]) and (np.diff(seen) == 1).all()
    np.testing.assert_array_equal(inputs[:, :7, ..., 1].reshape(5, 7, -1).argmax(-1), seen)
    np.testing.assert_array_equal(labels[:, :7].reshape(5, 7, -1).argmax(-1), seen + 1)
    np.testing.assert_array_equal(rewards[:, :7, 0], seen + 0.5)
    whole = sequences.sample(KEY, test, 2)
    assert whole.mask.shape == (2, 7) and set(whole.actions[:, 0].argmax(-1).tolist()) <= {
        *firsts[1]
    }


def test_long_episodes_are_prepared_in_chunks(monkeypatch):
    monkeypatch.setattr(sequences.episodes, "_CHUNK_BYTES", 5 * 256)
    states, actions, rewards = toys.paddle_game()
    episodes = sequences.Episodes(states, actions, rewards, toys.PLAIN)
    np.testing.assert_array_equal(all_frames(episodes), states[..., 0] > 0)
    assert episodes.data.frames.nbytes == states.size // 8


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("actions", lambda a: a[1:], "8 episodes of 12 steps.*actions have shape"),
        ("rewards", lambda a: a[:, 1:], "rewards have shape"),
        ("actions", lambda a: a - 1, "actions must be whole, 0 to"),
        ("actions", lambda a: a.astype(object), r"actions\.npy.*Python objects"),
        ("states", lambda a: a // 4, "blank: no pixel"),
        ("states", lambda a: a | 128, "blank: every pixel"),
        ("states", lambda a: a * np.nan, "within 0..255"),
    ],
)
def test_bad_recordings_are_explained(tmp_path, name, change, message):
    path = toys.write_recording(tmp_path / "game") / f"{name}.npy"
    np.save(path, change(np.load(path)))
    with pytest.raises(InputError, match=message):
        sequences.load(path.parent, dataclasses.replace(toys.PLAIN, threshold=89))


@pytest.mark.parametrize("ratio", [0, 0.1, 1])
def test_a_split_needs_both_sides(ratio):
    with pytest.raises(InputError, match="one side empty"):
        sequences.split(KEY, sequences.Episodes(*toys.paddle_game(), toys.PLAIN), ratio)


def test_recording_pong_and_a_game_that_ends_early(tmp_path, cli, refused):
    cli("record", "ALE/Pong-v5", "--episodes", 2, "--steps", 5, "-o", tmp_path / "pong")
    assert np.load(tmp_path / "pong/states.npy").shape == (2, 6, 210, 160, 3)
    assert sequences.load(tmp_path / "pong").num_actions == 6
    assert "not an empty folder" in refused("record", "ALE/Pong-v5", "-o", tmp_path / "pong")
    assert "needs gray or RGB" in refused("record", "CartPole-v1", "-o", tmp_path / "cart")

    short = gymnasium.make("ALE/Pong-v5", max_episode_steps=3)
    sequences.record(short, tmp_path / "short", 2, 5, policy=lambda _, first: 2 + first, gray=True)
    assert np.load(tmp_path / "short/actions.npy").tolist() == [[3, 2, 2, 0, 0]] * 2
    assert sequences.sample(KEY, sequences.load(tmp_path / "short"), 1).mask.sum() == 3
