"""Reading pictures as people save them."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.core.errors import InputError, first_line, import_extra, remark
from jaxenv.io.color_spaces import in_srgb
from jaxenv.io.depths import as_8_bit, white_of
from jaxenv.io.files import PathLike, find_files, is_hidden, is_searched
from jaxenv.io.logs import quiet
from jaxenv.io.manifest import results_among
from jaxenv.io.workers import Item, Progress, Result, in_parallel

with epy.lazy_imports():  # stepping and training need no image library
    import tifffile
    from PIL import Image, ImageOps

_HEIF = (".heic", ".heif", ".hif")
JPEG = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo")
SUFFIXES = (*JPEG, *_HEIF, ".png", ".tif", ".tiff", ".webp", ".bmp", ".avif")
_ORIENTATION, _BITS, _PHOTOMETRIC = 274, 258, 262  # TIFF's tags
_VIDEO_BRANDS = (b"iso", b"mp4", b"qt ", b"M4V", b"3gp", b"3g2", b"avc", b"das", b"XAV", b"MSN")
MAX_PIXELS = 160_000_000
_WARNING_FILTERS = threading.Lock()  # changing them is not safe from several threads


Whites = Mapping[str, float]
"""The value of white in deep photos, by their dtype's name."""


class UnreadableImageError(InputError):
    """A file that is not a picture, or is damaged."""


def find_images(
    places: Sequence[PathLike],
    suffixes: tuple[str, ...] = SUFFIXES,
    is_result: Callable[[Path], bool] | None = lambda _: False,
) -> dict[str, Path]:
    """Pictures by name: a file's own, or its path below the folder that was given.

    A folder's other files are counted in a warning. So are our own results: those for which
    `is_result` holds, and those that a manifest lists, unless the folder holds nothing else.
    With `is_result=None`, results count as pictures.
    """
    found: dict[str, Path] = {}
    given = list(map(Path, places))
    # A shell's wildcard names results too.
    named = {place for place in given if is_result and place.is_file() and is_result(place)}
    if 0 < len(named) < len(set(given)):
        remark(f"passed over {len(named):,} results, such as {min(named)}")
        given = [place for place in given if place not in named]
    for place in given:
        if not place.exists():
            raise InputError(f"{place}: no such file or folder")
        is_folder = is_searched(place, suffixes)
        paths = find_files(place, suffixes, remark) if is_folder else [place]
        if is_folder and is_result:
            results = set(filter(is_result, paths))
            listed = results | results_among(paths)
            if results := listed if len(listed) < len(paths) else results:
                remark(f"passed over {len(results):,} results, such as {min(results)}")
                paths = [path for path in paths if path not in results]
        if not paths:
            raise InputError(f"{place}: holds no pictures, such as JPEG, PNG, TIFF or HEIC files")
        for path in paths:
            name = path.relative_to(place).as_posix() if is_folder else path.name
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
    if skipped == len(items) > 0:
        raise InputError(f"none of the {skipped} pictures can be read")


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


def read_rgb(
    path: PathLike,
    background: str = "white",
    bit_depth: int | None = None,
    whites: Whites | None = None,
) -> np.ndarray:
    """A picture as a viewer shows it: upright, opaque and in sRGB, as uint8 (height, width, 3).

    Args:
        path: the file.
        background: what shows through any transparency.
        bit_depth: how many bits of a 16-bit file are in use.
        whites: for a deep file of unknown depth; by default `whites_near` this one.
    """
    check_bit_depth(bit_depth)
    note = functools.partial(remark, place=path)

    def white(values: np.ndarray) -> float:
        depth = _stated_depth(stored, bit_depth) if values.dtype.kind != "f" else None
        if depth is None:
            known = whites_near([Path(path)], bit_depth) if whites is None else whites
            return max(known.get(values.dtype.name, 0), white_of(values))
        if values.max() >= 2**depth:
            raise ValueError(f"it holds {values.max():,}, which is over --bit-depth {depth}")
        return 2**depth - 1

    with open_image(path) as stored:
        if (count := frame_count(stored)) > 1:
            note(f"only the first of its {count} frames is read")
        image, alpha = _upright_bytes(stored, white, note)
        image = in_srgb(image, stored, note)
        return np.asarray(_on(background, image, alpha))


def read_gray(path: PathLike) -> np.ndarray:
    """A mask: each pixel's brightest channel as uint8 (height, width), upright and on black."""
    with open_image(path) as stored:
        image, alpha = _upright_bytes(stored, white_of, lambda _: None)
        return np.asarray(_on("black", image.convert("RGB"), alpha)).max(-1)


