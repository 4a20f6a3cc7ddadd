"""Coloring whole images tile by tile, and joining the instances across the seams."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from agents.grouping.agent import ColoringAgent
from agents.training import Agent
from jaxenv import coloring
from jaxenv.coloring.metrics import SMALLEST_INSTANCE, shared_pixels, without_small
from jaxenv.coloring.rescaling import rescaled, resized_labels
from jaxenv.core.errors import check_positive, import_extra
from jaxenv.core.settings import among
from jaxenv.core.types import Json, Weights

_TILES = {2: 512, 3: 128}
_LARGEST_MARGIN = 48
_GRID = 32
_LEAST_IOU = 0.25
_BAND = 4  # beside a seam; nearer its own edge a tile sees too little to be trusted


class Recipe(NamedTuple):
    """How a policy's training images were prepared, and how large their objects were.

    Attributes:
        settings: those of its `Params`.
        zoom: the factor on an image's sides that shows a fine-tuned policy objects of its own size.
    """

    settings: Json
    image_axes: int = 2
    image_channels: int = 1
    intensity: str = "range"
    channels: tuple[int | str, ...] | None = None
    anisotropy: float = 1
    diameter: float | None = None
    image_diameters: tuple[float, ...] | None = None
    min_pixels: int = SMALLEST_INSTANCE
    zoom: float = 1

    @classmethod
    def of(cls, values: Json) -> Recipe:
        """From what a run stores."""
        settings = among(values, coloring.Rules, coloring.Weights)
        settings["preset"] = "leaves" if values.get("preset") == "leaves" else "cremi"
        return cls(settings, **{k: values[k] for k in cls._fields if values.get(k) is not None})

    def params(self, dataset: coloring.Dataset) -> coloring.Params:
        """Parameters that take a dataset's images whole."""
        settings: Json = self.settings | {"warm_start_steps": 0, "max_instances": None}
        return coloring.Params(dataset, dataset.shapes.max(0).tolist(), **settings)


