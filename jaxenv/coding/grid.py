"""The fixed numbers of the coding task, and the CTU grid."""

import numpy as np

CTU = 64
MIN_QP = 22
MAX_QP = 51
NUM_ACTIONS = MAX_QP - MIN_QP + 1
PAPER_SIZE = 576


def grid_of(height: int, width: int) -> tuple[int, int]:
    """Rows and columns of the CTUs that cover a picture."""
    return -(-height // CTU), -(-width // CTU)


def to_tiles(picture: np.ndarray) -> np.ndarray:
    """Cut (height, width, ...) into (CTUs, 64, 64, ...) in raster order, repeating the edge."""
    height, width, *channels = picture.shape
    rows, columns = grid_of(height, width)
    padding = [(0, rows * CTU - height), (0, columns * CTU - width)] + [(0, 0)] * len(channels)
    blocks = np.pad(picture, padding, mode="edge").reshape(rows, CTU, columns, CTU, *channels)
    return blocks.swapaxes(1, 2).reshape(rows * columns, CTU, CTU, *channels)


def from_tiles(tiles: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
    """Join (CTUs, 64, 64, ...) into (rows * 64, columns * 64, ...)."""
    channels = tiles.shape[3:]
    blocks = tiles.reshape(*grid, CTU, CTU, *channels).swapaxes(1, 2)
    return blocks.reshape(grid[0] * CTU, grid[1] * CTU, *channels)
