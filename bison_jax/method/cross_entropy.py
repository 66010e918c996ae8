"""This summed cross-entropy runs the vocabulary head only on the slots that carry loss."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.models.layers import Params
from bison_jax.runtime import devices

HEAD_CHUNK = 128  # slots that go through the vocabulary head together
_MAX_STATIC_CHUNK = 2048  # the same, where the number of chunks is fixed in advance

# Maps the head's parameters, some slots' inputs and their labels to a loss for each slot.
# Inputs and labels are trees of arrays, and only the inputs have gradients.
SlotLosses = Callable[[Params, Any, Any], Array]
Gradients = tuple[Params, Any]  # for the head's parameters, and for the inputs


def cross_entropy(
    head: Callable[[Params, Array], Array],  # maps its parameters and some states to logits
    params: Params,
    states: Float[Array, "B T H"],
    labels: Int[Array, "B T"],
    carries_loss: Bool[Array, "B T"],
) -> Array:
    def slot_losses(params: Params, states: Array, labels: Array) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(head(params, states), labels)

    return sum_over_slots(slot_losses, params, states, labels, carries_loss)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_over_slots(
    slot_losses: SlotLosses, params: Params, inputs: Any, labels: Any, carries_loss: Array
) -> Array:
    """Returns the sum of `slot_losses` over the slots [B, T] that carry loss."""
    total, _ = _sum_and_gradients(slot_losses, params, inputs, labels, carries_loss)
    return total


def _sum_and_gradients(
    slot_losses: SlotLosses, params: Params, inputs: Any, labels: Any, carries_loss: Array
) -> tuple[Array, Gradients]:
    """Sends only the slots that carry loss through the head, a chunk at a time.

    Their number is known only on the device, and JAX cannot differentiate a loop of unknown
    length. So each chunk is differentiated by itself, and the gradients are summed on the way.
    Where each turn of such a loop would wait for the host, all slots go through in a few chunks.
    """
    loss_count = carries_loss.sum()
    chunk_count: Array | int
    if devices.loops_wait_for_the_host():
        chunk_count = math.ceil(carries_loss.size / _MAX_STATIC_CHUNK)
        chunk_size = math.ceil(carries_loss.size / chunk_count)
    else:
        chunk_size = HEAD_CHUNK
        chunk_count = (loss_count + chunk_size - 1) // chunk_size

    # The slots that carry loss are listed first. The list is padded to whole chunks.
    padded_size = math.ceil(carries_loss.size / chunk_size) * chunk_size
    loss_rows, loss_slots = jnp.nonzero(carries_loss, size=padded_size)

    def add_chunk(chunk: Array, sums: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        total, (params_sum, inputs_sum) = sums
        indices = chunk * chunk_size + jnp.arange(chunk_size)
        rows = loss_rows[indices]
        slots = loss_slots[indices]
        chunk_inputs, chunk_labels = jax.tree.map(lambda x: x[rows, slots], (inputs, labels))

        def chunk_loss(params: Params, chunk_inputs: Any) -> Array:
            is_real = indices < loss_count
            return jnp.where(is_real, slot_losses(params, chunk_inputs, chunk_labels), 0).sum()

        loss_and_gradients = jax.value_and_grad(chunk_loss, argnums=(0, 1))
        loss, (d_params, d_inputs) = loss_and_gradients(params, chunk_inputs)
        inputs_sum = jax.tree.map(lambda x, d: x.at[rows, slots].add(d), inputs_sum, d_inputs)
        params_sum = jax.tree.map(jnp.add, params_sum, d_params)
        return total + loss, (params_sum, inputs_sum)

    zero_gradients = jax.tree.map(jnp.zeros_like, (params, inputs))
    return jax.lax.fori_loop(0, chunk_count, add_chunk, (jnp.float32(0), zero_gradients))


def _scale_gradients(
    slot_losses: SlotLosses, gradients: Gradients, cotangent: Array
) -> tuple[Params, Any, None, None]:
    """The backward pass only scales what the forward pass has summed."""
    d_params, d_inputs = jax.tree.map(lambda gradient: cotangent * gradient, gradients)
    return d_params, d_inputs, None, None  # The labels and `carries_loss` have no gradients.


sum_over_slots.defvjp(_sum_and_gradients, _scale_gradients)
