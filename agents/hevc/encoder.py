"""From a photo to a file, at the size and with the QPs that its model needs."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.hevc import sizes
from agents.hevc.rules import Rule
from agents.tasks.coding import CodingTask
from agents.training import Agent
from jaxenv import coding
from jaxenv.codec import x265
from jaxenv.coding import bitstream
from jaxenv.coding.build import TaskModel, load_model
from jaxenv.coding.build.measure import estimate, estimate_cues
from jaxenv.coding.build.photos import as_mask
from jaxenv.coding.build.rates import rate_table
from jaxenv.coding.build.survey import Survey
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
_MOST_TRIES = 12
_CLOSE_ENOUGH = 0.02

Planner = Callable[[float], np.ndarray]
"""QPs (rows, columns) by level: 0 to 1 spans the policy's range, and -1 to 2 all sizes."""


class Encoded(NamedTuple):
    """A coded picture.

    Attributes:
        stream: the bytes of a standard `.hevc` or `.heic` file.
        qps: int (rows, columns), each block's QP.
        bpp: the file's real size, in bits for each pixel of the original.
    """

    stream: bytes
    qps: np.ndarray
    bpp: float

    def __repr__(self) -> str:
        return f"Encoded({len(self.stream):,} bytes, {self.bpp:.4f} bpp, {self.qps.size} blocks)"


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
        task = runs.task_of(self.run)
        assert isinstance(task, CodingTask)
        self.task, self.rule = task, rule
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
            scale: "auto" picks the size from the model and the target; or a factor, where 1 keeps
                the size. By default "auto", but 1 with `max_side` or a mask. The file stores the
                original size, for `bitstream.decode`.
            max_side: shrink it until no side is longer.
            block: the side of the blocks that get a QP each. For a policy on cues, as the shipped
                one, it is 32, or 64 where the size is kept. Others keep their own.
            format: "hevc" for a raw stream, or "heic", which viewers open.
        """
        check_target(quality, bpp)
        check_choice("format", format, bitstream.FORMATS)
        picture = photo if isinstance(photo, np.ndarray) else images.read_rgb(photo)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
            raise InputError(f"a photo must be uint8 (height, width, 3), not {picture.shape}")
        guide = self.model if mask is None else as_mask("mask", mask, picture.shape[:2])
        at = self.coder(picture, guide, scale=scale, max_side=max_side, block=block, format=format)
        if bpp is None:
            return at((DEFAULT_QUALITY if quality is None else quality) / 100)
        return _search(at, bpp)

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
    ) -> Callable[[float], Encoded]:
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
        scale = sizes.default_scale(scale, max_side, isinstance(guide, np.ndarray))
        shape, model = picture.shape[:2], as_model(guide)
        side = self.block_for(block, is_scaled=scale != 1 or max_side is not None)
        seen = survey or Survey(picture, model)
        if isinstance(guide, np.ndarray) and self.task.observe_sensitivity:
            raise InputError(f"{self.run.label} needs a classifier; train on masks to give masks")

        @functools.cache
        def planned(size: tuple[int, int]) -> tuple[np.ndarray, Planner]:
            small = images.resize(picture, size)
            return small, self._planner(small, guide, seen, side)

        def at(level: float) -> Encoded:
            factor = scale
            if factor == "auto":
                factor = sizes.auto_scale(shape, model.input_size, level) * self._trained_scale()
            small, qps_at = planned(sizes.shrunk(shape, factor, max_side))
            qps = qps_at(level)
            stream = bitstream.encode(small, qps, side, original=shape, format=format)
            return Encoded(stream, qps, 8 * len(stream) / (shape[0] * shape[1]))

        return at

    def _loaded(self) -> TaskModel:
        if self._named is not None:
            return load_model(self._named)
        stored = self.task.guide_model or DEFAULT_MODEL
        if is_code(stored):
            raise InputError(
                f"{self.run.label} was trained for your own model, which a folder cannot run; pass "
                f"--model {stored}, or give Encoder model="
            )
        # Data that names no input size was made at the config's `input_size`.
        return load_model(stored, self.task.guide_input or "trained")

    def _planner(self, picture: np.ndarray, guide: Guide, survey: Survey, block: int) -> Planner:
        shape, task = picture.shape[:2], self.task
        if not (self.rule or task.cues_only):
            planned = self._played(estimate(picture, guide, block, task.qps))
            return _whole(planned, 0, task.qps[0], task.qps[-1])
        scale = scale_between(survey.view.shape[:2], shape)
        if self.rule:
            planned = self.rule.planner(survey, shape, block)
        else:
            seen = estimate_cues(survey, shape, block, task.qps)
            if task.budget_range:  # its features count the bits that are spent
                seen = dataclasses.replace(seen, bpp=rate_table(picture, task.qps, block)[None])
            planned = self._played(seen)
            scale /= self._trained_scale()
        # Twice the side makes the same detail's coefficients twice as large, which is 6 QPs.
        return _whole(planned, 6 * np.log2(scale), MIN_QP if block == CTU else _FINEST_QP, MAX_QP)

    def _played(self, picture: coding.Dataset) -> Planner:
        task = self.task
        params = task.params(picture, distortion=next(iter(picture.distortions)))
        count = coding.max_steps(params)
        if type(self.run.agent) in map(type, CodingTask(name="coding").learners().values()):
            params = Padded(params)  # a user's own agent may read the grid

        @functools.cache
        def actions(level: float) -> np.ndarray:
            options = {k: np.float32(b[0] * (b[1] / b[0]) ** level) for k, b in task.ranges.items()}
            return np.asarray(_play(self.run.agent, self._policy, params, options))[:count]

        def qps(level: float) -> np.ndarray:
            own = min(max(level, 0), 1) if task.ranges else 0.5
            chosen = np.take(task.qps, actions(own)).reshape(picture.grid)
            return chosen + (own - level) * _QPS_PER_LEVEL

        return qps

    def block_for(self, asked: int | None, is_scaled: bool) -> int:
        """The side of the blocks to code with, or an error if the policy cannot use `asked`."""
        if asked is not None:
            check_block(asked)
        if self.rule or self.task.cues_only:
            return asked or (min(self.task.block, FINE_BLOCK) if is_scaled else CTU)
        if asked not in (None, self.task.block):
            raise InputError(f"{self.run.label} knows only blocks of {self.task.block}")
        return self.task.block

    def _trained_scale(self) -> float:
        """The side of the training pictures, over that of their model's input."""
        trained = self.task.picture_size
        return 1.0 if self.rule else scale_between(self.task.guide_input or USUAL_INPUT, trained)


