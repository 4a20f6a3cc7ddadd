"""OME-Zarr folders."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json
from jaxenv.io.calibration import in_microns
from jaxenv.io.microscopes.scene import Axis, Scene, letter_of, listed, microns

if TYPE_CHECKING:
    import zarr

_SECONDS = {"millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}
_KINDS = {"channel": "C", "time": "T"}


def scenes(path: Path) -> Iterator[Scene]:
    """One image, a series of them, or a plate's fields, at full resolution."""
    return _below(import_extra("zarr", "microscopy").open_group(path, mode="r"))


def _below(group: zarr.Group) -> Iterator[Scene]:
    notes: Json = dict(group.attrs)
    notes = notes.get("ome", notes)
    if "multiscales" in notes:
        yield _scene(group, notes)
        return
    # Shorter names first, so that field 10 follows field 9.
    for _, child in sorted(group.groups(), key=lambda named: (len(named[0]), named[0])):
        yield from _below(child)


def _scene(group: zarr.Group, notes: Json) -> Scene:
    scales = notes["multiscales"][0]
    array = cast("zarr.Array", group[scales["datasets"][0]["path"]])
    axes = [
        each if isinstance(each, dict) else {"name": each} for each in scales.get("axes", "tczyx")
    ]
    steps = np.ones(len(axes))
    for owner in (scales, scales["datasets"][0]):
        for change in owner.get("coordinateTransformations", ()):
            steps *= change.get("scale", 1)
    letters = [_KINDS.get(a.get("type", "")) or letter_of(a["name"].upper()) for a in axes]
    each = {
        k: (step, axis.get("unit", "")) for k, step, axis in zip(letters, steps, axes, strict=True)
    }
    period, unit = each.get("T", (0, ""))
    sides = (in_microns(*each.get(axis, (0, ""))) for axis in "XYZ")
    names = [channel.get("label") or "" for channel in listed(notes, "omero", "channels")]
    lengths = [*zip(letters, array.shape, strict=True), *[("C", 1)] * ("C" not in letters)]
    return Scene(
        " ".join(dict.fromkeys(filter(None, (group.path, scales.get("name"))))),
        [Axis(letter, length, names * (letter == "C")) for letter, length in lengths],
        array.dtype,
        lambda: np.asarray(array),
        microns(sides, "um", period * _SECONDS.get(unit, 0)),
    )
