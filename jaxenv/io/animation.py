"""Episodes as GIFs."""

from __future__ import annotations

from collections.abc import Iterable

import jax
import numpy as np
from etils import epy

from jaxenv.core.spaces import Discrete
from jaxenv.core.types import Spaces, Tree
from jaxenv.io.files import PathLike, atomic

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image

_SHORTEST_SIDE = 160
_BAR_HEIGHT = 41
_BAR_WIDTH = 12
MOST_FRAMES = 500


def save_gif(frames: Iterable[np.ndarray], path: PathLike, milliseconds: int = 50) -> None:
    """Write uint8 gray or RGB frames, enlarged by a whole factor if they are small."""
    first, *rest = (_enlarged(Image.fromarray(frame)) for frame in frames)
    with atomic(path) as temporary:
        first.save(temporary, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def picture_of(observation: Tree, space: Spaces) -> np.ndarray:
    """An observation's first part as a uint8 frame: an image as it is, and numbers as bars."""
    values, space = np.asarray(jax.tree.leaves(observation)[0], float), jax.tree.leaves(space)[0]
    low, high = (0, space.n - 1) if isinstance(space, Discrete) else (space.low, space.high)
    span = np.asarray(high, float) - low
    with np.errstate(invalid="ignore", divide="ignore"):
        unit = np.where(span < 1e6, (values - low) / span, np.tanh(values) / 2 + 0.5)
    unit = np.clip(np.nan_to_num(unit), 0, 1)
    if unit.ndim > 1:
        image = unit.reshape(*unit.shape[:2], -1)
        return np.uint8(255 * (image if image.shape[2] == 3 else image.max(2)))  # type: ignore[return-value]
    levels = np.linspace(1, 0, _BAR_HEIGHT)[:, None]
    filled = (levels >= np.minimum(unit, 0.5)) & (levels <= np.maximum(unit, 0.5))
    return np.where(filled, 40, 245).astype(np.uint8).repeat(_BAR_WIDTH, 1)


def _enlarged(image: Image.Image) -> Image.Image:
    factor = -(-_SHORTEST_SIDE // min(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
