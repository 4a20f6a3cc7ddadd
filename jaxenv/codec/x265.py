"""Real HEVC through the x265 that PyAV bundles: one intra picture, with a QP for each block.

Needs the build extra.
"""

from __future__ import annotations

import itertools
from fractions import Fraction
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jaxenv.core.errors import InputError, first_line, import_extra

if TYPE_CHECKING:
    from av import Packet, VideoFrame

CTU = 64
BLOCKS = (64, 32, 16)
MAX_QP = 51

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
# Beyond level 4.1, whose limits on a picture these are, HEVC allows no CTU of 16 pixels.
_LEVEL_4_PIXELS, _LEVEL_4_SIDE = 2_228_224, 4222


def require_x265() -> ModuleType:
    """Return the `av` module, or raise `InputError` when it cannot encode HEVC."""
    av = import_extra("av", "build")
    if "libx265" not in av.codecs_available:
        raise InputError(
            "this PyAV's FFmpeg has no x265 encoder; install the official wheel: "
            "pip install --force-reinstall --only-binary av av"
        )
    return av


def encode(picture: np.ndarray, qp: np.ndarray, block: int) -> bytes:
    """A raw stream of a uint8 (height, width, 3) picture, at int () or (rows, columns) QPs."""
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


def nal_units(stream: bytes) -> list[bytes]:
    """A stream's units, without their start codes."""
    return [unit.rstrip(b"\0") for unit in stream.split(b"\0\0\1")[1:]] or [b""]


def decode(stream: bytes) -> np.ndarray:
    """uint8 (height, width, 3) from a raw stream of one picture."""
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
