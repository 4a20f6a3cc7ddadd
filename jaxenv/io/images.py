"""Reading pictures as people save them."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, first_line, import_extra, remark
from jaxenv.io.color import as_8_bit, in_srgb
from jaxenv.io.files import PathLike, find_files
from jaxenv.io.logs import quiet
from jaxenv.io.workers import Item, Progress, Result, in_parallel

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile
    from PIL import Image, ImageOps

_HEIF = (".heic", ".heif", ".hif")
JPEG = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
SUFFIXES = (*JPEG, *_HEIF, ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif")
_ORIENTATION, _BITS, _PHOTOMETRIC = 274, 258, 262  # TIFF's tags
MAX_PIXELS = 160_000_000
_WARNING_FILTERS = threading.Lock()  # changing them is not safe from several threads


class UnreadableImageError(InputError):
    """A file that is not a picture, or is damaged."""


def find_images(
    places: Sequence[PathLike],
    suffixes: tuple[str, ...] = SUFFIXES,
    is_result: Callable[[Path], bool] = lambda _: False,
) -> dict[str, Path]:
    """Pictures by name: a file's own, or its path below the folder that was given.

    A folder's other files are counted in a warning, as are those that are our own results.
    """
    found: dict[str, Path] = {}
    for place in map(Path, places):
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
        paths = find_files(place, suffixes, remark) if place.is_dir() else [place]
        if place.is_dir() and (results := set(filter(is_result, paths))):
            remark(f"passed over {len(results):,} files named as results, such as {min(results)}")
            paths = [path for path in paths if path not in results]
        if not paths:
            raise InputError(f"{place}: holds no pictures, such as JPEG, PNG, TIFF or HEIC files")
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
    need_one: bool = True,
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
    if need_one and skipped == len(items) > 0:
        raise InputError(f"none of the {skipped} pictures can be read")


def output_stems(names: Sequence[str]) -> dict[str, str]:
    """Each name without its suffix; with it, where `x.jpg` and `x.png` would otherwise collide."""
    stems = {name: Path(name).with_suffix("").as_posix() for name in names}
    while True:  # `x.jpg` may then collide with what is left of `x.jpg.png`
        uses = collections.Counter(stem.casefold() for stem in stems.values())
        longer = {
            name: stem if uses[stem.casefold()] == 1 else name for name, stem in stems.items()
        }
        if longer == stems:
            return stems
        stems = longer


@contextlib.contextmanager
def open_image(path: PathLike) -> Iterator[Image.Image]:
    """Open a picture without decoding it. Failures inside the block also name the file."""
    too_large = InputError(f"{path}: over the limit of {MAX_PIXELS:,} pixels; shrink or move it")
    try:
        # Pillow warns from 89 million pixels, which is within our own limit.
        with _WARNING_FILTERS, warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            opened = _opened(path)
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
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UnreadableImageError(f"{path}: cannot read it: {first_line(error)}") from error


def read_rgb(path: PathLike, background: str = "white", bit_depth: int | None = None) -> np.ndarray:
    """A picture as a viewer shows it: upright, opaque and in sRGB, as uint8 (height, width, 3).

    Args:
        path: the file.
        background: what shows through any transparency.
        bit_depth: how many bits of a 16-bit file are in use; by default the fewest that hold it.
    """
    if bit_depth is not None and not 1 <= bit_depth <= 32:
        raise InputError(f"bit_depth must be from 1 to 32, not {bit_depth}")
    note = functools.partial(remark, place=path)
    with open_image(path) as stored:
        if (count := frame_count(stored)) > 1:
            note(f"only the first of its {count} frames is read")
        bit_depth = bit_depth or (16 if stored.info.get("icc_profile") else None)
        image, alpha = _upright_bytes(stored, bit_depth, note)
        image = in_srgb(image, stored.info, note)
        return np.asarray(_on(background, image, alpha))


def read_gray(path: PathLike) -> np.ndarray:
    """A mask: each pixel's brightest channel as uint8 (height, width), upright and on black."""
    with open_image(path) as stored:
        image, alpha = _upright_bytes(stored, None, lambda _: None)
        return np.asarray(_on("black", image.convert("RGB"), alpha)).max(-1)


def frame_count(image: Image.Image) -> int:
    """The frames of an animation, or the pages. A JPEG's gain map or preview is not one."""
    if image.format not in ("PNG", "WEBP", "TIFF", "GIF", "AVIF"):
        return 1
    return image.n_frames  # type: ignore[attr-defined]


def is_deep_color(image: Image.Image) -> bool:
    """Whether Pillow would keep only the high bytes of a picture that is not yet decoded."""
    layouts = (str(tile[3]) for tile in image.tile)  # type: ignore[attr-defined]
    is_deep = any(";16" in layout for layout in layouts) or _tag(image, _BITS) == 16
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA", "LA") and is_deep


def resize(
    picture: np.ndarray,
    shape: tuple[int, int],
    method: str = "bicubic",
) -> np.ndarray:
    """Resize uint8 gray or RGB, or float32 gray, to (height, width) with Pillow."""
    resampling = Image.Resampling[method.upper()]
    return np.asarray(Image.fromarray(picture).resize(shape[::-1], resampling))


def _opened(path: PathLike) -> Image.Image:
    try:
        return Image.open(path)
    except Image.UnidentifiedImageError:
        with Path(path).open("rb") as file:
            if file.read(8)[4:] != b"ftyp":  # phones also name HEIC files .jpg
                raise
    # Its class is used directly, as registering it would change Pillow for the whole program.
    return import_extra("pillow_heif.as_plugin", "build").HeifImageFile(path)


def _upright_bytes(
    stored: Image.Image, bit_depth: int | None, note: Callable[[str], None]
) -> tuple[Image.Image, Image.Image | None]:
    """An upright picture of 8 bits without transparency, and that transparency."""
    is_deep, bits = is_deep_color(stored), _tag(stored, _BITS)
    orientation = stored.getexif().get(_ORIENTATION, 1)
    image = ImageOps.exif_transpose(stored)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = Image.fromarray(as_8_bit(np.asarray(image), 12 if bits == 12 else bit_depth, note))
        image = ImageOps.invert(image) if _tag(stored, _PHOTOMETRIC) == 0 else image
    elif is_deep:
        values = _deep_color(stored)
        image = Image.fromarray(
            as_8_bit(values[..., :3] if values.shape[-1] > 2 else values[..., 0], bit_depth, note)
        )
        image.getexif()[_ORIENTATION] = orientation
        image = ImageOps.exif_transpose(image)
        if alpha and np.ptp(values[..., -1]) == 0:  # opaque at the data's own depth
            alpha = None
    return image.convert({"LA": "L", "RGBA": "RGB"}.get(image.mode, image.mode)), alpha


def _deep_color(image: Image.Image) -> np.ndarray:
    """uint16 (height, width, channels)."""
    path = Path(image.filename)  # type: ignore[attr-defined]
    if image.format == "PNG":
        return import_extra("imagecodecs", "build").png_decode(path.read_bytes())
    with quiet("tifffile"), tifffile.TiffFile(path) as file:
        return np.moveaxis(file.pages.first.asarray(), file.pages.first.axes.index("S"), -1)


def _on(background: str, image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    return (
        Image.composite(image, Image.new("RGB", image.size, background), alpha) if alpha else image
    )


def _tag(image: Image.Image, number: int) -> int | None:
    value = image.tag_v2.get(number) if image.format == "TIFF" else None  # type: ignore[attr-defined]
    return value[0] if isinstance(value, tuple) else value
