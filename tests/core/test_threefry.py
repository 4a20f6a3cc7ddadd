import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxenv.core import threefry


def drawn(key, split, fold_in, unrolled):
    keys = split(key), split(key, 5), fold_in(key, 7)
    assert {each.dtype for each in keys} == {key.dtype}
    key, draw = unrolled(key), jax.random
    numbers = draw.uniform(key, (3, 100)), draw.bits(key, (5,), jnp.uint8), draw.normal(key)
    return *map(draw.key_data, keys), *numbers, draw.randint(key, (4,), 0, 1000)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "make", [jax.random.key, jax.random.PRNGKey, lambda seed: jax.random.key(seed, impl="rbg")]
)
def test_the_numbers_are_those_of_jax_random(make, x64):
    ours = threefry.split, threefry.fold_in, threefry.unrolled
    theirs = jax.random.split, jax.random.fold_in, lambda key: key
    with jax.enable_x64(x64):
        keys = jax.random.split(make(7), 3)
        both = jax.jit(jax.vmap(lambda key: (drawn(key, *ours), drawn(key, *theirs))))(keys)
    jax.tree.map(np.testing.assert_array_equal, *both)
