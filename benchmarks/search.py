"""What a search with the named model saves, what carries over to others, and --keep-answer.

Usage: python benchmarks/search.py PHOTOS --model resnet18 --readers resnet50
"""

from __future__ import annotations

import copy
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal, get_args

import numpy as np
import timing
import tyro
from tyro.conf import Positional

from agents.cli.common import Output
from agents.hevc import Comparison, Encoder
from agents.hevc.labels import read_labels
from agents.hevc.methods import ANCHOR
from jaxenv.coding import bitstream
from jaxenv.coding.build import AGREEMENT, TaskModel, load_model
from jaxenv.core.types import Json, PyTree
from jaxenv.io import images
from jaxenv.io.files import content_hash
from jaxenv.vision.torch_models import TorchModel, from_timm

Part = Literal["time", "savings", "answers"]
PLAIN, SEARCHED = "no model named", "searched"
_LEVELS = (-0.2, 0.05, 0.3, 0.55, 0.8)
_QPS = (24, 31, 38, 44, 51)
_BYTES = (1000, 6000)  # the anchor's mean sizes that the savings cover


def main(
    photos: Positional[Path],
    model: str = "resnet18",
    readers: tuple[str, ...] = (),
    labels: Path | None = None,
    every: int = 1,
    only: tuple[Part, ...] = get_args(Part),
    output: Output = Path("results"),
) -> None:
    """Code each photo at its own size. Models read the files as `jaxenv decode` gives them.

    Args:
        photos: A folder of photos.
        model: The one that searches.
        readers: Others that read the same files. With them, one QP is measured too.
        labels: A CSV file of classes, for the accuracy on files that keep the answer.
        every: Take only one of so many photos.
        only: Which parts to measure.
        output: The folder to write to.
    """
    found = dict(list(images.find_images([photos]).items())[::every])
    judge, pictures = load_model(model), [*map(images.read_rgb, found.values())]
    classes = read_labels(labels, found, 1000, None) if labels else None
    once, labeled = remembering(judge), classes and [*map(classes.get, found)]
    parts: dict[Part, Callable[[], Json]] = {
        "time": lambda: {"seconds for a photo": timed(judge, pictures[:16])},
        "savings": lambda: savings(once, [*map(load_model, readers)], pictures),
        "answers": lambda: {"keep the answer": answers(judge, once, pictures, labeled)},
    }
    for part in only:
        timing.report(f"search-{Path(model).name}-{part}", parts[part](), output)


def remembering(model: TaskModel) -> TaskModel:
    """A copy that reads no picture twice."""
    known: dict[str, object] = {}

    def read(picture: np.ndarray) -> object:
        if (key := content_hash(picture.tobytes())) not in known:
            known[key] = model.predict(picture)
        return known[key]

    vars(own := copy.copy(model))["predict"] = read
    return own


def timed(model: TaskModel, pictures: list[np.ndarray]) -> Json:
    """Median seconds with and without a search, in turns. The first photo only compiles."""
    encoders, spent = (Encoder(model=model, trials=1), Encoder(model=model)), []
    for picture in pictures:
        for encoder in encoders:
            start = time.perf_counter()
            encoder.encode(picture)
            spent.append(time.perf_counter() - start)
    one, several = np.median(np.reshape(spent, (-1, 2))[1:], 0).round(3)
    return {"one trial": one, SEARCHED: several}


def savings(judge: TaskModel, others: list[TaskModel], pictures: list[np.ndarray]) -> Json:
    """BD-rates by each reader's first score, with their 95% intervals."""
    encoders, readers = {PLAIN: Encoder(), SEARCHED: Encoder(model=judge)}, [judge, *others]
    sizes: Json = {}
    scores: Json = {each.name: {each.scores[0].name: {}} for each in readers}
    for picture in pictures:
        curves = {ANCHOR: [bitstream.encode(picture, qp) for qp in _QPS]} if others else {}
        for name, encoder in encoders.items():
            at = encoder.rereading(functools.partial(encoder.guided, picture))
            curves[name] = [at(level).stream for level in _LEVELS]
        for name, files in curves.items():
            sizes.setdefault(name, []).append([*map(len, files)])
        for reader in readers:
            score, original = reader.scores[0], reader.predict(picture)
            for name, files in curves.items():
                kept = [score.record(reader.predict(bitstream.decode(f)), original) for f in files]
                scores[reader.name][score.name].setdefault(name, []).append(kept)

    def arrays(tree: PyTree) -> PyTree:
        return {k: arrays(v) for k, v in tree.items()} if isinstance(tree, dict) else np.array(tree)

    rows: Json = {}
    kinds = {each.scores[0].name: each.scores[0] for each in readers}
    for anchor, methods in ((PLAIN, [SEARCHED]), (ANCHOR, [PLAIN, SEARCHED]))[: 1 + bool(others)]:
        measured = arrays(sizes), arrays(scores)
        for curves in (measured[0], *(c for each in measured[1].values() for c in each.values())):
            curves[ANCHOR] = curves[anchor]
        result = Comparison(("",) * len(pictures), *measured, _BYTES, kinds)
        for reader in readers:
            for method in methods:
                rate, low, high = result.bd_rate(reader.name, reader.scores[0].name, method)
                cell = f"{rate:+.1%} ({low:+.0%} to {high:+.0%})"
                rows.setdefault(reader.name, {})[f"{method} against {anchor}"] = cell
    return rows


def answers(model: TaskModel, once: TaskModel, pictures: list[np.ndarray], classes: PyTree) -> Json:
    """Sizes, and the answers that hold: also when PyTorch reads the files in bfloat16."""
    encoder = Encoder(model=once)
    files: PyTree = [encoder.encode(picture, keep_answer=True) for picture in pictures]
    sizes = [len(file.stream) for file in files]
    row = {"mean bytes": round(np.mean(sizes)), "median bytes": round(np.median(sizes))}
    row |= {"photos": len(files), "kept": sum(file.kept for file in files)}
    if AGREEMENT in model.scores:
        import torch

        twin = model if isinstance(model, TorchModel) else from_timm(model.name, model.input_size)
        first = np.array([np.argmax(once.predict(picture)) for picture in pictures])
        with torch.autocast("cpu", torch.bfloat16):
            ours = [np.argmax(twin.predict(bitstream.decode(f.stream))) for f in files]  # type: ignore[call-overload]
        row["the same class in bfloat16"] = int(np.sum(ours == first))
        if classes:
            row["right, of the files"] = int(np.equal(ours, classes).sum())
            row["right, of the originals"] = int(np.equal(first, classes).sum())
    return row


if __name__ == "__main__":
    tyro.cli(main)
