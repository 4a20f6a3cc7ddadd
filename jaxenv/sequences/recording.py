"""Recording a Gymnasium environment's episodes as `.npy` files."""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, check_positive
from jaxenv.core.types import Json, PyTree
from jaxenv.io.files import PathLike, as_path, check_output, filled, in_bucket, is_hidden, real
from jaxenv.io.workers import Progress
from jaxenv.sequences.episodes import FORMAT_VERSION, NOTES

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image

if TYPE_CHECKING:
    import gymnasium


def record(
    env: gymnasium.Env,
    folder: PathLike,
    episodes: int,
    steps: int = 256,
    *,
    policy: Callable[[np.ndarray, bool], int] | None = None,
    gray: bool = False,
    seed: int = 0,
    progress: Progress | None = None,
) -> None:
    """Write `states.npy`, `actions.npy`, `rewards.npy` and `lengths.npy` to a new folder.

    Each episode is the start of a new game. One that ends early repeats its last picture, and
    `lengths.npy` says where, so that no sequence ever holds two games.

    Args:
        env: a Gymnasium environment with picture observations and discrete actions.
        folder: must not exist, or be empty.
        episodes: how many to record.
        steps: the steps in each.
        policy: `(observation, whether it is a game's first) -> action`; by default random.
        gray: store RGB pictures as gray, in a third of the space.
        seed: for the environment and the random policy.
        progress: called with the episodes done and their total.
    """
    check_positive(episodes=episodes, steps=steps)
    if in_bucket(folder):
        raise InputError(f"{as_path(folder)}: a recording is mapped into memory; mount its bucket")
    spaces: PyTree = env.observation_space, env.action_space
    folder, (seen, actions) = Path(folder), spaces
    if len(seen.shape or ()) < 2 or seen.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"recording needs gray or RGB pictures, but the observations are {seen}")
    if type(actions).__name__ != "Discrete":
        raise InputError(f"recording needs discrete actions, but they are {actions}")
    if folder.exists() and (not folder.is_dir() or not all(map(is_hidden, folder.iterdir()))):
        raise InputError(f"{folder} is not an empty folder; choose another")
    check_output(folder / "states.npy", overwrite=False)
    gray = gray and seen.shape[2:] > (1,) and seen.dtype == np.uint8
    shape = (episodes, steps + 1, *seen.shape[:2], 1 if gray else (*seen.shape, 1)[2])
    size = math.prod(shape) * seen.dtype.itemsize
    free = shutil.disk_usage(
        next(p for p in real(folder / "states.npy").parents if p.exists())
    ).free
    if size > free:
        raise InputError(f"{folder}: needs {size / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free")

    def stored(picture: np.ndarray) -> bytes:
        kept = Image.fromarray(picture).convert("L") if gray else np.asarray(picture, seen.dtype)
        return kept.tobytes()

    actions.seed(seed)
    played = np.zeros((episodes, steps), np.int32)
    rewards, lengths = np.zeros((episodes, steps), np.float32), np.zeros(episodes, np.int32)
    with filled(folder) as temporary:
        with (temporary / "states.npy").open("wb") as states:
            header = {"descr": seen.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(states, header)
            for episode in range(episodes):
                picture, over = env.reset(seed=None if episode else seed)[0], False
                for step in range(steps):
                    states.write(stored(picture))
                    if not over:
                        action = policy(picture, step == 0) if policy else actions.sample()
                        picture, rewards[episode, step], *ends, _ = env.step(action)
                        played[episode, step], lengths[episode] = action - actions.start, step + 1
                        over = any(ends)
                states.write(stored(picture))
                if progress:
                    progress(episode + 1, episodes)
        for name, array in (("actions", played), ("rewards", rewards), ("lengths", lengths)):
            np.save(temporary / f"{name}.npy", array)
        notes: Json = {
            "format_version": FORMAT_VERSION,
            "num_actions": int(actions.n),
            "seed": seed,
        }
        notes["environment"] = env.spec and env.spec.id
        (temporary / NOTES).write_text(json.dumps(notes, indent=2) + "\n")
