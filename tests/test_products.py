"""Products in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bison_jax.models import products


@pytest.mark.parametrize("shape", [(1, 1, 32), (2, 3, 32), (4, 40, 32)])
def test_a_bfloat16_product_and_its_gradients_are_those_of_the_rounded_operands(shape):
    def rounded(*shape):
        return jnp.asarray(random.normal(size=shape), jnp.bfloat16).astype(jnp.float32)

    random = np.random.default_rng(0)
    x, weight, cotangent = rounded(*shape), rounded(48, 32), rounded(*shape[:2], 48)
    y, pull_back = jax.vjp(lambda *both: products.linear("bfloat16", *both), x, weight)
    expected, pull_exactly = jax.vjp(lambda x, weight: x @ weight.T, x, weight)
    np.testing.assert_allclose(y, expected, atol=1e-4)
    for ours, exact in zip(pull_back(cotangent), pull_exactly(cotangent), strict=True):
        np.testing.assert_allclose(ours, exact, rtol=2**-7, atol=1e-4)
