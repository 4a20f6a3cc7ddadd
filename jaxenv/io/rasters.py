"""The arrays in an image file of any kind, with whatever the file says about them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, first_line, import_extra
from jaxenv.core.memory import check_memory
from jaxenv.core.types import PyTree
from jaxenv.io import images, microscopes, ome
from jaxenv.io.axes import Note
from jaxenv.io.calibration import Calibration, ome_pixels, tiff_calibration
from jaxenv.io.logs import quiet

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile
    from PIL import ImageSequence

if TYPE_CHECKING:
    import h5py

TIFF, HDF5 = ome.TIFF, (".h5", ".hdf5", ".hdf")
SUFFIXES = tuple(dict.fromkeys((*images.SUFFIXES, *TIFF, *HDF5, *microscopes.READERS)))
MAX_VOXELS = 2**31 - 1
_KEYS = {
    "image": ("raw", "image", "images", "img"),
    "label": ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "neuron_ids"),
}
_LETTERS = {letter: letter for letter in "TZCSYX"} | {"E": "C", "I": "?", "Q": "?"}
_MINISWHITE, _MINISBLACK, _PALETTE = 0, 1, 3
_SMOOTH = 16  # the most that a lookup table's color changes from one value to the next


class Raster(NamedTuple):
    """An array as it is stored.

    Attributes:
        values: any numbers.
        axes: a letter for each axis; see `jaxenv.io.axes`.
        palette: uint8 (256, 3), where the values are indices.
        white: the value of black, where 0 is white.
        alpha: the last channel is transparency.
        maybe_color: the first of its unnamed axes is tagged as RGB, which may be a default.
        calibration: the size of a pixel.
        channel_names: as the file has them; often none.
    """

    values: np.ndarray
    axes: str
    palette: np.ndarray | None = None
    white: int | None = None
    alpha: bool = False
    maybe_color: bool = False
    calibration: Calibration = Calibration()
    channel_names: tuple[str, ...] = ()


def read_rasters(
    path: Path, note: Note, role: str = "image", key: str | None = None
) -> list[Raster]:
    """One array; or several, for stage positions that differ in size. Errors name the file.

    Args:
        path: the file.
        note: is told of anything that is left out.
        role: "image" or "label", which chooses among the arrays of an HDF5 file.
        key: the name of that array.
    """
    suffix = path.suffix.lower()
    if suffix not in (*TIFF, *HDF5, *microscopes.READERS):
        return [_read_picture(path)]
    try:
        if suffix in microscopes.READERS:
            return _as_positions(_read_scenes(microscopes.READERS[suffix](path)), "P")
        return _read_tiff(path, note) if suffix in TIFF else [_read_hdf5(path, role, key)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # these libraries and their codecs raise many kinds
        raise images.UnreadableImageError(f"{path}: cannot read it: {first_line(error)}") from error


def from_array(values: np.ndarray) -> Raster:
    """An array from Python, where a last axis of 1 to 4 is channels unless its labels have it."""
    if values.ndim < 2 or not values.size or values.dtype.kind not in "biuf":
        raise InputError(
            f"it must hold numbers in 2 or 3 dimensions, not {values.dtype} {values.shape}"
        )
    has_channels = values.ndim > 2 and values.shape[-1] <= 4
    alpha = has_channels and values.shape[-1] == 4 and _is_transparency(values[..., 3])
    return Raster(values, "?" * (values.ndim - has_channels) + "S" * has_channels, alpha=alpha)


def _is_transparency(plane: np.ndarray) -> bool:
    """Whether a fourth channel is only opaque or clear. Otherwise it is a stain."""
    top = plane.max()
    opaque = (1, 255) if plane.dtype.kind in "bf" else (255, np.iinfo(plane.dtype).max)
    return top in opaque and bool(((plane == top) | (plane == 0)).all())


def _is_lookup_table(palette: np.ndarray) -> bool:
    """Whether uint8 (256, 3) colors are one smooth scale, so that the indices are intensities."""
    steps = np.abs(np.diff(palette.astype(int), axis=0)).max(1)
    return bool(steps.max() <= _SMOOTH and np.count_nonzero(steps) > len(steps) / 2)


def _check_size(shape: tuple[int, ...], dtype: np.dtype) -> None:
    if math.prod(shape) > MAX_VOXELS:
        raise InputError(f"over the limit of {MAX_VOXELS:,} values")
    check_memory("reading it", math.prod(shape) * dtype.itemsize)


def _read_picture(path: Path) -> Raster:
    """EXIF rotation is ignored, as the tools that draw labels ignore it."""
    with images.open_image(path) as image:
        is_movie = images.frame_count(image) > 1
        if image.mode == "P" and not is_movie:
            palette, colors = np.zeros((256, 3), np.uint8), image.getpalette() or []
            palette.ravel()[: len(colors)] = colors
            return Raster(np.asarray(image), "YX", None if _is_lookup_table(palette) else palette)
        is_plain = image.mode in ("1", "L", "LA", "RGB", "RGBA", "F") or image.mode[0] == "I"
        mode = image.mode if is_plain else "RGB"
        if is_movie:
            _check_size((images.frame_count(image), *image.size, len(mode)), np.dtype(np.uint8))
            values = np.stack([np.asarray(f.convert(mode)) for f in ImageSequence.Iterator(image)])
        elif images.is_deep_color(image) and image.format == "PNG":
            values = import_extra("imagecodecs", "coloring").png_decode(path.read_bytes())
        else:
            values = np.asarray(image.convert(mode) if mode != image.mode else image)
    axes = ("T" * is_movie + "YXS")[: values.ndim]
    alpha = axes[-1] == "S" and values.shape[-1] in (2, 4)
    return Raster(values, axes, alpha=alpha)


def _read_tiff(path: Path, note: Note) -> list[Raster]:
    xml, members = ome.describe(path)
    if missing := [member.name for member in members if not member.exists()]:
        raise InputError(f"it is one of a set of files, of which {missing[0]} is missing")
    with quiet("tifffile"), tifffile.TiffFile(path, omexml=xml) as file:
        first, *others = file.series
        names_axes = file.is_ome or "axes" in _shaped(file)
        others = [each for each in others if not each.keyframe.is_reduced]
        kept = [first, *(each for each in others if names_axes or each.shape == first.shape)]
        if len(kept) <= len(others):
            note("only the pages of the first one's size are read; save the others apart")
        _check_size((sum(math.prod(each.shape) for each in kept),), first.dtype)
        lacks_planes = file.is_ome and any(page is None for each in kept for page in each)
        if lacks_planes or (file.is_imagej and _is_cut_off(file, first)):
            raise ValueError("it holds fewer images than its header says")
        rasters = [_of_series(file, each, i) for i, each in enumerate(kept)]
    return _as_positions(rasters, "?P"[names_axes])


def _read_scenes(scenes: Iterable[microscopes.Scene]) -> list[Raster]:
    rasters, count = [], 0
    for scene in scenes:
        shape = tuple(scene.sizes.values())
        _check_size((count := count + math.prod(shape),), scene.dtype)
        if scene.dtype.kind not in "biuf" or not set("YX") <= set(scene.axes):
            raise InputError(f"it must hold planes of numbers, not {scene.dtype} {scene.sizes}")
        size, names, values = scene.calibration, scene.channel_names, scene.read().reshape(shape)
        rasters.append(Raster(values, scene.axes, calibration=size, channel_names=names))
    if not rasters:
        raise InputError("it holds no image")
    return rasters


def _as_positions(rasters: list[Raster], letter: str) -> list[Raster]:
    """Those of one file as one array with a new first axis, if they are alike."""
    alike = {
        (r.values.shape, r.values.dtype, r.axes, r.calibration, r.channel_names) for r in rasters
    }
    if len(alike) > 1 or len(rasters) == 1:
        return rasters
    values, axes = np.stack([r.values for r in rasters]), letter + rasters[0].axes
    return [rasters[0]._replace(values=values, axes=axes, maybe_color=False)]


def _shaped(file: tifffile.TiffFile, position: int = 0) -> dict[str, PyTree]:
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
    alpha = alpha and (not shaped or _is_transparency(values[..., -1]))
    palette = white = None
    # To ImageJ and OME, a color table or an inverted one says only how the values are shown.
    is_shown = not (file.is_imagej or file.is_ome)
    if is_shown and page.photometric == _PALETTE and values.dtype == np.uint8:
        if page.colormap is not None:
            palette = (page.colormap.T >> 8 * (page.colormap.max() > 255)).astype(np.uint8)
            palette = None if _is_lookup_table(palette) else palette
    # tifffile tags every array of booleans so.
    elif is_shown and page.photometric == _MINISWHITE and not (shaped and values.dtype == bool):
        white = {"f": 0, "i": -1}.get(values.dtype.kind, 2**page.bitspersample - 1)
    calibration = tiff_calibration(file, page, shaped, position)
    channels = ome_pixels(file.ome_metadata or "", position).get("Channel") if file.is_ome else []
    channels = channels if isinstance(channels, list) else [channels or {}]
    names = tuple(str(channel.get("Name") or channel.get("Fluor") or "") for channel in channels)
    return Raster(values, axes, palette, white, alpha, maybe_color, calibration, names)


def _read_hdf5(path: Path, role: str, key: str | None) -> Raster:
    library, arrays = import_extra("h5py", "coloring"), {}

    def visit(name: str, item: h5py.HLObject) -> None:
        if isinstance(item, library.Dataset) and item.ndim > 1:
            arrays[name] = item

    with library.File(path, "r") as file:
        file.visititems(visit)
        words = {name: name.casefold().rpartition("/")[2] for name in arrays}
        found = [name for name, word in words.items() if word in _KEYS[role]]
        if len(words) == 1 and not any(set(words.values()) & set(k) for k in _KEYS.values()):
            found = list(words)
        found = [name for name in arrays if name == key.strip("/")] if key else found
        if len(found) != 1:
            held = ", ".join(arrays) or "no arrays"
            raise InputError(f"it holds {held}; name the one to read with --{role}-key")
        array = arrays[found[0]]
        _check_size(array.shape, array.dtype)
        raster = from_array(array[()])
        letters = "".join(axis.label.upper() for axis in array.dims)
        sizes = np.ravel(array.attrs.get("element_size_um", ())).astype(float)[::-1][:3].tolist()
    is_named = len(letters) == raster.values.ndim and set("YX") <= set(letters) <= set("TZCYX")
    if not is_named and raster.axes == "???" and len(sizes) == 3:  # Fiji's note of a volume
        letters, is_named = "ZYX", True
    sized = Calibration(*sizes)._replace(unit="um") if len(sizes) > 1 else Calibration()
    return raster._replace(axes=letters if is_named else raster.axes, calibration=sized)
