"""Labeling whole images with a trained coloring agent."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from agents import runs
from agents.tasks.coloring import ColoringTask
from agents.tasks.tiling import Reader, tiled_instances
from jaxenv.coloring.intensity import as_bytes, has_dark_objects
from jaxenv.coloring.metrics import without_small
from jaxenv.coloring.rescaling import rescaled, resized_labels
from jaxenv.coloring.stacks import Channels, Stack, image_stack
from jaxenv.core.errors import InputError, check_positive, naming, remark
from jaxenv.io.axes import Note
from jaxenv.io.files import PathLike
from jaxenv.io.rasters import from_array, read_rasters

_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_LARGEST_ZOOM = 8
_CLOSE_ENOUGH = 0.1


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

    Args:
        image: a file, a `coloring.Stack`, or an array (*space) or (*space, channels). Its values
            are scaled as the run's training images were.
        run: a `Run` on coloring, or its folder; by default the shipped policy, for
            fluorescent nuclei.
        tile: the longest side that the network reads at once; by default 512, or 128 in 3D.
        min_pixels: smaller instances become background; by default the run's.
        axes: such as "TYX" or "CYX", in place of what the file says.
        channels: which to read, counted from 0; by default those that the run was trained on.
        diameter: the objects' usual width in pixels. The image is rescaled so that they look as
            large as in training, and the labels are scaled back.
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
    return segmenter.labels(stack)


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
        self._min_pixels, self._anisotropy, self._zoom = min_pixels, anisotropy, 1.0
        is_shipped = self.run.fingerprint == runs.shipped("coloring").fingerprint if run else True
        self._invert = invert if is_shipped else bool(invert)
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
        self, image: ArrayLike | Stack | PathLike, key: str | None = None
    ) -> list[tuple[Stack, Stack]]:
        """The stacks of a file or an array: whole, and with the channels that the agent reads."""
        task, is_file = self.task, isinstance(image, str | os.PathLike)
        name = image if is_file else "the image"
        note = functools.partial(remark, place=name)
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

    def labels(self, stack: Stack) -> np.ndarray:
        """int32 (*frames, *space) for a stack from `read`."""
        color = Reader(self.task.inference_params, self.run.agent, self.run.policy).colors
        labels = np.empty(stack.frames.shape[:-1], np.int32)
        space, zooms = labels.shape[1:], self._zooms(stack)
        least = self._min_pixels
        least = round(self.task.smallest / zooms.prod()) if least is None else least
        for i, frame in enumerate(stack.frames):
            seen = rescaled(self.picture(frame), zooms * self.task.zoom)
            found = tiled_instances(seen, color, self._tile)
            labels[i] = without_small(resized_labels(found, space), least)
        return labels.reshape(stack.pixels.shape[:-1])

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

    def _zooms(self, stack: Stack) -> np.ndarray:
        """A factor for each axis. Depth is left alone where it is nearly right, or unknown."""
        given, trained = self._anisotropy or stack.calibration.anisotropy, self.task.anisotropy
        deeper = given / trained if given and trained else 1
        deeper = 1 if abs(math.log(deeper)) < _CLOSE_ENOUGH else deeper
        return self._zoom * np.array([deeper, 1, 1])[-stack.dims :]

    def _suited(self, stack: Stack, note: Note) -> Stack:
        task, chosen = self.task, self._channels
        if stack.dims != task.image_axes:
            flag = "TYX takes each slice alone" if stack.dims == 3 else "ZYX takes frames as depth"
            raise InputError(
                f"{self.run.label} was trained in {task.image_axes}D, but this is {stack.dims}D"
                + f"; --axes {flag}" * (len(stack.axes) > 2)
            )
        if chosen is None and task.channels and max(task.channels) < stack.pixels.shape[-1]:
            chosen = task.channels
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
            raise InputError(
                f"it has {count} channels, but {self.run.label} reads {wanted}; choose with "
                "--channels, counted from 0"
            )
        return stack