class Reader(NamedTuple):
    """A trained agent on uint8 (*space, channels) pictures that fit one tile."""

    recipe: Recipe
    agent: Agent
    policy: Weights

    @property
    def grouping(self) -> ColoringAgent | None:
        """The agent, if it groups the pixels from one reading."""
        return self.agent if isinstance(self.agent, ColoringAgent) and self.agent.groups else None

    @property
    def in_pieces(self) -> bool:
        """Whether its `colors` number objects that need not be connected."""
        return bool(self.grouping and self.grouping.reach)

    def instances(
        self, picture: np.ndarray, color: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """`tiled_instances` of a picture of any size, at the agent's zoom; by default its own."""
        zoomed, in_pieces = rescaled(picture, self.recipe.zoom), self.in_pieces and not color
        found = tiled_instances(zoomed, color or self.colors, in_pieces=in_pieces)
        return resized_labels(found, picture.shape[:-1])

    def colors(self, picture: np.ndarray) -> np.ndarray:
        """The colors (*space) that its episode ends with, or other numbers that part as they do."""
        padded, params = self._padded(picture)
        if not (agent := self.grouping):
            return _cut(_play(self.agent, self.policy, params), picture)
        return agent.objects(_cut(self._logits(padded, params), picture), params.settings)

    def glance(self, picture: np.ndarray) -> np.ndarray:
        """`colors` for a first look, at a size where the policy may be certain of nothing.

        It reads the picture once, and in 2D padded to one of a few squares.
        """
        reader, space = self, picture.shape[:-1]
        if agent := self.grouping:
            reader = self._replace(
                agent=dataclasses.replace(agent, test_time_augmentation=False, certain=0.0)
            )
        side = max(2 ** (max(space) - 1).bit_length(), 2 * _GRID)
        edges = [(0, (side - own) * (len(space) == 2)) for own in space]
        return _cut(reader.colors(np.pad(picture, [*edges, (0, 0)], mode="symmetric")), picture)

    def logits(self, picture: np.ndarray) -> np.ndarray:
        """float32 (*space, outputs), of a `grouping` agent."""
        return _cut(self._logits(*self._padded(picture)), picture)

    def _logits(self, padded: np.ndarray, params: coloring.Params) -> np.ndarray:
        assert isinstance(self.agent, ColoringAgent)
        images = padded[None] / np.float32(255)
        return np.asarray(self.agent.logits(self.policy, images, params.settings))[0]

    def _padded(self, picture: np.ndarray) -> tuple[np.ndarray, coloring.Params]:
        """Rounding the size up lets images of many sizes share a few compiled programs."""
        edges = [*((0, -side % _GRID) for side in picture.shape[:-1]), (0, 0)]
        padded = np.pad(picture, edges, mode="symmetric")
        shapes = np.array([padded.shape[:-1]], np.int32)
        return padded, self.recipe.params(coloring.Dataset(padded[None], shapes, None, None, ("",)))


def _cut(values: jax.Array | np.ndarray, picture: np.ndarray) -> np.ndarray:
    return np.asarray(values)[tuple(map(slice, picture.shape[:-1]))]


def tiled_instances(
    picture: np.ndarray,
    color: Callable[[np.ndarray], np.ndarray],
    tile: int | None = None,
    in_pieces: bool = False,
) -> np.ndarray:
    """int32 (*space): instances from `color(tile) -> colors`, joined across the tiles' seams.

    Tiles overlap, and each pixel takes its label from the tile in whose middle it lies. Two tiles
    may color one object differently, so a new piece joins an earlier one where they share most of
    what the smaller of them has along the seam. With `in_pieces`, a color is one instance even
    where it is not connected.
    """
    space = picture.shape[:-1]
    tile = _TILES[len(space)] if tile is None else tile
    check_positive(tile=tile)
    labels, count, joins = np.zeros(space, np.int32), 0, []
    for spans in itertools.product(*(_spans(side, tile) for side in space)):
        window, middle = zip(*spans, strict=True)
        inner = tuple(slice(m.start - w.start, m.stop - w.start) for w, m in spans)
        pieces = (without_small if in_pieces else coloring.instances)(color(picture[window]), 1)
        band = tuple(slice(max(each.start - _BAND, 0), each.stop + _BAND) for each in inner)
        earlier, pieces_here, shared = shared_pixels(labels[window][band], pieces[band])
        same = 2 * shared > np.minimum(_totals(earlier, shared), _totals(pieces_here, shared))
        joins.append(np.stack([earlier[same], pieces_here[same] + count]))
        labels[middle] = np.where(pieces[inner] > 0, pieces[inner] + count, 0)
        count += int(pieces.max())
    return _united(labels, joins, count)


def joined_slices(slices: Iterable[np.ndarray]) -> np.ndarray:
    """int32 (depth, height, width), from each slice's instances, numbered from 1.

    Two in neighboring slices are one object if each overlaps the other most, and enough.
    """
    labels, count, joins = [], 0, [np.zeros((2, 0), int)]
    for own in slices:
        labels.append(np.where(own > 0, own + count, 0))
        count += int(own.max())
    for above, below in itertools.pairwise(labels):
        *ends, shared = shared_pixels(above, below)
        areas = [np.bincount(a.ravel())[end] for a, end in zip((above, below), ends, strict=True)]
        same = shared >= _LEAST_IOU * (sum(areas) - shared)
        for end in ends:
            np.maximum.at(most := np.zeros(count + 1, int), end, shared)
            same &= shared == most[end]
        joins.append(np.stack(ends)[:, same])
    return _united(np.stack(labels), joins, count)


def _united(labels: np.ndarray, joins: list[np.ndarray], count: int) -> np.ndarray:
    """The labels, up to `count`, with one number for those that (2, pairs) arrays join."""
    sparse, pairs = import_extra("scipy.sparse", "coloring"), np.concatenate(joins, axis=1)
    graph = sparse.coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count + 1,) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1][labels]


def _totals(owners: np.ndarray, shared: np.ndarray) -> np.ndarray:
    return np.bincount(owners, shared)[owners]


def _spans(length: int, tile: int) -> list[tuple[slice, slice]]:
    """Along one axis: what each tile reads, and the part of it that is kept."""
    if length <= tile:
        return [(slice(0, length),) * 2]
    margin = min(tile // 6, _LARGEST_MARGIN)
    # On the network's own grid, a tile gives the same logits as the whole image.
    grid = min(_GRID, 2 ** (max(margin, 1).bit_length() - 1))
    # As few tiles as will do, and then no larger than they need be.
    count = -(-(length - 2 * margin) // ((tile - 2 * margin) // grid * grid))
    stride = -(-(length - 2 * margin) // (count * grid)) * grid
    tile = min(tile, stride + 2 * margin + -(stride + 2 * margin) % (2 * grid))
    last = length - tile + (tile - length) % grid
    starts = [*range(0, last, (tile - 2 * margin) // grid * grid), last]
    seams = [0, *((a + tile + b) // 2 for a, b in itertools.pairwise(starts)), length]
    return [(slice(s, s + tile), slice(*seams[i : i + 2])) for i, s in enumerate(starts)]


@functools.partial(jax.jit, static_argnums=0)
def _play(agent: Agent, policy: Weights, params: coloring.Params) -> jax.Array:
    return agent.play(policy, jax.random.key(0), params, index=0)[0].colors
