"""What a network is asked in one pass, and what it gives back.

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

IMPOSSIBLE = -1e9  # as a logit; finite, so that sums, gradients and p · log p stay numbers


class Query(NamedTuple):
    slot_ids: Int[Array, "B T"]  # a token or the placeholder in each
    visible: Bool[Array, "B T"]  # the slots that can be attended to
    read: Int[Array, "B K"]  # the slots whose logits are wanted, all in one block


class Prediction(NamedTuple):
    logits: Float[Array, "B K C"]
    # The token of each column. One that stands twice has only one logit that is not IMPOSSIBLE.
    tokens: Int[Array, "B C"]
    choices: Float[Array, "B choices"] | None = None  # a decision head's log-probabilities
    # Gives the log-probabilities [..., forms] of a token for each slot. It is a `Partial`, so a
    # tree of arrays [B, K, ...] too.
    forms: Callable[[Array], Array] | None = None

    @classmethod
    def of_all_tokens(cls, logits: Float[Array, "B K V"]) -> "Prediction":
        return cls(logits, jnp.tile(jnp.arange(logits.shape[2]), (len(logits), 1)))


class Memory(NamedTuple):
    """What generation keeps between passes, where the layout allows it."""

    layers: Cache  # S entries for the source, then those of the slots
    filled: Int[Array, "B"]  # how many slots have entries; the last may be of wrong guesses
    kept: dict[str, Any] = {}  # noqa: RUF012  (the heads', of the source)
    tracks: dict[str, Any] = {}  # noqa: RUF012  (the hints', [B, slots])


class Pass(NamedTuple):
    prediction: Prediction
    is_ready: Bool[Array, "B"]  # A row that only brought its memory up to date is asked again.
    memory: Memory | None


class Keys(NamedTuple):
    placeholders: Array
    dropout: Array | None


class Loss(NamedTuple):
    """The caller divides, once it has both sums over the whole global batch."""

    total: Array
    tokens: Array  # how many carry loss


def by_token(
    logits: Float[Array, "K C"], tokens: Int[Array, "C"], vocab_size: int
) -> Float[Array, "K V"]:
    """One example's logits, with a column for every token."""
    return jnp.full((len(logits), vocab_size), IMPOSSIBLE).at[:, tokens].max(logits)
