"""Labeling whole images with a trained coloring agent."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.tasks.coloring import ColoringTask
from agents.tiling import colors_of, tiled_instances
from jaxenv.coloring.dataset import as_picture
from jaxenv.coloring.metrics import SMALLEST_INSTANCE, without_small
from jaxenv.core import InputError

__all__ = ["segment"]


def segment(
    image: ArrayLike,
    run: runs.Trained,
    *,
    tile: int | None = None,
    min_pixels: int = SMALLEST_INSTANCE,
) -> np.ndarray:
    """Label the instances in an image or volume of any size.

    Args:
        image: (*space) or (*space, channels), as for `coloring.Dataset.from_arrays`.
        run: a `Result` or `Run` on coloring, or its folder.
        tile: the longest side that the network reads at once; by default 512, or 96 in 3D.
        min_pixels: smaller instances become background.

    Returns:
        int32 (*space): instances from 1, and 0 for background.
    """
    run = runs.opened(run, "coloring")
    assert isinstance(run.task, ColoringTask)
    picture = as_picture("the image", np.asarray(image), None)
    axes, channels = run.task.image_axes, run.task.image_channels
    if picture.ndim - 1 != axes:
        raise InputError(f"{run.label} was trained in {axes}D, but this is {picture.ndim - 1}D")
    if picture.shape[-1] > channels:
        picture = np.rint(picture @ np.array([[0.299], [0.587], [0.114]], np.float32)).astype(
            np.uint8
        )
    picture = np.broadcast_to(picture, (*picture.shape[:-1], channels))
    color = functools.partial(colors_of, run.task.inference_params, run.agent, run.policy)
    return without_small(tiled_instances(picture, color, tile), min_pixels)
