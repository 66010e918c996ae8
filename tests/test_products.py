"""Products in bfloat16, and the start of an encoder from random weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ENCODER, network_of

from bison_jax.models import masked_lm, products
from bison_jax.models.layers import Tokens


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


def test_from_random_weights_the_first_layer_attends_to_neighbours(backbone):
    network, places = network_of("bison", backbone), np.arange(60)[None]
    tokens = Tokens(0 * places, places, 0 * places, np.ones((1, 1, 60), bool))

    def near_share(params):
        weights = masked_lm.attention_weights(ENCODER, params, tokens, read=places, layer=0)
        distances = abs(places - places.T)
        return float((weights[0, 0] * (distances == 1)).sum(axis=1).mean())

    assert near_share(network.fresh_params(None, 0)) == pytest.approx(2 / 60, rel=0.1)
    assert near_share(network.scratch_params(0)) > 1.5 * 2 / 60
