"""The training loss: cross-entropy at the target's slots, some of them hidden."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch
from bison_jax.method import blocks
from bison_jax.method.layout import slot_states
from bison_jax.method.placeholders import draw_hidden
from bison_jax.models import bert
from bison_jax.text.tokenizer import SpecialTokens

HEAD_CHUNK = 128  # slots that go through the vocabulary head together

Head = Callable[[bert.Params, jax.Array], jax.Array]


def summed_loss(
    params: bert.Params,
    batch: Batch,
    placeholder_key: jax.Array,
    dropout_key: jax.Array | None,
    *,
    encoder: bert.BertConfig,
    special: SpecialTokens,
    placeholders: PlaceholdersConfig,
    block_size: int | None = None,  # None is the paper's layout
) -> tuple[jax.Array, jax.Array]:
    """The cross-entropy summed over the slots that carry loss, and their number.

    The caller divides, once it has both sums over the whole global batch.
    """
    slots = jnp.broadcast_to(jnp.arange(batch.target_ids.shape[1]), batch.target_ids.shape)
    in_target = slots < batch.target_lengths[:, None]
    is_token = in_target & (batch.target_ids != special.sep)

    def draw(row: jax.Array, is_token: jax.Array) -> jax.Array:
        return draw_hidden(jax.random.fold_in(placeholder_key, row), is_token, placeholders)

    hidden = jax.vmap(draw)(batch.rows, is_token)
    slot_ids = jnp.where(hidden, special.mask, batch.target_ids)
    inputs = (encoder, params, batch.source_ids, batch.source_lengths, slot_ids)
    if block_size is None:
        states = slot_states(*inputs, jnp.ones_like(hidden), slots, dropout_key)
    else:
        states = blocks.training_states(*inputs, batch.target_ids, block_size, dropout_key)
    carries_loss = in_target & hidden if placeholders.loss_on == "hidden" else in_target
    total = _cross_entropy(
        functools.partial(bert.logits, encoder),
        bert.head_params(params),
        states.reshape(slots.size, -1),
        batch.target_ids.ravel(),
        carries_loss.ravel(),
    )
    return total, carries_loss.sum()


def _cross_entropy_and_gradients(
    head: Head, params: bert.Params, states: jax.Array, labels: jax.Array, carries_loss: jax.Array
) -> tuple[jax.Array, Any]:
    """Sends only the slots that carry loss through the head, a chunk at a time.

    Their number is known only on the device, and JAX cannot differentiate a loop of unknown
    length. So each chunk is differentiated by itself, and the gradients are summed on the way.
    """
    count = carries_loss.sum()
    padded_size = len(states) + -len(states) % HEAD_CHUNK
    (wanted,) = jnp.nonzero(carries_loss, size=padded_size)

    def add_chunk(chunk: jax.Array, sums: Any) -> Any:
        places = chunk * HEAD_CHUNK + jnp.arange(HEAD_CHUNK)
        slots = wanted[places]

        def chunk_loss(params: bert.Params, chunk_states: jax.Array) -> jax.Array:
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
def _cross_entropy(
    head: Head, params: bert.Params, states: jax.Array, labels: jax.Array, carries_loss: jax.Array
) -> jax.Array:
    return _cross_entropy_and_gradients(head, params, states, labels, carries_loss)[0]


def _scale_gradients(head: Head, gradients: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    return (*jax.tree.map(lambda gradient: cotangent * gradient, gradients), None, None)


_cross_entropy.defvjp(_cross_entropy_and_gradients, _scale_gradients)
