"""The stream's test episodes, its three rules, and its optimum with hindsight.

Each of these picks one price of distortion for a whole picture. The rules then take the blocks' QPs
from a fixed `Coding-v0` policy. They know what each price would take, as an encoder that tries
would, and lower it until the picture fits. Hindsight takes the best QPs from the true tables.
"""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epy

from jaxenv.coding import stream
from jaxenv.suite.episodes import Episodes, Options
from jaxenv.suite.scoring import Baseline, Exam, random_actions
from jaxenv.suite.task import Task

with epy.lazy_imports():  # every agent imports the suite
    from safetensors import numpy as safetensors

POLICY = Path(__file__).with_name("coding_policy.safetensors")
_EPISODES = 256
_RULE_PRICES = np.geomspace(0.001, 1.5, 24)  # so the sizes rise
_HINDSIGHT_PRICES = np.geomspace(0.0005, 5, 48)
_SLOPES = (2, 4, 6, 8, 10, 12, 16, 20)  # in prices, from an empty buffer to a full one
_LEVELS = 129  # of the buffer, for dynamic programming
_ROUNDING = 1 + 1e-5  # the environment adds up sizes in float32


class Choices(NamedTuple):
    """What each price makes of each picture. The leading axes are (pictures, prices)."""

    actions: np.ndarray  # int (blocks,)
    sizes: np.ndarray
    distortions: np.ndarray


class Link(NamedTuple):
    """Some episodes, in bits per pixel. The arrays are (episodes, length)."""

    pictures: np.ndarray
    gains: np.ndarray
    full: float
    drop: float


def exam(task: Task, split: str) -> Exam:
    """An episode shows many photos, and shares each with many other episodes."""
    params, train = task.params(split), task.params("train")
    streams = episodes(params)

    def part(rows: np.ndarray) -> tuple[stream.Params, Options, dict[str, Baseline]]:
        options = {name: values[rows] for name, values in streams.items()}
        random = random_actions(stream, params, rows, _EPISODES)
        return params, options, {"random": random, **baselines(train, params, options)}

    groups = params.source.group_numbers()[streams["pictures"]]
    return Exam(groups, part, columns=lambda totals: {"dropped": totals["dropped"]})


def episodes(params: stream.Params) -> Options:
    """Streams in which every picture comes about equally often."""
    random, count = np.random.RandomState(0), _EPISODES * params.length
    pictures = random.permutation(np.arange(count, dtype=np.int32) % len(params))
    normal = random.standard_normal((_EPISODES, params.periods)).astype(np.float32)
    options = {"pictures": pictures.reshape(_EPISODES, -1)}
    options["rates"] = np.asarray(stream.rates_from(normal, params))
    return options


def baselines(train: stream.Params, test: stream.Params, options: Options) -> dict[str, np.ndarray]:
    """int (episodes, steps) by name. The constant and the rules are tuned on training pictures."""
    tuning = episodes(train)
    constant = Episodes.of(stream, train, tuning).constant_returns(len(train.qps)).sum(0).argmax()
    tried, trial_link = _by_policy(train), _link(train, tuning)
    offered, link = _by_policy(test), _link(test, options)
    prices = range(len(_RULE_PRICES))
    rules = {
        "spend all there is": [(prices[-1], 0)],
        "one price": [(price, 0) for price in prices],
        "price from the buffer": list(itertools.product(prices, _SLOPES)),
    }
    found = {f"constant QP {test.qps[constant]}": np.full(link.pictures.shape, constant)}
    found = {name: each.repeat(test.blocks, 1) for name, each in found.items()}
    for name, settings in rules.items():
        best = min(settings, key=lambda each: follow_rule(tried, trial_link, *each)[1])
        found[name] = _actions(offered, link, follow_rule(offered, link, *best)[0])
    exact = _by_tables(test)
    return found | {"hindsight": _actions(exact, link, hindsight(exact, link))}


def follow_rule(choices: Choices, link: Link, middle: int, slope: int) -> tuple[np.ndarray, float]:
    """The prices (episodes, length) of a rule, and their mean distortion.

    The rule wants the `middle` price at a half full buffer, and `slope` more for a whole buffer.
    """
    credit, chosen, total = np.full(len(link.gains), link.full / 2), [], 0.0
    rows, prices = np.arange(len(credit)), np.arange(choices.sizes.shape[1])
    for picture, gain in zip(link.pictures.T, link.gains.T, strict=True):
        credit, sizes = np.minimum(credit + gain, link.full), choices.sizes[picture]
        wanted = np.maximum(np.rint(middle + slope * (credit / link.full - 0.5)), 0)
        allowed = (sizes <= credit[:, None]) & (prices <= wanted[:, None])
        price, is_sent = (allowed * prices).argmax(1), allowed.any(1)
        credit = credit - is_sent * sizes[rows, price]
        total += np.where(is_sent, choices.distortions[picture, price], link.drop).mean()
        chosen.append(price)
    return np.stack(chosen, 1), total / len(chosen)


