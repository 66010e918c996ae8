"""Products in bfloat16."""

import re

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


def test_all_three_products_of_a_dense_layer_stay_in_bfloat16():
    """XLA would silently take float32 for the weight's gradient, whose operand is transposed."""
    x, weight = jnp.ones((224, 384)), jnp.ones((512, 384))

    def bfloat16_products(function):
        program = jax.jit(function).lower(x, weight).compile().as_text()
        return len(
            re.findall(r"\(param\S+ bf16\[\d+,\d+\], param\S+ bf16\[\d+,\d+\]\) -> f32", program)
        )

    def loss(x, weight):
        return jnp.sin(products.linear("bfloat16", x, weight)).sum()

    if not bfloat16_products(loss):
        pytest.skip("XLA has no bfloat16 product for this CPU")
    assert bfloat16_products(jax.grad(loss, (0, 1))) == 3
