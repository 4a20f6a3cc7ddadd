"""One picture's tensors: measured at every QP for training, or estimated for encoding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from PIL import Image

from jaxenv.coding import bitstream
from jaxenv.coding.build.rates import between_qps, rate_table
from jaxenv.coding.build.survey import Survey, squared_error
from jaxenv.coding.dataset import Dataset, cam_distortion, pixel_tiles
from jaxenv.coding.grid import CTU, PAPER_QPS, block_means, grid_of, to_tiles
from jaxenv.io.images import resize
from jaxenv.vision.classifier import Classifier
from jaxenv.vision.task_model import USUAL_INPUT, Guide, as_model

# These bring the tables to one scale, on which a weight of 0.1 picks QPs near the middle.
_SCALES = {"masked_error": 0.1, "squared_error": 0.01, "calibrated": 10}
RECIPE_QPS = tuple(range(18, 52, 3))
# For a preset's blocks and QPs, those that are enough to interpolate the rest from.
QUICK_QPS = {
    (CTU, PAPER_QPS): (22, 28, 33, 38, 43, 47, 51),
    (32, RECIPE_QPS): (18, 27, 33, 39, 45, 51),
}
_PROBE_QP = 43  # sensitivity is the task distortion for each bit spent at this QP
# A picture's real distortion is noisy from one QP to the next, so the damage keeps a small say.
_CALIBRATION = 0.85


def measure(
    picture: np.ndarray,
    guide: Guide,
    block: int = CTU,
    qps: Sequence[int] = PAPER_QPS,
    quick: bool = False,
) -> Dataset:
    """Code a uint8 (height, width, 3) picture, with sides in whole blocks, at every QP.

    With `quick`, which is for a preset's QPs, it is coded at `QUICK_QPS` and interpolated.
    """
    shape, model = picture.shape[:2], as_model(guide)
    survey, coded_qps = Survey(picture, model), QUICK_QPS[block, tuple(qps)] if quick else qps
    streams = [bitstream.encode(picture, qp, block) for qp in coded_qps]
    decoded = [bitstream.decode(stream) for stream in streams]
    sizes = between_qps(np.array([[len(stream)] for stream in streams]), coded_qps, qps)
    bpp = rate_table(picture, qps, block, sizes[:, 0].tolist(), quick)
    is_paper = (block, tuple(qps)) == (CTU, PAPER_QPS)
    has_cues = not (is_paper and isinstance(guide, Classifier | np.ndarray))
    tables, outputs = {}, None
    if isinstance(guide, Classifier):
        reading = guide.read(picture)
        cams, errors, outputs = zip(*(guide.examine(x, reading) for x in decoded), strict=True)
        masks = np.stack([_as_mask(cam, shape) for cam in cams])
        tables = {"cam": cam_distortion(masks, block), "task": _means(errors, shape, block)}
    mask = masks[0] if isinstance(guide, Classifier) else mask_of(picture, guide, survey)
    if has_cues:
        damage = _means([survey.damage(survey.error(coded)) for coded in decoded], shape, block)
        real = np.array([survey.distortion(x) for x in outputs or map(model.predict, decoded)])
        calibration = (real / (damage.mean(1) + 1e-9)) ** _CALIBRATION
        tables["calibrated"] = damage * calibration[:, None]
        if not isinstance(guide, np.ndarray):
            tables.setdefault("task", damage)
    view = resize(picture, USUAL_INPUT)
    seen = [squared_error(resize(coded, USUAL_INPUT), view) for coded in decoded]
    ratio = to_tiles(mask, block).mean((1, 2)) / 255
    tables["masked_error"] = _means(seen, shape, block) * (ratio**2 + 0.01)
    tables["squared_error"] = np.stack(
        [to_tiles(squared_error(coded, picture), block).mean((1, 2)) for coded in decoded]
    )
    tables = {  # the paper's table is mostly zeros, which have no logarithm
        kind: between_qps(table, coded_qps, qps, kind != "cam") * _SCALES.get(kind, 1)
        for kind, table in tables.items()
    }
    probe = _nearest_probe(qps)
    sensitivity = tables["task"][probe] / bpp[probe] if "task" in tables else None
    dataset = _one_picture(picture, mask, block, qps, bpp, tables, sensitivity)
    return (
        dataclasses.replace(dataset, cues=survey.cues(shape, block)[None]) if has_cues else dataset
    )


def estimate(
    picture: np.ndarray, guide: Guide, block: int = CTU, qps: Sequence[int] = PAPER_QPS
) -> Dataset:
    """The paper's observation of a picture of any size. Rates are rough, and distortion is zero."""
    shape, bpp, probe = picture.shape[:2], rate_table(picture, qps, block), _nearest_probe(qps)
    survey, sensitivity = Survey(picture, as_model(guide)), None
    if not isinstance(guide, np.ndarray):
        coded = bitstream.decode(bitstream.encode(picture, qps[probe], block))
        if isinstance(guide, Classifier):
            reading = guide.read(picture)
            error, guide = guide.examine(coded, reading)[1], _as_mask(reading.cam, shape)
        else:
            error = survey.damage(survey.error(coded))
        sensitivity = _means([error], shape, block)[0] / bpp[probe]
    mask = mask_of(picture, guide, survey)
    return _one_picture(picture, mask, block, qps, bpp, {"none": bpp * 0}, sensitivity)


