"""What a model needs of one picture, from its gradients and from three trial encodes.

Everything is measured on the picture's view: a copy with the area of the model's input. So it is
the same for a photo and for a small copy, and means the same for every model.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from jaxenv.coding import bitstream
from jaxenv.coding.build.rates import rate_maps
from jaxenv.coding.grid import block_means, scale_between, scaled
from jaxenv.core.errors import InputError
from jaxenv.io.images import resize
from jaxenv.vision.task_model import TaskModel

TRIAL_QPS = (31, 38, 44)
WINDOW = 32  # in pixels of the view: a smaller block is described with its surroundings
_CELL = 16
_LONGEST_VIEW = 8  # in sides of a square one
# A model's loss grows more slowly than the squared error: texture that is gone stays gone.
_ERROR_EXPONENT = 0.6
_USUAL_ERROR = 100


class Trial(NamedTuple):
    """The view coded at one QP.

    Attributes:
        bpp: float32 (rows, columns) of cells, whose mean is the file's bits per pixel.
        error: float32 (rows, columns), the squared error.
        distortion: the model's.
    """

    bpp: np.ndarray
    error: np.ndarray
    distortion: float


class Survey:
    """A uint8 (height, width, 3) picture as a model sees it. Each part is measured at first use."""

    def __init__(self, picture: np.ndarray, model: TaskModel) -> None:
        self._picture, self._model = picture, model
        shape = scaled(picture.shape[:2], scale_between(picture.shape[:2], model.input_size))
        height, width = (min(side, _LONGEST_VIEW * max(model.input_size)) for side in shape)
        self.view = resize(picture, (height, width))
        # Before Python 3.12, cached_property would let only one picture be measured at a time.
        self.original = functools.cache(lambda: model.predict(picture))
        self.sensitivity = functools.cache(self._sensitivity)
        self.trial = functools.cache(self._trial)

    def distortion(self, output: object) -> float:
        """The model's distortion of its output on a coded copy."""
        distortion = float(self._model.distortion(output, self.original()))
        if not np.isfinite(distortion):
            raise InputError(f"{self._model.name} gave a distortion of {distortion}")
        return max(distortion, 0)

    def weights(self) -> np.ndarray:
        """float32 (rows, columns) of cells: the sensitivity, with a mean of 1."""
        return self.sensitivity() / self.sensitivity().mean()

    def error(self, decoded: np.ndarray) -> np.ndarray:
        """float32 (rows, columns) of cells: the squared error of a coded copy of any size."""
        return self._cells(squared_error(resize(decoded, self.view.shape[:2]), self.view))

    def damage(self, error: np.ndarray) -> np.ndarray:
        """The same, weighted by the sensitivity. Its mean is about 1 at QP 40."""
        return self.weights() * (error / _USUAL_ERROR) ** _ERROR_EXPONENT

    def pooled(self, cells: np.ndarray, shape: tuple[int, int], block: int) -> np.ndarray:
        """(..., rows, columns) for the blocks of a copy of that `shape`."""
        return block_means(cells, shape, block, WINDOW * scale_between(self.view.shape[:2], shape))

    def cues(self, shape: tuple[int, int], block: int) -> np.ndarray:
        """float32 (blocks, 11): logs, six of the block and five of the whole picture."""
        fine, middle, coarse = map(self.trial, TRIAL_QPS)
        damages = [self.damage(trial.error) + 1e-6 for trial in (fine, coarse)]
        maps = [self.weights(), *(damage / damage.mean() for damage in damages)]
        maps += [2 * fine.bpp, 8 * coarse.bpp, middle.error / _USUAL_ERROR]
        whole = [trial.distortion for trial in (fine, middle, coarse)]
        whole += [4 * middle.bpp.mean(), self.damage(middle.error).mean()]
        own = self.pooled(np.stack(maps), shape, block).reshape(len(maps), -1)
        values = np.vstack([own, np.repeat(np.array(whole)[:, None], own.shape[1], 1)])
        return np.log(values.T + 0.02).astype(np.float32)

    def _sensitivity(self) -> np.ndarray:
        """float64 (rows, columns) of cells, whose mean is the sum of the model's map."""
        found = np.asarray(self._model.sensitivity(self._picture), float)
        if found.ndim != 2 or not found.size or not 0 <= found.min() <= found.max() < np.inf:
            raise InputError(
                f"{self._model.name}: a sensitivity must be (height, width), finite and not "
                f"negative, but this one has shape {found.shape} and sums to {found.sum()}"
            )
        return self._cells(found * found.size) + 1e-30

    def _trial(self, qp: int) -> Trial:
        stream = bitstream.encode(self.view, qp, WINDOW)
        decoded, (shares,) = bitstream.decode(stream), rate_maps(self.view, [qp])
        bpp = shares / shares.mean() * 8 * len(stream) / (self.view.size // 3)
        return Trial(bpp, self.error(decoded), self.distortion(self._model.predict(decoded)))

    def _cells(self, pixels: np.ndarray) -> np.ndarray:
        """Means over equal cells of about 16 pixels of the view."""
        rows, columns = (-(-side // _CELL) for side in self.view.shape[:2])
        return block_means(pixels, (rows, columns), 1)


def squared_error(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """float32 (height, width), between two uint8 (height, width, 3) pictures."""
    difference = np.subtract(a, b, dtype=np.float32)
    return np.einsum("hwc,hwc->hw", difference, difference) / 3
