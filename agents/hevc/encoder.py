"""From a photo to a bitstream, with the agent's QP for each CTU."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.tasks.coding import CodingTask
from agents.training import Agent
from jaxenv import coding
from jaxenv.coding import bitstream
from jaxenv.coding.build import Classifier
from jaxenv.coding.build.classifier import DEFAULT_MODEL
from jaxenv.coding.build.measure import estimate
from jaxenv.coding.build.photos import as_mask
from jaxenv.coding.grid import MAX_QP, MIN_QP
from jaxenv.core import InputError
from jaxenv.core.errors import check_positive
from jaxenv.core.types import PyTree
from jaxenv.io import images
from jaxenv.io.files import PathLike

DEFAULT_QUALITY = 50.0
_MOST_TRIES = 12
_CLOSE_ENOUGH = 0.02


class Encoded(NamedTuple):
    """A coded picture.

    Attributes:
        stream: the bytes of a standard `.hevc` file.
        qps: int (rows, columns), each CTU's QP.
        bpp: the stream's real size, in bits per pixel.
    """

    stream: bytes
    qps: np.ndarray
    bpp: float

    def __repr__(self) -> str:
        return f"Encoded({len(self.stream):,} bytes, {self.bpp:.4f} bpp, {self.qps.size} CTUs)"


class Encoder:
    """A trained agent in front of x265.

    Args:
        run: a `Result` or `Run` on coding, or its folder; by default the shipped policy.
        model: the classifier that makes the masks; by default the one that made the run's data.
    """

    def __init__(self, run: runs.Trained | None = None, model: PathLike | None = None) -> None:
        bitstream.require_x265()
        self._run = runs.opened(runs.shipped() if run is None else run, "coding")
        assert isinstance(self._run.task, CodingTask)
        self.task = self._run.task
        self._model = model or self.task.guide_model or DEFAULT_MODEL
        # Data that names no input size was made at the config's `input_size`.
        self._input = None if model else self.task.guide_input or "trained"
        self._policy = jax.device_put(self._run.policy)

    def __repr__(self) -> str:
        return f"Encoder({self._run!r})"

    def encode(
        self,
        photo: np.ndarray | PathLike,
        quality: float | None = None,
        *,
        bpp: float | None = None,
        mask: ArrayLike | None = None,
    ) -> Encoded:
        """Code a photo at its own size.

        Args:
            photo: a path, or uint8 (height, width, 3).
            quality: from 0 to 100, by default 50. It spans the run's `weight_range` or
                `budget_range`; a run with neither has its QPs shifted, and 50 leaves them alone.
            bpp: aim for this size instead, by a search over real encodes. The nearest is returned.
            mask: an importance mask (height, width) to use in place of the classifier's.
        """
        check_target(quality, bpp)
        picture = photo if isinstance(photo, np.ndarray) else images.read_rgb(photo)
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,) or not picture.size:
            raise InputError(f"a photo must be uint8 (height, width, 3), not {picture.shape}")
        if mask is not None and self.task.observe_sensitivity:
            raise InputError(f"{self._run.label} needs a classifier; train on masks to give masks")
        guide = self.classifier if mask is None else as_mask("mask", mask, picture.shape[:2])
        qps_at = self.planner(estimate(picture, guide))

        def at(level: float) -> Encoded:
            qps = qps_at(level)
            stream = bitstream.encode(picture, qps)
            return Encoded(stream, qps, 8 * len(stream) / (picture.size // 3))

        if bpp is None:
            return at((DEFAULT_QUALITY if quality is None else quality) / 100)
        return _search(at, bpp)

    @functools.cached_property
    def classifier(self) -> Classifier:
        """What makes the masks."""
        return Classifier(self._model, self._input)

    def planner(self, picture: coding.Dataset) -> Callable[[float], np.ndarray]:
        """QPs (rows, columns) by level: 0 to 1 spans the policy's range, and -1 to 2 all sizes."""
        task = self.task
        params = task.params(picture, distortion="none")
        # Shifting only some CTUs by one more QP lets the size change smoothly.
        dither = np.arange(picture.bpp.shape[-1]) * (5**0.5 - 1) / 2 % 1

        @functools.cache
        def actions(level: float) -> np.ndarray:
            options = {k: np.float32(b[0] * (b[1] / b[0]) ** level) for k, b in task.ranges.items()}
            return np.asarray(_play(self._run.agent, self._policy, params, options))

        def qps(level: float) -> np.ndarray:
            own = min(max(level, 0), 1) if task.ranges else 0.5
            shift = np.floor((own - level) * (MAX_QP - MIN_QP) + dither).astype(int)
            return np.clip(MIN_QP + actions(own) + shift, MIN_QP, MAX_QP).reshape(picture.grid)

        return qps


def check_target(quality: float | None, bpp: float | None) -> None:
    """Refuse a bad quality or size, or both together."""
    if quality is not None and bpp is not None:
        raise InputError("give a quality or a bpp, not both")
    if quality is not None and not 0 <= quality <= 100:
        raise InputError(f"quality must be from 0 to 100, not {quality}")
    if bpp is not None:
        check_positive(bpp=bpp)


def _search(at: Callable[[float], Encoded], bpp: float) -> Encoded:
    low, high, tries = -1.0, 2.0, []
    for _ in range(_MOST_TRIES):
        level = (low + high) / 2
        tries.append(at(level))
        error = tries[-1].bpp / bpp - 1
        if (
            abs(error) <= _CLOSE_ENOUGH
            or (tries[-1].qps == (MAX_QP if error > 0 else MIN_QP)).all()
        ):
            break
        low, high = (low, level) if error > 0 else (level, high)
    return min(tries, key=lambda encoded: abs(encoded.bpp - bpp))


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: PyTree, params: coding.Params, options: PyTree) -> jax.Array:
    return agent.play(policy, jax.random.key(0), params, index=0, **options)[1].action
