"""Every choice that depends on the platform.

`JAXENV_TUNE_FOR=cpu`, `gpu` or `tpu` forces one platform's choices on any hardware. The rules, and
so the results, are the same on all three.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import Jaxpr, subjaxprs

from jaxenv.core.errors import check_choice

if TYPE_CHECKING:
    from jaxenv.core.types import PyTree

Values = TypeVar("Values")
_FEW_NUMBERS = 2**21
_PRODUCTS, _SMALL_PRODUCT = ("mul", "dot_general", "conv_general_dilated"), 2**17


class Tuning(NamedTuple):
    """One platform's choices.

    Attributes:
        name: cpu, gpu or tpu.
        tiles: how tables of pixels lie: as the "bytes" of a dataset; as 32-bit "words", which a GPU
            gathers twice as fast; or in rows of a TPU's 128 "lanes".
        products: count, look up and resample with matrix products. A TPU moves kilobytes for each
            element that it scatters or gathers.
        precision: what convolutions compute in, unless an agent says otherwise.
        channels_last_gradients: use our own gradients for convolutions.
        episodes: the default batch of coding or control episodes on each device; None keeps an
            agent's own, however many devices there are.
        crops: the same for coloring episodes, and for a world model's.
        passes: how often training goes over a part of data that is too large to hold, before it
            swaps in the next. A faster device needs more to hide the reading.
        bands: the default `pixel_bands` of PQN and PPO on coding.
        small_steps: a step of a loop may take microseconds, so spare it operations, and branch
            around those that it does not need.
        kernel_launches: the host launches each kernel, and reads the condition of each branch and
            open loop while the device waits. So cheap work is done whether it is needed or not.
    """

    name: str
    tiles: Literal["bytes", "words", "lanes"]
    products: bool
    precision: Literal["float32", "bfloat16"]
    channels_last_gradients: bool
    episodes: int | None
    crops: int | None
    passes: int
    bands: int = 1
    small_steps: bool = False
    kernel_launches: bool = False


TUNINGS = {
    "cpu": Tuning("cpu", "bytes", False, "float32", True, None, None, 4, 4, True),
    "gpu": Tuning("gpu", "words", False, "bfloat16", False, 4096, 32, 32, kernel_launches=True),
    "tpu": Tuning("tpu", "lanes", True, "bfloat16", False, 1024, 8, 32),
}


def tuning() -> Tuning:
    """The choices for the hardware that JAX uses, or for the one that `JAXENV_TUNE_FOR` names."""
    if forced := os.environ.get("JAXENV_TUNE_FOR", "").strip().lower():
        check_choice("JAXENV_TUNE_FOR", forced, TUNINGS)
        return TUNINGS[forced]
    return TUNINGS.get(jax.default_backend(), TUNINGS["gpu"])


def share_gpu() -> None:
    """Have JAX take a GPU's memory as it needs it, so that a PyTorch model finds some too.

    By default it takes three quarters at its first use, after which this changes nothing.
    """
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def device_for_each_core(members: int, cores: int) -> None:
    """Split the CPU into as many devices as can share some members evenly.

    One device runs a loop of small steps on one core. This changes nothing once JAX has started,
    or where the number of devices has been set.
    """
    is_set = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not is_set:
        with contextlib.suppress(RuntimeError):
            count = max(n for n in range(1, cores + 1) if not members % n)
            jax.config.update("jax_num_cpu_devices", count)


def computed_once(values: Values) -> Values:
    """The same pytree, written to memory before anything reads it.

    A barrier does that on a TPU. The CPU backend drops barriers before it fuses, but it never fuses
    across a `cond`. A GPU's compiler weighs the cost itself. This follows the real compiler,
    whatever is forced.
    """
    return lax.platform_dependent(
        values,
        cpu=lambda values: _in_a_cond(lambda: values),
        tpu=lax.optimization_barrier,
        default=lambda values: values,
    )


def read_in_place(read: Callable[..., Values], *arguments: object) -> Values:
    """`read(table, ...)`, without the table's being copied first.

    A TPU's compiler moves any table that fits to on-chip memory, whole, before a gather from it.
    It leaves alone one that is read in a `cond`.
    """
    return lax.platform_dependent(
        *arguments, tpu=lambda *given: _in_a_cond(lambda: read(*given)), default=read
    )


def read_rows(
    read: Callable[..., jax.Array], table: jax.Array, *place: jax.Array, few: int
) -> jax.Array:
    """`read(table, *place)`, for scalars `place`. A CPU loops over a `vmap` of up to `few` rows.

    Its compiler splits a gather over threads by the size of the table, however little is read, and
    waking them then costs several times the step.
    """
    if not tuning().small_steps:
        return read(table, *place)

    @jax.custom_batching.custom_vmap
    def rows(table: jax.Array, *places: jax.Array) -> jax.Array:
        if 1 < len(places[0]) <= few:
            return lax.map(lambda place: read(table, *place), places)
        return jax.vmap(functools.partial(read, table))(*places)

    @rows.def_vmap
    def flattened(size: int, batched: list[bool], table: jax.Array, *places: jax.Array) -> PyTree:
        whole = [jnp.broadcast_to(each, (size, each.shape[-1])) for each in places]
        if batched[0]:
            return jax.vmap(rows.fun)(table, *whole), True
        found = rows(table, *map(jnp.ravel, whole))
        return found.reshape(*whole[0].shape, *found.shape[1:]), True

    row = jax.custom_jvp(lambda table, *place: rows(table, *(each[None] for each in place))[0])
    row.defjvp(functools.partial(jax.jvp, read))  # `custom_vmap` has no reverse mode
    return row(table, *place)


def skipped_unless(needed: jax.Array, work: Callable[[Values], Values], values: Values) -> Values:
    """`work(values)`, which must change nothing unless `needed`; a CPU then leaves it out.

    Under `vmap` it runs for all if any needs it. A loop of at most one turn never copies the
    values, as a `cond` may.
    """
    if not tuning().small_steps:
        return work(values)
    return lax.fori_loop(0, largest(needed.astype(jnp.int32)), lambda _, v: work(v), values)


@jax.custom_batching.custom_vmap
def largest(values: jax.Array) -> jax.Array:
    """The maximum, over the axes of every `vmap` too, so that a branch on it stays a branch."""
    return values.max()


largest.def_vmap(lambda _, __, values: (largest(values), False))


def short_call_options() -> dict[str, str]:
    """Compiler options for a call so short that waking a second core costs more than it saves."""
    is_cpu = jax.default_backend() == "cpu"
    return {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"} if is_cpu else {}


def loop_options(loop: Jaxpr) -> dict[str, str]:
    """Compiler options for a training loop: those of a short call, unless its products are large.

    The compiler splits even a tiny gather over threads if its table is large.
    """
    return short_call_options() if _largest_product(loop) <= _SMALL_PRODUCT else {}


def single_use_options(results: PyTree) -> dict[str, int]:
    """Compiler options for a program that runs once. For small results, compiling is the wait."""
    is_large = sum(leaf.size for leaf in jax.tree.leaves(results)) > _FEW_NUMBERS
    is_cpu = jax.default_backend() == "cpu"
    return {"xla_backend_optimization_level": int(is_large)} if is_cpu else {}


def on_host(function: Callable[..., PyTree], like: PyTree, *values: jax.Array) -> PyTree:
    """A NumPy function of arrays, under `jit` and `vmap`. Its results are shaped as `like`.

    On a CPU, `pure_callback` copies a large array on a thread of the pool that runs the program,
    and waits forever where that pool has no other. So there the buffers are read where they lie.
    """

    def copied(*given: object) -> PyTree:
        return function(*map(np.asarray, given))

    def in_place(_: object, results: PyTree, *given: object) -> None:
        for result, value in zip(*map(jax.tree.leaves, (results, copied(*given))), strict=True):
            np.asarray(result)[...] = value

    return lax.platform_dependent(
        *values,
        cpu=buffer_callback(in_place, like, vmap_method="sequential"),
        default=functools.partial(jax.pure_callback, copied, like, vmap_method="sequential"),
    )


def _largest_product(jaxpr: Jaxpr) -> int:
    products: PyTree = [eq.outvars[0].aval for eq in jaxpr.eqns if eq.primitive.name in _PRODUCTS]
    inner = map(_largest_product, subjaxprs(jaxpr))
    return max([*(each.size for each in products), *inner], default=0)


def _in_a_cond(compute: Callable[[], Values]) -> Values:
    always = lax.optimization_barrier(jnp.ones((), bool))
    return lax.cond(always, compute, lambda: jax.tree.map(jnp.zeros_like, compute()))
