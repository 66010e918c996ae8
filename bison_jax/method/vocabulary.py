"""The vocabulary head, cut to the tokens that the training targets need. Not in the paper."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.method.pointer import IMPOSSIBLE
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig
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
    known = jnp.array(vocabulary)
    places = jnp.minimum(jnp.searchsorted(known, token_ids), len(known) - 1)
    return places, known[places] == token_ids


def log_probs(
    config: TransformerConfig, params: Params, vocabulary: Vocabulary, states: Array
) -> Float[Array, "B K V"]:
    """Over all of the tokeniser's ids, so that strategies and rules need not know of the cut."""
    cut = jax.nn.log_softmax(masked_lm.logits(*cut_head(config, params, vocabulary), states))
    if vocabulary is None:
        return cut
    places = np.full(config.vocab_size, len(vocabulary), np.int32)
    places[list(vocabulary)] = np.arange(len(vocabulary))
    return jnp.take(cut, places, axis=2, mode="fill", fill_value=IMPOSSIBLE)
