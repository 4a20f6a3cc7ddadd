"""HEIC's container (ISO/IEC 23008-12) around one HEVC picture.

libheif and FFmpeg write HEIC only of what they encode themselves, so neither can wrap our stream.
"""

from __future__ import annotations

import struct
import uuid
from collections.abc import Sequence

import numpy as np

from jaxenv.core.errors import InputError, first_line, import_extra, remark
from jaxenv.io.color_spaces import in_srgb

_PARAMETER_SETS = (32, 33, 34)  # the NAL types of the VPS, SPS and PPS
_SRGB = struct.pack(">HHHB", 1, 13, 6, 0)  # primaries, transfer, BT.601's matrix, limited range
_ORIGINAL_SIZE = uuid.UUID("7f0c2a51-9b3e-4d6a-8e14-5a2d6c90b7e3").bytes


def wrap(
    units: Sequence[bytes],
    coded: tuple[int, int],
    shown: tuple[int, int],
    original: tuple[int, int] | None,
) -> bytes:
    """A HEIC file.

    Args:
        units: the NAL units of an 8-bit 4:2:0 picture, without start codes.
        coded: its (height, width).
        shown: the top left part that is the picture.
        original: the (height, width) that it was shrunk from.
    """
    sets = [unit for unit in units if unit[0] >> 1 in _PARAMETER_SETS]
    slices = b"".join(struct.pack(">I", len(unit)) + unit for unit in units if unit not in sets)
    properties = [  # with whether a reader must understand each
        (_box(b"hvcC", _configuration(sets)), True),
        (_full_box(b"ispe", struct.pack(">II", coded[1], coded[0])), False),
        (_box(b"colr", b"nclx", _SRGB), False),
        (_full_box(b"pixi", bytes([3, 8, 8, 8])), False),
    ]
    if shown != coded:  # fractions: the width, the height, and how far the center moves
        aperture = shown[1], 1, shown[0], 1, shown[1] - coded[1], 2, shown[0] - coded[0], 2
        properties.append((_box(b"clap", struct.pack(">8i", *aperture)), True))
    uses = bytes(128 * essential + i for i, (_, essential) in enumerate(properties, 1))

    def head(offset: int) -> bytes:
        item = _full_box(b"infe", struct.pack(">HH", 1, 0), b"hvc1\0", version=2)
        return _box(b"ftyp", b"heic", bytes(4), b"mif1heic") + _full_box(
            b"meta",
            _first_boxes(offset, len(slices)),
            _full_box(b"iinf", struct.pack(">H", 1), item),
            _box(
                b"iprp",
                _box(b"ipco", *(box for box, _ in properties)),
                _full_box(b"ipma", struct.pack(">IHB", 1, 1, len(uses)), uses),
            ),
        )

    note = _box(b"uuid", _ORIGINAL_SIZE, struct.pack(">II", *original)) if original else b""
    return head(len(head(0)) + 8) + _box(b"mdat", slices) + note


def decode(content: bytes) -> np.ndarray:
    """uint8 (height, width, 3) in sRGB, from any HEIC file."""
    try:
        picture = import_extra("pillow_heif", "build").open_heif(content).to_pillow()
        return np.asarray(in_srgb(picture.convert("RGB"), picture, remark))
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError) as error:
        raise InputError(f"not a whole HEIC file ({first_line(error)})") from error


def is_container(content: bytes) -> bool:
    """Whether a file starts as HEIC does, and a raw stream cannot."""
    return content[4:8] == b"ftyp"


def is_wrapped(start: bytes) -> bool:
    """Whether a file's first 128 bytes are laid out as `wrap` lays them out."""
    return start[36:].startswith(_first_boxes(0, 0)[:-8])


def original_size(content: bytes) -> tuple[int, int] | None:
    """The `original` that `wrap` was given."""
    if content[-28:-8] != b"uuid" + _ORIGINAL_SIZE:
        return None
    return struct.unpack(">II", content[-8:])


def _first_boxes(offset: int, length: int) -> bytes:
    """The handler, the primary item, and where that item's bytes lie."""
    return (
        _full_box(b"hdlr", bytes(4), b"pict", bytes(13))
        + _full_box(b"pitm", struct.pack(">H", 1))
        + _full_box(b"iloc", struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, offset, length))
    )


def _configuration(sets: Sequence[bytes]) -> bytes:
    """The HEVCDecoderConfigurationRecord of ISO/IEC 14496-15."""
    profile_and_level = sets[1].replace(b"\0\0\3", b"\0\0")[3:15]
    # 4:2:0, 8 bits, no frame rate, one temporal layer, and lengths of four bytes
    layout = bytes.fromhex("f000fcfdf8f800000f")
    arrays = (struct.pack(">BHH", 128 | unit[0] >> 1, 1, len(unit)) + unit for unit in sets)
    return b"\1" + profile_and_level + layout + bytes([len(sets)]) + b"".join(arrays)


def _box(kind: bytes, *parts: bytes) -> bytes:
    return struct.pack(">I", 8 + sum(map(len, parts))) + kind + b"".join(parts)


def _full_box(kind: bytes, *parts: bytes, version: int = 0) -> bytes:
    return _box(kind, bytes([version, 0, 0, 0]), *parts)
