import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxenv.core import threefry


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
def test_the_numbers_are_those_of_jax_random(make):
    def drawn(key, split, bits, uniform):
        return jax.random.key_data(split(key)), bits(key, 5), uniform(key, (3, 100))

    ours = threefry.split, threefry.bits, threefry.uniform
    theirs = (
        jax.random.split,
        lambda key, n: jax.random.bits(key, (n,), jnp.uint32),
        jax.random.uniform,
    )
    keys = jax.random.split(make(7), 3)
    both = jax.jit(jax.vmap(lambda key: (drawn(key, *ours), drawn(key, *theirs))))(keys)
    jax.tree.map(np.testing.assert_array_equal, *both)
    assert threefry.split(keys[0]).dtype == keys.dtype


def test_another_generator_keeps_its_own_numbers():
    key = jax.random.key(7, impl="rbg")
    np.testing.assert_array_equal(threefry.bits(key, 4), jax.random.bits(key, (4,), jnp.uint32))
