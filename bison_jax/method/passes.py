"""These types say what a network is asked in one pass, and what it gives back.

The axes: B rows, S source tokens, T slots, O slots that are open in a pass, K those that are read,
C columns of logits, V the vocabulary, L tokens of a sequence, E entries that can be attended to,
H the width, and W that of the embeddings. An axis marked # may have the size 1.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.models.layers import Cache

# The logit of a token that cannot be written. It is finite, so that sums, gradients and p · log p
# stay numbers.
IMPOSSIBLE = -1e9


class Query(NamedTuple):
    """A search asks for the logits of some slots, given what it has written so far."""

    slot_ids: Int[Array, "B T"]  # a token or the placeholder in each
    visible: Bool[Array, "B T"]  # the slots that can be attended to
    read: Int[Array, "B K"]  # the slots whose logits are wanted, all in one block


class Prediction(NamedTuple):
    """A head gives this for the slots that are read.

    The logits need not cover the vocabulary, so `tokens` names the token of each column. Where a
    token has several columns, all but one of them are IMPOSSIBLE.
    """

    logits: Float[Array, "B K C"]
    tokens: Int[Array, "B C"]
    choices: Float[Array, "B choices"] | None = None  # a decision head's log-probabilities
    # Given a token for each slot, this returns the log-probabilities [..., forms] of its forms.
    # It is a `jax.tree_util.Partial`, and so also a tree of arrays [B, K, ...].
    forms: Callable[[Array], Array] | None = None
    # A search adds these to the log-probabilities. They are 0, or negative for breaking a rule.
    penalties: Float[Array, "B K C"] | None = None

    @classmethod
    def of_all_tokens(cls, logits: Float[Array, "B K V"]) -> "Prediction":
        """Wraps logits that have one column for each token of the vocabulary."""
        row_count, _, vocab_size = logits.shape
        return cls(logits, tokens=jnp.tile(jnp.arange(vocab_size), (row_count, 1)))


class DecodeCache(NamedTuple):
    """Generation keeps this between passes, where the layout allows it."""

    layers: Cache  # keys and values: S entries for the source, then those of the slots
    filled: Int[Array, "B"]  # how many slots have entries; the last may be of wrong guesses
    # What the heads have computed from the source, by the head's name.
    source_features: dict[str, Any] = {}  # noqa: RUF012
    # The hints' tracks [B, slots], by the hint's name.
    tracks: dict[str, Any] = {}  # noqa: RUF012
    source_mean: Float[Array, "B H"] | None = None  # of its last states, if the network pools them


class Pass(NamedTuple):
    """A network answers a query with this."""

    prediction: Prediction
    is_ready: Bool[Array, "B"]  # A row that only brought its cache up to date is asked again.
    cache: DecodeCache | None


class Keys(NamedTuple):
    """These are the random keys of one training pass."""

    placeholders: Array
    dropout: Array | None  # None switches dropout off.


class Loss(NamedTuple):
    """The loss is a sum. The caller divides, once it has both sums over the whole global batch."""

    total: Array
    tokens: Array  # how many carry loss


def by_token(
    logits: Float[Array, "K C"], tokens: Int[Array, "C"], vocab_size: int
) -> Float[Array, "K V"]:
    """Spreads one example's logits out, so that column i is that of token i."""
    all_impossible = jnp.full((len(logits), vocab_size), IMPOSSIBLE)
    return all_impossible.at[:, tokens].max(logits)
