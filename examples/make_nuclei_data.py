"""Make the shipped nuclei policy's training set: labeled fields, and harder ones made from them.

A microscope also sees empty fields, uneven light, a well's rim, a mosaic's gaps and debris. Dark
nuclei are added with no labels, so that the policy finds nothing in an image of the wrong polarity.

    python examples/make_nuclei_data.py nuclei/train nuclei.safetensors
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tyro
from PIL import Image
from scipy import ndimage
from skimage import draw, transform

from jaxenv import coloring
from jaxenv.coloring.rescaling import resized_labels

Field = tuple[np.ndarray, np.ndarray]  # float values and integer labels, both (height, width)
random = np.random.default_rng(0)


def between(low: float, high: float) -> float:
    """A number whose logarithm is uniform."""
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def chance(share: float) -> bool:
    """True so often."""
    return bool(random.random() < share)


def window(field: Field, side: int, weights: np.ndarray) -> Field:
    """A square around a pixel that is drawn by its weight, moved to lie within the field."""
    drawn = random.choice(weights.size, p=weights.ravel() / weights.sum())
    center = np.unravel_index(drawn, weights.shape)
    corner = np.clip(np.subtract(center, side // 2), 0, np.subtract(weights.shape, side).clip(0))
    box = tuple(slice(start, start + side) for start in corner)
    return field[0][box], field[1][box]


def zoomed(field: Field, zoom: float, stretch: float = 1) -> Field:
    """The field at another magnification, and so many times as tall for its width."""
    values = transform.rescale(field[0], (zoom * stretch**0.6, zoom / stretch**0.4), mode="edge")
    return values, resized_labels(field[1], values.shape)


def smooth(shape: tuple[int, ...], width: float) -> np.ndarray:
    """Noise with a standard deviation of 1, whose grains are about so wide."""
    values = ndimage.gaussian_filter(random.normal(size=shape), width, mode="wrap")
    return (values - values.mean()) / values.std()


def relit(field: Field) -> Field:
    """Nuclei near 1 on a glowing ground, with some of: a rim, uneven light, debris and gaps."""
    values, labels = field
    shape, ground = values.shape, between(0.05, 4)
    y, x = np.indices(shape) - random.uniform(0, shape)[:, None, None]
    light = np.ones(shape)
    if chance(0.3):  # no cell grows beyond the rim
        radius, angle = between(100, 1000), random.uniform(0, 2 * np.pi)
        inside = np.hypot(y - radius * np.sin(angle), x - radius * np.cos(angle)) < radius + 20
        light = ndimage.gaussian_filter(np.where(inside, 1, between(0.02, 0.4)), between(0.5, 8))
        values, labels = values * inside, labels * inside
    values = (values + ground) * light
    if chance(0.6):
        values *= np.exp(smooth(shape, between(25, 100)) * random.uniform(0, 0.3) / (1 + ground))
    for _ in range(random.poisson(1.5) * chance(0.4)):  # dust and bubbles
        distance = np.hypot(*(np.indices(shape) - random.uniform(0, shape)[:, None, None]))
        shadow = ndimage.gaussian_filter(1.0 * (distance < between(2, 25)), between(0.7, 4))
        values *= 1 - random.uniform(0.2, 1) * shadow * ~ndimage.binary_dilation(labels)
    for _ in range(random.poisson(1.5) * chance(0.25)):  # fibers and scratches
        fiber = np.zeros(shape)
        ends = random.integers(0, shape, (3, 2)).ravel().tolist()
        fiber[draw.bezier_curve(*ends, 1, shape)] = random.uniform(-ground, 3)
        values += ndimage.gaussian_filter(fiber, between(0.5, 1.3))
    if chance(0.3):
        gaps = (abs(y) < between(1, 30) * chance(0.8)) | (abs(x) < between(1, 30) * chance(0.8))
        values, labels = np.where(gaps, np.nan, values), labels * ~gaps
    return values, labels


def recorded(field: Field, noise: float) -> Field:
    """Through a camera, and what is done to its pictures. What was not scanned, NaN, becomes 0."""
    values, labels = field
    grain = smooth(values.shape, between(0.4, 2.5) * chance(0.4))
    if chance(0.25):
        bands = random.normal(size=values.shape)
        grain += between(0.3, 2) * (bands[:, :1] if chance(0.7) else bands[:1])
    if chance(0.2):
        grain += (random.random(values.shape) < 1e-3) * random.uniform(5, 60, values.shape)
    levels = max(between(0.25, 30) / noise, 20)  # in a nucleus; the noise may be under one level
    values = np.nan_to_num(np.rint((values + noise * grain) * levels + random.random())).clip(0)
    if values.max() < 256 and chance(0.4):
        picture = Image.fromarray(values.astype(np.uint8))
        picture.save(file := io.BytesIO(), "JPEG", quality=int(random.integers(50, 95)))
        values = np.asarray(Image.open(file))
    return values, labels


def variants(image: np.ndarray, labels: np.ndarray) -> Iterator[Field]:
    """The fields that are made from one."""
    ground = np.median(image[labels == 0])
    field = (image - ground) / (np.percentile(image[labels > 0], 75) - ground), labels
    areas = np.bincount(labels.ravel())

    def some_nuclei(side: int, least: float, stretch: float = 1) -> Field:
        zoom = max(between(least, 1.3), min(6 / np.median(areas[1:]) ** 0.5, 1))
        return zoomed(window(field, round(side / zoom), labels > 0), zoom, stretch)

    yield some_nuclei(192, 0.45)
    yield some_nuclei(160, 0.7, between(1.3, 2.5))  # as in an epithelium
    yield recorded(relit(some_nuclei(160, 0.7)), between(0.005, 0.1))
    for side in (64, 96):
        values, ids = some_nuclei(side, 0.3)
        if chance(0.3):  # the gaps between crowded nuclei are no objects either
            values = np.maximum(values, values[::-1, ::-1])
        if chance(0.3):
            values = np.nan_to_num(recorded(relit((values, ids)), between(0.005, 0.1))[0])
        yield -values, 0 * ids

    haze = smooth((96, 96), between(8, 40)) * between(0.01, 0.2) * chance(0.4)
    bare = haze - haze.min(), np.zeros(haze.shape, int)
    empty = recorded(relit(bare) if chance(0.5) else (bare[0] + 0.3, bare[1]), between(0.005, 0.1))
    yield empty if chance(0.7) else zoomed((1.0 * empty[0], empty[1]), between(0.7, 2))


def empty_parts(image: np.ndarray, labels: np.ndarray) -> Iterator[Field]:
    """Squares far from any nucleus. Those that show something, such as tissue, come more often."""
    blurred = ndimage.gaussian_filter(image, 3)
    for side in (64, 96, 128):
        is_far = ~ndimage.maximum_filter(labels > 0, side + 16, mode="constant", cval=True)
        shown = ndimage.maximum_filter(blurred, side) - ndimage.minimum_filter(blurred, side)
        weights = is_far * np.clip(shown, 1, 10)
        for _ in range(min(math.ceil(weights.sum() / side**2 / 2), 24)):
            part = window((image, labels), side, weights)
            yield part if chance(0.8) else zoomed(part, between(max(48 / side, 0.5), 1))


def main(folder: tyro.conf.Positional[Path], output: tyro.conf.Positional[Path]) -> None:
    """Read `images/` and `masks/` of a folder, and write a dataset file."""
    fields, names = [], []
    for path in sorted((folder / "images").iterdir()):
        image = coloring.read_stacks(path)[0].pixels.mean(-1)
        labels = coloring.read_stacks(folder / "masks" / path.name)[0].pixels[..., 0].astype(int)
        # Twice, so that most crops are real ones, and the fullest fields give most of the rest.
        made = [(image, labels), (image, labels), *empty_parts(image, labels)]
        for _ in range(1 + len(np.unique(labels)) // 60):
            made += variants(image, labels)
        fields += made
        names += [path.name] * len(made)  # so that a split keeps them on one side
    images, truths = zip(*fields, strict=True)
    coloring.Dataset.from_arrays(images, truths, names=names, splitting="keep").save(output)


if __name__ == "__main__":
    tyro.cli(main)
