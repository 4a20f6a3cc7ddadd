"""From a photo to a file, at the size and with the QPs that its model needs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.hevc import sizes, totals
from agents.hevc.recipe import Recipe
from agents.hevc.rules import Rule
from agents.hevc.totals import HIGHEST_LEVEL, LOWEST_LEVEL, Coder, Encoded
from agents.training import Agent
from jaxenv import coding
from jaxenv.codec import x265
from jaxenv.coding import bitstream
from jaxenv.coding.build import TaskModel, load_model
from jaxenv.coding.build.measure import estimate, estimate_cues
from jaxenv.coding.build.photos import as_mask
from jaxenv.coding.build.rates import rate_table
from jaxenv.coding.build.survey import WINDOW, Survey, ThreeTrialSurvey
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, check_block, scale_between
from jaxenv.coding.params import Padded
from jaxenv.core import InputError, platform
from jaxenv.core.errors import check_choice, check_positive
from jaxenv.core.types import PyTree, Weights
from jaxenv.io import images
from jaxenv.io.files import PathLike
from jaxenv.vision.classifier import DEFAULT_MODEL
from jaxenv.vision.loading import is_code
from jaxenv.vision.task_model import USUAL_INPUT, Guide, as_model

DEFAULT_QUALITY = 50.0
FINE_BLOCK = 32
_FINEST_QP = 12  # below it, bytes buy nothing that a model sees
_QPS_PER_LEVEL = MAX_QP - MIN_QP
_LEVELS_PLAYED = 13
_MOST_TRIES = 12
_CLOSE_ENOUGH = 0.02

Planner = Callable[[float], np.ndarray]
"""QPs (rows, columns) by level: 0 to 1 spans the policy's range, and -1 to 2 all sizes."""


