"""Reading pictures as people save them."""

from __future__ import annotations

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, first_line
from jaxenv.io.files import PathLike, find_files
from jaxenv.io.workers import Item, Progress, Result, in_parallel

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image, ImageOps

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif")
MAX_PIXELS = 160_000_000
_WARNING_FILTERS = threading.Lock()  # changing them is not safe from several threads


class UnreadableImageError(InputError):
    """A file that is not a picture, or is damaged."""


def find_images(places: Sequence[PathLike]) -> dict[str, Path]:
    """Pictures by name: a file's own, or its path below the folder that was given."""
    found: dict[str, Path] = {}
    for place in map(Path, places):
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
        paths = find_files(place, SUFFIXES) if place.is_dir() else [place]
        if not paths:
            raise InputError(f"{place}: holds no pictures (JPEG, PNG, TIFF, WebP, BMP or AVIF)")
        for path in paths:
            name = path.relative_to(place).as_posix() if place.is_dir() else path.name
            if found.setdefault(name, path) != path:
                raise InputError(f"{path} and {found[name]} share a name; give their common folder")
    if not found:
        raise InputError("give at least one picture or folder")
    return found


def each_readable(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    warn: Callable[[str], None],
    progress: Progress | None = None,
    workers: int | None = None,
) -> Iterator[tuple[Item, Result]]:
    """Each item with `work(item)`, in order, on every core. Unreadable pictures are skipped."""

    def attempt(item: Item) -> Result | UnreadableImageError:
        try:
            return work(item)
        except UnreadableImageError as error:
            return error

    skipped = 0
    for item, result in zip(items, in_parallel(attempt, items, progress, workers), strict=True):
        if isinstance(result, UnreadableImageError):
            skipped += 1
            warn(f"skipped {result}")
        else:
            yield item, result
    if skipped == len(items):
        raise InputError(f"none of the {skipped} pictures can be read")


def output_stems(names: Sequence[str]) -> dict[str, str]:
    """Each name without its suffix; with it, where `x.jpg` and `x.png` would otherwise collide."""
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    uses = collections.Counter(stem.casefold() for stem in stems.values())
    return {name: stem if uses[stem.casefold()] == 1 else name for name, stem in stems.items()}


@contextlib.contextmanager
def open_image(path: PathLike) -> Iterator[Image.Image]:
    """Open a picture without decoding it. Failures inside the block also name the file."""
    too_large = InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; shrink or move it")
    try:
        # Pillow warns from 89 million pixels, which is within our own limit.
        with _WARNING_FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            opened = Image.open(path)
        with opened as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise too_large from error
    except FileNotFoundError as error:
        raise UnreadableImageError(f"{path}: no such file") from error
    except Image.UnidentifiedImageError as error:
        raise UnreadableImageError(f"{path}: not a picture in a known format") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableImageError(f"{path}: cannot read it: {first_line(error)}") from error


def read_rgb(path: PathLike, background: str = "white") -> np.ndarray:
    """A picture as a viewer shows it: upright and opaque, as uint8 (height, width, 3)."""
    with open_image(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode in ("I", "F") or image.mode.startswith("I;16"):
            image = Image.fromarray(_to_bytes(np.asarray(image)))
        if image.has_transparency_data:
            canvas = Image.new("RGBA", image.size, background)
            image = Image.alpha_composite(canvas, image.convert("RGBA"))
        return np.asarray(image.convert("RGB"))


def resize(
    picture: np.ndarray,
    shape: tuple[int, int],
    method: str = "bicubic",
) -> np.ndarray:
    """Resize uint8 gray or RGB, or float32 gray, to (height, width) with Pillow."""
    resampling = Image.Resampling[method.upper()]
    return np.asarray(Image.fromarray(picture).resize(shape[::-1], resampling))


def _to_bytes(values: np.ndarray) -> np.ndarray:
    """Scale deep gray values to uint8 by the smallest usual full scale that holds them."""
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    scales = (65535,) if values.dtype.itemsize == 2 else (1, 255, 65535)
    peak = float(values.max())
    scale = next((scale for scale in scales if peak <= scale), peak)
    return np.rint(np.maximum(values, 0) * (255 / scale)).astype(np.uint8)
