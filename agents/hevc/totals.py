"""One size for a whole set of photos: the search for the level at which their files fit."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxenv.core import InputError
from jaxenv.core.errors import remark
from jaxenv.io.workers import Progress, in_parallel

LOWEST_LEVEL, HIGHEST_LEVEL = -1.0, 2.0
_SIZE = re.compile(r"([0-9]*\.?[0-9]+) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)
_AIM, _ENOUGH, _PROMISED = 0.995, 0.99, 0.98  # shares of the total
GROWTH = 2.0  # about how much the log of the size grows with the level
_BOLDER = 1.3  # each step toward an end of the range is bolder, as the size levels off there
_NEAR = 0.02  # levels this close are one price, and their files may be mixed
_MOST_PASSES, _MOST_IMPROVED = 14, 16
_MOST_UNSAMPLED, _SAMPLED = 128, 8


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


Coder = Callable[[float], Encoded]
"""One picture's file by level, which is quality / 100."""


@dataclass(frozen=True)
class Searched:
    """A `Coder` whose files a model picks, so that they jump in size and may leave room.

    Attributes:
        at: the coder.
        improved: from one of its files to a better one of at most so many bytes, or the same.
    """

    at: Coder
    improved: Callable[[Encoded, int], Encoded]

    def __call__(self, level: float) -> Encoded:
        """The file."""
        return self.at(level)


class _Pass(NamedTuple):
    level: float
    files: list[Encoded | InputError]

    @property
    def size(self) -> int:
        return sum(map(_bytes_of, self.files))


def in_bytes(size: int | str) -> int:
    """A number of bytes, from one such as 50000, "800kB", "2MB" or "1.5GiB"."""
    parts = _SIZE.fullmatch(str(size).strip())
    if not parts or not (parts[2] or float(parts[1]).is_integer()):
        count = 0
    else:
        power = "kmgt".index(parts[2].lower()) + 1 if parts[2] else 0
        count = int(round(float(parts[1]) * (1024 if parts[3] else 1000) ** power, 3))
    if not count:
        raise InputError(f"total_size must be like 50000, 800kB, 2MB or 1.5GiB, not {size!r}")
    return count


def within(
    coders: Sequence[Coder],
    total: int,
    workers: int | None = None,
    progress: Progress | None = None,
) -> list[Encoded | InputError]:
    """Each picture's file at one level, so that together they nearly fill `total` bytes.

    A picture that cannot be coded takes no room, and has its error in its file's place.
    """
    best = _searched(coders, total, workers, progress)
    if best.size > total:
        raise InputError(
            f"these photos take at least {best.size:,} bytes, which is more than a total size of "
            f"{total:,}"
        )
    for i in np.argsort([-_bytes_of(file) for file in best.files])[:_MOST_IMPROVED]:
        coder, file = coders[i], best.files[i]
        if (
            best.size < _PROMISED * total
            and isinstance(coder, Searched)
            and isinstance(file, Encoded)
        ):
            best.files[i] = coder.improved(file, len(file.stream) + total - best.size)
    if 0 < best.size < _PROMISED * total:
        remark(f"the files come no nearer to {total:,} bytes than {best.size:,}")
    return best.files


def _searched(
    coders: Sequence[Coder], total: int, workers: int | None, progress: Progress | None
) -> _Pass:
    def attempt(coder: Coder) -> Encoded | InputError:
        try:
            return coder(level)
        except InputError as error:
            return InputError(str(error))  # without its traceback, which holds the pixels

    level, under, over = 0.5, None, None
    if len(coders) > _MOST_UNSAMPLED:  # a sample finds the level nearly, at a part of the cost
        level = _searched(coders[::_SAMPLED], total // _SAMPLED, workers, None).level
    for count in range(_MOST_PASSES):
        tried = _Pass(level, list(in_parallel(attempt, coders, progress, workers)))
        under, over = (tried, over) if tried.size <= total else (under, tried)
        if under and over:
            is_near = over.level - under.level < _NEAR
            if (_filled(under, over, total) if is_near else under).size >= _ENOUGH * total:
                break
            least = max(under.size, 1)  # 0 if no picture can be coded at that level
            share = np.log(_AIM * total / least) / np.log(over.size / least)
            level = under.level + np.clip(share, 0.1, 0.9) * (over.level - under.level)
        elif not tried.size or _ENOUGH * total <= tried.size <= total:
            break
        else:
            step = np.log(_AIM * total / tried.size) / GROWTH * _BOLDER**count
            level = np.clip(level + step, LOWEST_LEVEL, HIGHEST_LEVEL)
            if level == tried.level:
                break
    return _filled(under, over, total) if under and over and is_near else under or tried


def _filled(under: _Pass, over: _Pass, total: int) -> _Pass:
    """The smaller files, each replaced by its larger one while there is room."""
    files, room = [], total - under.size
    for small, large in zip(under.files, over.files, strict=True):
        growth = _bytes_of(large) - _bytes_of(small)
        fits = 0 < growth <= room
        files.append(large if fits else small)
        room -= growth * fits
    return _Pass(under.level, files)


def _bytes_of(file: Encoded | InputError) -> int:
    return len(file.stream) if isinstance(file, Encoded) else 0
