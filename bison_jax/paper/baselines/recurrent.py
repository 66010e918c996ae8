"""A GRU (Cho et al., 2014), and attention that scores by a sum or by a dot product."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.models.layers import Params, TransformerConfig, linear


def random_matrix(key: Array, rows: int, columns: int) -> Array:
    return jax.random.normal(key, (rows, columns)) / math.sqrt(columns)


def gru_params(key: Array, inputs: int, width: int) -> Params:
    first, second = jax.random.split(key)
    return {
        "input": random_matrix(first, 3 * width, inputs),
        "state": random_matrix(second, 3 * width, width),
        "bias": jnp.zeros(3 * width),
    }


def gru(config: TransformerConfig, own: Params, state: Array, projected: Array) -> Array:
    """The next state. The input comes times `own["input"]`, which is best done for all at once."""
    given = jnp.split(projected + own["bias"], 3, axis=-1)
    held = jnp.split(linear(config, state, own["state"]), 3, axis=-1)
    reset, kept = (jax.nn.sigmoid(given[gate] + held[gate]) for gate in (0, 1))
    return kept * state + (1 - kept) * jnp.tanh(given[2] + reset * held[2])


def both_ways(
    config: TransformerConfig, own: Params, x: Float[Array, "B S H"], is_real: Bool[Array, "B S"]
) -> Float[Array, "B S H"]:
    """Half of each state has read the text up to it, and the other half from its end."""

    def read(way: Params, reverse: bool) -> Array:
        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            projected, is_real = inputs
            state = jnp.where(is_real[:, None], gru(config, way, state, projected), state)
            return state, state

        inputs = linear(config, x, way["input"]).swapaxes(0, 1), is_real.T
        start = jnp.zeros((len(x), way["state"].shape[1]))
        return jax.lax.scan(step, start, inputs, reverse=reverse)[1].swapaxes(0, 1)

    return jnp.concatenate([read(own["forward"], False), read(own["backward"], True)], axis=2)


def attention(
    config: TransformerConfig,
    own: Params,
    state: Float[Array, "B H"],
    keys: Float[Array, "B S H"],
    is_real: Bool[Array, "B S"],
) -> Float[Array, "B S"]:
    """Additive (Bahdanau et al., 2015) if it has the weights for that, else by the dot product."""
    if "score" in own:
        query = linear(config, state, own["query"])
        scores = (jnp.tanh(keys + query[:, None]) * own["score"]).sum(2)
    else:
        scores = (keys * state[:, None]).sum(2)
    return jax.nn.softmax(jnp.where(is_real, scores, -1e30))
