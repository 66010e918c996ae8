"""Any of the encoders, with its masked-LM head, as functions of the parameters.

Shapes: B rows, L tokens, K tokens read, H width, V vocabulary.
"""

from typing import Any

import jax
import jax.numpy as jnp

from bison_jax.models.bert import Bert
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.models.modernbert import ModernBert


def encode(
    config: TransformerConfig,
    params: Params,
    token_ids: jax.Array,  # [B, L]
    positions: jax.Array,  # [B, L], from 0
    segments: jax.Array,  # [B, L]
    mask: jax.Array,  # [B, L or 1, L], true where a query may attend to a key
    read: jax.Array | None = None,  # [B, K] indices of the tokens wanted; None wants all
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """The last layer's states, [B, K, H]. Dropout is on when it has a key."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    inputs = (token_ids, positions, segments, mask, read)
    states, _ = _module(config).apply({"params": params}, *inputs, rngs=rngs)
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
    entry_positions: jax.Array | None = None,  # [B, entries], for local attention
) -> tuple[jax.Array, Cache]:
    """As `encode`, but the tokens are written into `cache` and attend to its entries.

    Without a cache they make a new one, of L entries.
    """
    inputs = (token_ids, positions, segments, mask, read, cache, offsets, entry_positions)
    result: Any = _module(config).apply({"params": params}, *inputs)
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
    _, kept = _module(config).apply({"params": params}, *inputs, mutable="intermediates")
    (weights,) = kept["intermediates"][f"layer_{layer}"]["attention"]["weights"]
    if layer == config.layers - 1:
        return weights
    return jnp.take_along_axis(weights, read[:, None, :, None], axis=2)


def logits(config: TransformerConfig, params: Params, states: jax.Array) -> jax.Array:
    """States [..., H] to float32 logits [..., V]. Needs only `head_params(params)`."""
    return jnp.asarray(_module(config).apply({"params": params}, states, method="project"))


def head_params(params: Params) -> Params:
    return {"head": params["head"], "words": params["words"]}


def init_params(config: TransformerConfig, key: jax.Array) -> Params:
    """Random weights: N(0, 0.02²), with zero biases and unit LayerNorm scales."""
    ids = jnp.zeros((1, 1), jnp.int32)

    def run(module: Bert | ModernBert) -> jax.Array:
        return module.project(module(ids, ids, ids, jnp.ones((1, 1, 1), bool))[0])

    return dict(_module(config).init(key, method=run)["params"])


def _module(config: TransformerConfig) -> Bert | ModernBert:
    return ModernBert(config) if config.rotary_layers else Bert(config)
