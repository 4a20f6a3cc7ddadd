"""What people do with labels next: a table of the objects, and ImageJ's ROIs."""

from __future__ import annotations

import csv
import io
import zipfile
from collections.abc import Iterator, Sequence

import numpy as np
from etils import epy

from jaxenv.coloring.stacks import Stack
from jaxenv.core.errors import import_extra
from jaxenv.core.types import Json

with epy.lazy_imports():
    from scipy import ndimage

Series = Sequence[tuple[Stack, np.ndarray]]
_FORMULA_MARKS = ("=", "+", "-", "@", "\t", "\r", "'")


def measure(stack: Stack, labels: np.ndarray) -> list[Json]:
    """A row for each object of each frame, in the stack's calibrated `unit`, or else in pixels.

    Args:
        stack: from `coloring.read_stacks`.
        labels: int (*frames, *space), as `segment` gives them.

    Returns:
        Dicts of `position` and `frame`, from 0; `label`; `pixels`; `area`, or `volume`; the
        centroid's `x`, `y` and `z`, where the first pixel's center is 0; `unit`; and `mean_0` and
        so on, for each channel in the file's own values.
    """
    regionprops = import_extra("skimage.measure", "coloring").regionprops
    size, dims, rows = stack.calibration, stack.dims, []
    spacing, unit = np.array(size.spacing(dims), float), size.unit
    if not (unit and all(size[:dims])):  # then lengths are in widths of a pixel
        spacing, unit = spacing / spacing[-1], "pixel"
    for where, (frame, found) in zip(_places(stack), _frames(stack, labels), strict=True):
        for region in regionprops(found, frame):
            row = where | {"label": region.label, "pixels": int(region.num_pixels), "unit": unit}
            row["area" if dims == 2 else "volume"] = float(region.num_pixels * spacing.prod())
            row |= zip("xyz", (spacing * region.centroid)[::-1].tolist(), strict=False)
            means = region.image_intensity[region.image].mean(0, float).tolist()
            rows.append(row | {f"mean_{k}": mean for k, mean in enumerate(means)})
    return rows


def table_csv(name: str, series: Series) -> bytes:
    """`measure` of a file's stacks. A spreadsheet reads its text as text, and as UTF-8."""
    first, rows, positions = series[0][0], [], 0
    for stack, labels in series:
        rows += [row | {"position": row["position"] + positions} for row in measure(stack, labels)]
        positions += len(labels) if "P" in stack.axes else 1
    columns = [
        "file",
        "position",
        "frame",
        "label",
        "pixels",
        "area" if first.dims == 2 else "volume",
    ]
    columns += [*"xyz"[: first.dims], "unit"]
    columns += [f"mean_{k}" for k in range(max(stack.pixels.shape[-1] for stack, _ in series))]
    writer = csv.DictWriter(text := io.StringIO(), columns)
    writer.writeheader()
    writer.writerows({k: _cell(v) for k, v in (row | {"file": name}).items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def roi_set(series: Series) -> bytes:
    """A zip for ImageJ's ROI Manager: each object's outer outline, in each slice that it is in."""
    roifile = import_extra("roifile", "coloring")
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for number, (stack, labels) in enumerate(series):
            for where, (_, found) in zip(_places(stack), _frames(stack, labels), strict=True):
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
    contours = import_extra("skimage.measure", "coloring").find_contours
    for z, plane in enumerate(slices):
        for label, box in enumerate(ndimage.find_objects(plane), 1):
            if box is not None:
                outer = max(contours(np.pad(plane[box] == label, 1), 0.5), key=len)[:-1]
                yield z, label, (outer - 0.5 + [box[0].start, box[1].start])[:, ::-1]


def _frames(stack: Stack, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    return zip(stack.frames, labels.reshape(stack.frames.shape[:-1]), strict=True)


def _places(stack: Stack) -> Iterator[Json]:
    sides = dict(zip(stack.axes, stack.pixels.shape, strict=False))
    for position, frame in np.ndindex(sides.get("P", 1), sides.get("T", 1)):
        yield {"position": position, "frame": frame}


def _cell(value: str | float) -> str | float:
    if isinstance(value, str):
        return "'" * value.lstrip(" ").startswith(_FORMULA_MARKS) + value
    return float(f"{value:.7g}") if isinstance(value, float) else value
