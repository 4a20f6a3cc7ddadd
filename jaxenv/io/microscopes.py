"""The files that microscopes write, through their readers. Needs the microscopy extra."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json, PyTree
from jaxenv.io.calibration import Calibration, in_microns

if TYPE_CHECKING:
    import liffile
    import pylibCZIrw.czi
    import zarr

_ZARR_SECONDS = {"millisecond": 1e-3, "second": 1, "minute": 60, "hour": 3600}


class Scene(NamedTuple):
    """One image of a file, whose pixels are not read yet.

    Attributes:
        sizes: each axis's length, in order, by the reader's name for it.
        dtype: of the pixels.
        read: gives them.
        calibration: the size of a pixel.
        channel_names: as the file has them.
    """

    sizes: Mapping[str, int]
    dtype: np.dtype
    read: Callable[[], np.ndarray]
    calibration: Calibration
    channel_names: tuple[str, ...]

    @property
    def axes(self) -> str:
        """In our letters. Tiles, wells, views and the like are positions."""
        return "".join(name if name in tuple("TZCSYX") else "P" for name in self.sizes)


def _czi(path: Path) -> Iterator[Scene]:
    """Zeiss. The reader joins a scene's tiles."""
    with import_extra("pylibCZIrw.czi", "microscopy").open_czi(str(path)) as file:
        notes, bounds = file.metadata["ImageDocument"]["Metadata"], file.total_bounding_box
        distances = _listed(notes, "Scaling", "Items", "Distance")
        meters = {each["@Id"]: float(each.get("Value") or 0) for each in distances}
        dimensions = "Information", "Image", "Dimensions"
        interval = _listed(notes, *dimensions, "T", "Positions", "Interval", "Increment")
        seconds = float(str(interval[0])) if interval else 0
        size = _microns((meters.get(axis, 0) for axis in "XYZ"), "m", seconds)
        channels = _listed(notes, *dimensions, "Channels", "Channel")
        names = tuple(each.get("@Name") or each.get("Fluor") or "" for each in channels)
        planes = {name: stop for name, (_, stop) in bounds.items() if name not in "XY"}
        boxes = file.scenes_bounding_rectangle_no_pyramid
        for number, box in (boxes or {None: file.total_bounding_rectangle_no_pyramid}).items():
            yield _czi_scene(file, planes, number, box)._replace(
                calibration=size, channel_names=names
            )


def _czi_scene(
    file: pylibCZIrw.czi.CziReader, planes: dict[str, int], number: int | None, box: tuple[int, ...]
) -> Scene:
    def read() -> np.ndarray:
        places = (dict(zip(planes, at, strict=True)) for at in np.ndindex(*planes.values()))
        each = [file.read(roi=box, plane=place, scene=number) for place in places]
        return np.stack(each)[..., ::-1]  # colors are stored blue first

    corner = file.read(roi=(*box[:2], 1, 1), scene=number)
    sizes = planes | {"Y": box[3], "X": box[2], "S": corner.shape[-1]}
    return Scene(sizes, corner.dtype, read, Calibration(), ())


def _nd2(path: Path) -> Iterator[Scene]:
    """Nikon."""
    with import_extra("nd2", "microscopy").ND2File(path) as file:
        channels = getattr(file.metadata, "channels", None) or ()
        is_known = channels[0].volume.axesCalibrated if channels else (False,) * 3
        sides = np.multiply(file.voxel_size(), is_known).tolist()  # the reader has 1 for unknown
        loops = [loop.parameters.periodMs for loop in file.experiment if loop.type == "TimeLoop"]
        size = _microns(sides, "um", [*loops, 0][0] / 1000)
        names = tuple(each.channel.name for each in channels)
        yield Scene(file.sizes, file.dtype, file.asarray, size, names)


def _lif(path: Path) -> Iterator[Scene]:
    """Leica. Lifetime histograms are no images, and are left out."""
    with import_extra("liffile", "microscopy").LifFile(path) as file:
        for image in (each for each in file.images if not each.is_flim):
            steps = {k: float(np.ptp(v)) / max(len(v) - 1, 1) for k, v in image.coords.items()}
            size = _microns((steps.get(axis, 0) for axis in "XYZ"), "m", steps.get("T", 0))
            yield Scene(image.sizes, image.dtype, image.asarray, size, _lif_names(image))


def _lif_names(image: liffile.LifImageABC) -> tuple[str, ...]:
    """Each channel's dye, or its filter cube, or else the color that shows it."""
    channels = image.xml_element.findall("./Data/Image/ImageDescription/Channels/*")
    cubes = image.xml_element.findall("./Data/Image/Attachment//WideFieldChannelInfo")
    names = (
        channel.findtext("ChannelProperty[Key='DyeName']/Value")
        or (cubes[k].get("FluoCubeName") if len(cubes) == len(channels) else None)
        or channel.get("LUTName", "")
        for k, channel in enumerate(channels)
    )
    return tuple(name.removeprefix("Leica/") for name in names)


def _zarr(path: Path) -> Iterator[Scene]:
    """OME-Zarr: one image, a series of them, or a plate's fields, at full resolution."""

    def search(group: zarr.Group) -> Iterator[Scene]:
        notes = dict(group.attrs)
        notes = notes.get("ome", notes)  # type: ignore[assignment]
        if "multiscales" in notes:
            yield _zarr_scene(group, notes)
            return
        # Shorter names first, so that field 10 follows field 9.
        for _, child in sorted(group.groups(), key=lambda named: (len(named[0]), named[0])):
            yield from search(child)

    yield from search(import_extra("zarr", "microscopy").open_group(path, mode="r"))


def _zarr_scene(group: zarr.Group, notes: Json) -> Scene:
    scales = notes["multiscales"][0]
    array: PyTree = group[scales["datasets"][0]["path"]]
    axes = [
        each if isinstance(each, dict) else {"name": each} for each in scales.get("axes", "tczyx")
    ]
    steps = np.ones(len(axes))
    for owner in (scales, scales["datasets"][0]):
        for change in owner.get("coordinateTransformations", ()):
            steps *= change.get("scale", 1)
    kinds = {"channel": "C", "time": "T"}
    letters = [kinds.get(axis.get("type", "")) or axis["name"].upper() for axis in axes]
    each = {
        k: (step, axis.get("unit", "")) for k, step, axis in zip(letters, steps, axes, strict=True)
    }
    period, unit = each.get("T", (0, ""))
    sides = (in_microns(*each.get(axis, (0, ""))) for axis in "XYZ")
    size = _microns(sides, "um", period * _ZARR_SECONDS.get(unit, 0))
    names = tuple(channel.get("label") or "" for channel in _listed(notes, "omero", "channels"))
    sizes = dict(zip(letters, array.shape, strict=True))
    return Scene(sizes, array.dtype, lambda: np.asarray(array), size, names)


def _microns(sides: Iterable[float], unit: str, seconds: float) -> Calibration:
    x, y, z = (in_microns(side, unit) for side in sides)
    return Calibration(x, y or x, z, "um" if x else "", float(seconds))


def _listed(notes: Json, *names: str) -> list[Json]:
    """What lies below some keys, as a list. Any of them may be missing or empty."""
    for name in names:
        notes = notes.get(name) or {}
    return notes if isinstance(notes, list) else [notes] * bool(notes)


READERS: dict[str, Callable[[Path], Iterator[Scene]]] = {
    ".czi": _czi,
    ".nd2": _nd2,
    ".lif": _lif,
    ".zarr": _zarr,
}
"""By suffix. A scene must be read before the next is asked for."""
