"""A user's Linen or NNX module, as pure `init` and `apply` over nested dicts of arrays.

Running statistics, such as batch normalization's, lie beside the weights. A training pass hands
their new values back in place of their gradients, as Flax does for FP8 scales, so that no loss has
to return them.
"""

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
from jaxenv.core.types import PyTree, Tree, Weights

NetworkFactory = Callable[..., object]
"""`network(outputs)` gives a Linen or NNX module. One that takes `rngs=` is given it."""
Flat = dict[tuple[str, ...], jax.Array]

_TRAINING_FLAGS = ("train", "training", "is_training")
_INFERENCE_FLAGS = ("deterministic", "use_running_average")


@dataclass(frozen=True)
class OwnNetwork:
    """The module that `factory(outputs)` gives."""

    factory: NetworkFactory
    outputs: int

    def init(self, key: jax.Array, *inputs: Tree) -> Weights:
        """Fresh weights as "params", and any running statistics as "running"."""
        params, state = self._variables(key, inputs)
        if not params:
            raise InputError("network has no weights to train")
        weights = {"params": traverse_util.unflatten_dict(params)}
        doubled = jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), inputs)
        changed: dict[tuple[str, ...], tuple[int, ...]] = {}

        def probe(state: Flat) -> None:
            after = self._called(key, params, state, doubled, True)[1]
            changed.update({k: jnp.shape(v) for k, v in after.items() if v is not state.get(k)})

        if state:
            jax.eval_shape(probe, state)
        for path, shape in changed.items():
            if path not in state or shape != jnp.shape(state[path]):
                raise InputError(
                    f"network keeps {'.'.join(path)} for each sample of a batch, but a batch holds "
                    "other episodes at every call; give the network a first_memory method"
                )
        # An NNX module makes its constants again at each call.
        kept = state if isinstance(self._module(key), nn.Module) else {k: state[k] for k in changed}
        return weights | ({"running": _running(kept, calls=0)} if kept else {})

    def first_memory(self) -> Tree:
        """What a recurrent module's `first_memory()` gives for one episode; None for any other."""

        def first() -> Tree:
            return getattr(self._module(jax.random.key(0)), "first_memory", lambda: None)()

        return None if jax.eval_shape(first) is None else first()

    def apply(self, weights: Weights, *inputs: Tree, key: jax.Array | None = None) -> PyTree:
        """The module's results. With a key it is training: dropout is on, and statistics move."""
        params, running = traverse_util.flatten_dict(weights["params"]), weights.get("running")
        is_training, key = key is not None, jax.random.key(0) if key is None else key
        if running is None:
            return self._called(key, params, {}, inputs, is_training)[0]
        fresh = jax.eval_shape(lambda: self._variables(key, inputs)[1])
        stored = traverse_util.flatten_dict(jax.lax.stop_gradient(running["statistics"]))
        state = {path: value.astype(fresh[path].dtype) for path, value in stored.items()}
        outputs, after = self._called(key, params, state, inputs, is_training)
        if not is_training:
            return outputs
        return _reporting(outputs, running, _running({k: after[k] for k in state}, calls=1))

    def expecting(
        self, shape: tuple[int, ...], weights: Weights, batch: Tree, key: jax.Array | None = None
    ) -> jax.Array:
        """`apply` as float32, for a module that must give one array of this shape."""
        return self._checked(shape, self.apply(weights, batch, key=key))

    def remembering(
        self,
        shape: tuple[int, ...],
        weights: Weights,
        batch: Tree,
        memory: Tree,
        key: jax.Array | None,
    ) -> tuple[jax.Array, Tree]:
        """The same for a recurrent module, which gives its next memory too."""
        results = self.apply(weights, batch, memory, key=key)
        shapes = jax.tree.map(jnp.shape, memory)
        if not (isinstance(results, tuple) and jax.tree.map(jnp.shape, results[1:]) == (shapes,)):
            raise InputError(
                f"a recurrent network must give its outputs and a memory like {shapes}"
            )
        return self._checked(shape, results[0]), results[1]

    def _checked(self, shape: tuple[int, ...], outputs: jax.Array) -> jax.Array:
        if (given := jax.tree.map(jnp.shape, outputs)) != shape:
            raise InputError(f"network({self.outputs}) must give shape {shape}, not {given}")
        return outputs.astype(jnp.float32)

    def _variables(self, key: jax.Array, inputs: tuple[PyTree, ...]) -> tuple[Flat, Flat]:
        """Fresh weights, and all other variables but random keys."""
        module = self._module(key)
        if not isinstance(module, nn.Module):
            return _nnx_variables(module)
        with nn.intercept_methods(functools.partial(_in_mode, True)):
            variables = dict(module.init(key, *inputs))
        params, state = map(traverse_util.flatten_dict, (variables.pop("params", {}), variables))
        return params, {k: v for k, v in state.items() if not isinstance(v, tuple)}  # from `sow`

    def _called(
        self, key: jax.Array, params: Flat, state: Flat, inputs: tuple[PyTree, ...], training: bool
    ) -> tuple[PyTree, Flat]:
        """The results, and the state after them. Making an NNX module only traces."""
        module = self._module(jax.random.key(0))
        if isinstance(module, nn.Module):
            others = traverse_util.unflatten_dict(state)
            variables = others | {"params": traverse_util.unflatten_dict(params)}
            with nn.intercept_methods(functools.partial(_in_mode, training)):
                outputs, after = module.apply(variables, *inputs, rngs=key, mutable=list(others))
            return outputs, traverse_util.flatten_dict(after)
        from flax import nnx

        module = nnx.clone(module)
        for number, (path, variable) in enumerate(nnx.to_flat_state(nnx.state(module))):
            if (name := tuple(map(str, path))) in params or name in state:
                variable.set_value((params if name in params else state)[name])
            elif isinstance(variable, nnx.RngKey):
                typed = key if key.ndim == 0 else jax.random.wrap_key_data(key)
                variable.set_value(jax.random.fold_in(typed, number))
        if not training:
            module.eval()
        outputs = module(*inputs, **_flags(module.__call__, inputs, {}, training))
        return outputs, _nnx_variables(module)[1]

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


