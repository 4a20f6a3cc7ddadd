"""From a photo to a file, at the size and with the QPs that its model needs."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import numbers
import threading
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.hevc import sizes, totals
from agents.hevc.recipe import Recipe
from agents.hevc.rules import Rule
from agents.hevc.search import Search, Trial, Variants, glance_for, nearest
from agents.hevc.totals import Coder, Encoded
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
from jaxenv.vision.loading import is_code, stand_in
from jaxenv.vision.task_model import USUAL_INPUT, Guide, as_model

DEFAULT_QUALITY = 50.0
FINE_BLOCK = 32
_FINEST_QP = 12  # below it, bytes buy nothing that a model sees
_QPS_PER_LEVEL = MAX_QP - MIN_QP
_LEVELS_PLAYED = 13
_VARIANT_QPS = 1.5
_TRIALS = 6  # with these, a search takes about as long as the model's gradients

Planner = Callable[[float], np.ndarray]
"""QPs (rows, columns) by level: 0 to 1 spans the policy's range, and -1 to 2 all sizes."""


class Encoder:
    """A trained agent in front of x265.

    Args:
        run: a `Run` on coding, or its folder; by default the shipped policy.
        model: what will read the pictures, as for `load_model`; by default the one that made the
            run's data.
        rule: a `Rule` that chooses the QPs in the agent's place.
        trials: how many files of a photo the model may read, of which the best is kept. By default
            6 if you name the model, or 12 where ResNet-18 gives the cues in its place. Without a
            name it is 1, which is no search.
    """

    def __init__(
        self,
        run: runs.Run | PathLike | None = None,
        model: TaskModel | PathLike | None = None,
        *,
        rule: Rule | None = None,
        trials: int | None = None,
    ) -> None:
        x265.require_x265()
        platform.share_gpu()
        if run is not None and rule is not None:
            raise InputError("give a run or a rule, not both")
        check_trials(trials, model is not None)
        self.searches = model is not None and trials != 1
        self._trials, self._is_shipped = trials, run is None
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
        keep_answer: bool = False,
        distance: float | None = None,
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
            keep_answer: or give the smallest file found on which the model answers as on the
                original. The result's `kept` says whether there is one.
            distance: with that, how far the output may move, unless it is a class or detections.
                By default 0.1.
            mask: an importance mask (height, width) to use in place of the model.
            scale: "auto" picks the size that suits the photo's QPs; or a factor, where 1 keeps
                the size. By default "auto", but 1 with `max_side` or a mask. The file stores the
                original size, for `bitstream.decode`.
            max_side: shrink it until no side is longer.
            block: the side of the blocks that get a QP each. For a policy on cues, as the shipped
                one, it is 32, or 64 where the size is kept. Others keep their own.
            format: "hevc" for a raw stream, or "heic", which viewers open.
        """
        check_target(quality, bpp, None, keep_answer, distance, mask is not None)
        sizes.check_size(scale, max_side)
        check_choice("format", format, bitstream.FORMATS)
        picture, guide = self.guided(photo, mask)
        seen, level = self.survey(picture, guide), DEFAULT_QUALITY if quality is None else quality
        coder = functools.partial(
            self.coder, picture, guide, seen, max_side=max_side, block=block, format=format
        )
        at = coder(scale=scale)
        if not keep_answer and (not self.searches or mask is not None):
            return at(level / 100) if bpp is None else nearest(at, bpp)[1]
        search = self.search(picture, seen if guide is self.model else None, distance=distance)
        if keep_answer:
            is_free = sizes.default_scale(scale, max_side, False) == "auto"
            others = sizes.other_scales(picture.shape[:2], self.model.input_size) if is_free else ()
            return search.keeping(at, *(coder(scale=each) for each in others))
        return search.at_price(at, level / 100) if bpp is None else search.of_size(at, bpp)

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
        return picture, self.planner if mask is None else as_mask("mask", mask, picture.shape[:2])

    def survey(self, picture: np.ndarray, guide: Guide) -> Survey:
        """What measures the cues that this run reads."""
        return self._survey(picture, as_model(guide))

    def rereading(self, read: Callable[[], tuple[np.ndarray, Guide]], **options: PyTree) -> Coder:
        """`coder` for one photo of many. It holds no pixels between calls, so it reads it again."""
        survey, tried, files = None, dict[bytes, Trial](), dict[float, Encoded]()

        @contextlib.contextmanager
        def opened() -> Iterator[tuple[Variants, Search | None]]:
            nonlocal survey
            picture, guide = read()
            seen, search = survey or self.survey(picture, guide), None
            if self.searches and not isinstance(guide, np.ndarray):
                search = self.search(picture, tried=tried)
            yield self.coder(picture, guide, seen, **options), search
            (survey := seen).forget_pixels()

        def at(level: float) -> Encoded:
            with opened() as (coder, search):

                def coded(level: float) -> Encoded:
                    return files.get(level) or files.setdefault(level, coder(level))

                return search.at_price(coded, level) if search else coder(level)

        def improved(file: Encoded, most: int) -> Encoded:
            with opened() as (coder, search):
                return search.improved(coder, file, most) if search else file

        return totals.Searched(at, improved)

    def search(
        self, picture: np.ndarray, survey: Survey | None = None, **options: PyTree
    ) -> Search:
        """What tries a picture's files on the model. The model's own survey saves it a pass."""

        def original() -> object:
            return survey.original if survey else self.model.predict(picture)

        glance = None if "decode" in options else glance_for(self.model, picture.shape[:2])
        return Search(self.model, original, self.trials, glance=glance, **options)

    @property
    def trials(self) -> int:
        """How many files a search may try. Gradients that the model is spared pay for more."""
        return self._trials or _TRIALS * (1 if self.planner is self.model else 2)

    @property
    def planner(self) -> TaskModel:
        """What gives the cues. In a search, ResNet-18's serve other classifiers and features."""
        is_served = getattr(self.model, "kind", None) in ("classifier", "features")
        if is_served and self.searches and self._is_shipped:
            return stand_in(self.model.input_size)
        return self.model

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
    ) -> Variants:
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
        is_borrowed = self.searches and not (isinstance(guide, np.ndarray) or guide is self.model)
        on_view = functools.cache(lambda: self._on_cues(seen, seen.shape, WINDOW, None))

        def size_at(level: float) -> tuple[int, int]:
            if scale != "auto":
                return sizes.shrunk(shape, scale, max_side)
            if self.rule or (recipe.cues_only and not recipe.budget_range):
                best = sizes.for_bytes(
                    shape, read, seen.bytes_at(on_view()(level)), level, is_borrowed
                )
                return sizes.shrunk(best, 1, max_side)
            trained = scale_between(recipe.guide_input or USUAL_INPUT, recipe.picture_size)
            return sizes.shrunk(shape, sizes.auto_scale(shape, read, level) * trained, max_side)

        @functools.cache
        def planned(size: tuple[int, int]) -> tuple[np.ndarray, Planner, tuple[int, int]]:
            small = images.resize(picture, size)
            if self.rule or recipe.cues_only:
                is_view = (size, side) == (seen.shape, WINDOW) and not recipe.budget_range
                wanted = on_view() if is_view else self._on_cues(seen, size, side, small)
                return small, wanted, (MIN_QP if side == CTU else _FINEST_QP, MAX_QP)
            played = self._played(estimate(small, guide, side, recipe.qps))
            return small, played, (recipe.qps[0], recipe.qps[-1])

        def at(level: float, variant: int = 0) -> Encoded:
            small, wanted, bounds = planned(size_at(level))
            qps = wanted(level)
            if is_borrowed:  # another model's cues deserve half the trust
                qps = (qps + qps.mean() - 1) / 2
            qps = _whole(qps, variant).clip(*bounds)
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


