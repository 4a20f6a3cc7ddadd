"""The ways to code a photo that `compare` sets side by side, and the settings that it tunes."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from agents.hevc import sizes
from agents.hevc.encoder import FINE_BLOCK, Encoder
from agents.hevc.rules import Rule
from agents.hevc.totals import Coder, Encoded
from jaxenv import coding
from jaxenv.coding import bitstream
from jaxenv.coding.build.measure import luma_of, mask_of, measure
from jaxenv.coding.build.survey import Survey
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, block_means, scale_between, to_tiles
from jaxenv.core import InputError
from jaxenv.core.types import Json
from jaxenv.io import images
from jaxenv.vision.task_model import Guide, as_model

ANCHOR = "one QP"
_CONSTANT_QPS = (26, 32, 37, 41, 44, 47, 49, 51)
_CAM_RULE_QPS = (32, 39, 44, 48, 51, 54, 58)
_CAM_SLOPE = 12
_SHRUNK_QPS = (24, 29, 34, 38, 42, 47)
_AVIF_QUALITIES = (70, 52, 38, 26, 15, 4)
_LEVELS = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_BELOW = -0.2  # as `--bpp` reaches; without it a curve may end far above one QP's worst
_QPS_A_LEVEL = 20
_PRICE_SPAN = 1000  # the optimum's weights span this factor where the run has no weight range


class Photo(NamedTuple):
    """One photo of a comparison, with all that the methods share."""

    name: str
    picture: np.ndarray
    guide: Guide
    survey: Survey
    encoder: Encoder
    built: coding.Dataset | None

    def shrunk_shape(self, side: float) -> tuple[int, int]:
        """The (height, width) of a copy whose sides are this share of the model's input."""
        shape = self.picture.shape[:2]
        return sizes.shrunk(shape, side * scale_between(shape, as_model(self.guide).input_size))

    def shrunk(self, side: float) -> np.ndarray:
        """That copy."""
        return images.resize(self.picture, self.shrunk_shape(side))


Files = Iterator[tuple[int, np.ndarray]]
"""For each point of a curve: a file's bytes, and its picture at the coded size."""


class Method(NamedTuple):
    """`code(photo, **setting)`. Each setting has values to try; the first is the default."""

    code: Callable[..., Files]
    choices: dict[str, tuple[object, ...]]
    learns: bool = False
    searches: bool = False

    def defaults(self) -> Json:
        """As they were tuned for ResNet-18, on ImageNet photos."""
        return {name: values[0] for name, values in self.choices.items()}


def _file(stream: bytes) -> tuple[int, np.ndarray]:
    return len(stream), bitstream.decode(stream, restore=False)


def _one_qp(photo: Photo) -> Files:
    return (_file(bitstream.encode(photo.picture, qp)) for qp in _CONSTANT_QPS)


def _cam_rule(photo: Photo) -> Files:
    mask = mask_of(photo.picture, photo.guide, photo.survey)
    ratio = block_means(mask / 255, mask.shape[:2])
    for base in _CAM_RULE_QPS:
        qps = np.clip(np.rint(base - _CAM_SLOPE * ratio), MIN_QP, MAX_QP).astype(int)
        yield _file(bitstream.encode(photo.picture, qps))


def _shrink(photo: Photo, side: float) -> Files:
    small, shape = photo.shrunk(side), photo.picture.shape[:2]
    for qp in _SHRUNK_QPS:
        qp = np.clip(qp + round(6 * np.log2(side)), 0, MAX_QP)
        yield _file(bitstream.encode(small, qp, FINE_BLOCK, original=shape))


def _avif(photo: Photo, side: float, tune: str, chroma: str) -> Files:
    """Only the coded data counts, as the others are raw streams with no container."""
    small = Image.fromarray(photo.shrunk(side))
    for quality in _AVIF_QUALITIES:
        file = io.BytesIO()
        options = {"subsampling": chroma, "advanced": {"tune": tune}, "max_threads": 1}
        small.save(file, "AVIF", quality=quality, **options)
        yield len(file.getvalue().partition(b"mdat")[2]), np.asarray(Image.open(file))


def _curve(at: Coder) -> Files:
    return (_file(at(level).stream) for level in (_BELOW, *_LEVELS))


def _sized(encoder: Encoder, photo: Photo, side: float | str, block: int) -> Files:
    scale: sizes.Scale = "auto"
    if not isinstance(side, str):
        scale = scale_between(photo.picture.shape[:2], photo.shrunk_shape(side))
    return _curve(encoder.coder(photo.picture, photo.guide, photo.survey, scale=scale, block=block))


