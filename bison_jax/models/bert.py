"""BERT with its masked-LM head. Shapes: B rows, L tokens, K tokens read, H width, V vocabulary."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import (
    NORMAL,
    Attention,
    Cache,
    Dense,
    LayerCache,
    Norm,
    Params,
    TransformerConfig,
    checkpointed,
    gelu,
    linear,
)


class Bert(nn.Module):
    """Use through `encode` and `logits` below, which are functions of the parameters."""

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=NORMAL)
        self.positions = nn.Embed(config.positions, config.width, embedding_init=NORMAL)
        self.segments = nn.Embed(config.segments, config.width, embedding_init=NORMAL)
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [checkpointed(_Layer, config)(config) for _ in range(config.layers)]
        self.head = _Head(config)

    def __call__(
        self,
        token_ids: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        mask: jax.Array,
        read: jax.Array | None = None,
        cache: Cache | None = None,
        offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        x = self.words(token_ids) + self.positions(positions) + self.segments(segments)
        x = self.dropout(self.norm(x))
        attended = []
        for number, layer in enumerate(self.layer):
            context = x
            # Nothing attends to the last layer's output, so only the tokens read need one.
            if layer is self.layer[-1] and read is not None:
                x = jnp.take_along_axis(x, read[:, :, None], axis=1)
                if mask.shape[1] > 1:
                    mask = jnp.take_along_axis(mask, read[:, :, None], axis=1)
            x, entries = layer(x, context, mask, cache[number] if cache else None, offsets)
            attended.append(entries)
        return x, tuple(attended)

    def project(self, states: jax.Array) -> jax.Array:
        return self.head(states, self.words.embedding)


def encode(
    config: TransformerConfig,
    params: Params,
    token_ids: jax.Array,  # [B, L]
    positions: jax.Array,  # [B, L]
    segments: jax.Array,  # [B, L]
    mask: jax.Array,  # [B, L or 1, L], true where a query may attend to a key
    read: jax.Array | None = None,  # [B, K] indices of the tokens wanted; None wants all
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """The last layer's states, [B, K, H]. Dropout is on when it has a key."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    inputs = (token_ids, positions, segments, mask, read)
    states, _ = Bert(config).apply({"params": params}, *inputs, rngs=rngs)
    return states


def encode_cached(
    config: TransformerConfig,
    params: Params,
    token_ids: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
    mask: jax.Array,  # [B, L or 1, entries]
    read: jax.Array | None = None,
    cache: Cache | None = None,
    offsets: jax.Array | None = None,  # [B], the entry of each row's first token
) -> tuple[jax.Array, Cache]:
    """As `encode`, but the tokens are written into `cache` and attend to its entries.

    Without a cache they make a new one, of L entries.
    """
    inputs = (token_ids, positions, segments, mask, read, cache, offsets)
    result: Any = Bert(config).apply({"params": params}, *inputs)
    return result


def attention_weights(
    config: TransformerConfig,
    params: Params,
    token_ids: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
    mask: jax.Array,
    read: jax.Array,
    layer: int,  # from 0
) -> jax.Array:
    """[B, heads, K, L]: how the tokens read share their attention out."""
    inputs = (token_ids, positions, segments, mask, read)
    _, kept = Bert(config).apply({"params": params}, *inputs, mutable="intermediates")
    (weights,) = kept["intermediates"][f"layer_{layer}"]["attention"]["weights"]
    if layer == config.layers - 1:
        return weights
    return jnp.take_along_axis(weights, read[:, None, :, None], axis=2)


def logits(config: TransformerConfig, params: Params, states: jax.Array) -> jax.Array:
    """States [..., H] to float32 logits [..., V]. Needs only `head_params(params)`."""
    return jnp.asarray(Bert(config).apply({"params": params}, states, method=Bert.project))


def head_params(params: Params) -> Params:
    return {"head": params["head"], "words": params["words"]}


def init_params(config: TransformerConfig, key: jax.Array) -> Params:
    """Random weights: N(0, 0.02²), with zero biases and unit LayerNorm scales."""
    ids = jnp.zeros((1, 1), jnp.int32)

    def run(bert: Bert) -> jax.Array:
        return bert.project(bert(ids, ids, ids, jnp.ones((1, 1, 1), bool))[0])

    return dict(Bert(config).init(key, method=run)["params"])


class _Layer(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        context: jax.Array,
        mask: jax.Array,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        """Updates the tokens `x` [B, K, H], which attend to `context` [B, L, H] and the cache."""
        config = self.config
        dropout = Dropout(config.dropout)
        attention = Attention(config, name="attention")
        cache = attention.entries(context, cache, offsets)
        x = Norm(config, name="attention_norm")(x + dropout(attention(x, cache, mask)))
        expanded = gelu(Dense(config, config.mlp_width, name="expand")(x))
        contracted = Dense(config, config.width, name="contract")(expanded)
        return Norm(config, name="mlp_norm")(x + dropout(contracted)), cache


class _Head(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(self, states: jax.Array, embedding: jax.Array) -> jax.Array:
        config = self.config
        x = Norm(config, name="norm")(gelu(Dense(config, config.width, name="transform")(states)))
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return linear(config, x, embedding) + bias
