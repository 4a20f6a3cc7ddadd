"""What people do with labels next: a table of the objects, and ImageJ's ROIs."""

from __future__ import annotations

import collections
import csv
import functools
import io
import itertools
import zipfile
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epy

from jaxenv.coloring.stacks import Stack
from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json
from jaxenv.io.axes import COLORS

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
        `max_0` and so on, for each channel in the file's own values; `on_border`, 0 or 1; in 2D
        the `perimeter` of its outer outline, its `eccentricity` and its `solidity`; and where the
        file names them, the `scene`, and `channel_0` and so on.
    """
    regionprops = import_extra("skimage.measure", "coloring").regionprops
    size, dims, rows = stack.calibration, stack.dims, []
    spacing, unit = np.array(size.spacing(dims), float), size.unit
    if not (unit and all(size[:dims])):  # then lengths are in widths of a pixel
        spacing, unit = spacing / spacing[-1], "pixel"
    stains = stack.channel_names or COLORS * stack.is_color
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
            row |= {f"channel_{k}": name for k, name in enumerate(stains) if name}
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
    columns = ["file", "position", "frame", "label", "pixels"]
    columns += [*("area" if n == 2 else "volume" for n in dims), *"xyz"[: dims[-1]], "unit"]
    rows, channels = by_stain(rows), max(stack.pixels.shape[-1] for stack, _ in series)
    channels = max([channels, *(int(k[5:]) + 1 for k in keys_of(rows) if k.startswith("mean_"))])
    columns += [f"{kind}_{k}" for kind in _INTENSITIES for k in range(channels)]
    columns += ["on_border", *_SHAPES * (2 in dims), *keys_of(rows)]
    return as_csv(list(dict.fromkeys(columns)), (row | {"file": name} for row in rows))


def by_stain(rows: Iterable[Json]) -> list[Json]:
    """Rows with their channels numbered again, so that each number stands for one stain.

    The first row keeps its numbers. Channels without names are matched in their order.
    """
    numbers: dict[tuple[str, int], int] = {}

    @functools.cache
    def renamed(held: tuple[tuple[str, str], ...]) -> dict[str, str]:
        new, seen = dict[str, str](), collections.Counter[str]()
        for old, stain in held:
            number = numbers.setdefault((stain, seen[stain]), len(numbers))
            new |= {f"{kind}_{old}": f"{kind}_{number}" for kind in (*_INTENSITIES, "channel")}
            seen[stain] += 1
        return new

    def aligned(row: Json) -> Json:
        row = {name: value for name, value in row.items() if value != ""}
        own = (name.removeprefix("mean_") for name in row if name.startswith("mean_"))
        new = renamed(tuple((k, row.get(f"channel_{k}", "").casefold()) for k in own))
        return {new.get(name, name): value for name, value in row.items()}

    return list(map(aligned, rows))


def keys_of(rows: Iterable[Iterable[str]]) -> list[str]:
    """Every column of some rows, in the order of their first use."""
    return list(dict.fromkeys(itertools.chain.from_iterable(rows)))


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
    """The `position`, `frame` and any `scene` of each of a stack's frames."""
    sides = dict(zip(stack.axes, stack.pixels.shape, strict=False))
    for position, frame in np.ndindex(sides.get("P", 1), sides.get("T", 1)):
        scene = {"scene": stack.position_names[position]} if stack.position_names else {}
        yield {"position": position, "frame": frame} | scene


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return "'" * value.lstrip(" ").startswith(_FORMULA_MARKS) + value
    if isinstance(value, float) and value.is_integer() and value >= 1e7:  # a sum, to the last digit
        return int(value)
    return float(f"{value:.7g}") if isinstance(value, float) else value
