"""The pointer head: a slot may take a token from the source. Not in the paper.

One softmax runs over the vocabulary head's log-probabilities and a score for each source position.
A token's probability is the sum over its entries (See et al., 2017; Gu et al., 2016).
"""

import functools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.method import cursor
from bison_jax.method.cursor import Cursor
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, Tokens, TransformerConfig, linear, product
from bison_jax.runtime.shapes import Float, Int

IMPOSSIBLE = -1e9  # as a logit; finite, so that sums and gradients stay numbers
_OFFSETS = range(-2, 6)  # from the cursor; those beyond count as the outermost


@dataclass(frozen=True)
class Pointer:
    """Its functions take all of a model's parameters, of which its own stand under "pointer"."""

    placeholder: int

    def cursors(
        self, sources: Padded[Array], slot_ids: Array, finished_ids: Array, block_size: int
    ) -> Cursor:
        """[B, T]"""
        walk = functools.partial(
            cursor.in_blocks, placeholder=self.placeholder, block_size=block_size
        )
        return jax.vmap(walk)(slot_ids, finished_ids, sources)

    def shown(
        self,
        config: TransformerConfig,
        params: Params,
        sources: Padded[Array],
        cursors: Cursor,
        tokens: Tokens,
    ) -> Tokens:
        """Tells each placeholder which word is next to keep or replace. The slots come last."""
        own, count = params["pointer"], cursors.position.shape[1]
        next_ids = jnp.take_along_axis(sources.ids, cursors.position, axis=1, mode="clip")
        hints = linear(
            config, masked_lm.embedded(config, params, next_ids, cursors.position), own["cursor"]
        )
        for name, counts in (("idle", cursors.idle), ("covered", cursors.covered)):
            hints += jnp.take(own[name], counts, axis=0)
        hints *= tokens.ids[:, -count:, None] == self.placeholder
        return tokens.with_hints(hints, start=tokens.ids.shape[1] - count)


def init_params(config: TransformerConfig, key: Array) -> Params:
    """It starts out inclined to copy the token at the cursor."""
    width, embedding_width = config.width, config.embedding_width or config.width
    signs = [2.0] * cursor.LONGEST_MATCH + [1.0 if offset == 0 else -2.0 for offset in _OFFSETS]
    signs += [-2.0]  # for what is copied already
    query_key, source_key = jax.random.split(key)
    return {
        "query": 0.02 * jax.random.normal(query_key, (width, width)),
        "key": 0.02 * jax.random.normal(source_key, (width, 2 * width)),
        "signs": {"weight": jnp.zeros((len(signs), width)), "bias": jnp.array(signs)},
        "cursor": jnp.eye(embedding_width),
        "idle": jnp.zeros((cursor.MOST_IDLE + 1, embedding_width)),
        "covered": jnp.zeros((cursor.MOST_COVERED + 1, embedding_width)),
    }


def source_keys(config: TransformerConfig, params: Params, states: Array) -> Float[Array, "B S H"]:
    """Of each position and the one before it, so that a slot can ask for what follows a word."""
    before = jnp.pad(states[:, :-1], ((0, 0), (1, 0), (0, 0)))
    return linear(config, jnp.concatenate([states, before], axis=2), params["pointer"]["key"])


def scores(
    config: TransformerConfig,
    params: Params,
    states: Float[Array, "B K H"],
    *,
    keys: Float[Array, "B S H"],
    cursors: Cursor,
    sources: Padded[Array],
) -> Float[Array, "B K S"]:
    """The closing [SEP] can be pointed at, which is how a copy ends. [CLS] cannot."""
    own, places = params["pointer"], jnp.arange(keys.shape[1])
    queries = linear(config, states, own["query"]) / math.sqrt(config.width)
    weights = linear(config, states, own["signs"]["weight"]) + own["signs"]["bias"]
    offsets = jnp.clip(places - cursors.position[..., None], _OFFSETS[0], _OFFSETS[-1])
    signs = [cursors.matches > n for n in range(cursor.LONGEST_MATCH)]
    signs += [*(offsets == offset for offset in _OFFSETS), cursors.copied]
    by_sign = (weights[..., None] * jnp.stack(signs, axis=2)).sum(axis=2)
    by_content = product(config, "bkh,bsh->bks", queries, keys)
    is_open = (places > 0) & (places < sources.lengths[:, None])
    return jnp.where(is_open[:, None], by_content + by_sign, IMPOSSIBLE)


def copied(
    points: Float[Array, "B K S"], source_ids: Int[Array, "B S"], tokens: Int[Array, "B K"]
) -> Float[Array, "B K"]:
    """The log of the weight on the positions that hold each slot's token."""
    holds_it = source_ids[:, None] == tokens[..., None]
    return jax.nn.logsumexp(jnp.where(holds_it, points, IMPOSSIBLE), axis=2)


def log_total(points: Float[Array, "B K S"]) -> Float[Array, "B K"]:
    """The log of all weight, of which the vocabulary head has 1."""
    return jax.nn.softplus(jax.nn.logsumexp(points, axis=2))


def mixed(
    log_probs: Float[Array, "K V"], points: Float[Array, "K S"], source: Padded[Array]
) -> Float[Array, "K V"]:
    """One example's logits: the vocabulary head's weight for each token, and the pointer's."""
    places, best = jnp.arange(len(source.ids)), points.max(axis=1, keepdims=True)
    is_same = (source.ids[:, None] == source.ids).astype(points.dtype)
    weights = jnp.matmul(jnp.exp(points - best), is_same, precision="highest")
    pointed = best + jnp.log(jnp.maximum(weights, jnp.finfo(weights.dtype).tiny))
    tokens = jnp.where((places > 0) & (places < source.lengths), source.ids, log_probs.shape[1])
    sums = jnp.logaddexp(log_probs[:, source.ids], pointed)
    return log_probs.at[:, tokens].set(sums, mode="drop")
