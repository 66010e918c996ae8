"""The vocabulary head, cut to the tokens that the training targets need. Not in the paper."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method.pointer import IMPOSSIBLE, mixed
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime.arrays import first_true
from bison_jax.runtime.shapes import Float

Vocabulary = tuple[int, ...] | None  # token ids, ascending; None is all of them


def cut_head(
    config: TransformerConfig, params: Params, vocabulary: Vocabulary
) -> tuple[TransformerConfig, Params]:
    """The arguments of `masked_lm.logits` that give one logit for each token of the vocabulary."""
    head = masked_lm.head_params(params)
    if vocabulary is None:
        return config, head
    cut = masked_lm.with_token_rows(head, lambda rows: jnp.asarray(rows)[np.array(vocabulary)])
    return replace(config, vocab_size=len(vocabulary)), cut


def entries(vocabulary: Vocabulary, token_ids: Array) -> tuple[Array, Array]:
    """Each token's place in the cut head, and whether it has one."""
    if vocabulary is None:
        return token_ids, jnp.ones_like(token_ids, bool)
    table = np.full(vocabulary[-1] + 2, -1, np.int32)  # The last row stands for all later tokens.
    table[list(vocabulary)] = range(len(vocabulary))
    places = jnp.asarray(table).at[token_ids].get(mode="clip")
    return jnp.maximum(places, 0), places >= 0


def with_copies(
    log_probs: Float[Array, "K C"],
    points: Float[Array, "K S"],
    source: Padded[Array],
    vocabulary: Vocabulary,
) -> Float[Array, "K C+S"]:
    """One example's logits: the head's tokens, then one for each source position.

    A copied token counts at its place in the head, or else at its first position.
    """
    if vocabulary is None:
        return mixed(log_probs, points, source)
    places, is_in_head = entries(vocabulary, source.ids)
    firsts = first_true(source.ids[:, None] == source.ids)
    columns = jnp.where(is_in_head, places, len(vocabulary) + firsts)
    widened = jnp.pad(log_probs, ((0, 0), (0, len(source.ids))), constant_values=IMPOSSIBLE)
    return mixed(widened, points, Padded(columns, source.lengths))
