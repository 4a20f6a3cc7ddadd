"""A picture as a standard HEVC or HEIC file, with a QP for each block. Needs the build extra."""

from __future__ import annotations

from typing import Literal

import numpy as np

from jaxenv.codec import heic, x265
from jaxenv.coding.grid import CTU, MAX_QP, check_block, grid_of
from jaxenv.core.errors import InputError, check_choice
from jaxenv.io import images

__all__ = ["decode", "encode", "original_size"]

Format = Literal["hevc", "heic"]
FORMATS = ("hevc", "heic")

# A NAL unit of a type that the standard leaves to applications, and that decoders skip.
_SIZE_NOTE = b"\x70\x01J"
_LONGEST_HEIC_SIDE = 65_528  # libde265's, in whole coding units
_SIZE_DIGITS = 3  # of seven bits each, so that no byte is zero and none needs escaping


def encode(
    picture: np.ndarray,
    qp: int | np.ndarray,
    block: int = CTU,
    *,
    original: tuple[int, int] | None = None,
    format: Format = "hevc",
) -> bytes:
    """Code a picture at its own size, as the bytes of a standard file.

    Args:
        picture: uint8 (height, width, 3), sRGB.
        qp: one QP, or int (rows, columns) with one for each block; 0 to 51.
        block: the side of a block. 64 is the paper's setting. With 32 or 16, x265 also searches
            longer, and keeps more texture and color.
        original: the (height, width) that the picture was shrunk from, to store with it.
        format: "hevc" is a raw stream, in which odd sizes are 4:4:4, as 4:2:0 has none. "heic"
            opens in viewers, is always 4:2:0, and takes about 300 bytes more.
    """
    check_choice("format", format, FORMATS)
    if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
        raise InputError(f"a picture must be uint8 (height, width, 3), not {picture.shape}")
    check_block(block)
    (height, width), qp = picture.shape[:2], np.asarray(qp)
    if qp.dtype.kind not in "iu" or qp.min() < 0 or qp.max() > MAX_QP:
        raise InputError(f"QPs must be whole numbers from 0 to {MAX_QP}")
    if qp.ndim and qp.shape != (grid := grid_of(height, width, block)):
        raise InputError(f"a {width}x{height} picture needs a QP map of {grid}, not {qp.shape}")
    original = None if original in (None, (height, width)) else original
    if original and not all(0 < side < 128**_SIZE_DIGITS for side in original):
        raise InputError(f"original must be (height, width), each under {128**_SIZE_DIGITS:,}")
    if format == "heic":
        if max(height, width) > _LONGEST_HEIC_SIDE:
            raise InputError(
                f"HEIC viewers open no side over {_LONGEST_HEIC_SIDE:,} pixels, and this picture "
                f"is {width}x{height}; shrink it with --max-side, or use --format hevc"
            )
        even = np.pad(picture, ((0, height % 2), (0, width % 2), (0, 0)), mode="edge")
        units = x265.nal_units(x265.encode(even, qp, block))
        return heic.wrap(units, even.shape[:2], (height, width), original)
    digits = [128 | side >> 7 * k & 127 for side in original or () for k in range(_SIZE_DIGITS)]
    note = b"\0\0\1" + _SIZE_NOTE + bytes([*digits, 128]) if original else b""
    return x265.encode(picture, qp, block) + note


def original_size(stream: bytes) -> tuple[int, int] | None:
    """The (height, width) that a file's picture was shrunk from; None if it was not."""
    if heic.is_container(stream):
        return heic.original_size(stream)
    note = x265.nal_units(stream)[-1]
    if not note.startswith(_SIZE_NOTE) or len(note) != len(_SIZE_NOTE) + 2 * _SIZE_DIGITS + 1:
        return None
    digits = np.frombuffer(note[len(_SIZE_NOTE) : -1], np.uint8).reshape(2, -1) & 127
    height, width = (digits @ 128 ** np.arange(_SIZE_DIGITS)).tolist()
    return height, width


def decode(stream: bytes, *, restore: bool = True, check: bool = False) -> np.ndarray:
    """Decode the bytes of a `.hevc` or `.heic` file of one picture, to uint8 (height, width, 3).

    Args:
        stream: the bytes.
        restore: enlarge a shrunk picture to its original size, where that is stored.
        check: refuse a raw stream that was cut off. That takes a second pass.
    """
    if images.is_video(stream):
        raise InputError("it is a video, and only still pictures are read")
    is_raw = not heic.is_container(stream)
    picture = x265.decode(stream) if is_raw else heic.decode(stream)
    # A decoder reads on past the end without a word. Only then do further bytes change a thing.
    if check and is_raw and not np.array_equal(picture, x265.decode(stream + b"\xaa" * 16)):
        raise InputError("not a whole HEVC stream; it was cut off")
    if not restore or (original := original_size(stream)) is None:
        return picture
    if original[0] * original[1] > images.MAX_PIXELS or not min(original):
        raise InputError(f"its original size, {original}, is not 1 to {images.MAX_PIXELS:,} pixels")
    return images.resize(picture, original)
