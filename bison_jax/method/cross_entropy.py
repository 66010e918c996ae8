"""Summed cross-entropy that runs the vocabulary head only on the slots that carry loss."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bison_jax.models.layers import Params

HEAD_CHUNK = 128  # slots that go through the vocabulary head together

Head = Callable[[Params, Array], Array]
Gradients = tuple[Params, Array]  # for the head's parameters, and for the states


def _cross_entropy_and_gradients(
    head: Head, params: Params, states: Array, labels: Array, carries_loss: Array
) -> tuple[Array, Gradients]:
    """Sends only the slots that carry loss through the head, a chunk at a time.

    Their number is known only on the device, and JAX cannot differentiate a loop of unknown
    length. So each chunk is differentiated by itself, and the gradients are summed on the way.
    """
    count = carries_loss.sum()
    wanted = jnp.nonzero(carries_loss, size=labels.size + -labels.size % HEAD_CHUNK)

    def add_chunk(chunk: Array, sums: tuple[Array, Gradients]) -> tuple[Array, Gradients]:
        places = chunk * HEAD_CHUNK + jnp.arange(HEAD_CHUNK)
        slots = tuple(indices[places] for indices in wanted)

        def chunk_loss(params: Params, chunk_states: Array) -> Array:
            logits = head(params, chunk_states)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[slots])
            return jnp.where(places < count, losses, 0).sum()

        loss, (d_params, d_states) = jax.value_and_grad(chunk_loss, (0, 1))(params, states[slots])
        total, (params_sum, states_sum) = sums
        params_sum = jax.tree.map(jnp.add, params_sum, d_params)
        return total + loss, (params_sum, states_sum.at[slots].add(d_states))

    zeros = (jnp.float32(0), jax.tree.map(jnp.zeros_like, (params, states)))
    return jax.lax.fori_loop(0, (count + HEAD_CHUNK - 1) // HEAD_CHUNK, add_chunk, zeros)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def cross_entropy(
    head: Head, params: Params, states: Array, labels: Array, carries_loss: Array
) -> Array:
    return _cross_entropy_and_gradients(head, params, states, labels, carries_loss)[0]


def _scale_gradients(head: Head, gradients: Gradients, cotangent: Array) -> tuple:
    return (*jax.tree.map(lambda gradient: cotangent * gradient, gradients), None, None)


cross_entropy.defvjp(_cross_entropy_and_gradients, _scale_gradients)
