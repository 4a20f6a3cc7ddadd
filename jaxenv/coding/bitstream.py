"""Real HEVC through the x265 that PyAV bundles: one intra picture, with a QP for each block.

Needs the build extra.
"""

from __future__ import annotations

import itertools
from fractions import Fraction
from types import ModuleType
from typing import TYPE_CHECKING, Literal

import numpy as np

from jaxenv.coding import heic
from jaxenv.coding.grid import BLOCKS, CTU, MAX_QP, check_block, grid_of
from jaxenv.core.errors import InputError, check_choice, first_line, import_extra
from jaxenv.io import images

if TYPE_CHECKING:
    from av import Packet, VideoFrame

__all__ = ["decode", "encode", "original_size"]

Format = Literal["hevc", "heic"]
FORMATS = ("hevc", "heic")

# ipratio=1: otherwise an intra picture is coded about 3 QP finer than asked.
# One thread: callers run a picture on each core, and the bytes do not depend on the machine.
_COMMON = (
    "ctu=64:ipratio=1:psy-rd=0:psy-rdoq=0:info=0:log-level=none"
    ":pools=none:frame-threads=1:wpp=0:colormatrix=smpte170m:range=limited"
    ":colorprim=bt709:transfer=iec61966-2-1"  # sRGB
    ":chromaloc=1"  # we average chroma over 2x2 pixels; by default HEVC puts it at their left
)
# With keyint=1 alone x265 declares Main Intra, a range extension that much hardware refuses.
_ONE_PICTURE = "keyint=1:total-frames=1"
# Regions of interest need adaptive quantization, which constant QP turns off.
_QP_MAP = "qcomp=1:aq-mode=1:aq-strength=0.0001:cutree=0"
# Models read texture and color, which x265 smooths away unless it is told to keep them.
_FOR_MODELS = (
    ":psy-rd=1.5:cbqpoffs=-2:crqpoffs=-2:rd=5:tu-intra-depth=3:vui-timing-info=0:vui-hrd-info=0"
)
# A NAL unit of a type that the standard leaves to applications, and that decoders skip.
_SIZE_NOTE = b"\x70\x01J"
# Beyond level 4.1, whose limits on a picture these are, HEVC allows no CTU of 16 pixels.
_LEVEL_4_PIXELS, _LEVEL_4_SIDE = 2_228_224, 4222
_LONGEST_HEIC_SIDE = 65_528  # libde265's, in whole coding units
_SIZE_DIGITS = 3  # of seven bits each, so that no byte is zero and none needs escaping


def require_x265() -> ModuleType:
    """Return the `av` module, or raise `InputError` when it cannot encode HEVC."""
    av = import_extra("av", "build")
    if "libx265" not in av.codecs_available:
        raise InputError(
            "this PyAV's FFmpeg has no x265 encoder; install the official wheel: "
            "pip install --force-reinstall --only-binary av av"
        )
    return av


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
        units = nal_units(_stream(even, qp, block))
        return heic.wrap(units, even.shape[:2], (height, width), original)
    digits = [128 | side >> 7 * k & 127 for side in original or () for k in range(_SIZE_DIGITS)]
    note = b"\0\0\1" + _SIZE_NOTE + bytes([*digits, 128]) if original else b""
    return _stream(picture, qp, block) + note


def _stream(picture: np.ndarray, qp: np.ndarray, block: int) -> bytes:
    try:
        return b"".join(map(bytes, _packets(picture, qp, block)))
    except require_x265().FFmpegError as error:
        size = f"{picture.shape[1]}x{picture.shape[0]}"
        raise InputError(f"HEVC cannot hold a picture of {size}; see --max-side") from error


def _packets(picture: np.ndarray, qp: np.ndarray, block: int) -> list[Packet]:
    height, width = picture.shape[:2]
    # x265 takes nothing smaller than a CTU, so pad and let the stream's header crop it again.
    # That replaces the crop of x265's own padding to multiples of 8, so it is done here too.
    is_thin = min(height, width) < CTU
    below, right = (max(CTU - side, -side % 8) * is_thin for side in (height, width))
    padded = np.pad(picture, ((0, below), (0, right), (0, 0)), mode="edge")
    frame = _to_frame(padded, "yuv444p" if height % 2 or width % 2 else "yuv420p")
    common = _COMMON + _FOR_MODELS * (block < CTU)
    if block == min(BLOCKS):  # or x265 joins four blocks at their mean QP wherever it likes
        rows, columns = (side + -side % 8 for side in padded.shape[:2])
        is_small = rows * columns <= _LEVEL_4_PIXELS and max(rows, columns) <= _LEVEL_4_SIDE
        common += f":ctu={block if is_small else 2 * block}"
    if qp.ndim:
        base = int(np.median(qp))  # the entropy coder starts from tables that suit this QP
        control = f"crf={base}:qg-size={block}:{_QP_MAP}:{_ONE_PICTURE}:{common}"
        packets = _run_encoder([_add_regions(frame, qp.astype(int) - base, block)], control)
    else:
        packets = _run_encoder([frame], f"qp={qp}:{_ONE_PICTURE}:{common}")
    if below or right:
        crop = require_x265().bitstream.BitStreamFilterContext(
            f"hevc_metadata=crop_bottom={below}:crop_right={right}", "hevc"
        )
        packets = [cropped for packet in packets for cropped in crop.filter(packet)]
    return packets


