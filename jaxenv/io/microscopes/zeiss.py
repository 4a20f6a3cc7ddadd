"""Zeiss's CZI files. The reader joins a scene's tiles."""

from __future__ import annotations

import collections
import functools
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json
from jaxenv.io.axes import COLORS
from jaxenv.io.calibration import Calibration
from jaxenv.io.microscopes.scene import Axis, Scene, letter_of, listed, microns

if TYPE_CHECKING:
    from pylibCZIrw.czi import CziReader

Plane = dict[str, int]
_ONE_FIELD = {"H": "C", "I": "C"}  # phases, and sides of illumination


def scenes(path: Path) -> Iterator[Scene]:
    """Each with the planes that the file lists for it, whatever they are numbered from."""
    with import_extra("pylibCZIrw.czi", "microscopy").open_czi(str(path)) as file:
        notes, planes = file.metadata["ImageDocument"]["Metadata"], _planes(file)
        distances = listed(notes, "Scaling", "Items", "Distance")
        meters = {each["@Id"]: float(each.get("Value") or 0) for each in distances}
        described = functools.partial(listed, notes, "Information", "Image", "Dimensions")
        frames = {plane.get("T") for each in planes.values() for plane in each}
        interval = described("T", "Positions", "Interval", "Increment")
        seconds = float(str(interval[0])) if interval else 0
        if len(stamps := _time_stamps(path)) == len(frames) > 1:
            seconds = np.diff(stamps).mean()
        size = microns((meters.get(axis, 0) for axis in "XYZ"), "m", seconds)
        names = {
            int(each.get("@Index", 0)): _name(each) for each in described("S", "Scenes", "Scene")
        }
        boxes = file.scenes_bounding_rectangle_no_pyramid
        for number, box in (boxes or {None: file.total_bounding_rectangle_no_pyramid}).items():
            scene = _scene(file, planes[number], number, box, described("Channels", "Channel"))
            yield scene._replace(name=names.get(number or 0, ""), calibration=size)


def _name(scene: Json) -> str:
    """Its well's, if it is on a plate, and its own."""
    well = scene.get("ArrayName") or (scene.get("Shape") or {}).get("@Name")
    return " ".join(dict.fromkeys(filter(None, (well, scene.get("@Name")))))


def _planes(file: CziReader) -> dict[int | None, list[Plane]]:
    """By scene, where each of its tiles lies along the axes other than Y and X."""
    found = collections.defaultdict(list)

    def add(_: int, tile: object) -> bool:
        plane = {"C": 0} | tile.coordinate.to_dict()  # type: ignore[attr-defined]
        found[plane.pop("S", None)].append(plane)
        return True

    file.enumerate_subblocks_subset(add, only_layer0=True)
    return found


def _scene(
    file: CziReader, planes: list[Plane], scene: int | None, box: tuple[int, ...], notes: list[Json]
) -> Scene:
    """With no name or calibration yet. A channel in color becomes three."""
    order = sorted(planes[0], key=lambda name: name == "C")
    places = {name: sorted({plane.get(name, 0) for plane in planes}) for name in order}
    held = {tuple(plane.get(name, 0) for name in order) for plane in planes}
    grid = list(itertools.product(*places.values()))

    def read(roi: tuple[int, ...], wanted: list[tuple[int, ...]]) -> list[np.ndarray]:
        each = (file.read(roi, dict(zip(order, at, strict=True)), scene) for at in wanted)
        return [np.moveaxis(plane[..., ::-1], -1, 0) for plane in each]  # blue is stored first

    corners = read((*box[:2], 1, 1), grid[: len(places["C"])])
    names, dyes = [], []
    for channel, corner in zip(places["C"], corners, strict=True):
        own = notes[channel] if channel < len(notes) else {}
        for color in COLORS if len(corner) > 1 else ("",):
            names.append(f"{own.get('@Name') or own.get('Fluor') or ''} {color}".strip())
            dyes.append(f"{own.get('Fluor') or ''} {color}".strip())
    axes = [
        Axis(letter_of(name, _ONE_FIELD), len(each), [f"{name}{k}" for k in each])
        for name, each in places.items()
    ]
    is_one_picture = [len(corner) for corner in corners] == [len(COLORS)]
    axes[-1] = Axis("S", len(COLORS)) if is_one_picture else Axis("C", len(names), names, dyes)
    taken = np.reshape([at in held for at in grid], list(map(len, places.values())))
    return Scene(
        "",
        [*axes, Axis("Y", box[3]), Axis("X", box[2])],
        np.result_type(*corners),
        lambda: np.concatenate(read(box, grid)),
        Calibration(),
        taken.repeat(list(map(len, corners)), -1),
    )


def _time_stamps(path: Path) -> np.ndarray:
    """Each frame's, in seconds. They are an attachment, which the reader does not offer."""
    with path.open("rb") as file:

        def at(position: int, layout: str) -> tuple[int, ...]:
            file.seek(position)
            return struct.unpack(layout, file.read(struct.calcsize(layout)))

        (directory,) = at(104, "<q")
        for entry in range(at(directory + 32, "<i")[0] if directory else 0):
            start, kind = at(directory + 288 + 128 * entry, "<12xq20x6s")
            if kind == b"CZTIMS":
                return np.array(at(start + 296, f"<{at(start + 292, '<i')[0]}d"))
    return np.zeros(0)
