"""Frame preparation beside OpenCV, and a trained Pong model beside the emulator.

Usage: python benchmarks/world_model.py RECORDING [--run RUN]
"""

from __future__ import annotations

import functools
import importlib.util
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import timing
import tyro
from throughput import episodes
from tyro.conf import Positional

from agents import runs
from agents.cli.common import Output
from agents.world_model import LearnedEnv, LearnedParams
from jaxenv import sequences
from jaxenv.adapters.host import make_env
from jaxenv.core.types import Json

UP, DOWN = 2, 3
OWN_PADDLE = np.s_[..., 16:88, 84:86]


def with_opencv(folder: Path) -> np.ndarray:
    """The usual loop, a frame at a time."""
    import cv2

    states = np.load(folder / "states.npy", mmap_mode="r")
    frames = np.empty((*states.shape[:2], 96, 96), np.uint8)
    for episode, prepared in zip(np.asarray(states), frames, strict=True):
        for picture, frame in zip(episode, prepared, strict=True):
            gray = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) if picture.shape[2] == 3 else picture
            frame[:] = cv2.resize(cv2.threshold(gray, 89, 1, cv2.THRESH_BINARY)[1], (96, 96))
            frame[:15] = 0
    return frames


def paddle_moves(env: LearnedEnv, params: LearnedParams, starts: int = 128) -> dict[str, float]:
    """From the same starts, the paddle's mean shift in rows after four steps up, or down."""

    def shift(key: jax.Array, action: int, params: LearnedParams) -> jax.Array:
        state, first = env.reset(key, params)
        last = jax.lax.fori_loop(0, 4, lambda _, s: env.step(s, action, params)[0], state)
        lit = jnp.stack([first.observation[..., 1], last.frames[..., 1]])[OWN_PADDLE].sum(-1)
        rows = (lit * jnp.arange(lit.shape[1])).sum(1) / lit.sum(1)
        return rows[1] - rows[0]

    keys, shifts = (
        jax.random.split(jax.random.key(0), starts),
        jax.jit(jax.vmap(shift, (0, None, None))),
    )
    up, down = (np.asarray(shifts(keys, action, params)) for action in (UP, DOWN))
    means = {"up": float(np.nanmean(up)), "down": float(np.nanmean(down))}
    return means | {"share with up above down": float(np.mean(up < down))}


def main(
    recording: Positional[Path], run: Path | None = None, output: Output = Path("results")
) -> None:
    """Time the preparation of a recording and, with a run, the learned environment.

    Args:
        recording: A folder from `jaxenv record ALE/Pong-v5`.
        run: A run folder of `jaxenv train world-model`.
        output: The folder to write to.
    """
    prepared = sequences.load(recording)
    count = len(prepared) * (prepared.steps + 1)
    rate = count / timing.seconds(lambda: sequences.load(recording))
    rows: dict[str, Json] = {
        f"prepare {count:,}": {
            "per second": round(rate),
            "peak GB": timing.peak_process_bytes() / 1e9,
        }
    }
    if importlib.util.find_spec("cv2"):
        rows["OpenCV"] = {
            "per second": round(count / timing.seconds(lambda: with_opencv(recording)))
        }
    if run:
        trained = runs.opened(run, "world-model")
        env, params = LearnedEnv(trained.agent), LearnedParams(prepared, trained.policy)
        batch, key = 32 if jax.default_backend() == "cpu" else 4096, jax.random.key(0)
        program, _ = timing.compiled(functools.partial(episodes, env, batch), key, params)
        rate = batch * env.horizon / timing.seconds(lambda: program(key, params))
        rows[f"learned steps x {batch}"] = {"per second": round(rate)}
        game = make_env("ALE/Pong-v5")

        def emulate() -> None:
            game.reset()
            for step in range(500):
                game.step(step % 6)

        rows["ale-py steps, one core"] = {"per second": round(500 / timing.seconds(emulate))}
        rows["paddle's shift"] = paddle_moves(env, params)
    timing.report("world_model", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
