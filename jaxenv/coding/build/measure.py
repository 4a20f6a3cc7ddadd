"""One picture's tensors: measured at all 30 QPs for training, or estimated for encoding."""

from __future__ import annotations

import numpy as np
from PIL import Image

from jaxenv.coding import bitstream
from jaxenv.coding.build import rates
from jaxenv.coding.build.classifier import Classifier
from jaxenv.coding.dataset import Dataset, cam_distortion, pixel_tiles
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, grid_of, to_tiles
from jaxenv.io.images import resize

# These bring the tables to one scale, on which a weight of 0.1 picks QPs near the middle.
_SCALES = {"masked_error": 0.1, "squared_error": 0.01}
_VIEW = (224, 224)  # masked_error is taken at a classifier's usual input size
_PROBE_QP = 43  # sensitivity is the task distortion for each bit spent at this QP


def measure(picture: np.ndarray, guide: Classifier | np.ndarray) -> Dataset:
    """Code a picture at every QP.

    Args:
        picture: uint8 (height, width, 3), with sides in whole CTUs.
        guide: the classifier; or a uint8 (height, width) mask, which gives no "cam" or "task".
    """
    shape = picture.shape[:2]
    streams = {qp: bitstream.encode(picture, qp) for qp in rates.QPS}
    decoded = [bitstream.decode(stream) for stream in streams.values()]
    bpp = rates.rate_table(picture, {qp: len(stream) for qp, stream in streams.items()})
    tables, probed = {}, None
    if isinstance(guide, Classifier):
        reading = guide.read(picture)
        cams, errors = zip(*(guide.compare(coded, reading) for coded in decoded), strict=True)
        masks = np.stack([_as_mask(cam, shape) for cam in cams])
        tables = {"cam": cam_distortion(masks), "task": _ctu_means(np.stack(errors), shape)}
        mask, probed = masks[0], tables["task"][_PROBE_QP - MIN_QP]
    else:
        mask = guide
    view = resize(picture, _VIEW)
    seen = np.stack([_squared_error(resize(coded, _VIEW), view) for coded in decoded])
    ratio = to_tiles(mask).mean((1, 2)) / 255
    tables["masked_error"] = _ctu_means(seen, shape) * (ratio**2 + 0.01)
    tables["squared_error"] = np.stack(
        [to_tiles(_squared_error(coded, picture)).mean((1, 2)) for coded in decoded]
    )
    tables = {kind: table * _SCALES.get(kind, 1) for kind, table in tables.items()}
    return _one_picture(picture, mask, bpp, tables, probed)


def estimate(picture: np.ndarray, guide: Classifier | np.ndarray) -> Dataset:
    """What an agent observes of a picture of any size. Rates are rough, and distortion is zero."""
    shape = picture.shape[:2]
    bpp = rates.rate_table(picture, None, (MIN_QP, _PROBE_QP, MAX_QP))
    mask, probed = guide, None
    if isinstance(guide, Classifier):
        reading = guide.read(picture)
        _, error = guide.compare(bitstream.decode(bitstream.encode(picture, _PROBE_QP)), reading)
        mask, probed = _as_mask(np.asarray(reading.cam), shape), _ctu_means(error, shape)
    return _one_picture(picture, np.asarray(mask), bpp, {"none": bpp * 0}, probed)


def _one_picture(
    picture: np.ndarray,
    mask: np.ndarray,
    bpp: np.ndarray,
    tables: dict[str, np.ndarray],
    probed: np.ndarray | None,
) -> Dataset:
    luma = np.asarray(Image.fromarray(picture).convert("L"))
    return Dataset(
        pixel_tiles(luma, mask)[None],
        bpp[None],
        {kind: table[None].astype(np.float32) for kind, table in tables.items()},
        grid_of(*luma.shape),
        ("picture",),
        ("picture",),
        None if probed is None else (probed / bpp[_PROBE_QP - MIN_QP])[None].astype(np.float32),
    )


def _as_mask(cam: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    large = resize(cam.astype(np.float32), shape, "bilinear")
    return np.rint(large / max(large.max(), 1e-12) * 255).astype(np.uint8)


def _squared_error(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    difference = np.subtract(a, b, dtype=np.float32)
    return np.einsum("hwc,hwc->hw", difference, difference) / 3


def _ctu_means(maps: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """(..., CTUs): the mean over each CTU of (..., h, w) maps that span a picture of `shape`."""

    def overlaps(cells: int, length: int) -> np.ndarray:
        edges = np.append(np.arange(0, length, CTU), length)[:, None] * cells / length
        starts = np.arange(cells)
        shared = np.maximum(np.minimum(edges[1:], starts + 1) - np.maximum(edges[:-1], starts), 0)
        return shared / shared.sum(1, keepdims=True)

    down, across = overlaps(maps.shape[-2], shape[0]), overlaps(maps.shape[-1], shape[1])
    return (down @ maps @ across.T).reshape(*maps.shape[:-2], -1)
