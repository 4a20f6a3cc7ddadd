"""Small made-up data and environments."""

import csv
import socket
import time
from dataclasses import dataclass
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from scipy import ndimage

from jaxenv import coding, sequences
from jaxenv.core import Box, Discrete, TimeStep

GOLDEN = Path(__file__).parent / "golden"
# In 64-bit mode, which no TPU uses, Python's own floats enter a program as float64.
UNFIT_FOR_TPU = "callback" if jax.config.jax_enable_x64 else "callback|f64"
PATIENCE = 240
PLAIN = sequences.Preparation(size=(16, 16), cleared_rows=0)


def coding_arrays(count=4, grid=(2, 3), seed=0):
    """Pictures in which a CTU's distortion grows with its mask, so there is something to learn."""
    random = np.random.RandomState(seed)
    level = random.choice([0, 60, 255], (count, *grid))
    qp = np.arange(30)[:, None]
    return {
        "luma": random.randint(0, 256, (count, 64 * grid[0], 64 * grid[1]), np.uint8),
        "masks": level.repeat(64, 1).repeat(64, 2).astype(np.uint8),
        "bpp": random.uniform(0.9, 1.1, (count, 1, grid[0] * grid[1])) * np.exp(-qp / 8),
        "distortion": level.reshape(count, 1, -1) / 255 * qp**2 / 10,
    }


def coding_dataset(count=4, grid=(2, 3), seed=0):
    return coding.Dataset.from_arrays(**coding_arrays(count, grid, seed))


def photo(height=128, width=128, seed=0):
    """uint8 RGB with detail at several scales, so that every QP changes its size."""
    random, total = np.random.RandomState(seed), 0
    for side, weight in ((4, 0.5), (16, 0.3), (64, 0.2)):
        noise = Image.fromarray(random.randint(0, 256, (side, side, 3), np.uint8))
        total = total + weight * np.asarray(noise.resize((width, height)))
    return total.astype(np.uint8)


def write_photos(folder, count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for i in range(count):
        Image.fromarray(photo(seed=i)).save(folder / f"{i}.png")
    return folder


def paddle_game(count=8, steps=12, seed=0):
    """States, actions and rewards: action 0 moves a paddle up and 1 down, and down pays 1."""
    random = np.random.RandomState(seed)
    actions = random.randint(0, 2, (count, steps))
    states = np.zeros((count, steps + 1, 16, 16, 1), np.uint8)
    for episode in range(count):
        row = 2 * random.randint(7)
        for t in range(steps + 1):
            states[episode, t, row : row + 4, 10:12] = 255
            row = np.clip(row + 4 * actions[episode, min(t, steps - 1)] - 2, 0, 12)
    return states, actions, actions.astype(np.float32)


def write_recording(folder, **options):
    folder.mkdir()
    for name, array in zip(("states", "actions", "rewards"), paddle_game(**options), strict=True):
        np.save(folder / f"{name}.npy", array)
    return folder


@dataclass(frozen=True)
class Counter:
    """Counts its steps and pays 1 for each, until it terminates or is truncated at `length`."""

    length: int = 3
    truncates: bool = False
    nan_at: int = -1

    def reset(self, key, params):
        return jnp.int32(0), self._timestep(jnp.int32(0), 0)

    def step(self, count, action, params):
        playing = count < self.length
        return count + playing, self._timestep(count + playing, playing)

    def _timestep(self, count, reward):
        over, no = count >= self.length, jnp.bool_(False)
        seen = jnp.where(count == self.nan_at, jnp.nan, count).astype(jnp.float32)[None]
        ends = (no, over) if self.truncates else (over, no)
        return TimeStep(seen, jnp.float32(reward), *ends, {})

    def observation_space(self, params):
        return Box(0, self.length, (1,))

    def action_space(self, params):
        return Discrete(2)

    def max_steps(self, params):
        return self.length


def finished(process, status=0):
    """All that a process printed, once it has ended with this status."""
    printed = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, f"{process.returncode}: {printed}"
    return printed


def wait_until(condition, process, pause=0.02):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(pause)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def untimed(rows):
    return [row | {"seconds": 0} for row in rows]


def same_trees(first, second):
    def plain(leaf):
        is_key = jax.dtypes.issubdtype(getattr(leaf, "dtype", int), jax.dtypes.prng_key)
        return jax.random.key_data(leaf) if is_key else leaf

    jax.tree.map(lambda a, b: np.testing.assert_array_equal(plain(a), plain(b)), first, second)


def discs(side=64, radius=8, step=32):
    """uint16 labels of separate round nuclei on a grid."""
    y, x = np.indices((side, side))
    inside = (y % step - step // 2) ** 2 + (x % step - step // 2) ** 2 <= radius**2
    return ((y // step * (side // step) + x // step + 1) * inside).astype(np.uint16)


def table(path):
    """The rows of a CSV file."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def nuclei(labels, ground=100, glow=900):
    """A uint16 picture of labels, as a fluorescence microscope would take it."""
    light = ground + ndimage.gaussian_filter(glow * (labels > 0) * 1.0, 1, axes=(-2, -1))
    return np.uint16(np.clip(light + np.random.RandomState(0).normal(0, 15, labels.shape), 0, None))


@dataclass(frozen=True)
class Guess:
    def reset(self, key, params):
        state = jax.random.normal(key, (1,), jnp.float32), jnp.bool_(False)
        return state, TimeStep(state[0], jnp.float32(0), state[1], jnp.bool_(False), {})

    def step(self, state, action, params):
        reward = jnp.float32(~state[1] & (action == (state[0][0] > 0)))
        over = jnp.bool_(True)
        return (state[0], over), TimeStep(state[0], reward, over, jnp.bool_(False), {})

    def observation_space(self, params):
        return Box(-jnp.inf, jnp.inf, (1,))

    def action_space(self, params):
        return Discrete(2)

    def max_steps(self, params):
        return 1