def _rule(photo: Photo, side: float | str, block: int, **rule: float) -> Files:
    return _sized(_with_rule(Rule(**rule)), photo, side, block)  # type: ignore[arg-type]


@functools.cache
def _with_rule(rule: Rule) -> Encoder:
    return Encoder(rule=rule)


def _agent(photo: Photo) -> Files:
    return _curve(photo.encoder.coder(photo.picture, photo.guide, photo.survey, scale=1))


def _scaled_agent(photo: Photo, side: float | str, block: int) -> Files:
    recipe = photo.encoder.recipe
    return _sized(photo.encoder, photo, side, block if recipe.cues_only else recipe.block)


def _searched(photo: Photo, at: Coder) -> Files:
    """The model reads each trial as the judges do, at its coded size."""
    search = photo.encoder.search(photo.picture, decode=lambda stream: _file(stream)[1])
    return _curve(functools.partial(search.at_price, functools.cache(at)))


def _searched_qp(photo: Photo, side: float | None = None) -> Files:
    shape = photo.picture.shape[:2]
    small, block = (photo.shrunk(side), FINE_BLOCK) if side else (photo.picture, CTU)
    coarsest = 47 + 6 * np.log2(side) if side else 52

    def at(level: float) -> Encoded:
        qp = np.array(np.clip(round(coarsest - _QPS_A_LEVEL * level), 0, MAX_QP))
        stream = bitstream.encode(small, qp, block, original=shape)
        return Encoded(stream, qp, 8 * len(stream) / (shape[0] * shape[1]))

    return _searched(photo, at)


def _searched_agent(photo: Photo) -> Files:
    planner = photo.encoder.planner
    survey = photo.survey if planner is photo.guide else None
    return _searched(photo, photo.encoder.coder(photo.picture, planner, survey))


def _optimum(photo: Photo) -> Files:
    """The only one that sees the tables."""
    recipe, picture, tables = photo.encoder.recipe, photo.picture, photo.built
    if tables is None:
        picture = images.resize(picture, recipe.picture_size) if recipe.cues_only else picture
        tables = measure(picture, photo.guide, recipe.block, recipe.qps)
    else:
        tables = tables.subset([i for i, name in enumerate(tables.names) if name == photo.name][:1])
        if not np.array_equal(
            tables.pixels[..., 0], to_tiles(luma_of(picture), tables.block)[None]
        ):
            raise InputError(
                f"the dataset does not hold {photo.name} at this size; build it from these photos"
            )
    kinds = (recipe.distortion or next(iter(tables.distortions)), "task", "masked_error")
    table = next((kind for kind in kinds if kind in tables.distortions), kinds[0])
    middle = recipe.distortion_weight * np.array([_PRICE_SPAN**-0.5, _PRICE_SPAN**0.5])
    low, high = recipe.weight_range if recipe.weight_range and table == kinds[0] else middle
    params = coding.Params(tables, preset="paper", distortion=table, features_only=True)
    for level in _LEVELS:
        priced = params.replace(distortion_weight=low * (high / low) ** level)
        qps = np.take(tables.qps, coding.optimal_actions(priced, 0)).reshape(tables.grid)
        yield _file(bitstream.encode(picture, qps, tables.block, original=photo.picture.shape[:2]))


_SIDES = (0.7, 0.5, 0.35, 1.3)
_PLANNED: dict[str, tuple[object, ...]] = {"side": ("auto", 0.85, *_SIDES), "block": (32, 16)}
METHODS = {
    ANCHOR: Method(_one_qp, {}),
    "CAM rule": Method(_cam_rule, {}),
    "shrink": Method(_shrink, {"side": (1.0, 0.85, *_SIDES)}),
    "AVIF": Method(
        _avif,
        {"side": (0.85, 1.0, *_SIDES), "tune": ("psnr", "ssim"), "chroma": ("4:2:0", "4:4:4")},
    ),
    "gradient rule": Method(
        functools.partial(_rule, trial=False),
        _PLANNED | {"slope": (3.0, 2.2, 3.8), "picture_slope": (0.7, 0.3, 1.2)},
    ),
    "trial rule": Method(
        _rule, _PLANNED | {"slope": (2.8, 2.0, 3.5), "picture_slope": (None, 1.2, 1.8, 2.4, 3.0)}
    ),
    "agent": Method(_agent, {}, learns=True),
    "scaled agent": Method(_scaled_agent, _PLANNED, learns=True),
    "searched QP": Method(_searched_qp, {}, searches=True),
    "searched shrink": Method(_searched_qp, {"side": (1.0, 0.85, *_SIDES)}, searches=True),
    "searched agent": Method(_searched_agent, {}, learns=True, searches=True),
    "optimum": Method(_optimum, {}, learns=True),
}
