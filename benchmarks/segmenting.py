"""`jaxenv segment` with no flag, on labeled fields and on harder ones that are made from them.

Usage: python benchmarks/segmenting.py FOLDER [--run RUN]

FOLDER holds `images/` and `masks/`, with the same names in both.
"""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tifffile
import tyro
from scipy import ndimage
from skimage import transform

from agents import cli
from agents.cli.tables import print_table
from agents.segmentation import segment
from jaxenv import coloring
from jaxenv.coloring.rescaling import resized_labels

Field = tuple[np.ndarray, np.ndarray]
EMPTY_CROPS, SIDE, MARGIN = 60, 128, 12


def halved(image: np.ndarray, labels: np.ndarray) -> Field:
    """At half the size."""
    small = np.rint(transform.rescale(image.astype(float), 0.5)).astype(image.dtype)
    return small, resized_labels(labels, small.shape)


def empty_crops(image: np.ndarray, labels: np.ndarray, seed: int) -> Iterator[Field]:
    """Random squares with no label within the margin, which overlap by at most three quarters."""
    random, half, step = np.random.default_rng(seed), SIDE // 2, SIDE // 4
    is_free = ~ndimage.maximum_filter(labels > 0, SIDE + 2 * MARGIN + 1)[half:-half, half:-half]
    while is_free.any():
        y, x = np.unravel_index(random.choice(np.flatnonzero(is_free)), is_free.shape)
        is_free[max(y - step, 0) : y + step, max(x - step, 0) : x + step] = False
        yield image[y : y + SIDE, x : x + SIDE], labels[y : y + SIDE, x : x + SIDE]


def scored(fields: Sequence[Field], flags: Sequence[str]) -> dict[str, float]:
    """The scores of one command on a folder of these fields."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/{number:04}" for number in range(len(fields))]
        for name, (image, _) in zip(names, fields, strict=True):
            tifffile.imwrite(f"{name}.tif", image)
        start = time.perf_counter()
        with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
            if cli.main(["segment", folder, "-o", folder, *flags]):
                raise SystemExit(said.getvalue())
        seconds = time.perf_counter() - start
        found = [tifffile.imread(f"{name}_labels.tif") for name in names]
        with open(f"{folder}/images.csv", encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
    figures = {
        "fields": len(rows),
        "with objects": sum(row["count"] != "0" for row in rows),
        "rescaled": sum(float(row["zoom"]) != 1 for row in rows),
        "inverted": sum("inverted" in row["warnings"] for row in rows),
        "seconds": seconds,
    }
    if not any(labels.any() for _, labels in fields):
        return figures
    scores = coloring.dataset_scores([labels for _, labels in fields], found)
    return {k: scores[k] for k in ("accuracy_0.5", "accuracy_0.7", "merges", "splits")} | figures


def main(
    folder: tyro.conf.Positional[Path],
    run: Path | None = None,
    only: tuple[str, ...] = ("whole", "half", "dark", "empty"),
) -> None:
    """Score the fields whole, at half the size, inverted, and their empty parts."""
    warnings.simplefilter("ignore")
    fields = [
        (image[0].pixels[..., 0], labels[0].pixels[..., 0])
        for path in sorted((folder / "images").iterdir())
        for image, labels in [map(coloring.read_stacks, (path, folder / "masks" / path.name))]
    ]
    in_turn = itertools.zip_longest(*(empty_crops(*f, seed) for seed, f in enumerate(fields)))
    sets = {
        "whole": fields,
        "half": [halved(*field) for field in fields],
        "dark": [(~image, labels) for image, labels in fields],
        "empty": [*itertools.islice(filter(None, itertools.chain(*in_turn)), EMPTY_CROPS)],
    }
    flags = ["--run", str(run)] if run else []
    rows = {name: scored(sets[name], flags) for name in only if sets[name]}
    if "empty" in rows:
        alone = sum(int(segment(image, run).any()) for image, _ in sets["empty"])
        rows["empty, each alone"] = {"fields": len(sets["empty"]), "with objects": alone}
    print_table(f"segment on {folder}", rows)


if __name__ == "__main__":
    tyro.cli(main)
