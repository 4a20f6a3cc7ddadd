"""One number for how well a policy labels some images, whatever the reward's weights are."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coloring.baselines import headline_score
from jaxenv.coloring.dataset import Dataset
from jaxenv.coloring.metrics import instances, without_small
from jaxenv.coloring.objects import measure_objects, spread
from jaxenv.coloring.params import Params
from jaxenv.coloring.scenes import as_dataset

_LONGEST_SIDES = {2: 256, 3: 64}
_GRID = 32


def score(
    params: Params, colors: Callable[[np.ndarray, Params], ArrayLike], in_pieces: bool = False
) -> float:
    """`headline_score` on the middle of up to 64 images.

    Args:
        params: over labeled images.
        colors: from a uint8 (*space, channels) picture, and parameters that hold just that picture,
            to the colors that an episode ends with. All pictures have one shape.
        in_pieces: a color is one instance even where it is not connected.
    """
    images, truths = [], []
    for row in spread(len(params)):
        image, labels = as_dataset(params.source.read(np.array([row]))).example(0)
        most = _LONGEST_SIDES[image.ndim - 1]
        middle = tuple(slice(max(n - most, 0) // 2, (n + most) // 2) for n in image.shape[:-1])
        images.append(image[middle])
        truths.append(np.asarray(labels)[middle])
    if not any(truth.any() for truth in truths):
        return 0.0
    shapes = np.array([truth.shape for truth in truths], np.int32)
    ids = np.zeros((len(truths), max(int(truth.max()) for truth in truths) + 1), np.uint64)
    objects = measure_objects(Dataset(images, shapes, truths, ids, ("",) * len(truths)))  # type: ignore[arg-type]
    common = shapes.max(0) + -shapes.max(0) % _GRID

    def labeled(image: np.ndarray) -> np.ndarray:
        edges = [*((0, extra) for extra in common - image.shape[:-1]), (0, 0)]
        padded = np.pad(image, edges, mode="symmetric")
        found = np.asarray(colors(padded, params.for_picture(padded)))
        own = found[tuple(map(slice, image.shape[:-1]))]
        return (without_small if in_pieces else instances)(own, objects.min_pixels)

    return headline_score(zip(truths, map(labeled, images), strict=True), objects)