def check_trials(trials: int | None, is_named: bool) -> None:
    """Refuse a search for a model that the user did not name."""
    if trials is not None and not (isinstance(trials, numbers.Integral) and trials > 0):
        raise InputError(f"trials must be a whole number above 0, not {trials!r}")
    if (trials or 1) > 1 and not is_named:
        raise InputError("a search serves only the model that judges it, so trials needs a model")


def check_target(
    quality: float | None,
    bpp: float | None,
    total_size: str | None = None,
    keep_answer: bool = False,
    distance: float | None = None,
    has_masks: bool = False,
) -> None:
    """Refuse a bad quality or size, or two targets together."""
    given = {"quality": quality, "bpp": bpp, "total_size": total_size}
    if keep_answer and (has_masks or any(value is not None for value in given.values())):
        raise InputError("keep_answer takes no quality, bpp, total_size or masks")
    if distance is not None and not keep_answer:
        raise InputError("distance is for keep_answer")
    if len(names := [name for name, value in given.items() if value is not None]) > 1:
        raise InputError(f"give a {names[0]} or a {names[1]}, not both")
    if total_size is not None:
        totals.in_bytes(total_size)
    if quality is not None and not 0 <= quality <= 100:
        raise InputError(f"quality must be from 0 to 100, not {quality}")
    check_positive(bpp=1 if bpp is None else bpp, distance=1 if distance is None else distance)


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


def _whole(wanted: np.ndarray, variant: int) -> np.ndarray:
    """Rounding only some blocks up lets the size change smoothly. A variant adds its own noise."""
    dither = np.arange(wanted.size).reshape(wanted.shape) * (5**0.5 - 1) / 2 % 1
    noise = np.random.RandomState(variant).uniform(-1, 1, wanted.shape) if variant else 0
    return np.floor(wanted + dither + _VARIANT_QPS * noise).astype(int)


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: Weights, params: coding.Params, options: PyTree) -> jax.Array:
    return agent.play(policy, jax.random.key(0), params, index=0, **options)[1].action
