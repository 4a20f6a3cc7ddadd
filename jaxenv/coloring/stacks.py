"""The one reader of microscopy: from a file or an array to frames with known axes."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from jaxenv.core.errors import InputError, naming, remark
from jaxenv.io import axes as letters
from jaxenv.io.axes import CHANNELS, COLORS, FRAMES, SPACE, Note
from jaxenv.io.calibration import Calibration
from jaxenv.io.files import PathLike
from jaxenv.io.raster import Raster
from jaxenv.io.rasters import read_rasters

Channels = int | str | Sequence[int | str] | None
_SHORTEST_WAVELENGTH = 300  # channels are often named by theirs, as in "Alexa 488"


@dataclass(frozen=True, eq=False, repr=False)
class Stack:
    """Images or volumes of one size, from one file. Get them from `read_stacks`.

    Attributes:
        pixels: (*frames, *space, channels), in the file's own dtype.
        axes: their letters, without the channels': any of P (positions), T (time) and Z, then YX.
        is_color: the channels are red, green and blue.
        alpha: a last channel holds transparency.
        calibration: a pixel's size `x`, `y` and `z` in its `unit`, and the `seconds` a frame.
        channel_names: one for each channel, or none.
        channel_aliases: likewise, another name that the file has for it, such as its dye.
        position_names: the name of the scene, series or well at each position, or none.
    """

    pixels: np.ndarray
    axes: str
    is_color: bool = False
    alpha: bool = False
    calibration: Calibration = field(default_factory=Calibration)
    channel_names: tuple[str, ...] = ()
    channel_aliases: tuple[str, ...] = ()
    position_names: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Stack({self.axes}C {self.pixels.shape}, {self.pixels.dtype})"

    @property
    def dims(self) -> int:
        """2 for images, and 3 for volumes."""
        return 2 + ("Z" in self.axes)

    @property
    def frames(self) -> np.ndarray:
        """(frames, *space, channels): each is an image of its own."""
        return self.pixels.reshape(-1, *self.pixels.shape[-self.dims - 1 :])

    @property
    def channel_titles(self) -> list[str]:
        """Each channel's name with any other that it has; none if they have no names."""
        pairs = itertools.zip_longest(self.channel_names, self.channel_aliases)
        return [name + f" ({other})" * (other not in (None, "", name)) for name, other in pairs]

    @property
    def channel_list(self) -> str:
        """Its channels in words, for a message."""
        named = ", ".join(f"{k} is {t or 'unnamed'}" for k, t in enumerate(self.channel_titles))
        return named or f"--channels counts from 0 to {self.pixels.shape[-1] - 1} here"

    def channel_indices(self, channel: int | str) -> list[int]:
        """From a position, a name or a part of one. A channel in color has three."""
        if isinstance(channel, int) and channel < self.pixels.shape[-1]:
            return [channel]
        wanted, found = str(channel).casefold(), list[int]()
        whole = {wanted, *(f"{wanted} {color}" for color in COLORS)}
        for names in (self.channel_names, self.channel_aliases):
            found = found or [k for k, name in enumerate(names) if name.casefold() in whole]
        if isinstance(channel, str) or channel >= _SHORTEST_WAVELENGTH:
            for names in (self.channel_names, self.channel_aliases):
                found = found or [k for k, name in enumerate(names) if wanted in name.casefold()]
        if len(found) != 1 and not self._is_one_picture(found):
            some = "more than one" if found else "no"
            raise InputError(f"it has {some} channel {channel}; {self.channel_list}")
        return found

    def _is_one_picture(self, channels: list[int]) -> bool:
        """Whether these are the red, green and blue of a color camera."""
        if self.is_color or not self.channel_names:
            return self.is_color and channels == [0, 1, 2]
        stem = self.channel_names[channels[0]].rpartition(" ")[0] if channels else ""
        return [self.channel_names[k] for k in channels] == [f"{stem} {each}" for each in COLORS]

    def with_channels(self, channels: Channels, note: Note) -> Stack:
        """The chosen channels; by default all but transparency, and one for gray saved as RGB."""
        count = self.pixels.shape[-1]
        if channels is not None:
            chosen = [k for each in checked_channels(channels) for k in self.channel_indices(each)]
            pixels = self.pixels[..., chosen]
        else:
            if self.alpha and self.pixels[..., -1].min() < self.pixels[..., -1].max():
                every = " ".join(map(str, range(count)))
                note(f"its transparency is left out; for a stain, pass --channels {every}")
            pixels = self.pixels[..., : count - self.alpha]
            if self.is_color and pixels.shape[-1] == 3 and (pixels == pixels[..., :1]).all():
                pixels = pixels[..., :1]
            chosen = list(range(pixels.shape[-1]))
        names, aliases = (
            each and tuple(each[k] for k in chosen)
            for each in (self.channel_names, self.channel_aliases)
        )
        return dataclasses.replace(
            self,
            pixels=pixels,
            is_color=self._is_one_picture(chosen),
            alpha=False,
            channel_names=names,
            channel_aliases=aliases,
        )


def read_stacks(
    path: PathLike, *, axes: str | None = None, channels: Channels = None, key: str | None = None
) -> list[Stack]:
    """Read an image file of any kind. It gives one stack, unless its positions differ in size.

    Args:
        path: the file.
        axes: such as "TYX" or "ZCYX", in place of what the file says. P is positions or wells.
        channels: which to keep, by name or counted from 0.
        key: the array to read from an HDF5 file; by default "raw".
    """
    note = functools.partial(remark, place=path)
    rasters = read_rasters(Path(path), note, key=key)
    with naming(path):
        return [image_stack(r, axes, note).with_channels(channels, note) for r in rasters]


