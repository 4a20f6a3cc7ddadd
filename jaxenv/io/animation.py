"""Episodes as GIFs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import jax
import numpy as np
from etils import epy

from jaxenv.core.spaces import Discrete
from jaxenv.core.types import PyTree, Spaces, Tree
from jaxenv.io.files import PathLike, atomic

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image, ImageDraw

_SHORTEST_SIDE = 160
_LARGE_FRAME = 2**17  # pixels, beyond which the best choice of colors is too slow
_BAR_HEIGHT = 41
_BAR_WIDTH = 12
MOST_FRAMES = 500
_SIDE, _MARGIN, _LINE, _LABEL_WIDTH = 168, 8, 18, 128
_INK, WAITING, _BAR, _OVER = (30, 30, 30), (225, 225, 225), (49, 104, 142), (200, 40, 40)


def save_gif(frames: Iterable[np.ndarray], path: PathLike, milliseconds: int = 50) -> None:
    """Write uint8 gray or RGB frames, enlarged by a whole factor if they are small."""
    first, *rest = (_enlarged(_with_quick_palette(Image.fromarray(frame))) for frame in frames)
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


def sheet(panels: Mapping[str, np.ndarray], bars: Mapping[str, PyTree]) -> np.ndarray:
    """Titled panels side by side, over labeled bars. A bar beyond 0 or 1 is full and red."""
    width, top = _MARGIN + len(panels) * (_SIDE + _MARGIN), _LINE + _SIDE + _MARGIN
    frame = Image.new("RGB", (width, top + len(bars) * _LINE), "white")
    draw = ImageDraw.Draw(frame)
    for k, (title, panel) in enumerate(panels.items()):
        left, image = _MARGIN + k * (_SIDE + _MARGIN), Image.fromarray(panel)
        draw.text((left, 3), title, _INK)
        frame.paste(image.resize((_SIDE, _SIDE), Image.Resampling.BOX), (left, _LINE))
    for k, (label, share) in enumerate(bars.items()):
        y, is_within = top + k * _LINE, 0 <= share <= 1
        draw.text((_MARGIN, y), label, _INK)
        for part, color in ((1, WAITING), (float(share), _BAR) if is_within else (1, _OVER)):
            right = _LABEL_WIDTH + part * (width - _MARGIN - _LABEL_WIDTH)
            draw.rectangle((_LABEL_WIDTH, y + 1, right, y + 10), color)
    return np.asarray(frame)


def _with_quick_palette(image: Image.Image) -> Image.Image:
    """Only for a large frame, as a photo shows bands in such a palette."""
    is_large = image.mode == "RGB" and image.width * image.height > _LARGE_FRAME
    return image.quantize(method=Image.Quantize.FASTOCTREE) if is_large else image


def _enlarged(image: Image.Image) -> Image.Image:
    factor = -(-_SHORTEST_SIDE // min(image.size))
    return image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
