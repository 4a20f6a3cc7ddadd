"""Time and memory at ten times the usual size: of each named task, of `encode` and of `segment`.

Usage: python benchmarks/growth.py PHOTO NUCLEI_IMAGE
"""

from __future__ import annotations

import functools
import itertools
import tempfile
from pathlib import Path

import loops
import numpy as np
import timing
import tyro
import waits
from PIL import Image

import jaxenv
from agents.cli.common import Output
from jaxenv.core import sharding
from jaxenv.core.types import Json

_FACTOR = 10
_MEASURED = """
import resource, sys, time
from agents.cli import main
start = time.perf_counter()
status = main()
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
sys.exit(status)
"""


def task(name: str) -> Json:
    """Whole episodes, with ten times as many at once. The memory leaves out the dataset."""
    env, params = jaxenv.make(name)
    usual, jobs = 16 if env.action_space(params).shape else 1024, {}
    for batch in (usual, _FACTOR * usual):
        play = functools.partial(loops.repeated, functools.partial(loops.episodes, env, batch), 2)
        jobs[batch] = loops.job(play, sharding.distribute(params), 1)
    spent = timing.in_turns({batch: job.run for batch, job in jobs.items()}, 3, 0.3).values()
    held = [job.row["memory MB"] - params.nbytes / 1e6 for job in jobs.values() if job.row]
    return _row(*zip(spent, held, strict=True))


def command(words: list[str], picture: Path, count: int, side: int, scratch: Path) -> Json:
    """A command on ten times the files, or for one file the pixels, in a process of its own."""
    pixels, measured = np.asarray(Image.open(picture)), []
    larger = (count * _FACTOR, side) if count > 1 else (1, round(side * _FACTOR**0.5))
    for files, length in ((count, side), (count, side), larger):  # the first fills the cache
        folder = Path(tempfile.mkdtemp(dir=scratch))
        edges = [(0, length)] * 2 + [(0, 0)] * (pixels.ndim - 2)
        mosaic = np.pad(pixels, edges, "symmetric")[:length, :length]
        for k in range(files):
            Image.fromarray(np.roll(mosaic, k, 0)).save(folder / f"{k}.png", compress_level=1)
        printed = waits.python(
            waits.HERE, scratch, "-c", _MEASURED, *words, "-o", f"{folder}-results", folder
        )
        measured.append(tuple(map(float, printed.split()[-2:])))
    return _row(*measured[1:])


def _row(usual: tuple[float, ...], larger: tuple[float, ...]) -> Json:
    ratios = np.divide(larger, usual).tolist()
    return {"seconds": usual[0], "times": ratios[0], "MB": usual[1], "times the memory": ratios[1]}


def main(
    photo: tyro.conf.Positional[Path],
    nuclei: tyro.conf.Positional[Path],
    output: Output = Path("results"),
) -> None:
    """Write growth.json: each job's usual cost, and the factors at ten times its size.

    Args:
        photo: A photo, which is mirrored to fill each size.
        nuclei: The same for an image of nuclei.
        output: The folder to write to.
    """
    rows = {}  # commands come first, as a child process inherits this one's peak of memory
    commands = {"encode": photo, "segment": nuclei}.items()
    with tempfile.TemporaryDirectory() as folder:
        for (name, picture), (count, side) in itertools.product(commands, ((8, 512), (1, 1024))):
            words = [name, *["--scale", "1"] * (name == "encode" and count == 1)]
            row = command(words, picture, count, side, Path(folder))
            rows[f"{' '.join(words)}, {count} x {side}x{side}"] = row
    timing.report("growth", {name: task(name) for name in jaxenv.registered()} | rows, output)


if __name__ == "__main__":
    tyro.cli(main)
