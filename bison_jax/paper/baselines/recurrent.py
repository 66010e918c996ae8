"""Holds the layers of the recurrent baseline: a GRU (Cho et al., 2014), and its attention."""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.models.attention import MASKED_SCORE
from bison_jax.models.layers import Params, TransformerConfig, linear

# A GRU's weights stack three parts: the reset gate's, the update gate's and the candidate state's.
_GRU_PARTS = 3


def random_matrix(key: Array, rows: int, columns: int) -> Array:
    return jax.random.normal(key, (rows, columns)) / math.sqrt(columns)


def init_gru(key: Array, input_width: int, width: int) -> Params:
    input_key, state_key = jax.random.split(key)
    return {
        "input": random_matrix(input_key, _GRU_PARTS * width, input_width),
        "state": random_matrix(state_key, _GRU_PARTS * width, width),
        "bias": jnp.zeros(_GRU_PARTS * width),
    }


def gru_step(
    config: TransformerConfig, params: Params, state: Array, projected_input: Array
) -> Array:
    """Returns the GRU's next state.

    The caller multiplies the input by `params["input"]`, which is best done for all steps at once.
    """
    from_input = projected_input + params["bias"]
    input_reset, input_update, input_candidate = jnp.split(from_input, _GRU_PARTS, axis=-1)
    from_state = linear(config, state, params["state"])
    state_reset, state_update, state_candidate = jnp.split(from_state, _GRU_PARTS, axis=-1)

    reset_gate = jax.nn.sigmoid(input_reset + state_reset)
    update_gate = jax.nn.sigmoid(input_update + state_update)
    old_part = update_gate * state
    new_part = (1 - update_gate) * jnp.tanh(input_candidate + reset_gate * state_candidate)
    return old_part + new_part


def bidirectional_gru(
    config: TransformerConfig, params: Params, x: Float[Array, "B S H"], is_real: Bool[Array, "B S"]
) -> Float[Array, "B S H"]:
    """Returns each token's state, half of it read from the text's start and half from its end."""
    forward = _run_gru(config, params["forward"], x, is_real, reverse=False)
    backward = _run_gru(config, params["backward"], x, is_real, reverse=True)
    return jnp.concatenate([forward, backward], axis=2)


def _run_gru(
    config: TransformerConfig, params: Params, x: Array, is_real: Array, reverse: bool
) -> Array:
    def step(state: Array, step_inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        projected_input, is_token = step_inputs
        is_token = is_token[:, None]
        next_state = gru_step(config, params, state, projected_input)
        state = jnp.where(is_token, next_state, state)  # Padding leaves the state as it is.
        return state, state

    # `scan` goes over the first axis, so the tokens' axis is put first.
    projected_inputs = linear(config, x, params["input"]).swapaxes(0, 1)
    inputs = (projected_inputs, is_real.T)
    width = params["state"].shape[1]
    initial_state = jnp.zeros((len(x), width))
    _, states = jax.lax.scan(step, initial_state, inputs, reverse=reverse)
    return states.swapaxes(0, 1)


def attention_weights(
    config: TransformerConfig,
    params: Params,
    state: Float[Array, "B H"],
    keys: Float[Array, "B S H"],
    is_real: Bool[Array, "B S"],
) -> Float[Array, "B S"]:
    """Returns how much a state attends to each token of the source.

    The scores are additive (Bahdanau et al., 2015) if there are parameters for that, and else dot
    products.
    """
    if "score" in params:
        query = linear(config, state, params["query"])
        hidden = jnp.tanh(keys + query[:, None])
        scores = (hidden * params["score"]).sum(axis=2)
    else:
        scores = (keys * state[:, None]).sum(axis=2)
    return jax.nn.softmax(jnp.where(is_real, scores, MASKED_SCORE))
