"""Replaying the golden episodes, which the papers' own code recorded. The tests use it too."""

from __future__ import annotations

import json
from pathlib import Path

import jax
import numpy as np

from jaxenv import coding, coloring
from jaxenv.core.types import PyTree

FOLDER = Path(__file__).parents[1] / "tests" / "golden"
COLORING = sorted(FOLDER.glob("coloring/*.npz"))


def coding_dataset() -> coding.Dataset:
    """What `import_legacy` makes of the episodes' pictures, with no image library."""
    tables, names = np.load(FOLDER / "coding/tables.npz"), ("0", "1")
    pixels = np.load(FOLDER / "coding/episodes.npz")["pixels"][:, :81].reshape(2, 81, 64, 64, 2)
    arrays = pixels.astype(np.uint8), tables["bpp"], {"cam": tables["cam"]}
    return coding.Dataset(*arrays, (9, 9), names, names)


def check_coding(dataset: coding.Dataset) -> None:
    """Raise `AssertionError` unless every pixel, feature, reward and total matches."""
    golden = dict(np.load(FOLDER / "coding/episodes.npz"))

    def replay(params: coding.Params, index: jax.Array, actions: jax.Array) -> PyTree:
        state, first = coding.reset(jax.random.key(0), params, index)
        return first, jax.lax.scan(lambda s, a: coding.step(s, a, params), state, actions)[1]

    batch = coding.Params(dataset, legacy_flags=True), golden["position"], golden["actions"]
    first, steps = jax.jit(jax.vmap(replay, (None, 0, 0)))(*batch)
    flat = np.hstack(
        [coding.flatten(first.observation)[:, None], coding.flatten(steps.observation)]
    )
    np.testing.assert_array_equal(flat[..., :8192], golden["pixels"][golden["position"]])
    np.testing.assert_allclose(flat[..., 8192:], golden["features"], atol=1e-4)
    np.testing.assert_allclose(steps.reward, golden["rewards"], atol=1e-4)
    totals = [steps.info[name][:, -1] for name in ("distortion", "bits_saved")]
    np.testing.assert_allclose(np.transpose(totals), golden["info"], rtol=1e-5)
    assert steps.terminated.tolist() == [[False] * 80 + [True]] * len(flat)


def check_coloring(path: Path) -> None:
    """Raise `AssertionError` unless one episode's observations, rewards and colors match."""
    golden = dict(np.load(path))
    dataset = coloring.Dataset.from_arrays(
        [golden["image"]], [golden["labels"]], intensity="range", splitting="keep"
    )
    params = coloring.Params(dataset, golden["labels"].shape, **json.loads(str(golden["settings"])))
    state, timestep = coloring.reset(jax.random.key(0), params, index=0, scored=golden["scored"])
    np.testing.assert_allclose(timestep.observation, golden["observations"][0], atol=1e-5)
    for t, action in enumerate(golden["actions"]):
        state, timestep = coloring.step(state, action, params)
        np.testing.assert_allclose(timestep.reward, golden["rewards"][t], atol=1e-5)
        np.testing.assert_allclose(timestep.observation, golden["observations"][t + 1], atol=1e-5)
        assert timestep.terminated == golden["done"][t]
    np.testing.assert_array_equal(state.colors, golden["colors"])
