"""Bits per CTU. x265 reports none, so they are estimated, then scaled to the real file size."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from jaxenv.coding import bitstream
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, to_tiles

QPS = range(MIN_QP, MAX_QP + 1)
# A CTU's share of the file changes slowly with QP, so it is measured at these and interpolated.
SHARE_QPS = (22, 26, 30, 34, 38, 42, 45, 48, 51)
_FLAT_CTU_BITS = 16  # what a featureless CTU costs, with its part of the headers


def rate_table(
    picture: np.ndarray,
    file_bytes: Mapping[int, int] | None,
    share_qps: Sequence[int] = SHARE_QPS,
) -> np.ndarray:
    """Bits per pixel of each CTU at QP 22 to 51, float32 (30, CTUs).

    Args:
        picture: uint8 (height, width, 3).
        file_bytes: the real size of the whole picture at every QP; None leaves the rows unscaled.
        share_qps: the rising QPs at which each CTU is coded alone to find its share.
    """
    tiles = to_tiles(picture)
    bits = np.stack([bitstream.tile_bits(tiles, qp) for qp in share_qps]) + _FLAT_CTU_BITS
    # Sizes fall about exponentially with QP.
    bits = np.exp([np.interp(QPS, share_qps, np.log(column)) for column in bits.T]).T
    if file_bytes is not None:
        bits *= 8 * np.array([[file_bytes[qp]] for qp in QPS]) / bits.sum(axis=1, keepdims=True)
    return np.ascontiguousarray(bits / CTU**2, np.float32)
