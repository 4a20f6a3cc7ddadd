"""Really encoding, decoding and classifying photos, with four ways to choose the QPs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from agents.hevc.encoder import Encoder
from agents.hevc.labels import read_labels
from agents.hevc.rate_curves import BPP_RANGE, bd_rate
from jaxenv import coding
from jaxenv.coding import bitstream
from jaxenv.coding.build import Classifier
from jaxenv.coding.build.measure import estimate, measure
from jaxenv.coding.build.photos import find_photos
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, PAPER_SIZE
from jaxenv.core import InputError
from jaxenv.core.errors import check_positive
from jaxenv.io import figures, images
from jaxenv.io.files import PathLike
from jaxenv.io.workers import Progress

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ANCHOR = "one QP"
_CONSTANT_QPS = (26, 32, 37, 41, 44, 47, 49, 51)
_RULE_QPS = (32, 39, 44, 48, 51, 54, 58)
_RULE_SLOPE = 12  # the plain rule: QP = base - 12 * the CTU's mean CAM
_LEVELS = (0.0, 0.15, 0.3, 0.45, 0.6, 0.8, 1.0)
_PRICE_SPAN = 1000  # the optimum's weights span this factor where the run has no weight range
_MOST_PLOTTED_BPP = 0.5
_RESAMPLES = 1000


@dataclass(frozen=True, repr=False)
class Comparison:
    """Measurements of each photo.

    Attributes:
        photos: the names of those that could be read.
        bpp: for each method, float (photos, points) real sizes.
        scores: by judge, then "kl", "agreement" or "top1", then method: float (photos, points).
        bpp_range: the sizes, at one QP everywhere, that BD-rates cover.
    """

    photos: tuple[str, ...]
    bpp: dict[str, np.ndarray]
    scores: dict[str, dict[str, dict[str, np.ndarray]]]
    bpp_range: tuple[float, float] = BPP_RANGE

    def __repr__(self) -> str:
        return f"Comparison({len(self.photos)} photos, judged by {', '.join(self.scores)})"

    def bd_rate(self, judge: str, score: str, method: str) -> tuple[float, float, float]:
        """A method's BD-rate against one QP everywhere, and a 95% bootstrap interval over photos.

        Resamples whose curves do not overlap are left out.
        """

        def on(rows: slice | np.ndarray) -> float:
            curves = []
            for name in (ANCHOR, method):
                mean = self.scores[judge][score][name][rows].mean(0)
                loss = np.log(mean + 1e-12) if score == "kl" else -mean
                curves.append((self.bpp[name][rows].mean(0), loss))
            return bd_rate(curves[0], curves[1], self.bpp_range)

        count, resampled = len(self.photos), [on(slice(None))]
        for rows in np.random.RandomState(0).randint(count, size=(_RESAMPLES, count)):
            try:
                resampled.append(on(rows))
            except InputError:
                continue
        low, high = np.percentile(resampled, (2.5, 97.5))
        return resampled[0], float(low), float(high)

    def plot(self) -> Figure:
        """A row for each judge, with a panel for each score against bits per pixel."""
        titles = {"kl": "KL divergence", "agreement": "same class", "top1": "top-1 accuracy"}
        columns = len(next(iter(self.scores.values())))
        figure, axes = figures.panels(len(self.scores), columns, (4.2, 3.3))
        for row, (judge, scores) in zip(axes, self.scores.items(), strict=True):
            for axis, (score, methods) in zip(row, scores.items(), strict=True):
                for method, values in methods.items():
                    axis.plot(self.bpp[method].mean(0), values.mean(0), marker=".", label=method)
                axis.axvspan(*self.bpp_range, color="gray", alpha=0.1)
                axis.set(xscale="log", xlabel="bits per pixel", ylabel=titles[score])
                axis.set_yscale("log" if score == "kl" else "linear")
                ticks = [0.02, 0.05, 0.1, 0.2, _MOST_PLOTTED_BPP]
                axis.set_xticks(ticks, map(str, ticks))
                axis.tick_params("x", which="minor", labelbottom=False)
                axis.set_xlim(right=max(_MOST_PLOTTED_BPP, self.bpp_range[1]))
                axis.set_title(judge, parse_math=False, fontsize=10)
        axes[0, 0].legend()
        return figure


def compare(
    photos: Sequence[PathLike] | PathLike,
    encoder: Encoder | None = None,
    *,
    labels: PathLike | None = None,
    label_column: str | None = None,
    judges: Sequence[PathLike] = (),
    data: PathLike | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    bit_depth: int | None = None,
    bpp_range: tuple[float, float] = BPP_RANGE,
    workers: int | None = None,
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Comparison:
    """Measure one QP everywhere, a plain rule from CAM to QP, the agent and the table's optimum.

    Args:
        photos: files or folders.
        encoder: the agent; by default the shipped one.
        labels: a CSV file of file names and class indices, for top-1 accuracy.
        label_column: its column of class indices: a heading, or a number from 1.
        judges: the classifiers that read the decoded pictures; by default the encoder's own.
        data: a dataset built from these photos, which saves measuring the optimum's tables again.
        size: (height, width) to resize to, in multiples of 64.
        bit_depth: how many bits of a 16-bit photo are in use; by default the fewest that hold it.
        bpp_range: the sizes that BD-rates cover.
        workers: how many photos to work on at once; by default one for each core.
        progress: called with the photos done and their total.
        warn: called with a message for each unreadable photo, which is skipped.
    """
    check_positive(size=min(size), bpp_range=min(bpp_range[0], bpp_range[1] - bpp_range[0]))
    if size[0] % CTU or size[1] % CTU:
        raise InputError(f"size must be two multiples of {CTU}, not {size}")
    paths = find_photos(photos if isinstance(photos, list | tuple) else [photos])  # type: ignore[list-item]
    encoder = encoder or Encoder()
    readers = [Classifier(judge) for judge in judges] or [encoder.classifier]
    classes = min(reader.num_classes for reader in readers)
    truth = read_labels(labels, paths, classes, label_column) if labels else {}
    built = coding.load(data) if data else None

    def one(name: str) -> dict[str, list[list[float]]]:
        picture = images.resize(images.read_rgb(paths[name], bit_depth=bit_depth), size)
        seen = estimate(picture, encoder.classifier)
        tables = _tables_in(built, name, seen) if built else measure(picture, encoder.classifier)
        maps = _qp_maps(encoder, seen, tables)
        originals = [_log_softmax(reader.logits(picture)) for reader in readers]

        def point(qps: int | np.ndarray) -> list[float]:
            stream = bitstream.encode(picture, qps)
            decoded, values = bitstream.decode(stream), [8 * len(stream) / (size[0] * size[1])]
            for reader, original in zip(readers, originals, strict=True):
                coded = _log_softmax(reader.logits(decoded))
                values.append(np.exp(original) @ (original - coded))
                values += [coded.argmax() == original.argmax(), coded.argmax() == truth.get(name)]
            return values

        return {method: [point(qps) for qps in each] for method, each in maps.items()}

    results = dict(images.each_readable(one, list(paths), warn, progress, workers))
    methods = next(iter(results.values()))
    stacks = {m: np.array([result[m] for result in results.values()], float) for m in methods}
    kinds = ("kl", "agreement", "top1")[: 2 + bool(labels)]
    scores = {
        reader.name: {
            kind: {method: stack[..., 1 + 3 * i + k] for method, stack in stacks.items()}
            for k, kind in enumerate(kinds)
        }
        for i, reader in enumerate(readers)
    }
    return Comparison(tuple(results), {m: s[..., 0] for m, s in stacks.items()}, scores, bpp_range)


def _qp_maps(encoder: Encoder, seen: coding.Dataset, tables: coding.Dataset) -> dict[str, list]:
    """Each method's QPs at each point of its curve. Only the optimum sees the tables."""
    task, ratio = encoder.task, seen.mask_means.reshape(seen.grid)
    rule = [np.clip(np.rint(qp - _RULE_SLOPE * ratio), MIN_QP, MAX_QP) for qp in _RULE_QPS]
    middle = task.distortion_weight * np.array([_PRICE_SPAN**-0.5, _PRICE_SPAN**0.5])
    low, high = task.weight_range or middle
    params = coding.Params(tables, distortion=task.distortion, features_only=True)
    priced = (params.replace(distortion_weight=low * (high / low) ** level) for level in _LEVELS)
    return {
        ANCHOR: list(_CONSTANT_QPS),
        "CAM rule": [qps.astype(int) for qps in rule],
        "agent": list(map(encoder.planner(seen), _LEVELS)),
        "optimum": [MIN_QP + np.reshape(coding.optimal_actions(p, 0), seen.grid) for p in priced],
    }


def _tables_in(dataset: coding.Dataset, name: str, seen: coding.Dataset) -> coding.Dataset:
    if name in dataset.names:
        tables = dataset.subset([dataset.names.index(name)])
        if np.array_equal(tables.pixels[..., 0], seen.pixels[..., 0]):
            return tables
    raise InputError(f"the dataset does not hold {name} at this size; build it from these photos")


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    return logits.astype(float) - np.logaddexp.reduce(logits.astype(float))
