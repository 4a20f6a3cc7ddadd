import jax
import numpy as np
import pytest
import toys

from agents.training import Agent
from agents.world_model import LearnedEnv, LearnedParams, WorldModel, f1_by_horizon
from agents.world_model.real import player
from jaxenv import sequences
from jaxenv.core import InputError

KEY = jax.random.key(0)
MODEL = WorldModel(total_steps=30_000, width=16, window=5, learning_rate=1e-2)


@pytest.fixture(scope="module")
def trained():
    episodes = sequences.Episodes(*toys.paddle_game(64), toys.PLAIN)
    train, test = sequences.split(KEY, episodes)
    return jax.jit(MODEL.train)(KEY, train)[0].policy, test


def test_it_sees_further_than_the_last_frame_on_unseen_episodes(trained):
    curves = f1_by_horizon(MODEL, *trained, horizon=5)
    assert (curves["model"] > 0.95).all() and (curves["last frame"] < 0.7).all()


def test_the_learned_environment_obeys_actions_and_pays(trained):
    env, params = LearnedEnv(MODEL), LearnedParams(trained[1], trained[0])
    step = jax.jit(env.step)
    for action, rows in ((0, [0, 1, 2, 3]), (1, [12, 13, 14, 15])):
        state, _ = env.reset(KEY, params)
        for _ in range(7):
            state, timestep = step(state, action, params)
        assert np.flatnonzero(timestep.observation[:, 10, 1]).tolist() == rows
        assert timestep.reward == pytest.approx(action, abs=0.2)


def test_memory_crosses_windows_and_resets_at_a_new_sequence(trained):
    update, episodes = jax.jit(MODEL.update), trained[1]
    state = jax.jit(MODEL.init)(KEY, episodes)._replace(policy=trained[0])
    belief = state.experience.belief._replace(memory=state.experience.belief.memory + 1)
    marked = state._replace(experience=state.experience._replace(belief=belief))
    for updates, resets in ((0, True), (1, False), (3, True)):
        losses = (
            update(s._replace(updates=np.int32(updates)), episodes)[1]["loss"]
            for s in (state, marked)
        )
        assert (next(losses).total == next(losses).total) == resets


def test_a_learned_environment_takes_other_weights(trained):
    env, params = LearnedEnv(MODEL), LearnedParams(trained[1], trained[0])
    blank = params.replace(policy=jax.tree.map(np.zeros_like, trained[0]))
    state, _ = env.reset(KEY, params)
    assert env.step(state, 1, params)[1].reward > 0.5 and env.step(state, 1, blank)[1].reward == 0
    with pytest.raises(InputError, match="weights of a world model"):
        params.replace(policy=1.0)


def test_the_validation_score_prefers_the_trained_model(trained):
    score, untrained = jax.jit(MODEL.validation_score), jax.jit(MODEL.init)(KEY, trained[1]).policy
    assert score(untrained, KEY, trained[1]) < 10 * score(trained[0], KEY, trained[1]) < 0


def test_an_agent_keeps_its_memory_in_the_real_game(trained):
    class Counting(Agent):
        init = update = steps_per_update = None

        def first_memory(self, weights, key, observation):
            return 0

        def policy(self, weights, key, observation, memory):
            return memory, memory + 1

    params = LearnedParams(trained[1], trained[0])
    move, picture = (
        player(Counting(LearnedEnv(MODEL)), {}, params),
        np.zeros((210, 160, 3), np.uint8),
    )
    assert [move(picture, first) for first in (True, False, False, True)] == [0, 1, 2, 0]