def image_stack(
    raster: Raster,
    axes: str | None,
    note: Note,
    dims: int | None = None,
    channels: int | None = None,
) -> Stack:
    """An image without labels. A model's `dims` and `channels` settle axes that have no name."""
    if axes is not None:
        return _arranged(_shown(raster._replace(axes=_given(raster, axes))))
    raster = _squeezed(raster)
    if raster.maybe_color and dims != 3 and raster.values.ndim == 3:
        note(letters.guess_note("CYX"))
        return _arranged(_shown(raster._replace(axes="SYX")))
    known = "???" if dims == 3 and raster.axes == "??S" else raster.axes
    named = letters.guessed(raster.values.shape, known, note, dims, channels)
    return _arranged(_shown(raster._replace(axes=named)))


def labeled_stacks(
    image: Raster, labels: Raster, axes: str | None, note: Note
) -> tuple[Stack, Stack]:
    """An image and its labels, with the same axes. Each settles what the other does not name."""
    if axes is not None:
        image = image._replace(axes=_given(image, axes))
    image, labels = _squeezed(image), _squeezed(labels)
    shape, other = image.values.shape, labels.values.shape
    is_narrow = labels.axes[-1] != "S" and shape == other and axes is None
    if "?" in image.axes or (is_narrow and image.axes[-1] == "S"):
        known = labels.axes if "C" not in labels.axes else "?" * len(other)
        is_plain = set(known) == {"?"} and len(known) < 4
        named = SPACE[-len(known) :] if is_plain else letters.guessed(other, known, note)
        covered = letters.without_channels(other, named)
        unnamed = image.axes.replace("S", "?")
        if found := letters.fitted(shape, unnamed, *covered, "C"):
            if len(found) > 2 and ("?" in known or "C" in found) and image.axes != "??S":
                note(letters.guess_note(found))
            is_color = found[-1] == "C" and image.axes[-1] == "S"
            image = image._replace(axes=found[:-1] + "S" if is_color else found)
        else:
            image = image._replace(axes=letters.guessed(shape, image.axes, note))
    found = letters.fitted(other, labels.axes, *letters.without_channels(shape, image.axes), "S")
    if found is None or ("S" in found and other[found.index("S")] > 4):
        raise InputError(
            f"the image has shape {shape}, read as {image.axes}, but its labels {other}; if that "
            "is not how its axes lie, name them with --axes"
        )
    if "S" in found and labels.axes[found.index("S")] != "S":
        note("the labels' extra axis is read as colors; if it is not, name the axes with --axes")
    return _arranged(_shown(image)), _arranged(labels._replace(axes=found))


def checked_channels(channels: int | str | Sequence[int | str]) -> tuple[int | str, ...]:
    """Distinct names, or whole numbers from 0. Digits are a number."""
    listed = np.atleast_1d(np.array(channels, object))
    chosen = tuple(int(each) if str(each).isdecimal() else each for each in listed)
    is_valid = all(
        (isinstance(each, str) and each) or (type(each) is int and each >= 0) for each in chosen
    )
    if not (chosen and is_valid) or len(set(chosen)) < len(chosen):
        raise InputError(f"channels must be distinct whole numbers from 0 or names, not {channels}")
    return chosen


def _given(raster: Raster, axes: str) -> str:
    return letters.as_given(raster.values.shape, raster.axes, letters.checked_axes(axes))


def _squeezed(raster: Raster) -> Raster:
    """Without axes of length 1, but for those of the plane."""
    shape, axes = raster.values.shape, raster.axes
    plane = [i for i, a in enumerate(axes) if a in "YX"] or range(len(axes.rstrip("S")))[-2:]
    kept = [i for i, length in enumerate(shape) if length > 1 or i in plane]
    values = raster.values.reshape([shape[i] for i in kept])
    return raster._replace(values=values, axes="".join(axes[i] for i in kept))


def _shown(raster: Raster) -> Raster:
    """The values that a viewer shows."""
    values = raster.values
    if raster.palette is not None and "C" not in raster.axes:
        return raster._replace(values=raster.palette[values], axes=raster.axes + "S")
    if raster.white is not None:
        return raster._replace(values=~values if values.dtype == bool else raster.white - values)
    return raster


def _arranged(raster: Raster) -> Stack:
    groups = {
        name: [i for i, letter in enumerate(raster.axes) if letter in name]
        for name in (*FRAMES, *SPACE, CHANNELS)
    }
    sides = {k: math.prod(raster.values.shape[i] for i in each) for k, each in groups.items()}
    kept = [name for name, side in sides.items() if side > 1 or name in ("Y", "X", CHANNELS)]
    pixels = raster.values.transpose([i for each in groups.values() for i in each])
    pixels = pixels.reshape([sides[name] for name in kept])
    pixels = pixels.astype(pixels.dtype.newbyteorder("="), copy=False)
    alpha = raster.alpha and raster.axes[-1] in CHANNELS and sides[CHANNELS] > 1
    is_color = "S" in raster.axes and sides[CHANNELS] - alpha == 3
    names, aliases, positions = (
        each * (len(each) == sides[axis] and any(each))
        for each, axis in (
            (raster.channel_names, CHANNELS),
            (raster.channel_aliases, CHANNELS),
            (raster.position_names, "P"),
        )
    )
    described = raster.calibration, names, names and aliases, positions
    return Stack(pixels, "".join(kept[:-1]), is_color, alpha, *described)
