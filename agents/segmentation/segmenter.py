"""Labeling whole images with a trained coloring agent."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.tasks.coloring import ColoringTask
from agents.tasks.tiling import Reader, joined_slices, tiled_instances
from jaxenv.coloring.intensity import as_bytes, has_dark_objects
from jaxenv.coloring.metrics import without_small
from jaxenv.coloring.objects import typical_diameter
from jaxenv.coloring.rescaling import rescaled, resized_labels
from jaxenv.coloring.stacks import Channels, Stack, image_stack
from jaxenv.core.errors import InputError, check_positive, naming, remark
from jaxenv.io.axes import Note
from jaxenv.io.files import PathLike
from jaxenv.io.rasters import from_array, read_rasters

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_LARGEST_ZOOM = 8
_CLOSE_ENOUGH = 0.1
_MOST_PASSES = 3
_NEAR = 1.5  # training changes the scale by about this much
_LARGEST_ESTIMATE = 2.0  # so that a field of specks is not blown up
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
        diameter: the objects' usual width in pixels; by default it is estimated for each frame. The
            image is rescaled so that they look as large as in training.
        anisotropy: a voxel's depth over its width, in place of what the file says. A volume is
            rescaled to the proportions of the run's.
        invert: swap dark and bright. By default that is done for the shipped policy, where the
            nuclei are dark on a bright ground.

    Returns:
        int32 (*frames, *space): instances from 1 in each frame, and 0 for background.
    """
    segmenter = Segmenter(run, tile, min_pixels, axes, channels, diameter, anisotropy, invert)
    (_, stack), *others = segmenter.read(image)
    if others:
        raise InputError(
            f"{image!s}: its positions differ in size; pass each of coloring.read_stacks"
        )
    return np.reshape([frame.labels for frame in segmenter.frames(stack)], stack.pixels.shape[:-1])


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
        task = runs.task_of(self.run)
        assert isinstance(task, ColoringTask)
        self.task, self._tile, self._axes, self._channels = task, tile, axes, channels
        self._min_pixels, self._anisotropy, self._zoom = min_pixels, anisotropy, 0.0
        is_shipped = self.run.fingerprint == runs.shipped("coloring").fingerprint if run else True
        self._invert, self._is_shipped = invert if is_shipped else bool(invert), is_shipped
        self._color = Reader(task.inference_params, self.run.agent, self.run.policy).colors
        if tile is not None:
            check_positive(tile=tile)
        if anisotropy is not None:
            check_positive(anisotropy=anisotropy)
        if diameter is not None:
            check_positive(diameter=diameter)
            if not self.task.diameter:
                raise InputError(f"{self.run.label} did not note its objects' diameter")
            self._zoom = self.task.diameter / diameter
            if self._zoom > _LARGEST_ZOOM:
                least = self.task.diameter / _LARGEST_ZOOM
                raise InputError(f"diameter must be at least {least:.3g} pixels, not {diameter}")

    def read(
        self, image: ArrayLike | Stack | PathLike, key: str | None = None, note: Note | None = None
    ) -> list[tuple[Stack, Stack]]:
        """The stacks of a file or an array: whole, and with the channels that the agent reads."""
        task, is_file = self.task, isinstance(image, str | os.PathLike)
        name = image if is_file else "the image"
        note = note or functools.partial(remark, place=name)
        count = task.image_channels if self._channels is None and not task.channels else None
        rasters = read_rasters(Path(str(image)), note, key=key) if is_file else []
        with naming(name):
            if isinstance(image, Stack):
                stacks = [image]
            elif is_file:
                stacks = [image_stack(r, self._axes, note, task.image_axes, count) for r in rasters]
            else:  # an array's axes are the caller's own
                raster = from_array(np.asarray(image))
                stacks = [image_stack(raster, self._axes, lambda _: None, task.image_axes, count)]
            seen = [self._bright(self._suited(stack, note), note) for stack in stacks]
            return list(zip(map(self._calibrated, stacks), seen, strict=True))

    def picture(self, frame: np.ndarray) -> np.ndarray:
        """uint8 (*space, channels): what the agent sees of one of a stack's frames."""
        wanted, rule = self.task.image_channels, self.task.intensity
        if frame.shape[-1] > wanted:
            if rule == "range":
                frame = np.rint(as_bytes(frame, rule) @ _LUMA).astype(np.uint8)
            else:
                frame = frame @ _LUMA
        return np.broadcast_to(as_bytes(frame, rule), (*frame.shape[:-1], wanted))

    def frames(self, stack: Stack) -> Iterator[Found]:
        """The result for each frame of a stack from `read`.

        Without a diameter, a frame is read again at another size while the objects that were found
        are larger or smaller than those of nearly all the training images.
        """
        for picture in map(self.picture, stack.frames):
            found = self._at(self._zoom or 1, picture, stack)
            for _ in range(0 if self._zoom else _MOST_PASSES - 1):
                if (zoom := self._better_zoom(found)) is None:
                    break
                again = self._at(zoom, picture, stack)
                if not again.diameter:
                    break
                found = again
            yield found

    def _at(self, zoom: float, picture: np.ndarray, stack: Stack) -> Found:
        task, space = self.task, picture.shape[:-1]
        is_sliced = stack.dims > task.image_axes
        zooms = zoom * np.array([self._deeper(stack), 1, 1])[-task.image_axes :]
        least = self._min_pixels
        least = round(task.smallest / zooms.prod()) if least is None else least

        def instances(part: np.ndarray) -> np.ndarray:
            found = tiled_instances(rescaled(part, zooms * task.zoom), self._color, self._tile)
            return without_small(resized_labels(found, part.shape[:-1]), least)

        if not is_sliced:
            labels = instances(picture)
            depth = (task.anisotropy or 1) * zooms[0] / zoom if len(space) == 3 else 1
            return Found(picture, labels, typical_diameter(labels, depth), zoom)
        slices = list(map(instances, picture))
        apart = np.cumsum([0, *(each.max() for each in slices[:-1])])
        in_a_row = np.hstack(
            [(each > 0) * (each + n) for each, n in zip(slices, apart, strict=True)]
        )
        labels = without_small(joined_slices(slices), 1)
        return Found(picture, labels, typical_diameter(in_a_row), zoom)

    def _better_zoom(self, found: Found) -> float | None:
        """None where the objects looked as in training, or the run did not note their sizes."""
        if not (self.task.image_diameters and found.diameter):
            return None
        low, usual, high = self.task.image_diameters
        if min(low, usual / _NEAR) <= found.diameter * found.zoom <= max(high, usual * _NEAR):
            return None
        zoom = min(usual / found.diameter, _LARGEST_ESTIMATE)
        return zoom if abs(math.log(zoom / found.zoom)) > _CLOSE_ENOUGH else None

    def _bright(self, stack: Stack, note: Note) -> Stack:
        """The stack with its objects brighter than their ground. Its first frame decides."""
        if self._invert is None and has_dark_objects(stack.frames[0]):
            note("its nuclei are dark on a bright ground, so it is inverted; --invert changes that")
        elif not self._invert:
            return stack
        pixels = stack.pixels
        inverted = pixels.max() - pixels if pixels.dtype.kind == "f" else ~pixels
        return dataclasses.replace(stack, pixels=inverted)

    def _calibrated(self, stack: Stack) -> Stack:
        if self._anisotropy is None:
            return stack
        size = stack.calibration._replace(z=self._anisotropy * (stack.calibration.x or 1))
        return dataclasses.replace(stack, calibration=size)

    def _deeper(self, stack: Stack) -> float:
        """The factor on a volume's depth. It is left alone where it is nearly right, or unknown."""
        given, trained = self._anisotropy or stack.calibration.anisotropy, self.task.anisotropy
        deeper = given / trained if given and trained else 1
        return 1 if abs(math.log(deeper)) < _CLOSE_ENOUGH else deeper

    def _suited(self, stack: Stack, note: Note) -> Stack:
        task, chosen = self.task, self._channels
        if stack.dims < task.image_axes:
            flag = "; --axes ZYX takes frames as depth" * (len(stack.axes) > 2)
            raise InputError(f"{self.run.label} was trained in 3D, but this is 2D{flag}")
        if chosen is None and task.channels:
            with contextlib.suppress(InputError):  # then the file holds only those
                chosen = list(map(stack.channel_index, task.channels))
        stains = [k for k, name in enumerate(stack.channel_names) if _NUCLEAR.search(name)]
        if chosen is None and self._is_shipped and len(stack.channel_names) > len(stains) == 1:
            chosen, stain = stains, stack.channel_names[stains[0]]
            note(f"its channel {stain} is read, as a nuclear stain; --channels changes that")
        stack = stack.with_channels(chosen, note)
        count, wanted = stack.pixels.shape[-1], task.image_channels
        if self.run.config["format_version"] == 1 and wanted == 3 and count in (2, 4):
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
