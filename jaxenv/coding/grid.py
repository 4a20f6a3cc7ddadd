"""The numbers of the paper's coding task, and the grid of blocks."""

from collections.abc import Sequence

import numpy as np

from jaxenv.codec.x265 import BLOCKS, CTU, MAX_QP
from jaxenv.core.errors import InputError

MIN_QP = 22
NUM_ACTIONS = MAX_QP - MIN_QP + 1
PAPER_QPS = tuple(range(MIN_QP, MAX_QP + 1))
PAPER_SIZE = 576


def grid_of(height: int, width: int, block: int = CTU) -> tuple[int, int]:
    """Rows and columns of the blocks that cover a picture."""
    return -(-height // block), -(-width // block)


def to_tiles(picture: np.ndarray, block: int = CTU) -> np.ndarray:
    """Cut (height, width, ...) into (blocks, side, side, ...), row by row, repeating the edge."""
    height, width, *channels = picture.shape
    rows, columns = grid_of(height, width, block)
    padding = [(0, rows * block - height), (0, columns * block - width)] + [(0, 0)] * len(channels)
    blocks = np.pad(picture, padding, mode="edge").reshape(rows, block, columns, block, *channels)
    return blocks.swapaxes(1, 2).reshape(rows * columns, block, block, *channels)


def from_tiles(tiles: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Join (blocks, side, side, ...) into (rows * side, columns * side, ...)."""
    blocks = tiles.reshape(*grid, *tiles.shape[1:]).swapaxes(1, 2)
    return blocks.reshape(grid[0] * tiles.shape[1], grid[1] * tiles.shape[2], *tiles.shape[3:])


def block_means(
    maps: np.ndarray, shape: tuple[int, int], block: int = CTU, window: float = 0
) -> np.ndarray:
    """(..., rows, columns): block means of (..., h, w) maps that span a picture's `shape`.

    A block narrower than `window` pixels takes the mean of that much around its center.
    """

    def overlaps(cells: int, length: int) -> np.ndarray:
        edges = np.append(np.arange(0, length, block), length)[:, None]
        margin = np.maximum(window - np.diff(edges, axis=0), 0) / 2
        low, high = (edges[:-1] - margin) * cells / length, (edges[1:] + margin) * cells / length
        starts = np.arange(cells)
        shared = np.maximum(np.minimum(high, starts + 1) - np.maximum(low, starts), 0)
        return (shared / shared.sum(1, keepdims=True)).astype(np.float32)

    return overlaps(maps.shape[-2], shape[0]) @ maps @ overlaps(maps.shape[-1], shape[1]).T


def scaled(shape: tuple[int, int], factor: float) -> tuple[int, int]:
    """A (height, width) times a factor, in even numbers, as 4:2:0 needs."""
    height, width = (max(2 * round(side * factor / 2), 2) for side in shape)
    return height, width


def scale_between(shape: tuple[int, int], other: tuple[int, int]) -> float:
    """The factor by which a shape's sides grow to give it the other's area."""
    return (other[0] * other[1] / (shape[0] * shape[1])) ** 0.5


def check_block(block: int) -> None:
    """Refuse a side that HEVC cannot give a QP of its own."""
    if block not in BLOCKS:
        raise InputError(f"block must be 64, 32 or 16, not {block}")


def checked_qps(qps: Sequence[int] | np.ndarray) -> tuple[int, ...]:
    """At least two rising whole numbers that HEVC allows."""
    listed = np.asarray(qps)
    is_list = listed.ndim == 1 and listed.size > 1 and listed.dtype.kind in "iu"
    if not is_list or listed[0] < 0 or listed[-1] > MAX_QP or (listed[1:] <= listed[:-1]).any():
        raise InputError(f"qps must be two or more rising whole numbers from 0 to 51, not {qps}")
    return tuple(listed.tolist())


def grid_text(grid: tuple[int, int], block: int) -> str:
    """A grid in words."""
    return f"{grid[0]}x{grid[1]} " + ("CTUs" if block == CTU else f"blocks of {block}")
