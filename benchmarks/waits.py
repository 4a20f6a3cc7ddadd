"""What a user waits for: training, compiling, building and encoding."""

from __future__ import annotations

import functools
import itertools
import json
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
from jaxenv.core.types import Json
from jaxenv.io import images

Part = Literal["training", "compiling", "building", "encoding"]
_BUILT = 12
_DATA = """
from jaxenv import coding
sample = coding.sample_dataset()
sample.subset([i % len(sample) for i in range(240)]).save("data")
"""
_UPDATE = """
import sys, time, jax
from agents.tasks import default_task
task = default_task(sys.argv[1])
params, learner = task.training_params(), next(iter(task.learners().values()))
state = jax.eval_shape(learner.init, jax.random.PRNGKey(0), params)
start = time.perf_counter()
jax.jit(learner.update).lower(state, params).compile()
print(time.perf_counter() - start)
"""


def python(scratch: Path, *arguments: object) -> str:
    """Run Python with a cache folder of its own. Returns what it printed."""
    own = {"XDG_CACHE_HOME": str(scratch / "cache")}
    own["HF_HOME"] = os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=scratch, env=os.environ | own, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def training(run: Callable[..., str], scratch: Path) -> Json:
    """Steps per second of the command's defaults, on 240 pictures of the sample."""
    run("-c", _DATA)
    rates = {}
    for agent in ("pqn", "ppo"):
        run("-m", "agents.cli", "train", "coding", "--data", "data", "--agent", agent, "-o", agent)
        lines = (scratch / agent / "metrics.jsonl").read_text().splitlines()
        steps, seconds = np.diff(
            [[row["step"], row["seconds"]] for row in map(json.loads, lines)], axis=0
        ).T
        rates[f"{agent} on coding, steps/s"] = round(np.median(steps / seconds))
    return rates


def compiling(run: Callable[..., str], scratch: Path) -> Json:
    """Seconds for each default update, and for the shortest run, first and then again."""
    times = {}
    for task in ("coding", "coloring"):
        times[f"compiling {task}'s update, s"] = float(run("-c", _UPDATE, task))
        for attempt in ("first", "second"):
            start = time.perf_counter()
            run("-m", "agents.cli", "train", task, "--total-steps", 1, "-o", f"{task}-{attempt}")
            times[f"one update of {task}, {attempt} command, s"] = time.perf_counter() - start
    return times


def building(run: Callable[..., str], scratch: Path, photos: list[Path]) -> Json:
    """Core-seconds for each photo beyond the first, so that starting up is left out."""
    spent = []
    for name, count in (("warm", 1), ("one", 1), ("more", _BUILT + 1)):
        (scratch / name).mkdir()
        for photo in photos[:count]:
            shutil.copy(photo, scratch / name)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        run("-m", "agents.cli", "build", "coding", name, "--preset", "paper", "-o", f"{name}.data")
        spent.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return {"build coding, core-s a photo": (spent[2] - spent[1]) / len(photos[1 : _BUILT + 1])}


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
    parts: tuple[Part, ...] = ("training", "compiling", "building", "encoding"),
    rounds: int = 3,
    output: Output = Path("results"),
) -> None:
    """Time the commands, and report the median of several rounds.

    Args:
        photos: A folder with 40 or so JPEG photos of mixed sizes.
        parts: What to measure.
        rounds: How often each command is run.
        output: The folder to write to.
    """
    found = sorted(p for p in photos.iterdir() if p.suffix.lower() in (".jpg", ".jpeg"))[:40]
    jobs: Json = {"training": training, "compiling": compiling}
    jobs["building"] = functools.partial(building, photos=found)
    jobs["encoding"] = functools.partial(coding_a_folder, photos=found)
    seen: dict[str, list[float]] = {}
    chosen = [job for name, job in jobs.items() if name in parts]
    for job, _ in itertools.product(chosen, range(rounds)):
        with tempfile.TemporaryDirectory() as folder:
            for name, value in job(functools.partial(python, Path(folder)), Path(folder)).items():
                seen.setdefault(name, []).append(value)
    rows = {name: {"median": float(np.median(values))} for name, values in seen.items()}
    if rows:
        timing.report("waits", rows, output)
    if "encoding" in parts:
        timing.report("encoding", {f"sides x {n}": encoding(found, n) for n in (1, 3)}, output)


if __name__ == "__main__":
    tyro.cli(main)
