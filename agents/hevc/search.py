"""Choosing among a photo's real files, by what the model makes of each."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from agents.hevc.totals import GROWTH, HIGHEST_LEVEL, LOWEST_LEVEL, Coder, Encoded
from jaxenv.coding import bitstream
from jaxenv.coding.build.survey import Survey
from jaxenv.io import images
from jaxenv.vision.answers import shortfall
from jaxenv.vision.task_model import USUAL_INPUT, TaskModel, distortion_of

_LEVELS = np.arange(16 * LOWEST_LEVEL, 16 * HIGHEST_LEVEL + 1) / 16
# Bytes for a unit of distortion at level 0, and its factor at level 1. With these, a quality
# gives ResNet-18 about the size that it has without a search.
_PRICE, _PRICE_SPAN = 400, 1000
_START = -0.15  # below the level, as a search can afford a risk that one plan cannot
_DECLINE = 4.0  # about how much the log of the distortion falls with the level
_STRIDE = 5  # of the levels, while no file has kept the answer
_LARGE = 4000  # bytes, for the usual view
_MOST_TRIES = 12
_NEAR_MISSES, _VARIANTS = 8, 12
_CLOSE_ENOUGH = 0.02
_VARIANT_LEVELS = 0.1
_GLANCE = 3  # times the sides of the file's picture, or of the model's input


class Variants(Protocol):
    """A `Coder` that has other files of nearly each size, numbered from 1."""

    def __call__(self, level: float, variant: int = 0) -> Encoded:
        """The file."""


class Checked(Encoded):
    """An `Encoded` that also says whether the model's answer is `kept`."""

    kept: bool


class Trial(NamedTuple):
    """A file, with the model's distortion on it and its `answers.shortfall`."""

    file: Encoded
    distortion: float
    shortfall: float

    @property
    def is_kept(self) -> bool:
        """Whether the answer is the original's."""
        return self.shortfall <= 0


