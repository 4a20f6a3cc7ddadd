"""Labeling whole images with a trained coloring agent."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.segmentation.views import (
    ENOUGH,
    LADDER,
    Evidence,
    Reading,
    Sizes,
    Survey,
    View,
    decided,
)
from agents.store.migrations import pads_channels
from agents.tasks.tiling import Reader, Recipe, joined_slices, tiled_instances
from jaxenv.coloring.intensity import as_bytes
from jaxenv.coloring.metrics import without_small
from jaxenv.coloring.objects import diameters, weighted_median
from jaxenv.coloring.rescaling import rescaled, resized_labels
from jaxenv.coloring.stacks import Channels, Stack, image_stack
from jaxenv.core.errors import InputError, check_positive, naming, remark
from jaxenv.io.axes import Note
from jaxenv.io.files import PathLike
from jaxenv.io.raster import from_array
from jaxenv.io.rasters import read_rasters

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_LARGEST_ZOOM = 8
_CLOSE_ENOUGH = 0.1
_SURVEYED_FRAMES, _SURVEYED_PIXELS = 16, 2**21
_WINDOWS = {2: 896, 3: 128}
_SMALLEST_SIDE = 16
_NUCLEAR = re.compile(
    r"dapi|hoechst|\bh33\d{3}|draq|sytox|to-?pro|propidium|h2b|nucblue|\bdna\b|\bnucle(i|us|ar)",
    re.IGNORECASE,
)


def segment(
    image: ArrayLike | Stack | PathLike,
    run: runs.Run | PathLike | None = None,
    *,
    tile: int | None = None,
    min_pixels: int | None = None,
    axes: str | None = None,
    channels: Channels = None,
    diameter: float | None = None,
    anisotropy: float | None = None,
    invert: bool | None = None,
) -> np.ndarray:
    """Label the instances in an image or volume of any size, or in each frame of a time-lapse.

    A 2D policy reads a volume slice by slice, and objects are joined by their overlap.

    Args:
        image: a file, a `coloring.Stack`, or an array (*space) or (*space, channels). Its values
            are scaled as the run's training images were.
        run: a `Run` on coloring, or its folder; by default the shipped policy, for
            fluorescent nuclei.
        tile: the longest side that the network reads at once; by default 512, or 128 in 3D.
        min_pixels: smaller instances become background; by default the run's.
        axes: such as "TYX" or "CYX", in place of what the file says.
        channels: which to read, by name or counted from 0; by default those that the run was
            trained on, or for the shipped policy the one that is named for a nuclear stain.
        diameter: the objects' usual width in pixels; by default it is estimated, once for all
            frames. The image is rescaled so that they look as large as in training.
        anisotropy: a voxel's depth over its width, in place of what the file says. A volume is
            rescaled to the proportions of the run's.
        invert: swap dark and bright. By default that is done for the shipped policy, if it finds
            far more nuclei that way.

    Returns:
        int32 (*frames, *space): instances from 1 in each frame, and 0 for background.
    """
    segmenter = Segmenter(run, tile, min_pixels, axes, channels, diameter, anisotropy, invert)
    (_, stack), *others = segmenter.read(image)
    if others:
        raise InputError(
            f"{image!s}: its positions differ in size; pass each of coloring.read_stacks"
        )
    note = functools.partial(remark, place=_name_of(image))
    labels = [frame.labels for frame in segmenter.frames(stack, note)]
    return np.reshape(labels, stack.pixels.shape[:-1])


class Found(NamedTuple):
    """One frame's result.

    Attributes:
        picture: uint8 (*space, channels), what the agent was shown, at the frame's own size.
        labels: int32 (*space).
        diameter: the objects' typical width in pixels; 0 if there are none.
        zoom: the factor on its sides at which the agent read it.
    """

    picture: np.ndarray
    labels: np.ndarray
    diameter: float
    zoom: float


class Segmenter:
    """`segment` in its steps, with the same arguments."""

    def __init__(
        self,
        run: runs.Run | PathLike | None,
        tile: int | None = None,
        min_pixels: int | None = None,
        axes: str | None = None,
        channels: Channels = None,
        diameter: float | None = None,
        anisotropy: float | None = None,
        invert: bool | None = None,
    ) -> None:
        self.run = runs.opened(runs.shipped("coloring") if run is None else run, "coloring")
        recipe = Recipe.of(runs.values_of(self.run))
        self.recipe, self._tile, self._axes, self._channels = recipe, tile, axes, channels
        self._min_pixels, self._anisotropy, self._zoom = min_pixels, anisotropy, 0.0
        is_shipped = self.run.fingerprint == runs.shipped("coloring").fingerprint if run else True
        self._invert, self._is_shipped = invert if is_shipped else bool(invert), is_shipped
        self._reader = Reader(recipe, self.run.agent, self.run.policy)
        self._sizes = Sizes(*recipe.image_diameters) if recipe.image_diameters else None
        if tile is not None:
            check_positive(tile=tile)
        if anisotropy is not None:
            check_positive(anisotropy=anisotropy)
        if diameter is not None:
            check_positive(diameter=diameter)
            if not self.recipe.diameter:
                raise InputError(f"{self.run.label} did not note its objects' diameter")
            self._zoom = self.recipe.diameter / diameter
            if self._zoom > _LARGEST_ZOOM:
                least = self.recipe.diameter / _LARGEST_ZOOM
                raise InputError(f"diameter must be at least {least:.3g} pixels, not {diameter}")

    def read(
        self, image: ArrayLike | Stack | PathLike, key: str | None = None, note: Note | None = None
    ) -> list[tuple[Stack, Stack]]:
        """The stacks of a file or an array: whole, and with the channels that the agent reads."""
        recipe, is_file = self.recipe, isinstance(image, str | os.PathLike)
        name = _name_of(image)
        note = note or functools.partial(remark, place=name)
        count = recipe.image_channels if self._channels is None and not recipe.channels else None
        rasters = read_rasters(Path(str(image)), note, key=key) if is_file else []
        with naming(name):
            if isinstance(image, Stack):
                stacks = [image]
            elif is_file:
                stacks = [
                    image_stack(r, self._axes, note, recipe.image_axes, count) for r in rasters
                ]
            else:  # an array's axes are the caller's own
                raster = from_array(np.asarray(image))
                stacks = [image_stack(raster, self._axes, lambda _: None, recipe.image_axes, count)]
            pairs, refusals = [], []
            for stack in stacks:
                try:
                    pairs.append((self._calibrated(stack), self._suited(stack, note)))
                except InputError as error:
                    refusals.append((" ".join(stack.position_names[:1]), error))
            if not pairs:
                raise refusals[0][1]
        for series, cause in refusals:
            note(f"its series {series}".strip() + f" is left out: {cause}")
        return pairs

    def picture(self, frame: np.ndarray) -> np.ndarray:
        """uint8 (*space, channels): what the agent sees of one of a stack's frames."""
        wanted, rule = self.recipe.image_channels, self.recipe.intensity
        if frame.shape[-1] > wanted:
            if rule == "range":
                frame = np.rint(as_bytes(frame, rule) @ _LUMA).astype(np.uint8)
            else:
                frame = frame @ _LUMA
        return np.broadcast_to(as_bytes(frame, rule), (*frame.shape[:-1], wanted))

    @property
    def guesses(self) -> bool:
        """Whether the polarity or the size is left to the policy."""
        return bool(self._sizes) and (self._invert is None or not self._zoom)

    def survey(self, stack: Stack) -> Survey:
        """What the policy finds in a sample of a stack from `read`, in each view that is open."""
        size = stack.calibration
        kind = repr(
            (stack.frames.shape[1:], stack.pixels.dtype.name, size[:4], stack.channel_names)
        )
        if not (self.guesses and (sizes := self._sizes)):
            return Survey(kind, Evidence(), Evidence())
        samples = _samples(stack, self.recipe.image_axes)

        shortest = min(samples[0].shape[-3:-1])
        zooms = [zoom for zoom in LADDER if zoom == 1 or zoom * shortest >= _SMALLEST_SIDE]
        zooms = [self._zoom, self._zoom / 2] if self._zoom else zooms

        def best(inverted: bool, zooms: Sequence[float]) -> Evidence:
            if self._invert not in (None, inverted):
                return Evidence()
            pictures = (self.picture(_inverse(each) if inverted else each) for each in samples)
            glance = self._reader.glance
            return sizes.evidence(
                zooms, [[self._at(z, p, stack, glance) for z in zooms] for p in pictures]
            )

        upright = best(False, zooms)
        # The first zoom is most of the work, and only tiny dark objects need it.
        is_clear = upright.objects >= ENOUGH and len(zooms) > 2
        return Survey(kind, upright, best(True, zooms[is_clear:]))

    def views(self, surveys: Sequence[Survey]) -> list[View]:
        """How to show each of the stacks that these surveys are of."""
        return [
            View(
                inverted if self._invert is None else self._invert,
                self._zoom or (self._sizes.zoom_for(diameter) if self._sizes else 1),
            )
            for inverted, diameter in decided(surveys)
        ]

    def frames(self, stack: Stack, note: Note, view: View | None = None) -> Iterator[Found]:
        """The result for each frame of a stack from `read`. By default it decides its own view."""
        inverted, zoom = view or self.views([self.survey(stack)])[0]
        if inverted and self._invert is None:
            note("its nuclei are dark on a bright ground, so it is inverted; --invert changes that")
        for picture in map(self.picture, _inverse(stack.frames) if inverted else stack.frames):
            labels, widths = self._at(zoom, picture, stack, self._reader.colors)
            yield Found(picture, labels, weighted_median(widths), zoom)

    def _at(
        self,
        zoom: float,
        picture: np.ndarray,
        stack: Stack,
        color: Callable[[np.ndarray], np.ndarray],
    ) -> Reading:
        """Where a volume is read in slices, the diameters are those in the slices."""
        recipe, least = self.recipe, self._min_pixels
        zooms = zoom * np.array([self._deeper(stack), 1, 1])[-recipe.image_axes :]
        least = round(recipe.min_pixels / zooms.prod()) if least is None else least

        def instances(part: np.ndarray) -> np.ndarray:
            zoomed = rescaled(part, zooms * recipe.zoom)
            found = tiled_instances(zoomed, color, self._tile, self._reader.in_pieces)
            return without_small(resized_labels(found, part.shape[:-1]), least)

        if picture.ndim - 1 > recipe.image_axes:
            slices = list(map(instances, picture))
            widths = np.hstack([*map(diameters, slices)])
            return Reading(without_small(joined_slices(slices), 1), widths)
        depth = recipe.anisotropy * zooms[0] / zoom if recipe.image_axes == 3 else 1
        return Reading(labels := instances(picture), diameters(labels, depth))

    def _calibrated(self, stack: Stack) -> Stack:
        if self._anisotropy is None:
            return stack
        size = stack.calibration._replace(z=self._anisotropy * (stack.calibration.x or 1))
        return dataclasses.replace(stack, calibration=size)

    def _deeper(self, stack: Stack) -> float:
        """The factor on a volume's depth. It is left alone where it is nearly right, or unknown."""
        given, trained = self._anisotropy or stack.calibration.anisotropy, self.recipe.anisotropy
        deeper = given / trained if given and trained else 1
        return 1 if abs(math.log(deeper)) < _CLOSE_ENOUGH else deeper

    def _suited(self, stack: Stack, note: Note) -> Stack:
        recipe, chosen = self.recipe, self._channels
        if stack.dims < recipe.image_axes:
            flag = "; --axes ZYX takes frames as depth" * (len(stack.axes) > 2)
            raise InputError(f"{self.run.label} was trained in 3D, but this is 2D{flag}")
        if chosen is None and recipe.channels:
            with contextlib.suppress(InputError):  # then the file holds only those
                chosen = [k for each in recipe.channels for k in stack.channel_indices(each)]
        stains = [k for k, name in enumerate(stack.channel_titles) if _NUCLEAR.search(name)]
        if chosen is None and self._is_shipped and len(stack.channel_names) > len(stains) == 1:
            chosen, stain = stains, stack.channel_titles[stains[0]]
            note(f"its channel {stain} is read, as a nuclear stain; --channels changes that")
        stack = stack.with_channels(chosen, note)
        count, wanted = stack.pixels.shape[-1], recipe.image_channels
        if pads_channels(self.run.config) and wanted == 3 and count in (2, 4):
            note(f"its {count} channels are read as three, as this run's own images were")
            padded = np.concatenate([stack.pixels, 0 * stack.pixels[..., :1]], -1)
            return dataclasses.replace(stack, pixels=padded[..., :3])
        if (count, wanted) == (1, 3):
            note("it is gray, and the agent reads three channels, so it is repeated")
        elif (count, wanted) == (3, 1) and stack.is_color:
            note("it is in color, and the agent reads gray; --channels picks one color instead")
        elif count != wanted:
            listed = f": {stack.channel_list}" if stack.channel_names else ", counted from 0"
            raise InputError(
                f"it has {count} channels, but {self.run.label} reads {wanted}; choose with "
                f"--channels{listed}"
            )
        return stack


def _name_of(image: object) -> object:
    return image if isinstance(image, str | os.PathLike) else "the image"


def _inverse(pixels: np.ndarray) -> np.ndarray:
    return pixels.max() - pixels if pixels.dtype.kind == "f" else ~pixels


def _samples(stack: Stack, dims: int) -> list[np.ndarray]:
    """From frames that are spread evenly, the window or the slice whose values vary most."""
    space = stack.frames.shape[1:-1]
    sides = np.minimum(space, [1] * (stack.dims - dims) + [_WINDOWS[dims]] * dims)
    starts = (
        np.linspace(0, n - k, -(-n // k), dtype=int) for n, k in zip(space, sides, strict=True)
    )
    windows = [tuple(map(slice, at, at + sides)) for at in itertools.product(*starts)]
    count = min(len(stack.frames), _SURVEYED_FRAMES, max(_SURVEYED_PIXELS // sides.prod(), 2))
    frames = (stack.frames[i] for i in np.linspace(0, len(stack.frames) - 1, count, dtype=int))
    chosen = (max((frame[window] for window in windows), key=np.std) for frame in frames)
    return [each.reshape(*sides[-dims:], -1) for each in chosen]