def upright_shape(path: PathLike) -> tuple[int, int]:
    """The (height, width) that `read_rgb` gives, without decoding the picture."""
    with open_image(path) as image:
        is_turned = image.getexif().get(_ORIENTATION, 1) > 4 and image.format != "TIFF"
        return image.size if is_turned else image.size[::-1]


def check_bit_depth(bit_depth: int | None) -> None:
    """Refuse a depth that no file has."""
    if bit_depth is not None and not 1 <= bit_depth <= 32:
        raise InputError(f"bit_depth must be from 1 to 32, not {bit_depth}")


def whites_near(photos: Iterable[Path], bit_depth: int | None = None) -> dict[str, float]:
    """One white for all deep photos of unknown depth in these photos' folders, by dtype.

    Cameras store 10, 12 or 14 bits in 16-bit files without saying so. The brightest photo decides,
    so that a dark one stays dark.
    """
    whites: dict[str, float] = {}
    folders = sorted({path.parent for path in photos if is_deep(path)})
    for folder in folders:
        for dtype, white in _whites_in(folder.absolute(), folder.stat().st_mtime_ns, bit_depth):
            whites[dtype] = max(whites.get(dtype, 0), white)
    for white in set(whites.values()) - {1, 65535}:
        remark(f"{white:g} is taken as white in its deep photos; see --bit-depth", folders[0])
    return whites


def is_deep(path: Path) -> bool:
    """Whether a file is a picture with more than 8 bits for each value."""
    with contextlib.suppress(InputError), open_image(path) as image:
        return _is_deep_gray(image) or is_deep_color(image)
    return False


def is_video(start: bytes) -> bool:
    """Whether a file's first 12 bytes are those of MP4, QuickTime, Matroska or AVI."""
    is_mp4 = start[4:8] == b"ftyp" and start[8:].startswith(_VIDEO_BRANDS)
    return is_mp4 or start.startswith(b"\x1aE\xdf\xa3") or start[8:12] == b"AVI "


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
            start = file.read(12)
        if is_video(start):
            raise UnreadableImageError(
                f"{path}: it is a video, and only still pictures are read"
            ) from None
        if start[4:8] != b"ftyp":  # phones also name HEIC files .jpg
            raise
    # Its class is used directly, as registering it would change Pillow for the whole program.
    return import_extra("pillow_heif.as_plugin", "build").HeifImageFile(path)


@functools.lru_cache
def _whites_in(folder: Path, _changed: int, bit_depth: int | None) -> list[tuple[str, float]]:
    """The dtype and the lowest white of each deep photo whose depth is unknown."""

    def of_one(path: Path) -> tuple[str, float] | None:
        with contextlib.suppress(InputError), open_image(path) as image:
            if image.mode == "F" or not _stated_depth(image, bit_depth):
                values = _deep_color(image) if is_deep_color(image) else np.asarray(image)
                values = _finite(_without_alpha(values))
                return values.dtype.name, white_of(values)
        return None

    paths = (p for p in folder.iterdir() if p.suffix.lower() in SUFFIXES and not is_hidden(p))
    return list(set(filter(None, in_parallel(of_one, list(filter(is_deep, paths))))))


def _stated_depth(image: Image.Image, given: int | None) -> int | None:
    if _tag(image, _BITS) == 12:
        return 12
    return given or (16 if image.info.get("icc_profile") else None)


def _is_deep_gray(image: Image.Image) -> bool:
    return image.mode in ("I", "F") or image.mode.startswith("I;16")


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("it holds NaN or infinite values")
    return values


def _without_alpha(values: np.ndarray) -> np.ndarray:
    if values.ndim == 2:
        return values
    return values[..., :3] if values.shape[-1] > 2 else values[..., 0]


def _upright_bytes(
    stored: Image.Image, white: Callable[[np.ndarray], float], note: Callable[[str], None]
) -> tuple[Image.Image, Image.Image | None]:
    """An upright picture of 8 bits without transparency, and that transparency."""

    def as_bytes(values: np.ndarray) -> Image.Image:
        return Image.fromarray(as_8_bit(values, white(_finite(values)), note))

    has_deep_color, orientation = is_deep_color(stored), stored.getexif().get(_ORIENTATION, 1)
    image = ImageOps.exif_transpose(stored)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if _is_deep_gray(image):
        image = as_bytes(np.asarray(image))
        image = ImageOps.invert(image) if _tag(stored, _PHOTOMETRIC) == 0 else image
    elif has_deep_color:
        image = as_bytes(_without_alpha(values := _deep_color(stored)))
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