class Search:
    """Tries a picture's files on the model that will read them.

    Args:
        model: that model.
        original: gives its output on the picture.
        trials: how many files it may read for one result.
        tried: by file, earlier trials of this picture. New ones are added.
        distance: as for `answers.shortfall`.
        decode: from a file to what the model reads.
        glance: a quicker `decode` that is nearly the same. An answer is never kept on that alone.
    """

    def __init__(
        self,
        model: TaskModel,
        original: Callable[[], object],
        trials: int,
        tried: dict[bytes, Trial] | None = None,
        distance: float | None = None,
        decode: Callable[[bytes], np.ndarray] = bitstream.decode,
        glance: Callable[[bytes], np.ndarray] | None = None,
    ) -> None:
        self._model, self._original, self._trials = model, functools.cache(original), trials
        self._tried, self._distance, self._decode = {} if tried is None else tried, distance, decode
        self._glance, self._confirmed = glance, dict[bytes, Trial]()
        self._area = np.prod(Survey.view_size(model.input_size)) / np.prod(USUAL_INPUT)

    def at_price(self, at: Coder, level: float) -> Encoded:
        """The file with the least bytes + price * distortion that it finds, at a level's price.

        Each next trial is the level that would cost least if it were lucky. The search stops early
        if even that is no better than what it has. With more trials, it hopes for more luck.
        """
        luck = max(self._trials / 2 - 1, 2)  # in the log of the distortion, a whole level away
        price, tried = _PRICE * _PRICE_SPAN**level * self._area, dict[int, Trial]()

        def cost(trial: Trial) -> float:
            return len(trial.file.stream) + price * trial.distortion

        place = int(np.abs(_LEVELS - level - _START).argmin())
        for _ in range(2 * self._trials):  # levels at either end may all give one file
            tried[place] = self._read(at(_LEVELS[place]))
            best, places = min(tried.values(), key=cost), sorted(tried)
            sizes = _carried(places, [len(tried[i].file.stream) for i in places], GROWTH)
            losses = _carried(places, [tried[i].distortion + 1e-4 for i in places], -_DECLINE)
            gaps = np.abs(_LEVELS[:, None] - _LEVELS[places]).min(1)
            hopes = np.where(gaps, sizes + price * losses * np.exp(-luck * gaps**0.5), np.inf)
            place, files = int(hopes.argmin()), {each.file.stream for each in tried.values()}
            if len(files) == self._trials or hopes[place] >= cost(best):
                break
        return best.file

    def of_size(self, at: Variants, bpp: float) -> Encoded:
        """The least distorted among some files of that size."""
        level, first = nearest(at, bpp)
        bounds, files = (level - _VARIANT_LEVELS, level + _VARIANT_LEVELS), [first]
        for variant in range(1, self._trials):
            file = nearest(functools.partial(at, variant=variant), bpp, *bounds)[1]
            if abs(file.bpp - bpp) <= max(_CLOSE_ENOUGH * bpp, abs(first.bpp - bpp)):
                files.append(file)
        return min(files, key=lambda file: self._read(file).distortion)

    def improved(self, at: Variants, file: Encoded, most: int) -> Encoded:
        """A less distorted file of nearly `most` bytes, or else the same."""
        larger = self.of_size(at, file.bpp * most / len(file.stream) / (1 + _CLOSE_ENOUGH))
        is_better = self._read(larger).distortion < self._read(file).distortion
        return larger if is_better and len(larger.stream) <= most else file

    def keeping(self, *coders: Variants) -> Checked:
        """The smallest file found that keeps the answer; without one, the nearest miss.

        Each further coder is tried only while that file is large. Where the model nearly ties on
        the original, no faithful file has the margin. A variant of a near miss may have it.
        """
        tried, most = dict[tuple[Variants, float], Trial](), np.inf
        for at in coders:
            if most > _LARGE * self._area:
                tried |= {(at, _LEVELS[i]): each for i, each in self._bisected(at, most).items()}
                most = min((len(t.file.stream) for t in tried.values() if t.is_kept), default=most)

        def rank(trial: Trial) -> tuple[float, int]:
            return max(trial.shortfall, 0), len(trial.file.stream)

        places = sorted(tried, key=lambda place: rank(tried[place]))[:_NEAR_MISSES]
        best = tried[places[0]]
        for variant, (at, level) in itertools.product(range(1, _VARIANTS + 1), places):
            if not best.is_kept:
                best = min(best, self._checked(at(level, variant)), key=rank)
        checked = Checked(*best.file)
        checked.kept = best.is_kept
        return checked

    def _bisected(self, at: Coder, most: float) -> dict[int, Trial]:
        """Trials around the lowest level that keeps the answer, or that takes `most` bytes.

        An answer can come back below where it was lost, so the trials that are left go there. A
        large file gets more of them, and with none every level is tried.
        """
        place, tried = int(np.abs(_LEVELS).argmin()), dict[int, Trial]()
        while True:
            tried[place] = self._checked(at(_LEVELS[place]))
            ends = [i for i, each in tried.items() if each.is_kept or len(each.file.stream) >= most]
            high = min(ends, default=len(_LEVELS))
            low = max((i for i in tried if i < high), default=-1)
            left = [i for i in range(high) if i not in tried]
            size = len(tried[high].file.stream) / (_LARGE * self._area) if ends else np.inf
            if not left or (len(tried) >= self._trials * max(size, 1) and high - low < _STRIDE):
                return tried
            step = (high - low) // 2
            place = low + (step if ends else min(step, _STRIDE)) if step else left[-1]

    def _read(self, file: Encoded) -> Trial:
        if file.stream not in self._tried:
            self._tried[file.stream] = self._judged(file, self._glance or self._decode)
        return self._tried[file.stream]

    def _checked(self, file: Encoded) -> Trial:
        """`_read`, and at the full size too if a glance says that the answer is kept."""
        trial = self._read(file)
        if not (self._glance and trial.is_kept):
            return trial
        if file.stream not in self._confirmed:
            self._confirmed[file.stream] = self._judged(file, self._decode)
        return self._confirmed[file.stream]

    def _judged(self, file: Encoded, decode: Callable[[bytes], np.ndarray]) -> Trial:
        outputs = self._model.predict(decode(file.stream)), self._original()
        found = distortion_of(self._model, *outputs)
        return Trial(file, found, shortfall(self._model, *outputs, self._distance))


def glance_for(model: TaskModel, shape: tuple[int, int]) -> Callable[[bytes], np.ndarray] | None:
    """For a large photo and a model that `resizes` it, a decode that enlarges only part way."""

    def glance(stream: bytes) -> np.ndarray:
        small = bitstream.decode(stream, restore=False)
        sides = np.minimum(_GLANCE * np.maximum(small.shape[:2], model.input_size), shape)
        return images.resize(small, tuple(sides))

    is_large = np.prod(shape) > 2 * _GLANCE**2 * np.prod(model.input_size)
    return glance if is_large and getattr(model, "resizes", False) else None


def nearest(
    at: Coder, bpp: float, lowest: float = LOWEST_LEVEL, highest: float = HIGHEST_LEVEL
) -> tuple[float, Encoded]:
    """The level and the file that come nearest to a size, by bisection with real encodes."""
    low, high, tries = lowest, highest, list[tuple[float, Encoded]]()
    for _ in range(_MOST_TRIES):
        file = at(level := (low + high) / 2)
        is_stuck = bool(tries) and file.stream == tries[-1][1].stream and not 0 < level < 1
        tries.append((level, file))
        error = file.bpp / bpp - 1
        if abs(error) <= _CLOSE_ENOUGH or (is_stuck and (low == lowest or high == highest)):
            break
        low, high = (low, level) if error > 0 else (level, high)
    return min(tries, key=lambda each: (abs(each[1].bpp - bpp), -each[1].qps.mean()))


def _carried(places: list[int], values: Sequence[float], slope: float) -> np.ndarray:
    """A value for every level: linear in its log between the trials, and at `slope` beyond."""
    known = _LEVELS[places]
    beyond = _LEVELS - np.clip(_LEVELS, known[0], known[-1])
    return np.exp(np.interp(_LEVELS, known, np.log(values)) + slope * beyond)