def hindsight(choices: Choices, link: Link) -> np.ndarray:
    """The best prices (episodes, length), by dynamic programming over the buffer's level."""
    levels = np.linspace(0, link.full, _LEVELS)

    def costs(credit: np.ndarray, picture: int, gain: float, later: np.ndarray) -> list[np.ndarray]:
        """(..., prices): the distortion from here on, and the next picture's credit."""
        fits = choices.sizes[picture] <= credit[..., None]
        following = np.minimum(credit[..., None] - fits * choices.sizes[picture] + gain, link.full)
        own = np.where(fits, choices.distortions[picture], link.drop)
        return [own + np.interp(following, levels, later), following]

    chosen = np.zeros(link.pictures.shape, int)
    for pictures, gains, prices in zip(link.pictures, link.gains, chosen, strict=True):
        steps, values = list(zip(pictures, [*gains[1:], 0], strict=True)), [np.zeros(_LEVELS)]
        for step in steps[:0:-1]:
            values.append(costs(levels, *step, values[-1])[0].min(1))
        credit = np.minimum(link.full / 2 + gains[0], link.full)
        for t, step in enumerate(steps):
            total, following = costs(credit, *step, values.pop())
            prices[t] = total.argmin()
            credit = following[prices[t]]
    return chosen


def policy_actions(cues: np.ndarray, price: float, count: int) -> np.ndarray:
    """int (...): what the fixed policy plays for (..., 10) cues, of `count` actions."""
    weights = safetensors.load_file(POLICY)

    def dense(k: int, inputs: np.ndarray) -> np.ndarray:
        return inputs @ weights[f"Dense_{k}/kernel"] + weights[f"Dense_{k}/bias"]

    hidden = seen = np.insert(cues, cues.shape[-1], np.log(price), -1)
    for k in range(2):
        hidden = dense(k, hidden)
        hidden -= hidden.mean(-1, keepdims=True)
        hidden /= np.sqrt(np.square(hidden).mean(-1, keepdims=True) + 1e-6)
        hidden = hidden * weights[f"LayerNorm_{k}/scale"] + weights[f"LayerNorm_{k}/bias"]
        hidden = np.maximum(hidden, 0)
    peak = (dense(2, seen) + np.tanh(dense(3, hidden)))[..., 0]
    return np.rint(np.clip(peak / 4 + 0.5, 0, 1) * (count - 1)).astype(int)


def _by_policy(params: stream.Params) -> Choices:
    cues, *costs = _tables(params)
    actions = [policy_actions(cues, price, len(params.qps)) for price in _RULE_PRICES]
    return _choices(np.stack(actions, 1), *costs)


def _by_tables(params: stream.Params) -> Choices:
    _, bpp, distortion = _tables(params)
    actions = [(bpp + price * distortion).argmin(-1) for price in _HINDSIGHT_PRICES]
    # The finest QP everywhere is the way to have a picture dropped on purpose.
    return _choices(np.stack([*actions, 0 * actions[0]], 1), bpp, distortion)


def _tables(params: stream.Params) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The cues, bits and distortions, each (pictures, blocks, ...)."""

    @jax.jit
    def read(params: stream.Params) -> tuple[jax.Array, ...]:
        def picture(index: jax.Array) -> tuple[jax.Array, ...]:
            cues = jax.vmap(lambda t: params.data.seen(index, t)[1])(np.arange(params.blocks))
            return cues, *params.data.picture(index)

        return jax.vmap(picture)(jnp.arange(len(params)))

    return jax.device_get(read(params))


def _choices(actions: np.ndarray, bpp: np.ndarray, distortion: np.ndarray) -> Choices:
    sizes, distortions = (
        np.take_along_axis(table[:, None], actions[..., None], -1).mean((2, 3), float)
        for table in (bpp, distortion)
    )
    return Choices(actions, sizes * _ROUNDING, distortions)


def _link(params: stream.Params, options: Options) -> Link:
    gains = options["rates"].repeat(params.period, 1)[:, : params.length] * float(params.link_rate)
    return Link(options["pictures"], gains, float(params.full), float(params.drop_distortion))


def _actions(choices: Choices, link: Link, prices: np.ndarray) -> np.ndarray:
    return choices.actions[link.pictures, prices].reshape(len(prices), -1)
