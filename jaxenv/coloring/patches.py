"""Images of mixed sizes on a device: as square patches in one long run, with no other padding.

The run is cut into a row for each image, so that it is dealt to devices like any other array. An
image's patches need not lie in its own row.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

BITS = 4
SIDE = 2**BITS


def patch_counts(shapes: np.ndarray) -> np.ndarray:
    """int64 (images,), from their shapes (images, 2 or 3). A volume is cut slice by slice."""
    return shapes[:, :-2].prod(1, dtype=np.int64) * (-(-shapes[:, -2:] // SIDE)).prod(1)


def packed(images: Sequence[np.ndarray], dims: int, room: tuple[int, int]) -> np.ndarray:
    """(*room, 16, 16, *channels) from images (*space, *channels), each in reading order."""
    channels, dtype = images[0].shape[dims:], np.result_type(*{image.dtype for image in images})
    run, at = np.zeros((math.prod(room), SIDE, SIDE, *channels), dtype), 0
    for image in images:
        slices = image.reshape(-1, *image.shape[dims - 2 :])
        edges = [(0, -side % SIDE * (axis in (1, 2))) for axis, side in enumerate(slices.shape)]
        slices = np.pad(slices, edges)
        grid = slices.reshape(-1, SIDE, slices.shape[2] // SIDE, SIDE, *channels).swapaxes(1, 2)
        count = math.prod(grid.shape[:2])
        run[at : at + count] = grid.reshape(count, *run.shape[1:])
        at += count
    return run.reshape(*room, *run.shape[1:])


def unpacked(rows: np.ndarray, start: int, shape: np.ndarray) -> np.ndarray:
    """One image (*shape, *channels) of what `packed` made."""
    channels, across = rows.shape[4:], -(-shape[-1] // SIDE)
    patches = rows.reshape(-1, *rows.shape[2:])[start : start + patch_counts(shape[None])[0]]
    grid = patches.reshape(-1, across, SIDE, SIDE, *channels).swapaxes(1, 2)
    return grid.reshape(*shape[:-2], -1, across * SIDE, *channels)[tuple(map(slice, shape))]