def without_statistics(policy: Weights) -> Weights:
    """What an optimizer trains: a policy, or its gradients, with None for running statistics."""
    return jax.tree.map(lambda x: None if _is_running(x) else x, policy, is_leaf=_is_running)


def with_statistics(trained: Weights, policy: Weights, gradients: Tree) -> Weights:
    """The inverse, with the mean of the statistics that the passes behind `gradients` reported."""

    def joined(old: PyTree, new: Tree, reported: PyTree) -> PyTree:
        if not _is_running(old):
            return new
        calls, both = reported["calls"], (reported["statistics"], old["statistics"])
        means = jax.tree.map(lambda total, kept: jnp.where(calls > 0, total / calls, kept), *both)
        return old | {"statistics": means}

    return jax.tree.map(joined, policy, trained, gradients, is_leaf=_is_running)


def _running(state: Flat, calls: int) -> Tree:
    floats = {path: jnp.asarray(value, jnp.float32) for path, value in state.items()}
    return {"statistics": traverse_util.unflatten_dict(floats), "calls": jnp.float32(calls)}


def _is_running(node: object) -> bool:
    return isinstance(node, dict) and node.keys() == {"statistics", "calls"}


@jax.custom_vjp
def _reporting(outputs: Tree, running: Tree, updated: Tree) -> Tree:
    """`outputs`, through which `running` gets `updated` as its gradient."""
    return outputs


_reporting.defvjp(
    lambda outputs, _, updated: (outputs, updated), lambda updated, change: (change, updated, None)
)


def _nnx_variables(module: PyTree) -> tuple[Flat, Flat]:
    from flax import nnx

    params, _, state, _ = nnx.state(module, nnx.Param, nnx.RngState, nnx.Variable, ...)
    first, second = (
        {tuple(map(str, path)): each.get_value() for path, each in nnx.to_flat_state(part)}
        for part in (params, state)
    )
    return first, {path: value for path, value in second.items() if not isinstance(value, tuple)}


def _in_mode(
    training: bool,
    call: Callable[..., object],
    args: tuple[object, ...],
    kwargs: dict[str, object],
    context: nn.module.InterceptorContext,
) -> object:
    """Linen has no `eval()`, so each call of a module is told whether it is training."""
    module = context.module
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    method = type(module).__call__.__get__(module)  # type: ignore[operator]
    fields = [name for name in _INFERENCE_FLAGS if name in vars(module)]
    if not training:  # whatever the module or its caller says
        bound = inspect.signature(method).bind_partial(*args, **kwargs)
        for name in fields:
            is_argument = bound.arguments.get(name) is not None
            object.__setattr__(module, name, None if is_argument else True)
            bound.arguments |= {name: True} if is_argument else {}
        args, kwargs = bound.args, bound.kwargs
    settled = {name: None for name in fields if getattr(module, name) is not None}
    # A default is the author's choice for an inner module, but only we can tell the outermost.
    is_outermost = not module.path
    flags = _flags(method, args, kwargs | settled, training) if is_outermost or fields else {}
    return call(*args, **kwargs | flags)


def _flags(
    method: Callable[..., object], args: tuple[object, ...], kwargs: dict, training: bool
) -> dict[str, bool]:
    """The arguments that a method has for the mode, and that a call leaves open."""
    names = list(inspect.signature(method).parameters)[len(args) :]
    modes = dict.fromkeys(_TRAINING_FLAGS, training) | dict.fromkeys(_INFERENCE_FLAGS, not training)
    return {name: mode for name, mode in modes.items() if name in names and name not in kwargs}


def _is_module(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return isinstance(value, (nn.Module, nnx.Module) if nnx else nn.Module)


def _takes_rngs(factory: NetworkFactory) -> bool:
    if isinstance(factory, functools.partial):
        return _takes_rngs(factory.func)
    # NNX's metaclass hides the signature of a class.
    maker = factory.__init__ if inspect.isclass(factory) else factory
    return "rngs" in inspect.signature(maker).parameters
