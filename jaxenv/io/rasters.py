"""Reading the arrays in an image file of any kind."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, first_line, import_extra
from jaxenv.io import images, microscopes, ome
from jaxenv.io.axes import Note
from jaxenv.io.calibration import Calibration
from jaxenv.io.raster import Raster, as_positions, check_size, from_array, is_lookup_table
from jaxenv.io.tiff import read_tiff

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import ImageSequence

if TYPE_CHECKING:
    import h5py

TIFF, HDF5 = ome.TIFF, (".h5", ".hdf5", ".hdf")
SUFFIXES = tuple(dict.fromkeys((*images.SUFFIXES, *TIFF, *HDF5, *microscopes.READERS)))
_KEYS = {
    "image": ("raw", "image", "images", "img"),
    "label": ("label", "labels", "mask", "masks", "seg", "segmentation", "gt", "neuron_ids"),
}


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
            return as_positions(_read_scenes(microscopes.READERS[suffix](path), note), "P")
        return read_tiff(path, note) if suffix in TIFF else [_read_hdf5(path, role, key)]
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except MemoryError:
        raise
    except Exception as error:  # these libraries and their codecs raise many kinds
        raise images.UnreadableImageError(f"{path}: cannot read it: {first_line(error)}") from error


def _read_picture(path: Path) -> Raster:
    """EXIF rotation is ignored, as the tools that draw labels ignore it."""
    with images.open_image(path) as image:
        is_movie = images.frame_count(image) > 1
        if image.mode == "P" and not is_movie:
            palette, colors = np.zeros((256, 3), np.uint8), image.getpalette() or []
            palette.ravel()[: len(colors)] = colors
            return Raster(np.asarray(image), "YX", None if is_lookup_table(palette) else palette)
        is_plain = image.mode in ("1", "L", "LA", "RGB", "RGBA", "F") or image.mode[0] == "I"
        mode = image.mode if is_plain else "RGB"
        if is_movie:
            check_size((images.frame_count(image), *image.size, len(mode)), np.dtype(np.uint8))
            values = np.stack([np.asarray(f.convert(mode)) for f in ImageSequence.Iterator(image)])
        elif images.is_deep_color(image) and image.format == "PNG":
            values = import_extra("imagecodecs", "coloring").png_decode(path.read_bytes())
        else:
            values = np.asarray(image.convert(mode) if mode != image.mode else image)
    axes = ("T" * is_movie + "YXS")[: values.ndim]
    alpha = axes[-1] == "S" and values.shape[-1] in (2, 4)
    return Raster(values, axes, alpha=alpha)


def _read_scenes(scenes: Iterable[microscopes.Scene], note: Note) -> list[Raster]:
    rasters, held = [], 0
    for scene in scenes:
        if raster := scene.raster(note, held):
            rasters.append(raster)
            held += raster.values.size
    if not rasters:
        raise InputError("it holds no image")
    return rasters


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
        check_size(array.shape, array.dtype)
        raster = from_array(array[()])
        letters = "".join(axis.label.upper() for axis in array.dims)
        sizes = np.ravel(array.attrs.get("element_size_um", ())).astype(float)[::-1][:3].tolist()
    is_named = len(letters) == raster.values.ndim and set("YX") <= set(letters) <= set("TZCYX")
    if not is_named and raster.axes == "???" and len(sizes) == 3:  # Fiji's note of a volume
        letters, is_named = "ZYX", True
    sized = Calibration(*sizes)._replace(unit="um") if len(sizes) > 1 else Calibration()
    return raster._replace(axes=letters if is_named else raster.axes, calibration=sized)
