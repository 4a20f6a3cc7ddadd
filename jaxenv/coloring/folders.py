"""Reading microscopy as people keep it: a folder of images beside a folder of labels."""

from __future__ import annotations

import dataclasses
import math
import re
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.coloring.dataset import Dataset
from jaxenv.core.errors import InputError, first_line
from jaxenv.io import images
from jaxenv.io.files import PathLike, find_files
from jaxenv.io.logs import quiet
from jaxenv.io.workers import Progress, in_parallel

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile

MAX_VOXELS = 2**31 - 1
_LAYOUTS = (("a", "b"), ("images", "masks"), ("images", "labels"))
_ROLE = r"(?:a|b|img|image|raw|rgb|mask|masks|label|labels|gt|seg)"
_ROLE_AFFIX = re.compile(rf"^{_ROLE}(?:[-_ ]|(?=\d))|[-_ ]{_ROLE}$")


def read_folder(folder: PathLike, *, progress: Progress | None = None) -> Dataset:
    """Read `A/` and `B/`, or `images/` and `masks/`.

    Files pair by name, apart from the suffix and a word for their role: `A_10.tif` with
    `B_10.tif`, and `x.png` with `x_mask.png`. Volumes are multi-page TIFFs. Labels may be numbers,
    palette indices or colors; 0, black and transparent are background.
    """
    pairs = _pairs(Path(folder))
    arrays = in_parallel(lambda p: (read_image(p[0]), read_labels(p[1])), pairs, progress)
    pictures, labels = zip(*arrays, strict=True)
    names = [" and ".join(path.relative_to(folder).as_posix() for path in pair) for pair in pairs]
    dataset = Dataset.from_arrays(pictures, labels, names=names)
    short = tuple(image.relative_to(folder).as_posix() for image, _ in pairs)
    return dataclasses.replace(dataset, names=short, provenance={"made_by": "read_folder"})


def read_image(path: PathLike) -> np.ndarray:
    """(*space, 1 or 3), in the file's own dtype. EXIF rotation is ignored, as it is for labels."""
    pixels, palette = _read(Path(path))
    if palette is not None:
        pixels = palette[pixels[..., 0]]
    if pixels.shape[-1] > 4:
        raise InputError(f"{path}: has {pixels.shape[-1]} channels; save it as gray or RGB")
    if pixels.shape[-1] == 2:  # two stains become red and green
        pixels = np.concatenate([pixels, np.zeros_like(pixels[..., :1])], axis=-1)
    return pixels[..., :1] if _is_gray(pixels) else pixels[..., :3]


def read_labels(path: PathLike) -> np.ndarray:
    """(*space), with one number for each id, palette index or color."""
    if Path(path).suffix.lower() in (".jpg", ".jpeg", ".jpe", ".jfif"):
        raise InputError(f"{path}: JPEG blurs labels into false ids; save them as PNG or TIFF")
    pixels, _ = _read(Path(path))
    if pixels.shape[-1] == 4:
        pixels = pixels[..., :3] * (pixels[..., 3:] > 0)
    if _is_gray(pixels):
        return pixels[..., 0]
    if pixels.shape[-1] != 3 or pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(f"{path}: labels must have one channel, or be 8- or 16-bit RGB")
    bits = 8 * pixels.itemsize
    return pixels.astype(np.int64) @ np.array([1 << 2 * bits, 1 << bits, 1])


def _is_gray(pixels: np.ndarray) -> bool:
    return pixels.shape[-1] == 1 or bool((pixels[..., :3] == pixels[..., :1]).all())


def _read(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Pixels (*space, channels), and the palette (entries, 3) if they are indices."""
    if path.suffix.lower() in (".tif", ".tiff"):
        return _read_tiff(path)
    with images.open_image(path) as image:
        if image.mode == "P":
            palette = np.zeros((256, 3), np.uint8)
            colors = np.array(image.getpalette(), np.uint8).reshape(-1, 3)
            palette[: len(colors)] = colors
            return np.asarray(image)[..., None], palette
        plain = len(image.getbands()) == 1 or image.mode == "RGB"
        return np.atleast_3d(np.asarray(image if plain else image.convert("RGBA"))), None


def _read_tiff(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    try:
        with quiet("tifffile"), tifffile.TiffFile(path) as file:
            first, *others = file.series
            slices = [first, *others] if all(s.shape == first.shape for s in others) else [first]
            if math.prod(first.shape) * len(slices) > MAX_VOXELS:
                raise ValueError(f"it is over the limit of {MAX_VOXELS:,} values")
            pixels, axes = np.stack([series.asarray() for series in slices]), "Z" + first.axes
            palette = first.keyframe.colormap if first.keyframe.photometric == 3 else None
    except Exception as error:  # tifffile and its codecs raise many kinds
        raise images.UnreadableImageError(f"{path}: cannot read it: {first_line(error)}") from error
    channel = next((axes.index(a) for a in "SC" if a in axes), None)
    pixels = pixels[..., None] if channel is None else np.moveaxis(pixels, channel, -1)
    depth = [length for length in pixels.shape[:-3] if length > 1]
    if len(depth) > 1:
        raise InputError(f"{path}: has axes {first.axes}; save one 2D image or one volume")
    pixels = pixels.reshape(*depth, *pixels.shape[-3:])
    if palette is None or pixels.dtype != np.uint8:
        return pixels, None
    return pixels, (palette.T >> 8 * (palette.max() > 255)).astype(np.uint8)


def _pairs(folder: Path) -> list[tuple[Path, Path]]:
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder")
    children = {child.name.casefold(): child for child in folder.iterdir() if child.is_dir()}
    layout = next((pair for pair in _LAYOUTS if set(pair) <= set(children)), None)
    if layout is None:
        raise InputError(f"{folder}: needs the subfolders A and B, or images and masks")
    sides = [children[name] for name in layout]
    left, right = (find_files(side, images.SUFFIXES) for side in sides)
    if not left:
        raise InputError(f"{sides[0]}: holds no images")
    pairs = []
    # Exact names pair first, so that a name that merely looks like a role is left alone.
    for strip_left, strip_right in ((0, 0), (0, 1), (1, 1)):
        pictures, labels = _keyed(left, sides[0], strip_left), _keyed(right, sides[1], strip_right)
        for key in pictures.keys() & labels.keys():
            for rivals in (pictures[key], labels[key]):
                if len(rivals) > 1:
                    raise InputError(f"{rivals[0]} and {rivals[1]} claim the same partner")
            pairs.append((pictures[key][0], labels[key][0]))
        paired = {path for pair in pairs for path in pair}
        left, right = ([path for path in side if path not in paired] for side in (left, right))
    for alone, other in ((left, sides[1]), (right, sides[0])):
        if alone:
            raise InputError(f"{alone[0]} has no partner in {other}")
    return sorted(pairs)


def _keyed(paths: list[Path], root: Path, strip_role: int) -> dict[tuple, list[Path]]:
    keyed: dict[tuple, list[Path]] = {}
    for path in paths:
        stem = path.stem.casefold().removesuffix(".ome")
        stem = _ROLE_AFFIX.sub("", stem) if strip_role else stem
        keyed.setdefault((path.parent.relative_to(root), stem), []).append(path)
    return keyed
