import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
import toys
from hypothesis import example, given, settings
from hypothesis import strategies as st

from agents.replay import EpisodeBuffer, FrameBuffer, ring
from jaxenv.core import AutoReset, InputError

KEY = jax.random.key(0)
add_step, add_action = (
    jax.jit(f, static_argnums=0) for f in (EpisodeBuffer.add_step, EpisodeBuffer.add_action)
)
sample = jax.jit(EpisodeBuffer.sample, static_argnums=(0, 3))


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from("pppefbcg"), st.sampled_from([0, 1, 2, 7])), max_size=20))
def test_the_ring_is_a_list(operations):
    queue, model = ring.empty({"n": 0}, 4), []
    for stamp, (operation, count) in enumerate(operations):
        new = list(range(10 * stamp, 10 * stamp + count))
        queue, model = {
            "p": lambda q, m, n, new: (ring.push(q, {"n": n}), [*m, n]),
            "e": lambda q, m, n, new: (ring.extend(q, {"n": np.int32(new)}), m + new),
            "f": lambda q, m, n, new: (ring.drop_front(q, n), m[n:]),
            "b": lambda q, m, n, new: (ring.drop_back(q, n), m[: max(len(m) - n, 0)]),
            "c": lambda q, m, n, new: (ring.clear(q), []),
            "g": lambda q, m, n, new: (ring.grow(q, 6), m),
        }[operation](queue, model, count, new)
        model = model[-queue.capacity :]
        assert ring.ordered(queue)["n"].tolist() == model
    assert not model or ring.get(queue, -1)["n"] == model[-1]
    with pytest.raises(IndexError):
        ring.get(queue, len(model))


class ListModel:
    """One environment's steps as (frame, how it ends, age), in a list for each episode."""

    def __init__(self, buffer):
        self.buffer, self.episodes, self.age = buffer, [[]], 0

    def add(self, frame, end):
        if sum(map(len, self.episodes)) == self.buffer.capacity // self.buffer.num_envs:
            (self.episodes if len(self.episodes) > 1 else self.episodes[0]).pop(0)
        self.episodes[-1].append((frame, end, self.age))
        self.age = 0 if end else self.age + 1
        self.episodes += [[]] if end else []

    def transitions(self):
        b = self.buffer

        def stack(episode, i):
            return tuple(episode[j][0] if j >= 0 else 0 for j in range(i - b.history + 1, i + 1))

        for episode in self.episodes[: -1 if b.finished_only else None]:
            for i, (frame, _, age) in enumerate(episode[:-1]):
                if i >= min(age, b.history - 1):
                    later = episode[i + 1 : i + 1 + b.n_steps]
                    reward = sum(step[0] * b.discount**k for k, step in enumerate(later))
                    terminated = later[-1][1] == "terminated"
                    discount = 0 if terminated else b.discount ** len(later)
                    ends = stack(episode, i), stack(episode, i + len(later))
                    yield *ends, frame, frame % 2 == 0, reward, discount, terminated


def filled(buffer, ends):
    """The buffer and its models after each row of endings. A frame is its own reward and action."""
    state, models = buffer.init(np.uint8(0), 0), [ListModel(buffer) for _ in range(buffer.num_envs)]
    for t, row in enumerate(ends):
        frames, row = np.uint8(1 + t * len(row) + np.arange(len(row))), np.array(row)
        state = add_step(buffer, state, frames, frames, row == "terminated", row == "truncated")
        state = add_action(buffer, state, frames, frames % 2 == 0)
        for model, frame, end in zip(models, frames.tolist(), row, strict=True):
            model.add(frame, end)
    return state, models


def drawn(buffer, state, count=600):
    b = jax.device_get(sample(buffer, state, KEY, count))
    stacks = (map(tuple, np.rint(255 * frames).tolist()) for frames in (b.observation, b.successor))
    rows = zip(*stacks, b.action, b.decision, b.reward, b.discount, b.terminated, strict=True)
    return [row for row, valid in zip(rows, b.valid, strict=True) if valid]


