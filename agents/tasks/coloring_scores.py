"""A coloring agent's scores on whole images, beside the simple alternatives'."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from agents.counterfactual import Counterfactual
from agents.tasks.tiling import Reader
from agents.training.scores import Scores
from jaxenv import coloring
from jaxenv.coloring.baselines import Labeled, best_of, tuned_baselines
from jaxenv.coloring.metrics import pooled, tallied, without_small
from jaxenv.coloring.objects import Objects
from jaxenv.coloring.plots import overlay
from jaxenv.coloring.rescaling import rescaled, resized_labels
from jaxenv.core import platform, sharding
from jaxenv.core.errors import import_extra
from jaxenv.io import figures
from jaxenv.io.workers import aside

Labeler = Callable[[np.ndarray], np.ndarray]
_SURE_LOGITS = (1, 2, 3, 4, 5, 6, 7, 8)
_IMAGES_DRAWN = 4


def baselines(tuning: Sequence[Labeled], objects: Objects, min_pixels: int) -> dict[str, Labeler]:
    """What needs no training, by name, tuned on some (image, labels) pairs."""
    tuned = tuned_baselines(tuning, objects, min_pixels)
    return {name: functools.partial(each.label, objects=objects) for name, each in tuned.items()}


def first_step(
    reader: Reader, tuning: Sequence[Labeled], objects: Objects, min_pixels: int
) -> Labeler:
    """The first bit alone: its connected regions, or where it has a logit, its flooded cores."""
    if not isinstance(reader.agent, Counterfactual):
        return functools.partial(reader.instances, color=lambda tile: reader.colors(tile) & 1)
    firsts = [
        (truth, reader.logits(rescaled(image, reader.zoom))[..., 0]) for image, truth in tuning
    ]

    def labeled(sure: int) -> list[Labeled]:
        found = ((t, resized_labels(_flooded_cores(f, sure), t.shape)) for t, f in firsts)
        return [(truth, without_small(labels, min_pixels)) for truth, labels in found]

    sure = best_of(_SURE_LOGITS, labeled, objects)
    return functools.partial(
        reader.instances,
        color=lambda tile: _flooded_cores(reader.logits(tile)[..., 0], sure),
    )


def _flooded_cores(first: np.ndarray, sure: float) -> np.ndarray:
    """int32 (*space): what the first logit alone can do. Its sure regions flood the foreground."""
    watershed = import_extra("skimage.segmentation", "coloring").watershed
    return watershed(-first, coloring.instances(first > sure, 1), mask=first > 0)


def whole_episode(reader: Reader) -> Labeler:
    """Connected regions of the last colors."""
    return functools.partial(reader.instances, color=reader.colors)


def scored(
    labelers: Sequence[Labeler],
    read: Callable[[int], Labeled],
    rows: np.ndarray,
    min_pixels: int,
) -> list[Scores]:
    """Each labeler's scores over the images at these rows. Every process does its share."""

    def tallies(row: int) -> list[np.ndarray]:
        image, truth = read(row)
        return [tallied(truth, without_small(label(image), min_pixels)) for label in labelers]

    values = sharding.among_processes(lambda part: np.array(list(map(tallies, part))), rows)
    return [pooled(each) for each in values.swapaxes(0, 1)]


def draw_labels(
    labelers: dict[str, Labeler],
    read: Callable[[int], Labeled],
    rows: np.ndarray,
    min_pixels: int,
    path: Path,
) -> None:
    """A row of overlays for each of the first few images."""
    rows = rows[:_IMAGES_DRAWN]
    figure, axes = figures.panels(len(rows), 1 + len(labelers), pictures=True)
    for panels, (image, truth) in zip(axes, map(read, rows), strict=True):
        each = {name: without_small(label(image), min_pixels) for name, label in labelers.items()}
        for axis, (title, labels) in zip(panels, ({"truth": truth} | each).items(), strict=True):
            axis.imshow(overlay(image, labels), interpolation="nearest")
            axis.set_title(title, fontsize=10)
    figures.save(figure, path)


def episode_drawer(reader: Reader, params: coloring.Params) -> Callable[[Path], None]:
    """What draws each action and reward on the first image. Its episode compiles meanwhile."""
    play = functools.partial(reader.agent.play, index=0, record=lambda _, timestep: timestep)
    given = reader.policy, jax.random.key(0), params
    lowered = jax.jit(play).lower(*given)
    program = aside(lowered.compile, platform.single_use_options(lowered.out_info))

    def draw(path: Path) -> None:
        state, stacked = jax.device_get(program.result()(*given))
        steps = [jax.tree.map(lambda a, t=t: a[t], stacked) for t in range(len(stacked.reward))]
        figures.save(coloring.render(state, steps, params), path)

    return draw
