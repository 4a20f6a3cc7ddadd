"""What a model needs of one picture, from its gradients and from one trial encode.

Everything is measured on the picture's view: a copy of about the size that it will be coded at. So
it is the same for a photo and for a small copy, and means the same for every model.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from jaxenv.coding import bitstream
from jaxenv.coding.build.rates import rate_maps
from jaxenv.coding.grid import block_means, scale_between, scaled
from jaxenv.core.errors import InputError
from jaxenv.io.images import resize
from jaxenv.vision.detections import CONFIDENT, Detections
from jaxenv.vision.task_model import USUAL_INPUT, TaskModel, analyzed, distortion_of

WINDOW = 32  # in pixels of the view: a smaller block is described with its surroundings
_FINE_QP = 30
_QPS_TO_HALVE = 6.2
_CELL = 16
_LONGEST_VIEW = 8  # in sides of a square one
# A model's loss grows more slowly than the squared error: texture that is gone stays gone.
_ERROR_EXPONENT = 0.6
_USUAL_ERROR = 100
# A detector's gradients crowd on the edges of its boxes, but it also needs what lies around them.
_DETECTOR_EXPONENT = 0.5


class Trial(NamedTuple):
    """The view coded at one QP.

    Attributes:
        bpp: float32 (rows, columns) of cells, whose mean is the file's bits per pixel.
        error: float32 (rows, columns), the squared error.
        distortion: the model's.
        reverse: the same with the two outputs swapped, which counts what the coding made up.
        fine_bpp: like `bpp`; an estimate for a fine QP.
    """

    bpp: np.ndarray
    error: np.ndarray
    distortion: float
    reverse: float
    fine_bpp: np.ndarray


class Survey:
    """A uint8 (height, width, 3) picture as a model sees it. Each part is measured at first use."""

    trial_qp = 42

    def __init__(self, picture: np.ndarray, model: TaskModel) -> None:
        self._picture, self._model = picture, model
        size = self.view_size(model.input_size)
        height, width = scaled(picture.shape[:2], scale_between(picture.shape[:2], size))
        self.shape = min(height, _LONGEST_VIEW * max(size)), min(width, _LONGEST_VIEW * max(size))
        self._view = resize(picture, self.shape)
        self._analysis: tuple[object, np.ndarray] | None = None
        self._trials: dict[int, Trial] = {}

    @staticmethod
    def view_size(model_input: tuple[int, int]) -> tuple[int, int]:
        """A view has this area. A large input has more pixels than a small file can fill."""
        return scaled(model_input, min(scale_between(model_input, USUAL_INPUT), 1) ** 0.5)

    @property
    def original(self) -> object:
        """The model's output on the picture. The gradients come with it, in the same pass."""
        return self._analyzed()[0]

    @property
    def sensitivity(self) -> np.ndarray:
        """float64 (rows, columns) of cells, whose mean is the sum of the model's map."""
        return self._analyzed()[1]

    @property
    def is_detector(self) -> bool:
        """Whether the model finds objects."""
        return isinstance(self.original, Detections)

    def distortion(self, output: object, original: object = None) -> float:
        """The model's distortion of its output on a coded copy."""
        return distortion_of(self._model, output, self.original if original is None else original)

    def weights(self) -> np.ndarray:
        """float64 (rows, columns) of cells: how much an error there matters, with a mean of 1."""
        weights = self.sensitivity ** (_DETECTOR_EXPONENT if self.is_detector else 1)
        return weights / weights.mean()

    def error(self, decoded: np.ndarray) -> np.ndarray:
        """float32 (rows, columns) of cells: the squared error of a coded copy of any size."""
        return self._cells(squared_error(resize(decoded, self.shape), self._view))

    def damage(self, error: np.ndarray) -> np.ndarray:
        """The same, weighted by the sensitivity. Its mean is about 1 at QP 40."""
        return self.weights() * (error / _USUAL_ERROR) ** _ERROR_EXPONENT

    def trial(self, qp: int | None = None) -> Trial:
        """Code the view, and let the model read it."""
        if (qp := qp or self.trial_qp) not in self._trials:
            stream = bitstream.encode(self._view, qp, WINDOW)
            shares, fine_bpp = rate_maps(self._view, [qp, _FINE_QP])
            bpp = shares / shares.mean() * 8 * len(stream) / (self._view.size // 3)
            output = self._model.predict(decoded := bitstream.decode(stream))
            both = self.distortion(output), self.distortion(self.original, output)
            self._trials[qp] = Trial(bpp, self.error(decoded), *both, fine_bpp)
        return self._trials[qp]

    def bytes_at(self, qps: np.ndarray) -> float:
        """About what the view would take at float (rows, columns) QPs of its blocks of 32."""
        bpp = block_means(self.trial().bpp, self.shape, WINDOW)
        bpp = bpp * 2 ** ((self.trial_qp - qps) / _QPS_TO_HALVE)
        return float(bpp.mean()) * self.shape[0] * self.shape[1] / 8

    def pooled(self, cells: np.ndarray, shape: tuple[int, int], block: int) -> np.ndarray:
        """(..., rows, columns) for the blocks of a copy of that `shape`."""
        return block_means(cells, shape, block, WINDOW * scale_between(self.shape, shape))

    def cues(self, shape: tuple[int, int], block: int) -> np.ndarray:
        """float32 (blocks, 10): logs, four of the block and six of the whole picture."""
        trial, found = self.trial(), self.original
        damage = self.damage(trial.error) + 1e-6
        maps = [self.weights(), damage / damage.mean(), 6 * trial.bpp, 2 * trial.fine_bpp]
        whole = [trial.distortion, trial.reverse, 6 * trial.bpp.mean(), damage.mean()]
        if isinstance(found, Detections):
            whole += [np.e, 1 + len(set(found.above(CONFIDENT).classes))]
        else:
            whole += [1, 1]
        return self._as_cues(maps, whole, shape, block)

    def forget_pixels(self) -> None:
        """Keep only what has been measured, which takes a few kilobytes."""
        for name in ("_picture", "_view", "_model"):
            setattr(self, name, None)
        if self._analysis and not self.is_detector:
            self._analysis = None, self.sensitivity

    def _as_cues(
        self, maps: list[np.ndarray], whole: list[float], shape: tuple[int, int], block: int
    ) -> np.ndarray:
        own = self.pooled(np.stack(maps), shape, block).reshape(len(maps), -1)
        values = np.vstack([own, np.repeat(np.array(whole)[:, None], own.shape[1], 1)])
        return np.log(values.T + 0.02).astype(np.float32)

    def _analyzed(self) -> tuple[object, np.ndarray]:
        # Before Python 3.12, cached_property would let only one picture be measured at a time.
        if self._analysis is None:
            output, sensitivity = analyzed(self._model, self._picture)
            found = np.asarray(sensitivity, float)
            if found.ndim != 2 or not found.size or not 0 <= found.min() <= found.max() < np.inf:
                raise InputError(
                    f"{self._model.name}: a sensitivity must be (height, width), finite and not "
                    f"negative, but this one has shape {found.shape} and sums to {found.sum()}"
                )
            self._analysis = output, self._cells(found * found.size) + 1e-30
        return self._analysis

    def _cells(self, pixels: np.ndarray) -> np.ndarray:
        """Means over equal cells of about 16 pixels of the view."""
        rows, columns = (-(-side // _CELL) for side in self.shape)
        return block_means(pixels, (rows, columns), 1)


class ThreeTrialSurvey(Survey):
    """The eleven cues that datasets and runs of format 2 hold."""

    num_cues, trial_qp = 11, 44

    @staticmethod
    def view_size(model_input: tuple[int, int]) -> tuple[int, int]:
        """The model's own."""
        return model_input

    def weights(self) -> np.ndarray:
        """The same for every kind of model."""
        return self.sensitivity / self.sensitivity.mean()

    def cues(self, shape: tuple[int, int], block: int) -> np.ndarray:
        """float32 (blocks, 11): logs, six of the block and five of the whole picture."""
        fine, middle, coarse = map(self.trial, (31, 38, 44))
        damages = [self.damage(trial.error) + 1e-6 for trial in (fine, coarse)]
        maps = [self.weights(), *(damage / damage.mean() for damage in damages)]
        maps += [2 * fine.bpp, 8 * coarse.bpp, middle.error / _USUAL_ERROR]
        whole = [trial.distortion for trial in (fine, middle, coarse)]
        whole += [4 * middle.bpp.mean(), self.damage(middle.error).mean()]
        return self._as_cues(maps, whole, shape, block)


def squared_error(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """float32 (height, width), between two uint8 (height, width, 3) pictures."""
    difference = np.subtract(a, b, dtype=np.float32)
    return np.einsum("hwc,hwc->hw", difference, difference) / 3
