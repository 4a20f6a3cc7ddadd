"""A pytree in few arrays, as calling a compiled function costs microseconds for each."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxenv.core.types import PyTree, Tree

_LARGEST_JOINED = 4096


class Bundle:
    """Joins the small leaves, bool or of 32 bits, of pytrees that are shaped like an example."""

    def __init__(self, example: Tree) -> None:
        self._leaves, self._structure = jax.tree.flatten(example)
        self._small = [
            i
            for i, leaf in enumerate(self._leaves)
            if leaf.size <= _LARGEST_JOINED and (leaf.dtype == bool or leaf.dtype.itemsize == 4)
        ]

    def pack(self, tree: Tree) -> tuple[list[jax.Array | None], jax.Array]:
        """The large leaves as they are, and the rest as one uint32 array."""
        leaves = jax.tree.leaves(tree)
        small = (leaves[i].ravel() for i in self._small)
        words = [x.astype(jnp.uint32) if x.dtype == bool else x.view(jnp.uint32) for x in small]
        large = [None if i in self._small else leaf for i, leaf in enumerate(leaves)]
        return large, jnp.concatenate(words)

    def unpack(self, packed: tuple[list[jax.Array | None], jax.Array]) -> PyTree:
        """The inverse of `pack`."""
        leaves, ends = list(packed[0]), np.cumsum([self._leaves[i].size for i in self._small])
        for i, words in zip(self._small, jnp.split(packed[1], ends[:-1]), strict=True):
            like = self._leaves[i]
            flat = words > 0 if like.dtype == bool else words.view(like.dtype)
            leaves[i] = flat.reshape(like.shape)
        return jax.tree.unflatten(self._structure, leaves)
