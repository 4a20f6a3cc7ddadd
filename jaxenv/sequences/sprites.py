"""A game's pictures as boxes on a backdrop, and back. It reads only pixels, on the host."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from etils import epy

from jaxenv.core import InputError
from jaxenv.sequences import backdrops

with epy.lazy_imports():  # slow to import, and few commands need it
    from scipy import ndimage, optimize

MOST_SPRITES = 12
CELL = 2  # the side in pixels of the scenery's cells
_LEAST_SPREAD = np.array([4.0, 4.0, 1.0, 1.0, 0.5], np.float32)
_STUDIED = 500


class Scene(NamedTuple):
    """What is known of a game's look. Each of its sprites has a slot.

    Attributes:
        backdrop: uint8 (height, width), the scenery's grays.
        blank: int32 (), the gray of empty space.
        top: int32 (), the first row of play.
        erodes: bool (); pieces of the scenery can vanish, as bricks do.
        usual: float32 (slots, 5), each sprite's mean top, left, height, width and gray.
        spread: float32 (slots, 5), their mean distances from that.
    """

    backdrop: np.ndarray
    blank: np.ndarray
    top: np.ndarray
    erodes: np.ndarray
    usual: np.ndarray
    spread: np.ndarray


class Detection(NamedTuple):
    """One picture.

    Attributes:
        boxes: int16 (slots, 4): top, left, height and width.
        shown: bool (slots,).
        standing: uint8 (height / 2, width / 16), the scenery's cells as packed bits; (1, 1) where
            it never erodes.
    """

    boxes: np.ndarray
    shown: np.ndarray
    standing: np.ndarray


class Tracker:
    """Reads a game's pictures in order.

    Attributes:
        left_out: the pixels of sprites that found no slot, over all games.
        seen: the pixels of all sprites.
    """

    def __init__(self, scene: Scene) -> None:
        self._scene, self.left_out, self.seen = scene, 0, 0
        self.restart()

    def restart(self) -> None:
        """Begin a new game, whose scenery is whole."""
        self._scenery = self._scene.backdrop.copy()

    def see(self, picture: np.ndarray) -> Detection:
        """From uint8 (height, width)."""
        scene, found = self._scene, self.find(picture)
        slots, chosen = _matched(scene, found)
        boxes, shown = np.zeros((len(scene.usual), 4), np.int16), np.zeros(len(scene.usual), bool)
        boxes[slots], shown[slots] = found[chosen, :4], True
        areas = found[:, 2] * found[:, 3]
        self.seen += int(areas.sum())
        self.left_out += int(areas.sum() - areas[chosen].sum())
        cells = self._scenery[::CELL, ::CELL] != scene.blank if scene.erodes else [[False]]
        return Detection(boxes, shown, np.packbits(cells, axis=1))

    def find(self, picture: np.ndarray) -> np.ndarray:
        """int (sprites, 5): the box and gray of each connected patch of one gray."""
        blank, top = np.uint8(self._scene.blank), int(self._scene.top)
        picture, scenery = picture[top:], self._scenery[top:]
        is_filled = picture != blank
        if self._scene.erodes:
            scenery[~is_filled] = blank
        places = np.flatnonzero(is_filled & (picture != scenery))
        grays, found = picture.ravel()[places], []
        for gray in np.unique(grays):
            rows, columns = np.divmod(places[grays == gray], picture.shape[1])
            y, x = rows[0], columns.min()
            mask = np.zeros((rows[-1] - y + 1, columns.max() - x + 1), bool)
            mask[rows - y, columns - x] = True
            for down, across in ndimage.find_objects(ndimage.label(mask, np.ones((3, 3)))[0]):
                size = down.stop - down.start, across.stop - across.start
                if 2 * size[0] <= len(picture) and 2 * size[1] <= picture.shape[1]:  # no flash
                    found.append((top + y + down.start, x + across.start, *size, gray))
        return np.array(found, int).reshape(-1, 5)


def study(games: list[np.ndarray]) -> Scene:
    """A scene from some play: each game's uint8 pictures (steps, height, width)."""
    pictures = np.concatenate(games)
    backdrop, blank = backdrops.backdrop_of(pictures)
    top = backdrops.first_row(backdrop, blank)
    backdrop[:top] = blank
    gone = (backdrop != blank) & (np.stack([game[-1] for game in games]) == blank)
    numbers = np.array(blank, np.int32), np.array(top, np.int32), np.array(gone.any())
    scene = Scene(backdrop, *numbers, np.zeros((0, 5)), np.zeros((0, 5)))
    detections = [found for game in games for found in map(Tracker(scene).find, game)]
    count = sorted(map(len, detections))[len(detections) * 9 // 10]
    if not count:
        raise InputError(f"nothing moved in the game's first {len(pictures):,} pictures")
    first = next(found for found in detections[::-1] if len(found) == count)
    usual = first[np.argsort(-first[:, 2] * first[:, 3], kind="stable")[:MOST_SPRITES]]
    scene = scene._replace(usual=usual, spread=np.tile(4 * _LEAST_SPREAD, (len(usual), 1)))
    detections = detections[:: -(-len(detections) // _STUDIED)]
    for _ in range(3):  # as in k-means
        members = [[mean] for mean in scene.usual]
        for found in detections:
            for slot, chosen in zip(*_matched(scene, found), strict=True):
                members[slot].append(found[chosen])
        usual = np.array([np.mean(each, 0) for each in members], np.float32)
        spread = [np.abs(each - mean).mean(0) for each, mean in zip(members, usual, strict=True)]
        scene = scene._replace(usual=usual, spread=np.array(spread, np.float32) + _LEAST_SPREAD)
    return scene


def draw(scene: Scene, detection: Detection) -> np.ndarray:
    """uint8 (height, width): each sprite as a filled box."""
    picture = scene.backdrop.copy()
    if scene.erodes:
        standing = np.unpackbits(detection.standing, axis=1).repeat(CELL, 0).repeat(CELL, 1)
        picture[standing[: len(picture), : picture.shape[1]] == 0] = scene.blank
    for (y, x, height, width), gray in zip(
        detection.boxes[detection.shown], scene.usual[detection.shown, 4], strict=True
    ):
        picture[y : y + height, x : x + width] = round(gray)
    return picture


def _matched(scene: Scene, found: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Slots and their sprites: the likeliest pairing under Cauchy distributions."""
    distances = (found - scene.usual[:, None]) / scene.spread[:, None]
    costs = np.log(scene.spread[:, None] * (1 + distances**2)).sum(-1)
    return optimize.linear_sum_assignment(costs)
