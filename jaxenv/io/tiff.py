"""TIFF files: plain ones, ImageJ's and OME's."""

from __future__ import annotations

import math
import struct
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError
from jaxenv.core.types import Json
from jaxenv.io import ome
from jaxenv.io.axes import Note
from jaxenv.io.calibration import tiff_calibration
from jaxenv.io.logs import quiet
from jaxenv.io.raster import Raster, as_positions, check_size, is_lookup_table, is_transparency

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile

# Wavelengths, lifetimes and exposures show one field.
_LETTERS = dict(zip("TZCSYXEHLIQ", "TZCSYXCCC??", strict=True))
_MINISWHITE, _MINISBLACK, _PALETTE = 0, 1, 3
_DESCRIPTION = 270


def read_tiff(path: Path, note: Note) -> list[Raster]:
    """Its series, or those of the OME-TIFF set that it belongs to."""
    xml, members = ome.describe(path)
    if missing := [member.name for member in members if not member.exists()]:
        raise InputError(f"it is one of a set of files, of which {missing[0]} is missing")
    for member in (path, *(each for each in members if each.suffix.lower() in ome.TIFF)):
        _check_whole(member)
    with quiet("tifffile"), tifffile.TiffFile(path, omexml=xml) as file:
        first, *others = file.series
        names_axes = file.is_ome or "axes" in _shaped(file)
        others = [each for each in others if not each.keyframe.is_reduced]
        kept = [first, *(each for each in others if names_axes or each.shape == first.shape)]
        if len(kept) <= len(others):
            note("only the pages of the first one's size are read; save the others apart")
        check_size((sum(math.prod(each.shape) for each in kept),), first.dtype)
        lacks_planes = file.is_ome and any(page is None for each in kept for page in each)
        if lacks_planes or (file.is_imagej and _is_cut_off(file, first)):
            raise ValueError("it holds fewer images than its header says")
        rasters = [_of_series(file, each, i) for i, each in enumerate(kept)]
    return as_positions(rasters, "?P"[names_axes])


def _check_whole(path: Path) -> None:
    """tifffile reads what it can of a file that was cut off, and may fill the rest with zeros."""
    with quiet("tifffile"), tifffile.TiffFile(path) as file:
        handle, form, first = file.filehandle, file.tiff, file.pages.first

        def at(position: int, layout: str) -> tuple[int, ...]:
            handle.seek(position)
            content = handle.read(size := struct.calcsize(layout))
            return struct.unpack(layout, content.ljust(size, b"\xff"))

        # Some programs state more bytes for a strip than the whole image has.
        ends = [
            np.add(page.dataoffsets, np.minimum(page.databytecounts, page.nbytes)).max(initial=0)
            for page in file.pages
        ]
        ends += at(file.pages.next_page_offset or 0, form.offsetformat)  # 0 after the last page
        for tag in range(at(first.offset, form.tagnoformat)[0]):
            place = first.offset + form.tagnosize + tag * form.tagsize
            code, _, length, start = at(place, form.tagformat1 + 2 * form.offsetformat[-1])
            ends += [start + length] * (code == _DESCRIPTION and length > form.offsetsize)
        if max(ends) > handle.size:
            raise ValueError("its end is missing, so its copy was cut off")


def _shaped(file: tifffile.TiffFile, position: int = 0) -> Json:
    """What the tifffile library notes of an array that it saves."""
    notes = file.shaped_metadata or ()
    return notes[position] if position < len(notes) else {}


def _is_cut_off(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    planes = math.prod(series.shape) // math.prod(series.keyframe.shape)
    return planes < (file.imagej_metadata or {}).get("images", 1)


def _of_series(file: tifffile.TiffFile, series: tifffile.TiffPageSeries, position: int) -> Raster:
    page, shaped, values = series.keyframe, _shaped(file, position), series.asarray()
    if values.dtype.kind not in "biuf":
        raise InputError(f"it must hold real numbers, not {values.dtype}")
    axes = "".join(_LETTERS.get(letter, "P") for letter in series.axes)
    is_color, maybe_color = page.photometric not in (_MINISWHITE, _MINISBLACK, _PALETTE), False
    if shaped and "axes" not in shaped and not (is_color and axes[-1] == "S"):
        # tifffile's own tags are then a guess from the shape: it saves three slices as RGB.
        axes, maybe_color = "?" * values.ndim, axes == "SYX" and is_color
    elif not is_color:
        axes = axes.replace("S", "C")
    alpha = axes[-1] in "SC" and any(kind in (1, 2) for kind in page.extrasamples[-1:])
    alpha = alpha and (not shaped or is_transparency(values[..., -1]))
    palette = white = None
    # To ImageJ and OME, a color table or an inverted one says only how the values are shown.
    is_shown = not (file.is_imagej or file.is_ome)
    if is_shown and page.photometric == _PALETTE and values.dtype == np.uint8:
        if page.colormap is not None:
            palette = (page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)
            palette = None if is_lookup_table(palette) else palette
    # tifffile tags every array of booleans so.
    elif is_shown and page.photometric == _MINISWHITE and not (shaped and values.dtype == bool):
        white = {"f": 0, "i": -1}.get(values.dtype.kind, 2**page.bitspersample - 1)
    calibration = tiff_calibration(file, page, shaped, position)
    names = ome.names(file.ome_metadata or "", position) if file.is_ome else ()
    return Raster(values, axes, palette, white, alpha, maybe_color, calibration, *names)
