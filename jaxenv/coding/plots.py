"""Pictures of coding episodes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxenv.coding.dataset import Dataset
from jaxenv.coding.grid import from_tiles
from jaxenv.core.checks import Numbers, checked_integers
from jaxenv.core.errors import printable
from jaxenv.io import datafile, figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_MOST_LABELED_COLUMNS = 12
_MOST_FRAMES = 81
_FRAME_SIDE = 384


def render(
    dataset: Dataset,
    index: int | Sequence[int] | np.ndarray,
    actions: Numbers | Mapping[str, Numbers],
) -> Figure:
    """Draw a picture, its mask and its QP map.

    Args:
        dataset: the pictures.
        index: one picture, or a list of them for a row each.
        actions: int (CTUs,), or (pictures, CTUs) for a list; or a dict of such, by title.
    """
    indices = datafile.row_indices(index, len(dataset))
    shape = (*np.shape(index), dataset.grid[0] * dataset.grid[1])
    maps = {
        title: np.take(dataset.qps, checked_integers("actions", chosen, len(dataset.qps), shape))
        for title, chosen in (actions if isinstance(actions, Mapping) else {"QP": actions}).items()
    }
    figure, axes = figures.panels(len(indices), 2 + len(maps), pictures=True)
    for row, picture in enumerate(indices):
        luma, mask = _planes(dataset, picture)
        axes[row, 0].imshow(luma, cmap="gray", vmin=0, vmax=255)
        axes[row, 0].set_title(
            printable(dataset.names[picture])[-32:], parse_math=False, fontsize=10
        )
        axes[row, 1].imshow(mask, cmap="magma", vmin=0, vmax=255)
        axes[row, 1].set_title("mask", fontsize=10)
        for axis, (title, qps) in zip(axes[row, 2:], maps.items(), strict=True):
            shown = _draw_map(
                axis, qps.reshape(-1, *dataset.grid)[row], dataset.qps[0], dataset.qps[-1]
            )
            axis.set_title(title, parse_math=False, fontsize=10)
    figure.colorbar(shown, ax=axes, label="QP", shrink=0.8 / len(indices))
    return figure


def episode_frames(dataset: Dataset, index: int, actions: np.ndarray) -> Iterator[np.ndarray]:
    """Small uint8 RGB frames of a picture whose CTUs darken, step by step, with their QPs."""
    skip = -(-max(dataset.grid) * dataset.block // _FRAME_SIDE)
    luma = _planes(dataset, index)[0, ::skip, ::skip, None]
    rows, columns = (np.arange(side) * skip // dataset.block for side in luma.shape[:2])
    ctu = np.add.outer(rows * dataset.grid[1], columns)[..., None]
    coded = (luma * (1 - actions[ctu] / len(dataset.qps) * np.array([0.9, 0.8, 0.4]))).astype(
        np.uint8
    )
    for done in np.linspace(0, len(actions), min(len(actions), _MOST_FRAMES) + 1):
        yield np.where(ctu < done, coded, luma)


def cue_planes(cues: np.ndarray) -> np.ndarray:
    """uint8 (blocks, 2): each block's bits and its sensitivity, to draw for its luma and mask."""
    roots = np.exp(cues[:, [min(2, cues.shape[1] - 1), 0]] / 2)
    return np.rint(255 * roots / roots.max(0)).astype(np.uint8)


def _planes(dataset: Dataset, index: int) -> np.ndarray:
    """uint8 (2, height, width): luma and mask."""
    tiles = dataset.pixels[index]
    if dataset.cues is not None and not dataset.has_pixels:
        planes = cue_planes(dataset.cues[index])[:, None, None]
        tiles = np.broadcast_to(planes, (*tiles.shape[:-1], 2))
    return np.moveaxis(from_tiles(tiles, dataset.grid), -1, 0)


def _draw_map(axis: Axes, qps: np.ndarray, lowest: int, highest: int) -> AxesImage:
    if max(qps.shape) <= _MOST_LABELED_COLUMNS:
        for (row, column), qp in np.ndenumerate(qps):
            color = "white" if 2 * qp > lowest + highest else "black"
            label = axis.text(column, row, qp, ha="center", va="center", fontsize=7, color=color)
            label.set_in_layout(False)
    return axis.imshow(qps, cmap="viridis_r", vmin=lowest, vmax=highest)