def estimate_cues(
    survey: Survey, shape: tuple[int, int], block: int, qps: Sequence[int]
) -> Dataset:
    """What `cues_only` shows of a copy of that shape. The pixels and tables are left empty."""
    blank, cues = np.zeros(shape, np.uint8), survey.cues(shape, block)[None]
    table, names = np.zeros((1, len(qps), cues.shape[1]), np.float32), ("picture",)
    pixels, grid = pixel_tiles(blank, blank, block)[None], grid_of(*shape, block)
    return Dataset(pixels, table, {"none": table}, grid, names, names, qps=tuple(qps), cues=cues)


def mask_of(picture: np.ndarray, guide: Guide, survey: Survey) -> np.ndarray:
    """uint8 (height, width): a given mask, a ResNet's CAM, or the root of a model's sensitivity."""
    if isinstance(guide, np.ndarray):
        return resize(guide, picture.shape[:2], "bilinear")
    cells = guide.read(picture).cam if isinstance(guide, Classifier) else survey.weights() ** 0.5
    return _as_mask(cells, picture.shape[:2])


def luma_of(picture: np.ndarray) -> np.ndarray:
    """uint8 (height, width), as a dataset stores it."""
    return np.asarray(Image.fromarray(picture).convert("L"))


def _one_picture(
    picture: np.ndarray,
    mask: np.ndarray,
    block: int,
    qps: Sequence[int],
    bpp: np.ndarray,
    tables: dict[str, np.ndarray],
    sensitivity: np.ndarray | None,
) -> Dataset:
    return Dataset(
        pixel_tiles(luma_of(picture), mask, block)[None],
        bpp[None],
        {kind: table[None].astype(np.float32) for kind, table in tables.items()},
        grid_of(mask.shape[0], mask.shape[1], block),
        ("picture",),
        ("picture",),
        None if sensitivity is None else sensitivity[None].astype(np.float32),
        qps=tuple(qps),
    )


def _nearest_probe(qps: Sequence[int]) -> int:
    return int(np.abs(np.subtract(qps, _PROBE_QP)).argmin())


def _as_mask(cam: np.ndarray | jax.Array, shape: tuple[int, int]) -> np.ndarray:
    large = resize(np.asarray(cam, np.float32), shape, "bilinear")
    return np.rint(large / max(large.max(), 1e-12) * 255).astype(np.uint8)


def _means(maps: Sequence[np.ndarray], shape: tuple[int, int], block: int) -> np.ndarray:
    """(maps, blocks), from (h, w) maps that span a picture of `shape`."""
    return block_means(np.stack(maps), shape, block).reshape(len(maps), -1)
