"""Blocks of any size, any list of QPs, negative distortions and cues."""

import jax
import numpy as np
import pytest

from agents import runs
from agents.all_actions import AllActions
from agents.training import fit
from jaxenv import coding, testing
from jaxenv.core import InputError

KEY = jax.random.key(0)


def made(block=32, qps=(10, 20, 35), count=4):
    random, shape = np.random.RandomState(0), (count, len(qps), 6)
    luma, masks = random.randint(256, size=(2, count, 2 * block, 3 * block))
    tables = np.sort(random.rand(*shape), 1)[:, ::-1], random.normal(size=shape)
    cues = random.normal(size=(count, 6, 2))
    return coding.Dataset.from_arrays(luma, masks, *tables, block=block, qps=qps, cues=cues), luma


@pytest.mark.parametrize(("block", "qps"), [(32, (10, 20, 35)), (16, tuple(range(52)))])
def test_steps_follow_the_tables_on_every_platform(tuned_for, block, qps, tmp_path):
    dataset, luma = made(block, qps)
    dataset.save(tmp_path / "data")
    params = coding.Params(tmp_path / "data", 0.5)
    assert (params.block, params.qps, coding.action_space(params).n) == (block, qps, len(qps))
    state, timestep = coding.reset(KEY, params, index=1)
    bpp, distortion = dataset.bpp[1], dataset.distortions["custom"][1]
    for t, action in enumerate([0, len(qps) - 1, 1, 2, 1, 0]):
        tile = luma[1, t // 3 * block :, t % 3 * block :][:block, :block]
        np.testing.assert_array_equal(timestep.observation.pixels[..., 0], tile)
        state, timestep = coding.step(state, action, params)
        expected = bpp[0, t] - bpp[action, t] - 0.5 * distortion[action, t]
        assert timestep.reward == pytest.approx(expected, abs=1e-6)
    assert timestep.terminated and distortion.min() < 0
    best = (bpp + 0.5 * distortion).argmin(0)
    np.testing.assert_array_equal(coding.optimal_actions(params, 1), best)
    with pytest.raises(ValueError, match="action"):
        coding.step(state, len(qps), params)


def test_cues_take_the_place_of_the_papers_observation(tuned_for):
    dataset, _ = made()
    params = coding.Params(dataset, cues_only=True, weight_range=(0.1, 1))
    seen = coding.reset(KEY, params, index=2, weight=0.5)[1].observation
    assert seen.pixels is None
    np.testing.assert_allclose(seen.features, [*dataset.cues[2, 0], np.log(0.5)], 1e-6)


def test_the_contract_holds_for_cues():
    testing.check_env(coding, coding.Params(made()[0], cues_only=True))


def test_a_run_on_small_blocks_is_scored_only_on_the_same_qps():
    dataset, _ = made(16)
    agent = AllActions(coding, total_steps=64, num_envs=4, rollout_steps=4, hidden=(4,))
    result = fit(agent, coding.Params(dataset), progress=False)
    assert runs.evaluate(result, test_data=dataset).table.keys() & {
        f"constant QP {qp}" for qp in dataset.qps
    }
    assert coding.plot(dataset, 0, np.zeros(6, int)).axes[2].images[0].get_array().max() == 10
    with pytest.raises(InputError, match=r"qps is \[10, 20, 35\], not"):
        runs.evaluate(result, test_data=made(16, (10, 20, 36))[0])


@pytest.mark.parametrize("qps", [(30,), (30, 30), (40, 30), (-1, 5), (50, 52), (20.5, 30)])
def test_bad_qps_are_refused(qps):
    with pytest.raises(InputError, match="rising whole numbers from 0 to 51"):
        made(qps=qps)
