"""Real HEVC through the x265 that PyAV bundles: one intra picture, one QP or one for each CTU."""

from __future__ import annotations

from fractions import Fraction
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, grid_of
from jaxenv.core.errors import InputError, import_extra

if TYPE_CHECKING:
    from av import Packet, VideoFrame

# ipratio=1: otherwise an intra picture is coded about 3 QP finer than asked.
# One thread: callers run a picture on each core, and the bytes do not depend on the machine.
_COMMON = (
    "ctu=64:ipratio=1:psy-rd=0:psy-rdoq=0:info=0:log-level=none"
    ":pools=none:frame-threads=1:wpp=0:colormatrix=smpte170m:range=limited"
    ":colorprim=bt709:transfer=iec61966-2-1"  # sRGB
)
# With keyint=1 alone x265 declares Main Intra, a range extension that much hardware refuses.
_ONE_PICTURE = "keyint=1:total-frames=1"
# Regions of interest need adaptive quantization, which constant QP turns off.
_QP_MAP = f"crf={MIN_QP}:qcomp=1:aq-mode=1:aq-strength=0.0001:cutree=0:qg-size=64"


def require_x265() -> ModuleType:
    """Return the `av` module, or raise `InputError` when it cannot encode HEVC."""
    av = import_extra("av", "build")
    if "libx265" not in av.codecs_available:
        raise InputError(
            "this PyAV's FFmpeg has no x265 encoder; install the official wheel: "
            "pip install --force-reinstall --only-binary av av"
        )
    return av


def encode(picture: np.ndarray, qp: int | np.ndarray) -> bytes:
    """Code a picture as a standard HEVC stream, at its own size.

    Args:
        picture: uint8 (height, width, 3), RGB. Odd sizes are coded 4:4:4, as 4:2:0 has none.
        qp: one QP, or int (rows, columns) with one for each 64x64 CTU; 22 to 51.
    """
    height, width = picture.shape[:2]
    qp = np.asarray(qp)
    if qp.dtype.kind not in "iu" or qp.min() < MIN_QP or qp.max() > MAX_QP:
        raise InputError(f"QPs must be whole numbers from {MIN_QP} to {MAX_QP}")
    if qp.ndim and qp.shape != grid_of(height, width):
        raise InputError(
            f"a {width}x{height} picture needs a QP map of shape {grid_of(height, width)}, "
            f"not {qp.shape}"
        )
    # x265 takes nothing smaller than a CTU, so pad and let the stream's header crop it again.
    # That replaces the crop of x265's own padding to multiples of 8, so it is done here too.
    is_thin = min(height, width) < CTU
    below, right = (max(CTU - side, -side % 8) * is_thin for side in (height, width))
    padded = np.pad(picture, ((0, below), (0, right), (0, 0)), mode="edge")
    frame = _to_frame(padded, "yuv444p" if height % 2 or width % 2 else "yuv420p")
    if qp.ndim:
        packets = _run_encoder([_add_regions(frame, qp)], f"{_QP_MAP}:{_ONE_PICTURE}")
    else:
        packets = _run_encoder([frame], f"qp={qp}:{_ONE_PICTURE}")
    if below or right:
        crop = require_x265().bitstream.BitStreamFilterContext(
            f"hevc_metadata=crop_bottom={below}:crop_right={right}", "hevc"
        )
        packets = [cropped for packet in packets for cropped in crop.filter(packet)]
    return b"".join(bytes(packet) for packet in packets)


def decode(stream: bytes) -> np.ndarray:
    """Decode a one-picture HEVC stream to uint8 (height, width, 3), RGB."""
    av = import_extra("av", "build")
    decoder = av.CodecContext.create("hevc", "r")
    decoder.thread_count = 1
    (frame,) = decoder.decode(av.Packet(stream)) + decoder.decode(None)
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
        [packet.size for packet in _run_encoder(frames, f"qp={qp}:keyint=1")], np.float64
    )
    return 8 * np.maximum(sizes[:-1] - sizes[-1], 0)


def _to_frame(picture: np.ndarray, pixel_format: str) -> VideoFrame:
    frame = require_x265().VideoFrame.from_ndarray(np.ascontiguousarray(picture), format="rgb24")
    return frame.reformat(format=pixel_format, threads=1)


def _run_encoder(frames: list[VideoFrame], rate_control: str) -> list[Packet]:
    encoder = require_x265().CodecContext.create("libx265", "w")
    encoder.width, encoder.height = frames[0].width, frames[0].height
    encoder.pix_fmt = frames[0].format.name
    encoder.time_base = Fraction(1, 25)
    encoder.options = {"x265-params": f"{rate_control}:{_COMMON}"}
    packets = []
    for position, frame in enumerate(frames):
        frame.pts = position
        packets += encoder.encode(frame)
    return packets + encoder.encode(None)


def _add_regions(frame: VideoFrame, qp_map: np.ndarray) -> VideoFrame:
    """Attach a QP offset to each CTU, as one region for each run of equal QPs in a row."""
    av = require_x265()
    # A graph for each row: FFmpeg's setup time grows faster than a graph's length.
    for row, qps in enumerate(qp_map):
        graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 25)
        )
        starts = np.flatnonzero(np.diff(qps, prepend=-1))
        regions = [
            graph.add(
                "addroi",
                f"x={start * CTU}:y={row * CTU}:w={min(end * CTU, frame.width) - start * CTU}"
                f":h={min(CTU, frame.height - row * CTU)}:qoffset={qps[start] - MIN_QP}/51",
            )
            for start, end in zip(starts, [*starts[1:], len(qps)], strict=True)
        ]
        graph.link_nodes(source, *regions, graph.add("buffersink")).configure()
        graph.push(frame)
        frame = graph.pull()
    return frame
