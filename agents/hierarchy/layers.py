"""The stack: encoders going up, predictions coming down, and a clock that halves at each layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from agents.hierarchy import fields
from agents.hierarchy.actor import Actor, ActorMemory
from agents.hierarchy.codes import Grid
from agents.hierarchy.decoder import Decoder
from agents.hierarchy.encoder import Encoder, Source
from agents.hierarchy.history import Step
from jaxenv.core import InputError, platform
from jaxenv.core.errors import check_choice, check_fraction, check_not_negative, check_positive
from jaxenv.core.types import PyTree, Weights, select

_MOST_LAYERS = 16


class Input(NamedTuple):
    """One signal into the first layer.

    Attributes:
        grid: (width, height, cells) of its code.
        role: "observed"; "predicted", for its next code; or "action", which the actor chooses.
        ordered: its cells are levels of a number, so neighboring cells are alike.
        importance: its weight in the first layer's code, beside the other inputs.
    """

    grid: tuple[int, int, int]
    role: Literal["observed", "predicted", "action"] = "predicted"
    ordered: bool = False
    importance: float = 1.0


class LayersState(NamedTuple):
    """`weights` is what has been learned, as nested dicts; the rest is short-term memory."""

    weights: PyTree
    clock: jax.Array
    recent: list[jax.Array]  # each layer's last two codes, oldest first
    contexts: list[jax.Array]  # what each layer last predicted from
    chances: dict[str, jax.Array]  # each decoder's last prediction
    actors: dict[str, ActorMemory]


@dataclass(frozen=True, kw_only=True)
class LayerSettings:
    """The shape and learning rates of a stack."""

    layers: int = 2
    """Each doubles the span of memory."""
    hidden: tuple[int, int, int] = (5, 5, 16)
    """Width, height and cells of each layer's code."""
    radius: int = 2
    """How far a column sees."""
    vigilance: float = 0.8
    """How well an input must match a cell before no new cell is recruited for it."""
    encoder_rate: float = 0.01
    """How fast a cell follows the inputs that it wins."""
    decoder_rate: float = 2.0
    """The step size of predictions."""
    units: int = 16
    """The actor's rectified units for each action cell, an even number; with 0 it is linear."""
    history: int = 65_536
    """How many of its latest steps the actor keeps."""
    replays: int = 16
    """How many of those it learns from, for each new step."""
    value_rate: float = 0.2
    """The step size of the actor's values. It falls slowly with the steps."""
    policy_rate: float = 0.2
    """The same for the actions' advantages."""
    trace_decay: float = 0.96
    """Lambda: the chance that a replay sums one more reward, before it trusts an estimate."""
    temperature: float = 0.2
    """Of the softmax over the actions' worths, as a share of their mean error."""
    discount: float = 0.98
    """Gamma: the worth of a reward one step later."""

    def __post_init__(self) -> None:
        check_positive(layers=self.layers, hidden=min(self.hidden), radius=self.radius)
        check_positive(decoder_rate=self.decoder_rate, value_rate=self.value_rate)
        check_positive(policy_rate=self.policy_rate, history=self.history, replays=self.replays)
        check_not_negative(units=self.units, temperature=self.temperature)
        check_fraction(vigilance=self.vigilance, encoder_rate=self.encoder_rate)
        check_fraction(discount=self.discount, trace_decay=self.trace_decay)
        if self.units and self.units % 2:
            raise InputError(f"units must be even, not {self.units}")
        if self.layers > _MOST_LAYERS:
            raise InputError(f"layers must be at most {_MOST_LAYERS}, not {self.layers}")


