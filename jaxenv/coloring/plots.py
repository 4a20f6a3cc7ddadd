"""Pictures of coloring episodes and their results. A volume shows its middle slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxenv.coloring.env import State
from jaxenv.coloring.params import Params
from jaxenv.core import InputError, TimeStep
from jaxenv.core.types import PyTree
from jaxenv.io import animation, figures

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_OUTLINE = (255, 220, 0)


def render(state: State, params: Params, actions: ArrayLike = ()) -> np.ndarray:
    """uint8 (height, width, 3): the image, and the colors, which hold the actions so far."""
    if not isinstance(params, Params):
        raise InputError("render takes a state and params; to draw an episode, use coloring.plot")
    image, colors = (_middle(np.asarray(each), params) for each in (state.image, state.colors))
    played, steps = int(state.played), params.settings.last_step
    panels = {"image": image.max(-1), "colors": painted(colors)}
    return animation.sheet(panels, {f"bit {played} of {steps}": played / steps})


def plot(state: State, timesteps: Sequence[TimeStep], params: Params) -> Figure:
    """Draw an episode: image, colors, truth and summed rewards, then each action and reward.

    Args:
        state: the last state.
        timesteps: what each `step` returned, in order.
        params: with `reward_parts=True`, the summed split and merge parts are drawn too.
    """
    colors = _middle(np.asarray(state.colors), params)
    top: dict[str, PyTree] = {
        "image": _rgb(_middle(np.asarray(state.image), params)),
        "colors": painted(colors),
    }
    if state.geometry is not None:
        regions = _middle(np.asarray(state.geometry.regions), params)
        top["truth"] = painted(regions >> len(params.settings.cores))
    rewards = [_middle(np.asarray(timestep.reward), params) for timestep in timesteps]
    if timesteps:
        top["summed reward"] = sum(rewards)
    for part in ("split", "merge") if timesteps and params.settings.reward_parts else ():
        top[f"summed {part}"] = sum(_middle(np.asarray(t.info[part]), params) for t in timesteps)
    steps = range(int(state.played) - len(timesteps), int(state.played))
    rows = [
        top,
        {f"action {t}": _rgb(255 * (colors[..., None] >> t & 1)) for t in steps},
        {f"reward {t}": reward for t, reward in zip(steps, rewards, strict=True)},
    ]
    figure, axes = figures.panels(3, max(map(len, rows)), (2, 2.1), pictures=True)
    for row, pictures in zip(axes, rows, strict=True):
        for axis, (title, picture) in zip(row, pictures.items(), strict=False):
            limit = float(np.abs(picture).max()) or 1
            axis.imshow(picture, cmap="RdBu", vmin=-limit, vmax=limit, interpolation="nearest")
            axis.set_title(title if picture.ndim == 3 else f"{title} (±{limit:.2g})", fontsize=9)
    return figure


def painted(labels: np.ndarray) -> np.ndarray:
    """uint8 (..., 3): a fixed bright color for each label, and black for 0."""
    palette = np.random.RandomState(1).randint(60, 256, (997, 3)).astype(np.uint8)
    return palette[labels.astype(np.int64) % len(palette)] * (labels > 0)[..., None]


def overlay(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """uint8 (height, width, 3): instances tinted over a uint8 image (*space, channels)."""
    if labels.ndim == 3:
        image, labels = image[len(image) // 2], labels[len(labels) // 2]
    tinted = _rgb(image) // 2 + painted(labels) // 2
    return np.where((labels > 0)[..., None], tinted, _rgb(image))


def outlined(image: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """As `overlay`, but only each instance's outermost pixels are drawn."""
    if labels.ndim == 3:
        image, labels = image[len(image) // 2], labels[len(labels) // 2]
    around = np.pad(labels, 1, mode="edge")
    sides = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    is_edge = (labels > 0) & (np.stack(sides) != labels).any(0)
    return np.where(is_edge[..., None], np.array(_OUTLINE, np.uint8), _rgb(image))


def _middle(values: np.ndarray, params: Params) -> np.ndarray:
    return values[len(values) // 2] if len(params.settings.size) == 3 else values


def _rgb(image: np.ndarray) -> np.ndarray:
    if image.shape[-1] not in (1, 3):  # other stains are shown as their brightest
        image = image.max(-1, keepdims=True)
    return np.broadcast_to(image, (*image.shape[:-1], 3)).astype(np.uint8)
