"""What a user waits for: starting, a first run, building and encoding.

Usage: python benchmarks/waits.py PHOTOS [--against ANOTHER_CHECKOUT]
"""

from __future__ import annotations

import functools
import itertools
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import jax
import numpy as np
import timing
import tyro
from PIL import Image

from agents.cli.common import Output
from agents.hevc import Encoder
from jaxenv.coding import bitstream
from jaxenv.coding.build.measure import RECIPE_QPS
from jaxenv.core.types import Json
from jaxenv.io import images

Part = Literal["starting", "compiling", "building", "encoding"]
HERE = Path(__file__).parents[1]
_BUILT, _VIEWS = 4, 4
# The default, spelled out, as another checkout may have another.
_RECIPE = "--size", 224, 224, "--block", 32, "--qps", *RECIPE_QPS
_FIRST_STEPS = {
    "jaxenv": """
import jax, jaxenv
env, params = jaxenv.make("Coding-v0")
keys = jax.random.split(jax.random.key(0), 128)
state, _ = jax.jit(jax.vmap(env.reset, (0, None)))(keys, params)
step = jax.jit(jax.vmap(env.step, (0, 0, None)))
jax.block_until_ready(step(state, jax.numpy.zeros(128, int), params))
""",
    "gymnax": """
import jax, gymnax
env, params = gymnax.make("CartPole-v1")
keys = jax.random.split(jax.random.key(0), 128)
_, state = jax.jit(jax.vmap(env.reset, (0, None)))(keys, params)
step = jax.jit(jax.vmap(env.step, (0, 0, 0, None)))
jax.block_until_ready(step(keys, state, jax.numpy.zeros(128, int), params))
""",
}


def python(checkout: Path, scratch: Path, *arguments: object) -> str:
    """Run Python on a checkout, with a cache folder of its own. Returns what it printed."""
    own = {"XDG_CACHE_HOME": str(scratch / "cache"), "PYTHONPATH": str(checkout.resolve())}
    own["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    usual = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=scratch, env=usual | own, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def starting() -> dict[str, Json]:
    """Seconds from a new process to a first vmapped step, beside gymnax's."""
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(python, HERE, Path(folder), "-c")
        spent = timing.in_turns({k: functools.partial(run, v) for k, v in _FIRST_STEPS.items()}, 5)
    return {name: {"seconds": value} for name, value in spent.items()}


def compiling(run: Callable[..., str], scratch: Path) -> Json:
    """Seconds for the shortest run, with an empty cache and then again."""
    times = {}
    for task, attempt in itertools.product(("coding", "coloring"), ("first", "second")):
        start = time.perf_counter()
        run("-m", "agents.cli", "train", task, "--total-steps", 1, "-o", f"{task}-{attempt}")
        times[f"one update of {task}, {attempt} command, s"] = time.perf_counter() - start
    return times


def building(run: Callable[..., str], scratch: Path, photos: list[Path]) -> Json:
    """Core-seconds for each view beyond the first photo's, so that starting up is left out."""
    spent = []
    for name, count, views in (("warm", 1, 1), ("one", 1, _VIEWS), ("more", _BUILT + 1, _VIEWS)):
        (scratch / name).mkdir()
        for photo in photos[:count]:
            shutil.copy(photo, scratch / name)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        flags = *_RECIPE, "--views", views, "-o", f"{name}.data"
        run("-m", "agents.cli", "build", "coding", name, *flags)
        spent.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    views = _VIEWS * len(photos[1 : _BUILT + 1])
    return {"build coding, core-s a view": (spent[2] - spent[1]) / views}


def coding_a_folder(run: Callable[..., str], scratch: Path, photos: list[Path]) -> Json:
    """Photos of 576x576 a second through `jaxenv encode`, once its programs are in the cache."""
    (scratch / "photos").mkdir()
    for i, photo in enumerate(photos):
        Image.fromarray(images.resize(images.read_rgb(photo), (576, 576))).save(
            scratch / "photos" / f"{i}.png"
        )
    spent = []
    for output, given in enumerate(("photos/0.png", "photos/0.png", "photos")):
        start = time.perf_counter()
        run("-m", "agents.cli", "encode", given, "-o", f"coded{output}")
        spent.append(time.perf_counter() - start)
    later = (len(photos) - 1) / (spent[2] - spent[1])
    return {"encode, photos/s": len(photos) / spent[2], "the same after the first": later}


def encoding(photos: list[Path], enlargement: int) -> Json:
    """Photos at their own sizes, beside x265 on the same QPs and one pass of the model."""
    encoder, compiles, spent = Encoder(), [], np.zeros(3)
    pictures = [images.read_rgb(photo) for photo in photos]
    pictures = [
        images.resize(p, (enlargement * len(p), enlargement * p.shape[1])) for p in pictures
    ]
    encoder.encode(pictures[0], scale=1)
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: compiles.append(event) if "backend_compile" in event else None
    )
    for picture in pictures[1:]:
        times = [time.perf_counter()]
        qps = encoder.encode(picture, scale=1).qps
        times.append(time.perf_counter())
        bitstream.encode(picture, qps)
        times.append(time.perf_counter())
        jax.block_until_ready(encoder.model.predict(picture))
        spent += np.diff([*times, time.perf_counter()]) / len(pictures[1:])
    return dict(zip(("encode s", "x265 s", "one pass s"), spent.tolist(), strict=True)) | {
        "ratio": float(spent[0] / spent[1:].sum()),
        "megapixels": float(np.mean([p.size / 3e6 for p in pictures[1:]])),
        "sizes": len({p.shape for p in pictures}),
        "compiles": len(compiles),
    }


def main(
    photos: tyro.conf.Positional[Path],
    parts: tuple[Part, ...] = ("starting", "compiling", "building", "encoding"),
    against: Path | None = None,
    rounds: int = 3,
    output: Output = Path("results"),
) -> None:
    """Time the commands, and report the median of several rounds.

    Args:
        photos: A folder with 40 or so JPEG photos of mixed sizes.
        parts: What to measure.
        against: Another checkout, whose commands take turns with these.
        rounds: How often each command is run.
        output: The folder to write to.
    """
    found = sorted(p for p in photos.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))[:40]
    jobs: Json = {"compiling": compiling}
    jobs["building"] = functools.partial(building, photos=found)
    jobs["encoding"] = functools.partial(coding_a_folder, photos=found)
    checkouts = {"this": HERE} | ({"other": against} if against else {})
    seen: dict[str, dict[str, list[float]]] = {}
    chosen = [job for name, job in jobs.items() if name in parts]
    for job, _, (side, checkout) in itertools.product(chosen, range(rounds), checkouts.items()):
        with tempfile.TemporaryDirectory() as folder:
            run = functools.partial(python, checkout, Path(folder))
            for name, value in job(run, Path(folder)).items():
                seen.setdefault(name, {}).setdefault(side, []).append(value)
    rows = {name: {k: float(np.median(v)) for k, v in each.items()} for name, each in seen.items()}
    if "starting" in parts:
        timing.report("starting", starting(), output)
    if rows:
        timing.report("waits", rows, output)
    if "encoding" in parts:
        timing.report("encoding", {f"sides x {n}": encoding(found, n) for n in (1, 3)}, output)


if __name__ == "__main__":
    tyro.cli(main)