def original_size(stream: bytes) -> tuple[int, int] | None:
    """The (height, width) that a file's picture was shrunk from; None if it was not."""
    if heic.is_container(stream):
        return heic.original_size(stream)
    note = nal_units(stream)[-1]
    if not note.startswith(_SIZE_NOTE) or len(note) != len(_SIZE_NOTE) + 2 * _SIZE_DIGITS + 1:
        return None
    digits = np.frombuffer(note[len(_SIZE_NOTE) : -1], np.uint8).reshape(2, -1) & 127
    height, width = (digits @ 128 ** np.arange(_SIZE_DIGITS)).tolist()
    return height, width


def nal_units(stream: bytes) -> list[bytes]:
    """A stream's units, without their start codes."""
    return [unit.rstrip(b"\0") for unit in stream.split(b"\0\0\1")[1:]] or [b""]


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
    picture = _decode_hevc(stream) if is_raw else _decode_heic(stream)
    # A decoder reads on past the end without a word. Only then do further bytes change a thing.
    if check and is_raw and not np.array_equal(picture, _decode_hevc(stream + b"\xaa" * 16)):
        raise InputError("not a whole HEVC stream; it was cut off")
    if not restore or (original := original_size(stream)) is None:
        return picture
    if original[0] * original[1] > images.MAX_PIXELS or not min(original):
        raise InputError(f"its original size, {original}, is not 1 to {images.MAX_PIXELS:,} pixels")
    return images.resize(picture, original)


def _decode_heic(content: bytes) -> np.ndarray:
    try:
        return np.asarray(
            import_extra("pillow_heif", "build").open_heif(content).to_pillow().convert("RGB")
        )
    except (ValueError, EOFError, SyntaxError, RuntimeError, OSError) as error:
        raise InputError(f"not a whole HEIC file ({first_line(error)})") from error


def _decode_hevc(stream: bytes) -> np.ndarray:
    av = import_extra("av", "build")
    decoder = av.CodecContext.create("hevc", "r")
    decoder.thread_count, decoder.options = 1, {"err_detect": "explode"}
    try:
        frames = decoder.decode(av.Packet(stream)) + decoder.decode(None)
    except av.FFmpegError as error:
        raise InputError(f"not a whole HEVC stream ({first_line(error)})") from error
    if len(frames) != 1:
        raise InputError(
            f"it is a video of {len(frames):,} frames, and only still pictures are read"
            if frames
            else "not an HEVC stream; it holds no picture"
        )
    (frame,) = frames
    # FFmpeg's fast path to RGB darkens every pixel by about one level.
    flags = av.video.reformatter.Interpolation
    exact = flags.BILINEAR | flags.ACCURATE_RND | flags.FULL_CHR_H_INT
    return np.asarray(frame.reformat(format="rgb24", interpolation=exact, threads=1).to_ndarray())


def tile_bits(tiles: np.ndarray, qp: int) -> np.ndarray:
    """Bits of each tile coded as a frame of its own, less those of a flat tile.

    Args:
        tiles: uint8 (count, 64, 64, 3).

    Returns:
        float64 (count,), at least 0.
    """
    flat = np.full((CTU, CTU, 3), 128, np.uint8)
    frames = [_to_frame(tile, "yuv420p") for tile in (*tiles, flat)]
    sizes = np.array(
        [packet.size for packet in _run_encoder(frames, f"qp={qp}:keyint=1:{_COMMON}")], np.float64
    )
    return 8 * np.maximum(sizes[:-1] - sizes[-1], 0)


def _to_frame(picture: np.ndarray, pixel_format: str) -> VideoFrame:
    frame = require_x265().VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
    return frame.reformat(format=pixel_format, threads=1)


def _run_encoder(frames: list[VideoFrame], options: str) -> list[Packet]:
    encoder = require_x265().CodecContext.create("libx265", "w")
    encoder.width, encoder.height = frames[0].width, frames[0].height
    encoder.pix_fmt = frames[0].format.name
    encoder.time_base = Fraction(1, 25)
    encoder.options = {"x265-params": options}
    packets = []
    for position, frame in enumerate(frames):
        frame.pts = position
        packets += encoder.encode(frame)
    return packets + encoder.encode(None)


def _add_regions(frame: VideoFrame, offsets: np.ndarray, block: int) -> VideoFrame:
    """Attach a QP offset to each block, as one region for each run of equal ones in a row."""
    av = require_x265()
    # A graph for each row: FFmpeg's setup time grows faster than a graph's length.
    for row, steps in enumerate(offsets):
        starts = np.flatnonzero(np.diff(steps, prepend=steps[0] - 1))
        runs = [(a, b) for a, b in itertools.pairwise([*starts, len(steps)]) if steps[a]]
        if not runs:
            continue
        graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 25)
        )
        regions = [
            graph.add(
                "addroi",
                f"x={start * block}:y={row * block}"
                f":w={min(end * block, frame.width) - start * block}"
                f":h={min(block, frame.height - row * block)}:qoffset={steps[start]}/51",
            )
            for start, end in runs
        ]
        graph.link_nodes(source, *regions, graph.add("buffersink")).configure()
        graph.push(frame)
        frame = graph.pull()
    return frame