def check_target(quality: float | None, bpp: float | None) -> None:
    """Refuse a bad quality or size, or both together."""
    if quality is not None and bpp is not None:
        raise InputError("give a quality or a bpp, not both")
    if quality is not None and not 0 <= quality <= 100:
        raise InputError(f"quality must be from 0 to 100, not {quality}")
    if bpp is not None:
        check_positive(bpp=bpp)


def _whole(planned: Planner, offset: float, lowest: int, highest: int) -> Planner:
    def qps(level: float) -> np.ndarray:
        wanted = planned(level) + offset
        # Rounding only some blocks up lets the size change smoothly.
        dither = np.arange(wanted.size).reshape(wanted.shape) * (5**0.5 - 1) / 2 % 1
        return np.clip(np.floor(wanted + dither), lowest, highest).astype(int)

    return qps


def _search(at: Callable[[float], Encoded], bpp: float) -> Encoded:
    low, high, tries = -1.0, 2.0, []
    for _ in range(_MOST_TRIES):
        level = (low + high) / 2
        tries.append(at(level))
        error = tries[-1].bpp / bpp - 1
        is_stuck = len(tries) > 1 and tries[-1].stream == tries[-2].stream and not 0 < level < 1
        if abs(error) <= _CLOSE_ENOUGH or (is_stuck and (low == -1 or high == 2)):
            break
        low, high = (low, level) if error > 0 else (level, high)
    return min(tries, key=lambda encoded: (abs(encoded.bpp - bpp), -encoded.qps.mean()))


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: Weights, params: coding.Params, options: PyTree) -> jax.Array:
    return agent.play(policy, jax.random.key(0), params, index=0, **options)[1].action
