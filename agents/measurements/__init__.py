"""What people do with labels next: a table of the objects, and ImageJ's ROIs."""

from __future__ import annotations

import csv
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epy

from jaxenv.coloring.stacks import Stack
from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json

with epy.lazy_imports():
    from scipy import ndimage

Series = Sequence[tuple[Stack, np.ndarray]]
_INTENSITIES, _SHAPES = ("mean", "sum", "max"), ("perimeter", "eccentricity", "solidity")
_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r", "'")


def measure(stack: Stack, labels: np.ndarray) -> list[Json]:
    """A row for each object of each frame, in the stack's calibrated `unit`, or else in pixels.

    Args:
        stack: from `coloring.read_stacks`.
        labels: int (*frames, *space), as `segment` gives them.

    Returns:
        Dicts of `position` and `frame`, from 0; `label`; `pixels`; `area`, or `volume`; the
        centroid's `x`, `y` and `z`, where the first pixel's center is 0; `unit`; `mean_0`, `sum_0`,
        `max_0` and so on, for each channel in the file's own values; `on_border`, 0 or 1; and in
        2D the `perimeter` of its outer outline, its `eccentricity` and its `solidity`.
    """
    regionprops = import_extra("skimage.measure", "coloring").regionprops
    size, dims, rows = stack.calibration, stack.dims, []
    spacing, unit = np.array(size.spacing(dims), float), size.unit
    if not (unit and all(size[:dims])):  # then lengths are in widths of a pixel
        spacing, unit = spacing / spacing[-1], "pixel"
    for where, (frame, found) in zip(places(stack), _frames(stack, labels), strict=True):
        for region in regionprops(found, frame, spacing=spacing):
            row = where | {"label": region.label, "pixels": int(region.num_pixels), "unit": unit}
            row["area" if dims == 2 else "volume"] = float(region.area)
            row |= zip("xyz", map(float, region.centroid[::-1]), strict=False)
            values = region.image_intensity[region.image].astype(float)
            for name in _INTENSITIES:
                each = getattr(values, name)(0).tolist()
                row |= {f"{name}_{k}": value for k, value in enumerate(each)}
            is_inside = min(region.bbox) > 0 and np.less(region.bbox[dims:], found.shape).all()
            row["on_border"] = int(not is_inside)
            if dims == 2:
                sides = np.diff(outline := _outline(region.image), axis=0, append=outline[:1])
                row["perimeter"] = float(np.linalg.norm(sides * spacing, axis=1).sum())
                row |= {name: float(getattr(region, name)) for name in _SHAPES[1:]}
            rows.append(row)
    return rows


def table_csv(name: str, series: Series) -> bytes:
    """`measure` of a file's stacks."""
    rows, positions = [], 0
    for stack, labels in series:
        rows += [row | {"position": row["position"] + positions} for row in measure(stack, labels)]
        positions += len(labels) if "P" in stack.axes else 1
    dims = sorted({stack.dims for stack, _ in series})
    channels = range(max(stack.pixels.shape[-1] for stack, _ in series))
    mean, *others = ([f"{kind}_{k}" for k in channels] for kind in _INTENSITIES)
    columns = ["file", "position", "frame", "label", "pixels"]
    columns += [*("area" if n == 2 else "volume" for n in dims), *"xyz"[: dims[-1]], "unit", *mean]
    columns += [*itertools.chain(*others), "on_border", *_SHAPES * (2 in dims)]
    return as_csv(columns, (row | {"file": name} for row in rows))


def as_csv(columns: Sequence[str], rows: Iterable[Json]) -> bytes:
    """A table whose text a spreadsheet reads as text, and as UTF-8."""
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def roi_set(series: Series) -> bytes:
    """A zip for ImageJ's ROI Manager: each object's outer outline, in each slice that it is in."""
    roifile = import_extra("roifile", "coloring")
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for number, (stack, labels) in enumerate(series):
            for where, (_, found) in zip(places(stack), _frames(stack, labels), strict=True):
                for z, label, outline in _outlines(found.reshape(-1, *found.shape[-2:])):
                    place = {"t": where["frame"], "z": z}
                    place = {k: v for k, v in place.items() if k.upper() in stack.axes}
                    name = f"p{number + where['position']}-" * (
                        len(series) > 1 or "P" in stack.axes
                    )
                    name += "".join(f"{k}{v}-" for k, v in place.items()) + str(label)
                    roi = roifile.ImagejRoi.frompoints(outline, name=name, **place)
                    roi.roitype = roifile.ROI_TYPE.POLYGON
                    # With no date, so that the same labels give the same bytes.
                    archive.writestr(zipfile.ZipInfo(f"{name}.roi"), roi.tobytes())
    return stream.getvalue()


def _outlines(slices: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
    """The slice, the label, and (points, 2) of x and y, where a pixel's center is at 0.5."""
    for z, plane in enumerate(slices):
        for label, box in enumerate(ndimage.find_objects(plane), 1):
            if box is not None:
                outer = _outline(plane[box] == label)
                yield z, label, (outer - 0.5 + [box[0].start, box[1].start])[:, ::-1]


def _outline(inside: np.ndarray) -> np.ndarray:
    """(points, 2) of y and x around a bool mask, whose first pixel's center is at 1."""
    contours = import_extra("skimage.measure", "coloring").find_contours
    return max(contours(np.pad(inside, 1), 0.5), key=len)[:-1]


def _frames(stack: Stack, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return zip(stack.frames, labels.reshape(stack.frames.shape[:-1]), strict=True)


def places(stack: Stack) -> Iterator[Json]:
    """The `position` and `frame` of each of a stack's frames."""
    sides = dict(zip(stack.axes, stack.pixels.shape, strict=False))
    for position, frame in np.ndindex(sides.get("P", 1), sides.get("T", 1)):
        yield {"position": position, "frame": frame}


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return "'" * value.lstrip(" ").startswith(_FORMULA_MARKS) + value
    if isinstance(value, float) and value.is_integer() and value >= 1e7:  # a sum, to the last digit
        return int(value)
    return float(f"{value:.7g}") if isinstance(value, float) else value