ENDS = st.sampled_from(["", "", "", "", "terminated", "truncated"])


@pytest.mark.parametrize(
    "options", [{"history": 1}, {"history": 3, "n_steps": 3}, {"history": 2, "finished_only": True}]
)
@settings(max_examples=60)
@given(st.lists(st.tuples(ENDS, ENDS), max_size=40))
@example([])
@example([("terminated", "")] * 20 + [("", "truncated")] + [("", "")] * 2)
def test_the_buffer_is_a_list_of_episodes(options, ends):
    buffer = FrameBuffer(capacity=14, num_envs=2, discount=0.5, **options)
    state, models = filled(buffer, ends)
    expected = {transition for model in models for transition in model.transitions()}
    assert set(drawn(buffer, state)) == expected
    assert buffer.can_sample(state) == bool(expected)
    assert buffer.size(state) == sum(len(episode) for model in models for episode in model.episodes)


def test_the_worked_example():
    buffer = FrameBuffer(capacity=9, history=2)
    state, _ = filled(buffer, [("terminated" * (frame in (3, 10)),) for frame in range(1, 11)])
    assert {row[0] for row in drawn(buffer, state)} == {
        (0, 4),
        (4, 5),
        (5, 6),
        (6, 7),
        (7, 8),
        (8, 9),
    }


def test_the_current_stack_starts_afresh_with_each_episode():
    buffer = FrameBuffer(capacity=20, num_envs=2, history=3)
    state, _ = filled(buffer, [("", ""), ("", "terminated"), ("", "")])
    assert np.rint(255 * buffer.current(state)).tolist() == [[1, 3, 5], [0, 0, 6]]


def test_sampling_is_uniform_over_environments_that_hold_unequal_shares():
    buffer = FrameBuffer(capacity=40, num_envs=2, history=2)
    state, models = filled(
        buffer, [("truncated" * (t % 2), "terminated" * (t % 9 == 0)) for t in range(50)]
    )
    counts = np.unique([row[2] for row in drawn(buffer, state, 20_000)], return_counts=True)[1]
    assert len(counts) == sum(len(list(model.transitions())) for model in models)
    assert scipy.stats.chisquare(counts).pvalue > 0.01


def test_one_call_adds_keep_final_observations_and_update_in_place():
    env, buffer = AutoReset(toys.Counter(3, True), 2), EpisodeBuffer(capacity=200_000, num_envs=2)

    def fill(state):
        def step(carry, _):
            env_state, timestep = env.step(carry[0], jnp.zeros(2, int), None)
            return (env_state, buffer.add(carry[1], jnp.zeros(2, int), timestep)), None

        env_state, first = env.reset(KEY, None)
        return jax.lax.scan(step, (env_state, buffer.add_step(state, first.observation)), length=7)[
            0
        ][1]

    state = buffer.init(np.zeros(1, np.float32), 0)
    program = jax.jit(fill, donate_argnums=0).lower(state).compile()
    assert program.memory_analysis().temp_size_in_bytes < 100_000
    batch = sample(buffer, program(state), KEY, 100)
    assert {*map(tuple, np.hstack([batch.observation, batch.successor]))} == {
        (0, 1),
        (1, 2),
        (2, 3),
    }
    assert batch.discount.all()


def test_a_million_frames_fit_and_a_buffer_beyond_memory_is_refused(monkeypatch):
    frame = np.zeros((84, 84), np.uint8)
    with pytest.raises(InputError, match=r"1,000,000,000 steps needs 7,0\d\d\.\d GB"):
        FrameBuffer(capacity=10**9).init(frame, 0)
    monkeypatch.setattr("agents.replay.episodes.check_memory", lambda *_: None)
    layout = jax.eval_shape(FrameBuffer(capacity=10**6, history=4).init, frame, 0)
    assert sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(layout)) < 7.2e9
