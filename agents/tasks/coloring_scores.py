"""A coloring agent's scores on whole images, beside the simple alternatives'."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np

from agents.tasks.data import Splits
from agents.tasks.tiling import Reader, Recipe
from jaxenv import coloring
from jaxenv.coloring.baselines import Labeled, best_of, tuned_baselines
from jaxenv.coloring.metrics import pooled, tallied, without_small
from jaxenv.coloring.objects import Objects, measure_objects, spread
from jaxenv.coloring.plots import overlay
from jaxenv.coloring.rescaling import rescaled, rescaled_dataset, resized_labels
from jaxenv.core import InputError, platform, sharding
from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json, PyTree
from jaxenv.io import figures
from jaxenv.io.workers import aside
from jaxenv.suite import Evaluation, Task
from jaxenv.suite.episodes import Entry
from jaxenv.suite.evaluation import seed_rows

Labeler = Callable[[np.ndarray], np.ndarray]
_SURE_LOGITS = (1, 2, 3, 4, 5, 6, 7, 8)
_IMAGES_DRAWN, _TUNING_IMAGES = 4, 16
_TUNING_SIDES, _DRAWN_SIDES = {2: 256, 3: 64}, {2: 96, 3: 32}


def on_whole_images(
    splits: Splits, values: Json, task: Task, entry: Entry, split: str
) -> Evaluation:
    """Otsu, a watershed, the agent's first step, and its episode. Every process does its share."""
    recipe, count = Recipe.of(values | task.weights), len(splits[split].rows)
    tuned_on, least = "train" if "train" in splits else split, recipe.min_pixels
    tuning = splits.read(tuned_on, spread(len(splits[tuned_on].rows)))
    if (first := splits.read(split, [0])).labels is None:
        raise InputError("the test data has no labels")

    def read(row: int) -> Labeled:
        return splits.read(split, [row]).example(0)

    corner, objects = (
        (slice(_TUNING_SIDES[recipe.image_axes]),) * recipe.image_axes,
        measure_objects(tuning),
    )
    chosen = range(0, len(tuning), -(-len(tuning) // _TUNING_IMAGES))
    examples: PyTree = [tuple(each[corner] for each in tuning.example(i)) for i in chosen]
    readers = [Reader(recipe, entry.agent, weights) for weights in entry.weights]
    draw_episode = _episode_drawer(readers[entry.shown], first) if entry.folder else None
    simple: dict[str, Labeler] = {
        name: functools.partial(each.label, objects=objects)
        for name, each in tuned_baselines(examples, objects, least).items()
    }
    early = [_first_step(reader, examples, objects) for reader in readers]
    whole = [reader.instances for reader in readers]
    labelers: list[Labeler] = [*early, *whole, *simple.values()]

    def tallies(row: int) -> list[np.ndarray]:
        image, truth = read(row)
        return [tallied(truth, without_small(label(image), least)) for label in labelers]

    totals = sharding.among_processes(
        lambda rows: np.array([*map(tallies, rows)]), np.arange(count)
    )
    found, seeds = [pooled(each) for each in totals.swapaxes(0, 1)], len(readers)
    own, table = found[seeds : 2 * seeds], dict(zip(simple, found[2 * seeds :], strict=True))
    table |= seed_rows("first step", found[:seeds]) | seed_rows(entry.label, own)
    if entry.folder and draw_episode:
        drawn = {"watershed": simple["watershed"], "first step": early[entry.shown]}
        shown = [read(row) for row in range(min(count, _IMAGES_DRAWN))]
        _draw_labels(drawn | {"agent": whole[entry.shown]}, shown, least, entry.folder)
        draw_episode(entry.folder / "episode.png")
    notes = ("Otsu, the watershed and the first step were tuned on these images.",)
    title, notes = f"Scores on {count} unseen images", notes * (tuned_on != "train")  # type: ignore[assignment]
    return Evaluation(title, table, entry.label, own, {"images": count}, notes)


def _first_step(reader: Reader, tuning: Sequence[Labeled], objects: Objects) -> Labeler:
    """The first bit alone: its connected regions, or where it has a logit, its flooded cores."""
    if not reader.grouping:
        return functools.partial(reader.instances, color=lambda tile: reader.colors(tile) & 1)
    firsts = [
        (truth, reader.logits(rescaled(image, reader.recipe.zoom))[..., 0])
        for image, truth in tuning
    ]

    def labeled(sure: int) -> list[Labeled]:
        found = ((t, resized_labels(_flooded_cores(f, sure), t.shape)) for t, f in firsts)
        return [(truth, without_small(labels, reader.recipe.min_pixels)) for truth, labels in found]

    sure = best_of(_SURE_LOGITS, labeled, objects)
    return functools.partial(
        reader.instances,
        color=lambda tile: _flooded_cores(reader.logits(tile)[..., 0], sure),
    )


def _flooded_cores(first: np.ndarray, sure: float) -> np.ndarray:
    """int32 (*space): what the first logit alone can do. Its sure regions flood the foreground."""
    watershed = import_extra("skimage.segmentation", "coloring").watershed
    return watershed(-first, coloring.instances(first > sure, 1), mask=first > 0)


def _draw_labels(
    labelers: dict[str, Labeler], examples: list[Labeled], min_pixels: int, folder: Path
) -> None:
    """A row of overlays for each image."""
    figure, axes = figures.panels(len(examples), 1 + len(labelers), pictures=True)
    for panels, (image, truth) in zip(axes, examples, strict=True):
        each = {name: without_small(label(image), min_pixels) for name, label in labelers.items()}
        for axis, (title, labels) in zip(panels, ({"truth": truth} | each).items(), strict=True):
            axis.imshow(overlay(image, labels), interpolation="nearest")
            axis.set_title(title, fontsize=10)
    figures.save(figure, folder / "segmentations.png")


def _episode_drawer(reader: Reader, first: coloring.Dataset) -> Callable[[Path], None]:
    """What draws each action and reward on the first image. Its episode compiles meanwhile."""
    first, recipe = rescaled_dataset(first, reader.recipe.zoom), reader.recipe
    size = [min(side + side % 2, _DRAWN_SIDES[recipe.image_axes]) for side in first.shapes[0]]
    settings: Json = recipe.settings | {"max_instances": None, "reward_parts": True}
    params = coloring.Params(first, size, **settings)
    play = functools.partial(reader.agent.play, index=0, record=lambda _, timestep: timestep)
    given = reader.policy, jax.random.key(0), params
    lowered = jax.jit(play).lower(*given)
    program = aside(lowered.compile, platform.single_use_options(lowered.out_info))

    def draw(path: Path) -> None:
        state, stacked = jax.device_get(program.result()(*given))
        steps = [jax.tree.map(lambda a, t=t: a[t], stacked) for t in range(len(stacked.reward))]
        figures.save(coloring.plot(state, steps, params), path)

    return draw
