"""Summed cross-entropy that runs the vocabulary head only on the slots that carry loss."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bison_jax.models.layers import Params
from bison_jax.runtime import devices

HEAD_CHUNK = 128  # slots that go through the vocabulary head together
_LARGEST_CHUNK = 2048

# From the head's parameters, some slots' inputs and their labels, to a loss for each.
# Inputs and labels are trees of arrays, and only the inputs have gradients.
Losses = Callable[[Params, Any, Any], Array]
Gradients = tuple[Params, Any]  # for the head's parameters, and for the inputs


def cross_entropy(
    head: Callable[[Params, Array], Array],
    params: Params,
    states: Array,
    labels: Array,
    carries_loss: Array,
) -> Array:
    def losses(params: Params, states: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(head(params, states), labels)

    return sum_over_slots(losses, params, states, labels, carries_loss)


def _sum_and_gradients(
    losses: Losses, params: Params, inputs: Any, labels: Any, carries_loss: Array
) -> tuple[Array, Gradients]:
    """Sends only the slots that carry loss through the head, a chunk at a time.

    Their number is known only on the device, and JAX cannot differentiate a loop of unknown
    length. So each chunk is differentiated by itself, and the gradients are summed on the way.
    Where each turn of such a loop would wait for the host, all slots go through in a few chunks.
    """
    count, size = carries_loss.sum(), HEAD_CHUNK
    chunks: Array | int = (count + size - 1) // size
    if devices.loops_wait_for_the_host():
        chunks = math.ceil(carries_loss.size / _LARGEST_CHUNK)
        size = math.ceil(carries_loss.size / chunks)
    wanted = jnp.nonzero(carries_loss, size=carries_loss.size + -carries_loss.size % size)

    def add_chunk(chunk: Array, sums: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        places = chunk * size + jnp.arange(size)
        slots = tuple(indices[places] for indices in wanted)
        some_inputs, some_labels = jax.tree.map(lambda x: x[slots], (inputs, labels))

        def chunk_loss(params: Params, some_inputs: Any) -> Array:
            return jnp.where(places < count, losses(params, some_inputs, some_labels), 0).sum()

        loss, (d_params, d_inputs) = jax.value_and_grad(chunk_loss, (0, 1))(params, some_inputs)
        total, (params_sum, inputs_sum) = sums
        inputs_sum = jax.tree.map(lambda x, d: x.at[slots].add(d), inputs_sum, d_inputs)
        return total + loss, (jax.tree.map(jnp.add, params_sum, d_params), inputs_sum)

    zeros = (jnp.float32(0), jax.tree.map(jnp.zeros_like, (params, inputs)))
    return jax.lax.fori_loop(0, chunks, add_chunk, zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_over_slots(
    losses: Losses, params: Params, inputs: Any, labels: Any, carries_loss: Array
) -> Array:
    return _sum_and_gradients(losses, params, inputs, labels, carries_loss)[0]


def _scale_gradients(losses: Losses, gradients: Gradients, cotangent: Array) -> tuple:
    return (*jax.tree.map(lambda gradient: cotangent * gradient, gradients), None, None)


sum_over_slots.defvjp(_sum_and_gradients, _scale_gradients)
