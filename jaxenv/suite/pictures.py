"""A state of each kind of task as a uint8 (height, width, 3) picture."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import numpy as np
from etils import epy

from jaxenv import coding, coloring
from jaxenv.coding import stream
from jaxenv.coding.grid import from_tiles
from jaxenv.coding.plots import cue_planes
from jaxenv.coloring.plots import painted
from jaxenv.core.types import PyTree

with epy.lazy_imports():
    import matplotlib
    from PIL import Image, ImageDraw

_SIDE, _MARGIN, _LINE = 168, 8, 18
_LABEL_WIDTH = 128
_INK, _WAITING, _BAR, _OVER = (30, 30, 30), (225, 225, 225), (49, 104, 142), (200, 40, 40)


def coding_picture(state: coding.State, params: coding.Params, actions: np.ndarray) -> np.ndarray:
    """The picture's sensitivity or its pixels, the QPs so far, and what is used of any budget."""
    count = coding.max_steps(params)
    bars = {f"block {int(state.position)} of {count}": state.position / count}
    if state.budget is not None and state.spent is not None:
        bars[f"budget {float(state.budget):.2f} bpp"] = state.spent / count / state.budget
    return _sheet(_block_panels(params, state.index, actions), bars)


def stream_picture(state: stream.State, params: stream.Params, actions: np.ndarray) -> np.ndarray:
    """The same for the picture that is being sent, with the buffer and the link."""
    number = min(int(state.time) // params.blocks, params.length - 1)
    rate = float(state.rates[number // params.period])
    bars = {
        f"picture {number + 1}, {int(state.dropped)} dropped": state.time
        / stream.max_steps(params),
        "credit in the buffer": (state.credit - state.spent) / params.full,
        f"link {rate * float(params.link_rate):.2f} bpp": min(rate / params.capacity, 1),
    }
    own = actions[number * params.blocks :]
    return _sheet(_block_panels(params, state.pictures[number], own), bars)


def coloring_picture(state: coloring.State, params: coloring.Params, _: np.ndarray) -> np.ndarray:
    """The image and the colors so far. A volume shows its middle slice."""
    image, colors = (
        np.asarray(each[len(each) // 2] if state.colors.ndim == 3 else each)
        for each in (state.image, state.colors)
    )
    panels = {"image": image.max(-1), "colors": painted(colors)}
    steps = params.settings.last_step
    return _sheet(panels, {f"bit {int(state.played)} of {steps}": state.played / steps})


def _block_panels(
    params: coding.Params | stream.Params, index: PyTree, actions: np.ndarray
) -> dict[str, np.ndarray]:
    pixels, features = jax.device_get(_blocks(params, index))
    if pixels is not None:
        panels = {"picture": from_tiles(pixels[..., 0], params.grid)}
    else:
        shown = cue_planes(features)[:, 1] / 255 if params.num_cues else features[:, 10]
        panels = {"what the model needs": _colored("magma", shown.reshape(params.grid))}
    qps = np.full((len(features), 3), _WAITING, np.uint8)
    qps[: len(actions)] = _colored("viridis_r", actions[: len(qps)] / (len(params.qps) - 1))
    return panels | {"QPs (bright is fine)": qps.reshape(*params.grid, 3)}


@jax.jit
def _blocks(params: coding.Params | stream.Params, index: jax.Array) -> PyTree:
    positions = np.arange(params.grid[0] * params.grid[1])
    return jax.vmap(lambda position: params.data.seen(index, position))(positions)


def _colored(palette: str, shares: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps[palette](shares, bytes=True)[..., :3]


def _sheet(panels: Mapping[str, np.ndarray], bars: Mapping[str, PyTree]) -> np.ndarray:
    """Titled panels side by side, over labeled bars. A bar beyond 0 or 1 is full and red."""
    width, top = _MARGIN + len(panels) * (_SIDE + _MARGIN), _LINE + _SIDE + _MARGIN
    sheet = Image.new("RGB", (width, top + len(bars) * _LINE), "white")
    draw = ImageDraw.Draw(sheet)
    for k, (title, panel) in enumerate(panels.items()):
        left, image = _MARGIN + k * (_SIDE + _MARGIN), Image.fromarray(panel)
        draw.text((left, 3), title, _INK)
        sheet.paste(image.resize((_SIDE, _SIDE), Image.Resampling.BOX), (left, _LINE))
    for k, (label, share) in enumerate(bars.items()):
        y, is_within = top + k * _LINE, 0 <= share <= 1
        draw.text((_MARGIN, y), label, _INK)
        for part, color in ((1, _WAITING), (float(share), _BAR) if is_within else (1, _OVER)):
            right = _LABEL_WIDTH + part * (width - _MARGIN - _LABEL_WIDTH)
            draw.rectangle((_LABEL_WIDTH, y + 1, right, y + 10), color)
    return np.asarray(sheet)
