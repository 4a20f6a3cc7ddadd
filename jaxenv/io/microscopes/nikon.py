"""Nikon's ND2 files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxenv.core.errors import import_extra
from jaxenv.io.microscopes.scene import Axis, Scene, letter_of, microns

_SAME_PERIOD = 1.05


def scenes(path: Path) -> Iterator[Scene]:
    """A file is one scene, which may have several positions."""
    with import_extra("nd2", "microscopy").ND2File(path) as file:
        channels = getattr(file.metadata, "channels", None) or ()
        is_known = channels[0].volume.axesCalibrated if channels else (False,) * 3
        sides = np.multiply(file.voxel_size(), is_known).tolist()  # the reader has 1 for unknown
        loops = {loop.type: loop.parameters for loop in file.experiment}
        timed = loops.get("TimeLoop") or loops.get("NETimeLoop")
        # Frames that take longer than the period that was asked for follow each other at once.
        phases = getattr(timed, "periods", [timed] if timed else [])
        periods = [max(each.periodMs, each.periodDiff.avg or 0) / 1000 for each in phases] or [0]
        seconds = periods[0] * (max(periods) <= _SAME_PERIOD * min(periods))
        points = loops["XYPosLoop"].points if "XYPosLoop" in loops else ()
        names = {"C": [each.channel.name for each in channels], "P": [p.name or "" for p in points]}
        sizes = dict(file.sizes) | {"C": file.sizes.get("C", 1)}
        axes = [Axis(letter_of(name), n, names.get(name, ())) for name, n in sizes.items()]
        looped = [n for name, n in sizes.items() if name not in "CYXS"]
        taken = np.arange(math.prod(looped)).reshape(looped) < file.attributes.sequenceCount
        yield Scene(
            "",
            axes,
            file.dtype,
            lambda: file.asarray()[..., :: -1 if "S" in sizes else 1],  # blue is stored first
            microns(sides, "um", seconds),
            taken,
        )
