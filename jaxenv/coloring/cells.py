"""Made-up tissue: cells that touch, with no background to separate them."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from jaxenv.coloring.dataset import Dataset
from jaxenv.core.errors import InputError, check_positive
from jaxenv.core.sources import Origin, with_origin


def touching_cells(
    count: int = 256, size: tuple[int, ...] = (64, 64), cells: int = 8, seed: int = 0
) -> Dataset:
    """`count` gray images or volumes, each filled by `cells` cells of varied brightness."""
    check_positive(count=count, size=min(size), cells=cells)
    if len(size) not in (2, 3):
        raise InputError(f"size must have 2 or 3 sides, not {size}")
    random = np.random.RandomState(seed)
    images, labels = zip(*(_scene(random, size, cells) for _ in range(count)), strict=True)
    recipe = {"made_by": "touching_cells", "cells": cells, "seed": seed}
    return dataclasses.replace(
        Dataset.from_arrays(images, labels, intensity="range", splitting="keep"), provenance=recipe
    )


@functools.cache
def sample_dataset() -> Dataset:
    """The default data: `touching_cells()`."""
    cells = touching_cells()
    return with_origin(cells, Origin("jaxenv:cells", "", np.arange(len(cells))))


def _scene(random: np.random.RandomState, size: tuple[int, ...], cells: int) -> tuple:
    spacing = (np.prod(size) / cells) ** (1 / len(size))
    centers = random.uniform(0, size, (1, len(size)))
    while len(centers) < cells:  # the best of a few candidates, so that no cell is a sliver
        candidates = random.uniform(0, size, (8, len(size)))
        room = np.linalg.norm(candidates[:, None] - centers, axis=-1).min(1)
        centers = np.vstack([centers, candidates[room.argmax()]])
    points = np.moveaxis(np.indices(size, float), 0, -1)
    waves = random.normal(0, 3 / spacing, (len(size), len(size)))
    points = points + 0.1 * spacing * np.sin(points @ waves + random.uniform(0, 7, len(size)))
    labels = np.zeros(size, np.int32)
    nearest, second = np.full((2, *size), np.inf)
    for number, center in enumerate(centers, 1):
        distance = np.linalg.norm(points - center, axis=-1)
        labels[distance < nearest] = number
        nearest, second = np.minimum(nearest, distance), np.clip(distance, nearest, second)
    wall = np.exp(-(((second - nearest) / 1.5) ** 2))
    image = random.uniform(0.3, 0.95, cells + 1)[labels] * (1 - 0.6 * wall)
    return np.clip(image + random.normal(0, 0.03, size), 0, 1), labels
