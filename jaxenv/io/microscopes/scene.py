"""One image of a microscope's file, as each format's reader describes it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxenv.core.types import Json
from jaxenv.io.axes import COLORS, Note
from jaxenv.io.calibration import Calibration, in_microns
from jaxenv.io.raster import Raster, check_size

_WORDS = {"T": "frames", "P": "positions", "C": "channels", "Z": "slices"}


class Axis(NamedTuple):
    """One axis of a scene.

    Attributes:
        letter: see `jaxenv.io.axes`. Several axes may share P, or C.
        length: how many places it has.
        names: one for each position or channel, or none.
        aliases: likewise, another name for each channel.
    """

    letter: str
    length: int
    names: Sequence[str] = ()
    aliases: Sequence[str] = ()


class Scene(NamedTuple):
    """One image of a file, whose pixels are not read yet.

    Attributes:
        name: of the scene, series or well.
        axes: in the order of the pixels.
        dtype: of the pixels.
        read: gives them, with red before blue.
        calibration: the size of a pixel.
        taken: bool, over the first axes: which planes the file holds. By default all.
    """

    name: str
    axes: Sequence[Axis]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    calibration: Calibration
    taken: np.ndarray = np.ones((), bool)

    def raster(self, note: Note, held: int) -> Raster | None:
        """Its planes, after `held` values of other scenes. None, with a note, if it is no image."""
        which, size = f"its series {self.name}".strip(), self.calibration
        letters, axes = "".join(axis.letter for axis in self.axes), list(self.axes)
        if "X" in letters and "Z" in letters and "Y" not in letters:
            note(f"{which} is a side view, so its depth is read as y")
            letters, size = letters.replace("Z", "Y"), size._replace(y=size.z, z=0)
        if self.dtype.kind not in "biuf" or not set("YX") <= set(letters):
            note(f"{which} is left out, as it holds no planes of real numbers")
            return None
        shape = tuple(axis.length for axis in axes)
        check_size((held + math.prod(shape),), self.dtype)
        values = self.read().reshape(shape)
        if not self.taken.all():  # readers give zeros for what was never taken
            others = set(range(self.taken.ndim))
            whole = [np.ravel(self.taken.all(tuple(others - {k}))) for k in range(self.taken.ndim)]
            k = int(np.argmax([each.mean() for each in whole]))
            if not whole[k].any():
                note(f"{which} is left out, as many of its planes were never taken")
                return None
            lost = f"{np.sum(~whole[k])} of its {_WORDS[letters[k]]}"
            note(f"{which} lacks planes in {lost}, which are left out")
            names = (list(itertools.compress(each, whole[k])) for each in axes[k][2:])
            values, axes[k] = values.compress(whole[k], k), Axis(letters[k], whole[k].sum(), *names)
        channels = [axis for axis in axes if axis.letter in "CS" and axis.length > 1]
        channels = channels or [axis for axis in axes if axis.letter == "C"]
        if len(channels) > 1:
            channels = [a._replace(names=COLORS) if a.letter == "S" else a for a in channels]
        positions = [axis for axis in axes if axis.letter == "P" and axis.length > 1]
        return Raster(
            values,
            letters,
            calibration=size,
            channel_names=_combined(channels),
            channel_aliases=_combined([a._replace(names=a.aliases or a.names) for a in channels]),
            position_names=_combined([Axis("P", 1, [self.name]), *positions]),
        )


def _combined(axes: Sequence[Axis]) -> tuple[str, ...]:
    """A name for each place of these axes together. An axis without names gives its numbers."""
    if not any(any(axis.names) for axis in axes):
        return ()
    each = (a.names if len(a.names) == a.length else map(str, range(a.length)) for a in axes)
    return tuple(" ".join(filter(None, parts)) for parts in itertools.product(*each))


def letter_of(name: str, others: Mapping[str, str] = {}) -> str:
    """Ours for a reader's name of an axis. Tiles, views and the like are positions."""
    return name if name in tuple("TZCSYX") else others.get(name, "P")


def microns(sides: Iterable[float], unit: str, seconds: float) -> Calibration:
    """From a pixel's x, y and z in some unit."""
    x, y, z = (in_microns(side, unit) for side in sides)
    return Calibration(x, y or x, z, "um" if x else "", float(seconds))


def listed(notes: Json, *names: str) -> list[Json]:
    """What lies below some keys, as a list. Any of them may be missing or empty."""
    for name in names:
        notes = notes.get(name) or {}
    return notes if isinstance(notes, list) else [notes] * bool(notes)
