"""How images are shown to a policy: the polarity and the size in which it finds the most."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxenv.coloring.metrics import shared_pixels
from jaxenv.coloring.objects import weighted_median

LADDER = (1, 1 / 2, 1 / 4, 1 / 8)
"""The zooms at which a policy is tried."""
_AUGMENTED = 1.35  # training changes the scale by up to this much
_NEAR = 1.5
_LARGEST_ZOOM = 2.0  # so that a field of specks is not blown up
_STEPS_AN_OCTAVE = 4  # coarse, so that one more image seldom changes the zoom of the others
_TO_INVERT = 2  # times the evidence
_UNCONFIRMED = 0.25  # what an object counts for that no other zoom finds
_SOME, ENOUGH = 0.6, 3.5  # objects: to be evidence at all, and to go against like images
_UNLIKE = 1.7  # times the diameter


class View(NamedTuple):
    """Whether dark and bright are swapped, and the factor on an image's sides."""

    inverted: bool
    zoom: float


class Evidence(NamedTuple):
    """What a policy found in one polarity, at the zoom where that was most.

    An object counts fully if a neighboring zoom finds the same one, and fragments seldom recur.

    Attributes:
        widths: the sum of the objects' diameters, in the image's pixels. By their count, specks
            would win, and by their area a clump would.
        diameter: the typical one.
        objects: how many.
    """

    widths: float = 0
    diameter: float = 0
    objects: float = 0


class Reading(NamedTuple):
    """A picture's int (*space) labels at one zoom, numbered from 1, and their diameters."""

    labels: np.ndarray
    diameters: np.ndarray


class Survey(NamedTuple):
    """One stack's evidence as it is and inverted. Like stacks have one `kind`."""

    kind: str
    upright: Evidence
    inverted: Evidence


class Sizes(NamedTuple):
    """A low, the median and a high diameter among a policy's training images."""

    low: float
    usual: float
    high: float

    @property
    def known(self) -> tuple[float, float]:
        """The diameters that it reads as they are. Its smallest are found better enlarged."""
        low = min(self.low * _AUGMENTED, self.usual / _NEAR)
        return low, max(self.high * _AUGMENTED, self.usual * _NEAR)

    def evidence(self, zooms: Sequence[float], pictures: Sequence[Sequence[Reading]]) -> Evidence:
        """From each picture's readings at falling zooms. Sizes that training lacks do not count."""
        best, weighed = Evidence(), list(map(_weights, pictures))
        for k, zoom in enumerate(zooms):
            found = np.hstack([readings[k].diameters for readings in pictures])
            low, high = np.divide(self.known, zoom)
            weights = np.hstack([each[k] for each in weighed])
            weights *= (found <= high) & ((found >= low) | (k == 0))
            if weights.sum() >= _SOME:
                figures = found @ weights, weighted_median(found, found * weights), weights.sum()
                best = max(best, Evidence(*np.round(figures, 1).tolist()))
        return best

    def zoom_for(self, diameter: float) -> float:
        """The zoom at which such objects look as in training."""
        if not diameter or self.known[0] <= diameter <= self.known[1]:
            return 1
        steps = round(_STEPS_AN_OCTAVE * math.log2(self.usual / diameter))
        return min(2 ** (steps / _STEPS_AN_OCTAVE), _LARGEST_ZOOM)


def _weights(readings: Sequence[Reading]) -> list[np.ndarray]:
    """What each object counts for. One that an edge cuts could be anything, and counts nothing."""
    ious = [np.zeros(len(each.diameters) + 1) for each in readings]
    for k, pair in enumerate(itertools.pairwise(each.labels for each in readings)):
        *ends, shared = shared_pixels(*pair)
        areas = sum(np.bincount(a.ravel())[end] for a, end in zip(pair, ends, strict=True))
        for own, end in zip(ious[k:], ends, strict=False):
            np.maximum.at(own, end, shared / (areas - shared))
    weights = [_UNCONFIRMED + own**2 for own in ious]
    for own, (labels, _) in zip(weights, readings, strict=True):
        own[labels[..., (0, -1)]] = own[labels[..., (0, -1), :]] = 0
    return [own[1:] for own in weights]


def decided(surveys: Sequence[Survey]) -> list[tuple[bool, float]]:
    """For each stack, whether to invert it, and its objects' diameter; 0 if none were found.

    Stacks of one kind decide together. Those with enough objects to show that they differ from the
    rest then decide among themselves.
    """
    kinds, choices = collections.defaultdict(list), [(False, 0.0)] * len(surveys)
    for number, survey in enumerate(surveys):
        kinds[survey.kind].append(number)
    groups = list(kinds.values())
    while groups:
        group = groups.pop()
        choice = _choice([surveys[number] for number in group])
        apart = [number for number in group if _differs(surveys[number], *choice)]
        if len(apart) == len(group):  # every one of them is unlike the whole
            groups += [apart[:1], apart[1:]] * (len(apart) > 1)
        elif apart:
            groups += [apart, sorted(set(group) - set(apart))]
        for number in group:
            choices[number] = choice
    return choices


def _choice(surveys: Sequence[Survey]) -> tuple[bool, float]:
    upright, inverted = np.array([survey[1:] for survey in surveys]).swapaxes(0, 1)
    is_inverted = bool(inverted[:, 0].sum() > _TO_INVERT * upright[:, 0].sum())
    widths, diameters, _ = (inverted if is_inverted else upright).T
    return is_inverted, weighted_median(diameters, widths)


def _differs(survey: Survey, is_inverted: bool, diameter: float) -> bool:
    alone = _choice([survey])[0]
    own = survey.inverted if alone else survey.upright
    is_near = diameter / _UNLIKE <= own.diameter <= diameter * _UNLIKE
    return own.objects >= ENOUGH and (alone != is_inverted or not is_near)
