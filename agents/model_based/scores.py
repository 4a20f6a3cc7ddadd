"""Real games with a trained policy, and how well its model foresees them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from agents.model_based.env import ImaginedGame, Params
from agents.model_based.imagination import Imagination
from agents.model_based.model import SpriteModel, Step
from agents.model_based.moments import Moment
from agents.model_based.real import Follower, RealGame, stacked, steps_of
from agents.world_model.scores import f1, moving_f1
from jaxenv import sequences
from jaxenv.core import rollout
from jaxenv.core.types import PyTree, Weights
from jaxenv.sequences import sprites

HORIZON = 20
EPSILON = 0.001  # a game that waits for a button would otherwise never end
_SHOWN = 300
_STRIDE = 47
_MOST_STARTS = 1000


class Games(NamedTuple):
    """Whole real games, one after another.

    Attributes:
        steps: host arrays (steps, ...).
        frames: uint8 (steps, 96, 12), the pictures as `sequences.prepare` makes them, packed.
        pictures: uint8 (up to 300, height, width), the start of the first game.
    """

    steps: Step
    frames: np.ndarray
    pictures: np.ndarray


def play(programs: Imagination, policy: Weights, game: RealGame, count: int) -> Games:
    """So many games, from which nothing is learned."""
    scene = sprites.Scene(**policy["scene"])
    choose = programs.player(policy["agent"])
    pictures: list[np.ndarray] = []
    steps, frames, ended = [], [], 0
    for step, picture in steps_of(game, Follower(scene, game.picture), choose, EPSILON):
        steps.append(step)
        frames.append(np.packbits(_frames(scene, picture), axis=-1))
        if not ended and len(pictures) < _SHOWN:
            pictures.append(picture)
        if (ended := ended + int(step.last)) == count:
            break
    return Games(stacked(steps), np.stack(frames), np.stack(pictures))


def totals(rewards: ArrayLike, last: ArrayLike) -> np.ndarray:
    """float (games, 2): each game's return and length, from the steps of whole games."""
    ends = np.flatnonzero(last)
    return np.diff(
        np.stack([np.cumsum(rewards, dtype=float)[ends], ends + 1], 1), axis=0, prepend=0
    )


def prediction_scores(model: SpriteModel, policy: Weights, games: Games) -> dict[str, PyTree]:
    """F1 of the likeliest predictions, given the true actions.

    Returns:
        "model" and "last frame", as `f1_by_horizon` gives them, from up to 1,000 starts; and
        "rewards" and "ends", one step ahead over every step. A reward must have the right sign.
    """
    scene, steps = sprites.Scene(**policy["scene"]), games.steps
    count = len(steps.action)
    _, rewards, ends = jax.device_get(_foreseen(model, policy["model"], steps, np.arange(count), 1))
    paid, ended = np.sign(steps.reward), np.asarray(steps.terminated)
    events = {"rewards": f1(rewards[:, 0], paid), "ends": f1(ends[:, 0], ended)}
    starts = np.arange(0, count, max(_STRIDE, count // _MOST_STARTS))
    later = np.minimum(starts[:, None] + np.arange(HORIZON + 1), count - 1)
    truth = np.unpackbits(games.frames[later], axis=-1)
    # A flash lights every pixel. Pong opens with one, and changes colors in an endless rally.
    is_flash = truth.mean((2, 3)) > 0.5
    is_real = np.cumsum(steps.last[later[:, :-1]] | is_flash[:, :-1] | is_flash[:, 1:], 1) == 0
    imagined = jax.device_get(_foreseen(model, policy["model"], steps, starts, HORIZON)[0])
    guesses = np.stack([_frames(scene, _drawn(scene, imagined, i)) for i in range(len(starts))])
    each = {"model": guesses, "last frame": truth[:, :1]}
    return {name: moving_f1(guess, truth[:, 1:], is_real) for name, guess in each.items()} | events


def imagined_returns(
    programs: Imagination, policy: Weights, games: Games, key: jax.Array
) -> np.ndarray:
    """float32 (games,): whole games inside the model, from the real games' first moments.

    Each is cut off at twice the length of the longest real one.
    """
    lengths = totals(games.steps.reward, games.steps.last)[:, 1].astype(int)
    firsts = jax.tree.map(lambda leaf: leaf[np.cumsum(lengths) - lengths], games.steps.moment)
    env = ImaginedGame(programs.model, 2 * int(lengths.max()))

    def game(policy: Weights, firsts: Moment, key: jax.Array, row: jax.Array) -> jax.Array:
        params = Params(policy["model"], firsts, row, row + 1)
        act = functools.partial(programs.agent.draw, policy["agent"], params=params)
        return rollout(env, act, key, params)[1].reward.sum()

    keys, rows = jax.random.split(key, len(lengths)), np.arange(len(lengths), dtype=np.int32)
    return np.asarray(jax.jit(jax.vmap(game, (None, None, 0, 0)))(policy, firsts, keys, rows))


def side_by_side(model: SpriteModel, policy: Weights, games: Games) -> np.ndarray:
    """uint8 (steps, height, width): the real game, and the model's from the same actions.

    The model is put right after every 20 steps.
    """
    scene, real = sprites.Scene(**policy["scene"]), games.pictures
    starts = np.arange(0, len(real), HORIZON)
    imagined = jax.device_get(_foreseen(model, policy["model"], games.steps, starts, HORIZON)[0])
    drawn = np.concatenate([real[:1], *(_drawn(scene, imagined, i) for i in range(len(starts)))])
    return np.concatenate([real, np.zeros_like(real[..., :4]), drawn[: len(real)]], axis=2)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _foreseen(
    model: SpriteModel, weights: Weights, steps: Step, starts: jax.Array, horizon: int
) -> tuple[sprites.Detection, jax.Array, jax.Array]:
    """The likeliest sights, rewards and ends, with leading axes (starts, horizon)."""

    def advance(moment: Moment, action: jax.Array) -> tuple[Moment, PyTree]:
        moment, reward, ended = model.imagine(weights, moment, action, None)
        detection: PyTree = moment.boxes[0], moment.shown[0], moment.standing
        return moment, (sprites.Detection(*detection), reward, ended)

    def one(start: jax.Array) -> PyTree:
        actions = steps.action.at[start + jnp.arange(horizon)].get(mode="clip")
        return jax.lax.scan(advance, jax.tree.map(lambda x: x[start], steps.moment), actions)[1]

    return jax.lax.map(one, starts, batch_size=256)


def _drawn(scene: sprites.Scene, detections: sprites.Detection, row: int) -> np.ndarray:
    each = zip(*(part[row] for part in detections), strict=True)
    return np.stack([sprites.draw(scene, sprites.Detection(*detection)) for detection in each])


def _frames(scene: sprites.Scene, pictures: np.ndarray) -> np.ndarray:
    """Whatever is neither empty space nor scenery counts as lit, be it brighter or darker."""
    cleared = int(scene.top) * 96 // len(scene.backdrop)
    filled = (pictures != np.uint8(scene.blank)) & (pictures != scene.backdrop)
    preparation = sequences.Preparation(threshold=0, cleared_rows=cleared)
    return np.asarray(sequences.prepare(filled.view(np.uint8)[..., None], preparation))
