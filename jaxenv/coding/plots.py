"""Pictures of coding episodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
from etils import epy
from numpy.typing import ArrayLike

from jaxenv.coding.dataset import Dataset
from jaxenv.coding.env import State, max_steps
from jaxenv.coding.grid import from_tiles
from jaxenv.coding.params import Params
from jaxenv.core.checks import Numbers, checked_integers
from jaxenv.core.errors import InputError, printable
from jaxenv.core.types import PyTree
from jaxenv.io import animation, datafile, figures

with epy.lazy_imports():
    import matplotlib

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.image import AxesImage

_MOST_LABELED_COLUMNS = 12


def render(state: State, params: Params, actions: ArrayLike = ()) -> np.ndarray:
    """uint8 (height, width, 3): the picture, the QPs of the `actions` so far, and any budget."""
    if not isinstance(state, State):
        raise InputError("render takes a state; to draw a dataset's pictures, use coding.plot")
    count, position = max_steps(params), int(state.position)
    bars = {f"block {position} of {count}": position / count}
    if state.budget is not None and state.spent is not None:
        bars[f"budget {float(state.budget):.2f} bpp"] = float(state.spent / count / state.budget)
    return animation.sheet(block_panels(params, state.index, np.asarray(actions)), bars)


def block_panels(params: PyTree, index: PyTree, actions: np.ndarray) -> dict[str, np.ndarray]:
    """A picture's pixels or else its sensitivity, and its QPs so far, by their titles."""
    pixels, features = jax.device_get(_blocks(params, index))
    if pixels is not None:
        panels = {"picture": from_tiles(pixels[..., 0], params.grid)}
    else:
        shown = _cue_planes(features)[:, 1] / 255 if params.num_cues else features[:, 10]
        panels = {"what the model needs": _colored("magma", shown.reshape(params.grid))}
    qps = np.full((len(features), 3), animation.WAITING, np.uint8)
    qps[: len(actions)] = _colored("viridis_r", actions[: len(qps)] / (len(params.qps) - 1))
    return panels | {"QPs (bright is fine)": qps.reshape(*params.grid, 3)}


def plot(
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


@jax.jit
def _blocks(params: PyTree, index: jax.Array) -> PyTree:
    positions = np.arange(params.grid[0] * params.grid[1])
    return jax.vmap(lambda position: params.data.seen(index, position))(positions)


def _colored(palette: str, shares: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps[palette](shares, bytes=True)[..., :3]


def _cue_planes(cues: np.ndarray) -> np.ndarray:
    """uint8 (blocks, 2): each block's bits and its sensitivity, to draw for its luma and mask."""
    roots = np.exp(cues[:, [min(2, cues.shape[1] - 1), 0]] / 2)
    return np.rint(255 * roots / roots.max(0)).astype(np.uint8)


def _planes(dataset: Dataset, index: int) -> np.ndarray:
    """uint8 (2, height, width): luma and mask."""
    tiles = dataset.pixels[index]
    if dataset.cues is not None and not dataset.has_pixels:
        planes = _cue_planes(dataset.cues[index])[:, None, None]
        tiles = np.broadcast_to(planes, (*tiles.shape[:-1], 2))
    return np.moveaxis(from_tiles(tiles, dataset.grid), -1, 0)


def _draw_map(axis: Axes, qps: np.ndarray, lowest: int, highest: int) -> AxesImage:
    if max(qps.shape) <= _MOST_LABELED_COLUMNS:
        for (row, column), qp in np.ndenumerate(qps):
            color = "white" if 2 * qp > lowest + highest else "black"
            label = axis.text(column, row, qp, ha="center", va="center", fontsize=7, color=color)
            label.set_in_layout(False)
    return axis.imshow(qps, cmap="viridis_r", vmin=lowest, vmax=highest)