class Encoder:
    """A trained agent in front of x265.

    Args:
        run: a `Run` on coding, or its folder; by default the shipped policy.
        model: what will read the pictures, as for `load_model`; by default the one that made the
            run's data.
        rule: a `Rule` that chooses the QPs in the agent's place.
    """

    def __init__(
        self,
        run: runs.Run | PathLike | None = None,
        model: TaskModel | PathLike | None = None,
        *,
        rule: Rule | None = None,
    ) -> None:
        x265.require_x265()
        platform.share_gpu()
        if run is not None and rule is not None:
            raise InputError("give a run or a rule, not both")
        self.run = runs.opened(runs.shipped() if run is None else run, "coding")
        self.recipe, self.rule = Recipe.of(runs.values_of(self.run)), rule
        self._survey = (
            ThreeTrialSurvey if self.recipe.num_cues == ThreeTrialSurvey.num_cues else Survey
        )
        self._named, self._loading = model, threading.Lock()
        self._model: TaskModel | None = None
        self._policy = jax.device_put(self.run.policy)

    def __repr__(self) -> str:
        return f"Encoder({self.rule or self.run!r})"

    def encode(
        self,
        photo: np.ndarray | PathLike,
        quality: float | None = None,
        *,
        bpp: float | None = None,
        mask: ArrayLike | None = None,
        scale: sizes.Scale = None,
        max_side: int | None = None,
        block: int | None = None,
        format: bitstream.Format = "hevc",
    ) -> Encoded:
        """Code a photo. By default it is shrunk to about the size that its model reads.

        Args:
            photo: a path, or uint8 (height, width, 3).
            quality: from 0 to 100, by default 50. It spans the run's `weight_range` or
                `budget_range`; a run with neither has its QPs shifted, and 50 leaves them alone.
            bpp: aim for this size instead, by a search over real encodes. The nearest is returned.
            mask: an importance mask (height, width) to use in place of the model.
            scale: "auto" picks the size that suits the photo's QPs; or a factor, where 1 keeps
                the size. By default "auto", but 1 with `max_side` or a mask. The file stores the
                original size, for `bitstream.decode`.
            max_side: shrink it until no side is longer.
            block: the side of the blocks that get a QP each. For a policy on cues, as the shipped
                one, it is 32, or 64 where the size is kept. Others keep their own.
            format: "hevc" for a raw stream, or "heic", which viewers open.
        """
        check_target(quality, bpp)
        picture, guide = self.guided(photo, mask)
        at = self.coder(picture, guide, scale=scale, max_side=max_side, block=block, format=format)
        if bpp is None:
            return at((DEFAULT_QUALITY if quality is None else quality) / 100)
        return _search(at, bpp)

    def encode_all(
        self,
        photos: Sequence[np.ndarray | PathLike],
        total_size: int | str,
        *,
        workers: int | None = None,
        **options: PyTree,
    ) -> list[Encoded]:
        """Code a set of photos at the one price at which their files just fit.

        Args:
            photos: paths, or arrays as for `encode`.
            total_size: bytes, or a text such as "2MB". The files come within 2%, and never over.
            workers: how many photos to work on at once; by default one for each core.
            **options: `scale`, `max_side`, `block` or `format`, as for `encode`.
        """
        coders = [self.rereading(functools.partial(self.guided, p), **options) for p in photos]
        files = totals.within(coders, totals.in_bytes(total_size), workers)
        for error in (file for file in files if isinstance(file, InputError)):
            raise error
        return [file for file in files if isinstance(file, Encoded)]

    def guided(
        self, photo: np.ndarray | PathLike, mask: ArrayLike | None = None
    ) -> tuple[np.ndarray, Guide]:
        """A photo's uint8 (height, width, 3) pixels, and the model or mask that guides them."""
        picture = photo if isinstance(photo, np.ndarray) else images.read_rgb(photo)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
            raise InputError(f"a photo must be uint8 (height, width, 3), not {picture.shape}")
        return picture, self.model if mask is None else as_mask("mask", mask, picture.shape[:2])

    def survey(self, picture: np.ndarray, guide: Guide) -> Survey:
        """What measures the cues that this run reads."""
        return self._survey(picture, as_model(guide))

    def rereading(self, read: Callable[[], tuple[np.ndarray, Guide]], **options: PyTree) -> Coder:
        """`coder` for one photo of many. It holds no pixels between calls, so it reads it again."""
        survey = None

        def at(level: float) -> Encoded:
            nonlocal survey
            picture, guide = read()
            seen = survey or self.survey(picture, guide)
            encoded = self.coder(picture, guide, seen, **options)(level)
            (survey := seen).forget_pixels()
            return encoded

        return at

    @property
    def model(self) -> TaskModel:
        """What the pictures are coded for. It is loaded at its first use."""
        with self._loading:
            if self._model is None:
                self._model = self._loaded()
            return self._model

    def coder(
        self,
        picture: np.ndarray,
        guide: Guide,
        survey: Survey | None = None,
        *,
        scale: sizes.Scale = None,
        max_side: int | None = None,
        block: int | None = None,
        format: bitstream.Format = "hevc",
    ) -> Coder:
        """A picture's files by level, which is quality / 100. The model reads it only once.

        Args:
            picture: uint8 (height, width, 3).
            guide: a model, or a uint8 mask.
            survey: one that was made of these two before.
            scale: as for `encode`.
            max_side: likewise.
            block: likewise.
            format: likewise.
        """
        sizes.check_size(scale, max_side)
        check_choice("format", format, bitstream.FORMATS)
        scale = sizes.default_scale(scale, max_side, isinstance(guide, np.ndarray))
        shape, read, recipe = picture.shape[:2], as_model(guide).input_size, self.recipe
        side = self.block_for(block, is_scaled=scale != 1 or max_side is not None)
        seen = survey or self.survey(picture, guide)
        if isinstance(guide, np.ndarray) and recipe.observe_sensitivity:
            raise InputError(f"{self.run.label} needs a classifier; train on masks to give masks")
        on_view = functools.cache(lambda: self._on_cues(seen, seen.shape, WINDOW, None))

        def size_at(level: float) -> tuple[int, int]:
            if scale != "auto":
                return sizes.shrunk(shape, scale, max_side)
            if self.rule or (recipe.cues_only and not recipe.budget_range):
                best = sizes.for_bytes(shape, read, seen.bytes_at(on_view()(level)), level)
                return sizes.shrunk(best, 1, max_side)
            trained = scale_between(recipe.guide_input or USUAL_INPUT, recipe.picture_size)
            return sizes.shrunk(shape, sizes.auto_scale(shape, read, level) * trained, max_side)

        @functools.cache
        def planned(size: tuple[int, int]) -> tuple[np.ndarray, Planner]:
            small = images.resize(picture, size)
            if self.rule or recipe.cues_only:
                is_view = (size, side) == (seen.shape, WINDOW) and not recipe.budget_range
                wanted = on_view() if is_view else self._on_cues(seen, size, side, small)
                return small, _whole(wanted, MIN_QP if side == CTU else _FINEST_QP, MAX_QP)
            played = self._played(estimate(small, guide, side, recipe.qps))
            return small, _whole(played, recipe.qps[0], recipe.qps[-1])

        def at(level: float) -> Encoded:
            small, qps_at = planned(size_at(level))
            qps = qps_at(level)
            stream = bitstream.encode(small, qps, side, original=shape, format=format)
            return Encoded(stream, qps, 8 * len(stream) / (shape[0] * shape[1]))

        return at

    def _loaded(self) -> TaskModel:
        if self._named is not None:
            return load_model(self._named)
        stored = self.recipe.guide_model or DEFAULT_MODEL
        if is_code(stored):
            raise InputError(
                f"{self.run.label} was trained for your own model, which a folder cannot run; pass "
                f"--model {stored}, or give Encoder model="
            )
        # Data that names no input size was made at the config's `input_size`.
        return load_model(stored, self.recipe.guide_input or "trained")

    def _on_cues(
        self, survey: Survey, shape: tuple[int, int], block: int, pixels: np.ndarray | None
    ) -> Planner:
        """Float QPs for a copy of that shape. Only a policy with a budget needs its pixels."""
        recipe, scale = self.recipe, scale_between(survey.shape, shape)
        if self.rule:
            planned = self.rule.planner(survey, shape, block)
        else:
            seen = estimate_cues(survey, shape, block, recipe.qps)
            if recipe.budget_range and pixels is not None:  # its features count the bits spent
                seen = dataclasses.replace(seen, bpp=rate_table(pixels, recipe.qps, block)[None])
            planned = self._played(seen)
            if survey.is_detector and recipe.weight_range:
                planned = _beyond(planned, recipe.qps[-1])
            trained_view = survey.view_size(recipe.guide_input or USUAL_INPUT)
            scale /= scale_between(trained_view, recipe.picture_size)
        # Twice the side makes the same detail's coefficients twice as large, which is 6 QPs.
        return lambda level: planned(level) + 6 * np.log2(scale)

    def _played(self, picture: coding.Dataset) -> Planner:
        recipe = self.recipe
        params = recipe.params(picture)
        count = coding.max_steps(params)
        if ":" not in self.run.config["agent"]:
            params = Padded(params)  # a user's own agent may read the grid

        @functools.cache
        def actions(level: float) -> np.ndarray:
            options = {
                k: np.float32(b[0] * (b[1] / b[0]) ** level) for k, b in recipe.ranges.items()
            }
            return np.asarray(_play(self.run.agent, self._policy, params, options))[:count]

        def qps(level: float) -> np.ndarray:
            own = min(max(level, 0), 1) if recipe.ranges else 0.5
            chosen = np.take(recipe.qps, actions(own)).reshape(picture.grid)
            return chosen + (own - level) * _QPS_PER_LEVEL

        return qps

    def block_for(self, asked: int | None, is_scaled: bool) -> int:
        """The side of the blocks to code with, or an error if the policy cannot use `asked`."""
        if asked is not None:
            check_block(asked)
        if self.rule or self.recipe.cues_only:
            return asked or (min(self.recipe.block, FINE_BLOCK) if is_scaled else CTU)
        if asked not in (None, self.recipe.block):
            raise InputError(f"{self.run.label} knows only blocks of {self.recipe.block}")
        return self.recipe.block


