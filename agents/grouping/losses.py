"""The loss that every coloring agent takes on each pixel."""

from __future__ import annotations

import jax


@jax.custom_jvp
def _softplus(logits: jax.Array) -> jax.Array:
    return jax.nn.softplus(logits)


# JAX's own derivative takes a logarithm, which a CPU computes one number at a time.
_softplus.defjvps(lambda change, _, logits: change * jax.nn.sigmoid(logits))


def cross_entropy(logits: jax.Array, wanted: jax.Array | float) -> jax.Array:
    """-log P(wanted) for each logit, where `wanted` is a bit or its chance."""
    return _softplus(logits) - wanted * logits