@dataclass(frozen=True)
class Layers(LayerSettings):
    """A hierarchy over codes, with pure `init` and `step`. Pass a tuple of `Input`s first."""

    inputs: tuple[Input, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        for signal in self.inputs:
            check_choice("role", signal.role, ("observed", "predicted", "action"))

    def init(self, key: jax.Array) -> LayersState:
        """A hierarchy that has seen nothing."""
        weights = {
            f"encoder{layer}": self._encoder(layer).init(jax.random.fold_in(key, layer))
            for layer in range(self.layers)
        }
        weights |= {name: decoder.init() for name, decoder in self._decoders.items()}  # type: ignore[misc]
        for i, actor in enumerate(self._actors.values(), self.layers):
            weights |= actor.init(jax.random.fold_in(key, i))
        return self.recall(weights)

    def recall(self, weights: Weights) -> LayersState:
        """Learned weights with a blank short-term memory."""
        columns = Grid(*self.hidden).columns
        return LayersState(
            jax.tree.map(jnp.asarray, weights),
            jnp.zeros((), jnp.int32),
            [jnp.zeros((2, columns), jnp.int32) for _ in range(self.layers)],
            [jnp.zeros((self._context_size(i), columns), jnp.int32) for i in range(self.layers)],
            {
                name: jnp.zeros((d.ahead, d.target.columns, d.target.cells), jnp.float32)
                for name, d in self._decoders.items()
            },
            {name: actor.blank(weights) for name, actor in self._actors.items()},
        )

    def interleaved(self, state: LayersState) -> LayersState:
        """The same, laid out for many steps in a row. Store only its `deinterleaved` form."""
        parts: PyTree = self._decoders | {
            f"encoder{i}": self._encoder(i) for i in range(self.layers)
        }
        changed = {name: part.interleaved(state.weights[name]) for name, part in parts.items()}
        return state._replace(weights=state.weights | changed)

    def deinterleaved(self, state: LayersState) -> LayersState:
        """The inverse of `interleaved`."""
        return state._replace(weights=jax.tree.map(fields.deinterleaved, state.weights))

    def step(
        self,
        state: LayersState,
        codes: Sequence[PyTree],
        reward: ArrayLike = 0.0,
        terminated: ArrayLike = False,
        truncated: ArrayLike = False,
        learn: ArrayLike = True,
    ) -> tuple[LayersState, list[jax.Array | None]]:
        """Take in one code, int32 (columns,), for each input; for an action, the one last played.

        Returns:
            The state, and for each input float32 (columns, cells): the probabilities of its next
            code, or the policy's. None for an input that is only observed.
        """
        codes = [jnp.asarray(code, jnp.int32).reshape(1, -1) for code in codes]
        if [code.size for code in codes] != [Grid(*i.grid).columns for i in self.inputs]:
            raise InputError("give one code for each input, with an index for each of its columns")
        learn = jnp.asarray(learn, bool)
        weights, chances, actors = dict(state.weights), dict(state.chances), dict(state.actors)
        recent, contexts = list(state.recent), list(state.contexts)
        clock = state.clock + 1
        ticks = [clock % 2**layer == 0 for layer in range(self.layers)]

        def encode(layer: int, own: PyTree) -> PyTree:
            below, tick = [recent[layer - 1]] if layer else codes, ticks[layer]
            learned, code = self._encoder(layer).step(own[0], below, learn & tick)
            return learned, jnp.where(tick, jnp.stack([own[1][1], code]), own[1])

        def decode(name: str, layer: int, came: jax.Array, own: PyTree) -> PyTree:
            decoder, has_predicted = self._decoders[name], ticks[layer] & (clock > 2**layer)
            table = decoder.learn(
                own[0], state.contexts[layer], own[1], came, learn & has_predicted
            )
            return table, jnp.where(ticks[layer], decoder.predict(table, contexts[layer]), own[1])

        def at_tick(layer: int, work: Callable[[PyTree], PyTree], *own: PyTree) -> PyTree:
            return platform.skipped_unless(ticks[layer], work, own) if layer else work(own)

        for layer in range(self.layers):
            name, work = f"encoder{layer}", functools.partial(encode, layer)
            weights[name], recent[layer] = at_tick(layer, work, weights[name], recent[layer])

        for layer in reversed(range(self.layers)):
            context = [recent[layer][1]]
            if layer + 1 < self.layers:
                upcoming = chances[f"decoder{layer + 1}"].argmax(-1).astype(jnp.int32)
                context.append(select(ticks[layer + 1], upcoming[0], upcoming[1]))
            contexts[layer] = jnp.where(ticks[layer], jnp.stack(context), contexts[layer])
            if layer:
                name = f"decoder{layer}"
                work = functools.partial(decode, name, layer, recent[layer - 1])
                weights[name], chances[name] = at_tick(layer, work, weights[name], chances[name])

        feedback = jnp.float32(reward), jnp.bool_(terminated), jnp.bool_(truncated)
        sensed = (code for i, code in zip(self.inputs, codes, strict=True) if i.role != "action")
        seen = jnp.concatenate([code.ravel() for code in (contexts[0], *sensed)])
        outputs: list[jax.Array | None] = []
        for i, (signal, code) in enumerate(zip(self.inputs, codes, strict=True)):
            name = f"input{i}"
            if signal.role == "predicted":
                weights[name], chances[name] = decode(name, 0, code, (weights[name], chances[name]))
                outputs.append(chances[name][0])
            elif signal.role == "action":
                actor, step = self._actors[name], Step(seen, code[0], *feedback)
                if name in actors:  # a state that only acts may leave the history out
                    learned, actors[name] = actor.learn(weights, actors[name], step, learn)
                    weights |= learned
                outputs.append(actor.chances(weights, actors.get(name), seen))
            else:
                outputs.append(None)
        return LayersState(weights, clock, recent, contexts, chances, actors), outputs

    def _context_size(self, layer: int) -> int:
        return 1 if layer == self.layers - 1 else 2

    def _encoder(self, layer: int) -> Encoder:
        hidden = Grid(*self.hidden)
        first = tuple(Source(Grid(*i.grid), 1, i.ordered, i.importance) for i in self.inputs)
        sources = (Source(hidden, 2),) if layer else first
        return Encoder(hidden, sources, self.radius, self.vigilance, self.encoder_rate)

    @property
    def _decoders(self) -> dict[str, Decoder]:
        hidden, radius, rate = Grid(*self.hidden), self.radius, self.decoder_rate
        return {
            f"decoder{layer}": Decoder(hidden, self._context_size(layer), hidden, radius, 2, rate)
            for layer in range(1, self.layers)
        } | {
            f"input{i}": Decoder(hidden, self._context_size(0), Grid(*signal.grid), radius, 1, rate)
            for i, signal in enumerate(self.inputs)
            if signal.role == "predicted"
        }

    @property
    def _actors(self) -> dict[str, Actor]:
        context = Grid(*self.hidden), self._context_size(0)
        sensed = tuple(
            Source(Grid(*i.grid), 1, i.ordered) for i in self.inputs if i.role != "action"
        )
        sizes = self.units * bool(sensed), self.history, self.replays
        rates = self.temperature, self.discount, self.trace_decay, self.value_rate, self.policy_rate
        return {
            f"input{i}": Actor(
                *context,
                Grid(*signal.grid),
                self.radius,
                f"input{i}",
                sensed,
                signal.ordered,
                *sizes,
                *rates,
            )
            for i, signal in enumerate(self.inputs)
            if signal.role == "action"
        }
