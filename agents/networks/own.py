"""A user's Linen or NNX module, as pure `init` and `apply` over nested dicts of weights."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util

from jaxenv.core import InputError
from jaxenv.core.types import PyTree

NetworkFactory = Callable[..., object]
"""`network(outputs)` gives a Linen or NNX module. One that takes `rngs=` is given it."""


@dataclass(frozen=True)
class OwnNetwork:
    """The module that `factory(outputs)` gives."""

    factory: NetworkFactory
    outputs: int

    def init(self, key: jax.Array, *inputs: PyTree) -> PyTree:
        """Fresh weights."""
        module = self._module(key)
        if isinstance(module, nn.Module):
            weights = module.init(key, *inputs)
            state = sorted(set(weights) - {"params"})
        else:
            from flax import nnx

            trained = nnx.to_flat_state(nnx.state(module, nnx.Param))
            flat = {tuple(map(str, path)): variable.get_value() for path, variable in trained}
            weights = {"params": traverse_util.unflatten_dict(flat)}
            state = ["batch_stats"] * len(jax.tree.leaves(nnx.state(module, nnx.BatchStat)))
        if state:
            raise InputError(
                f"network keeps {state[0]}, but only weights are trained and stored; use LayerNorm "
                "or GroupNorm in place of BatchNorm"
            )
        if not jax.tree.leaves(weights):
            raise InputError("network has no weights to train")
        return weights

    def apply(self, weights: PyTree, *inputs: PyTree) -> PyTree:
        """The module's results. Making an NNX module only traces: XLA drops its first weights."""
        module = self._module(jax.random.key(0))
        if isinstance(module, nn.Module):
            return module.apply(weights, *inputs)
        from flax import nnx

        graph, trained, *rest = nnx.split(module, nnx.Param, ...)
        flat = traverse_util.flatten_dict(weights["params"])
        trained = nnx.map_state(lambda path, old: old.replace(flat[tuple(map(str, path))]), trained)
        return nnx.merge(graph, trained, *rest, copy=True)(*inputs)

    def expecting(self, shape: tuple[int, ...], weights: PyTree, batch: PyTree) -> jax.Array:
        """`apply` as float32, for a module that must give one array of this shape."""
        outputs = self.apply(weights, batch)
        given = jax.tree.map(jnp.shape, outputs)
        if given != shape:
            raise InputError(f"network({self.outputs}) must give shape {shape}, not {given}")
        return outputs.astype(jnp.float32)

    def _module(self, key: jax.Array) -> PyTree:
        if _is_module(self.factory):
            raise InputError("network must make a module: pass its class, or lambda outputs: ...")
        if _takes_rngs(self.factory):
            from flax import nnx  # takes a while, and Linen does without it

            module = self.factory(self.outputs, rngs=nnx.Rngs(key))
        else:
            module = self.factory(self.outputs)
        if not _is_module(module):
            raise InputError(
                f"network must give a Linen or NNX module, not {type(module).__name__}"
            )
        return module


def _is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, (nn.Module, nnx.Module) if nnx else nn.Module)


def _takes_rngs(factory: NetworkFactory) -> bool:
    if isinstance(factory, functools.partial):
        return _takes_rngs(factory.func)
    # NNX's metaclass hides the signature of a class.
    maker = factory.__init__ if inspect.isclass(factory) else factory
    return "rngs" in inspect.signature(maker).parameters
