"""Matplotlib figures that need no display and leave no global state."""

from __future__ import annotations

import functools
import io
from typing import TYPE_CHECKING

import numpy as np

from jaxenv.io.files import PathLike, as_path, atomic, reaching

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def panels(
    rows: int, columns: int, size: tuple[float, float] = (3, 3), pictures: bool = False
) -> tuple[Figure, np.ndarray]:
    """A figure and its (rows, columns) array of axes, each `size` inches; bare for `pictures`."""
    figure = _figure_class()(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False)
    for axis in axes.flat:
        if pictures:
            axis.set_axis_off()
        else:
            axis.grid(alpha=0.3)
    return figure, axes


def save(figure: Figure, path: PathLike, creator: str = "jaxenv") -> None:
    """Write a PNG, PDF or SVG figure atomically, in the format of the path's suffix."""
    with atomic(path) as temporary:
        figure.savefig(temporary, dpi=100, metadata={"Creator": _mark(creator)})


def is_by(path: PathLike, creator: str) -> bool:
    """Whether a file is a figure that was saved for this creator."""
    with reaching(path):
        return as_path(path).is_file() and _mark(creator).encode() in as_path(path).read_bytes()


def _mark(creator: str) -> str:
    return f"{creator}, with Matplotlib"


@functools.cache
def _figure_class() -> type[Figure]:
    from matplotlib.figure import Figure  # takes half a second, and most programs never plot

    class NotebookFigure(Figure):
        """Shows itself in a notebook even though pyplot does not know it."""

        def _repr_png_(self) -> bytes:
            buffer = io.BytesIO()
            self.savefig(buffer, format="png")
            return buffer.getvalue()

    return NotebookFigure
