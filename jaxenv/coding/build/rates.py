"""Bits per block. x265 reports none, so they are estimated, then scaled to the real file size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxenv.codec import x265
from jaxenv.coding.grid import CTU, block_means, to_tiles

# A CTU's share of the file changes slowly with QP, so it is measured at these and interpolated.
_SHARE_QPS = (0, 8, 16, 22, 26, 30, 34, 38, 42, 45, 48, 51)
_QUICK_SHARE_QPS = (26, 38, 48)
_FLAT_CTU_BITS = 16  # what a featureless CTU costs, with its part of the headers
_TO_YUV = np.array([[0.257, -0.148, 0.439], [0.504, -0.291, -0.368], [0.098, 0.439, -0.071]], "f4")
_DCT = np.cos(np.outer(np.arange(8), np.arange(8) + 0.5) * np.pi / 8, dtype=np.float32) / 2
_DCT[0] /= 2**0.5
_DEAD_ZONE = 0.8  # in quantizer steps: smaller coefficients cost next to nothing
_FLAT_BPP = 0.025


def rate_table(
    picture: np.ndarray,
    qps: Sequence[int],
    block: int,
    file_bytes: Sequence[float] | None = None,
    quick: bool = False,
) -> np.ndarray:
    """Bits per pixel of each block at each QP, float32 (QPs, blocks).

    Args:
        picture: uint8 (height, width, 3).
        qps: rising QPs.
        block: the side of a block.
        file_bytes: the real size of the whole picture at each QP. Without it the rows are rough.
        quick: measure the CTUs' shares at only three QPs.
    """
    if block == CTU:
        between = (qp for qp in (_SHARE_QPS if file_bytes else (43,)) if qps[0] < qp < qps[-1])
        bpp = _by_tiles(picture, qps, _QUICK_SHARE_QPS if quick else [qps[0], *between, qps[-1]])
    else:
        bpp = block_means(rate_maps(picture, qps), picture.shape[:2], block).reshape(len(qps), -1)
    if file_bytes:
        bpp *= 8 * np.array(file_bytes)[:, None] / block**2 / bpp.sum(axis=1, keepdims=True)
    return np.ascontiguousarray(bpp, np.float32)


def between_qps(
    rows: np.ndarray, measured: Sequence[int], qps: Sequence[int], geometric: bool = True
) -> np.ndarray:
    """A row for each of `qps`, from those measured. Sizes and errors change about exponentially."""
    if tuple(measured) == tuple(qps):
        return rows
    shares = np.stack([np.interp(qps, measured, one) for one in np.eye(len(measured))], 1)
    return np.prod(rows ** shares[..., None], 1) if geometric else shares @ rows


def rate_maps(picture: np.ndarray, qps: Sequence[int]) -> np.ndarray:
    """float32 (QPs, height / 16, width / 16): rough bits per pixel, from 8x8 DCT coefficients."""
    tiles = to_tiles(picture, 16).astype(np.float32) @ _TO_YUV
    luma = tiles[..., 0].reshape(-1, 2, 8, 2, 8).swapaxes(2, 3).reshape(-1, 4, 8, 8)
    chroma = np.moveaxis(tiles[..., 1:].reshape(-1, 8, 2, 8, 2, 2).mean((2, 4)), -1, 1)
    coefficients = (_DCT @ np.hstack([luma, chroma]) @ _DCT.T).reshape(
        -(-len(picture) // 16), -1, 6, 64
    )
    # The mean is predicted from the neighbors, so only its smaller difference from them is coded.
    means = np.pad(coefficients[..., 0], ((1, 0), (1, 0), (0, 0)), mode="edge")
    above, left = means[1:, 1:] - means[:-1, 1:], means[1:, 1:] - means[1:, :-1]
    coefficients[..., 0] = np.minimum(np.abs(above), np.abs(left)) / 2
    powers = np.square(np.square(coefficients / _DEAD_ZONE))
    bits = [np.log2(1 + powers * 2 ** ((4 - qp) / 6 * 4)).sum((2, 3)) for qp in qps]
    return _FLAT_BPP + np.stack(bits) / 16**2


def _by_tiles(picture: np.ndarray, qps: Sequence[int], measured: Sequence[int]) -> np.ndarray:
    tiles = to_tiles(picture)
    bits = np.stack([x265.tile_bits(tiles, qp) for qp in measured]) + _FLAT_CTU_BITS
    return between_qps(bits, measured, qps) / CTU**2