def check_target(quality: float | None, bpp: float | None, total_size: str | None = None) -> None:
    """Refuse a bad quality or size, or two of them together."""
    given = {"quality": quality, "bpp": bpp, "total_size": total_size}
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise InputError(f"give a {names[0]} or a {names[1]}, not both")
    if total_size is not None:
        totals.in_bytes(total_size)
    if quality is not None and not 0 <= quality <= 100:
        raise InputError(f"quality must be from 0 to 100, not {quality}")
    if bpp is not None:
        check_positive(bpp=bpp)


def _beyond(planned: Planner, coarsest: int) -> Planner:
    """Each block's QP goes on rising as the level falls, after the policy has run out of QPs.

    A detector's view is large, so its small files are coded at a smaller size, with lower QPs.
    """
    levels, gap = np.linspace(0, 1, _LEVELS_PLAYED, retstep=True)
    played = np.array([planned(level) for level in levels], float)
    for finer, own in itertools.pairwise(played[::-1]):
        own[...] = np.where(own < coarsest, own, np.maximum(own, finer + gap * _QPS_PER_LEVEL))

    def qps(level: float) -> np.ndarray:
        own = min(max(level, 0), 1)
        shares = np.maximum(1 - np.abs(levels - own) / gap, 0)
        return np.tensordot(shares, played, 1) + (own - level) * _QPS_PER_LEVEL

    return qps


def _whole(planned: Planner, lowest: int, highest: int) -> Planner:
    def qps(level: float) -> np.ndarray:
        wanted = planned(level)
        # Rounding only some blocks up lets the size change smoothly.
        dither = np.arange(wanted.size).reshape(wanted.shape) * (5**0.5 - 1) / 2 % 1
        return np.clip(np.floor(wanted + dither), lowest, highest).astype(int)

    return qps


def _search(at: Coder, bpp: float) -> Encoded:
    low, high, tries = LOWEST_LEVEL, HIGHEST_LEVEL, []
    for _ in range(_MOST_TRIES):
        level = (low + high) / 2
        tries.append(at(level))
        error = tries[-1].bpp / bpp - 1
        is_stuck = len(tries) > 1 and tries[-1].stream == tries[-2].stream and not 0 < level < 1
        if abs(error) <= _CLOSE_ENOUGH or (
            is_stuck and (low == LOWEST_LEVEL or high == HIGHEST_LEVEL)
        ):
            break
        low, high = (low, level) if error > 0 else (level, high)
    return min(tries, key=lambda encoded: (abs(encoded.bpp - bpp), -encoded.qps.mean()))


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: Weights, params: coding.Params, options: PyTree) -> jax.Array:
    return agent.play(policy, jax.random.key(0), params, index=0, **options)[1].action
