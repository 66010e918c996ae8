"""Any of the encoders, with its masked-LM head, as functions of the parameters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bison_jax.models.families import FAMILIES
from bison_jax.models.layers import NO_PAST, Cache, Params, Past, Tokens, TransformerConfig

# Where the tables hold only some of the tokens, as in training, this parameter has each one's row.
TOKEN_ROWS = "token_rows"


def encode(
    config: TransformerConfig,
    params: Params,
    tokens: Tokens,
    *,
    read: Int[Array, "B K"] | None = None,  # the tokens whose states are wanted; None wants all
    past: Past = NO_PAST,
    dropout_key: Array | None = None,  # Dropout is on when it has a key.
) -> tuple[Float[Array, "B K H"], Cache]:
    """The last layer's states, and the keys and values that the tokens attended to."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    tokens = tokens._replace(ids=token_rows(params, tokens.ids))
    result: Any = _module_for(config, params).apply(
        {"params": params}, tokens, read, past, rngs=rngs
    )
    return result


def attention_weights(
    config: TransformerConfig,
    params: Params,
    tokens: Tokens,
    *,
    read: Array,
    layer: int,
    past: Past = NO_PAST,
) -> Float[Array, "B heads K L"]:
    """How the tokens that are read share their attention out, in a layer counted from 0."""
    module = _module(config)
    _, kept = module.apply({"params": params}, tokens, read, past, mutable="intermediates")
    (weights,) = kept["intermediates"][f"layer_{layer}"]["attention"]["weights"]
    if layer == config.layers - 1:
        return weights
    return jnp.take_along_axis(weights, read[:, None, :, None], axis=2)


def logits(config: TransformerConfig, params: Params, states: Array) -> Float[Array, "... V"]:
    """In float32. It needs only `head_params(params)`."""
    return jnp.asarray(
        _module_for(config, params).apply({"params": params}, states, method="project")
    )


def head_params(params: Params) -> Params:
    return {"head": params["head"], "words": params["words"]}


def token_rows(params: Params, ids: Array | np.ndarray) -> Array:
    """The tokens' rows in the embedding table."""
    return jnp.asarray(params[TOKEN_ROWS])[ids] if TOKEN_ROWS in params else jnp.asarray(ids)


def with_token_rows(params: Params, change: Callable[..., Any], *others: Params) -> Params:
    """With `change` applied to the two arrays that have a row for each token, and the others'."""
    embedding = change(*(each["words"]["embedding"] for each in (params, *others)))
    bias = change(*(each["head"]["bias"] for each in (params, *others)))
    return params | {"words": {"embedding": embedding}, "head": params["head"] | {"bias": bias}}


def grown(params: Params, vocab_size: int, seed: int, parts: Sequence[list[int]] = ()) -> Params:
    """Tokens that the tables lack get rows like those that they have.

    The last ones may be made of `parts`, and then start as the scaled sum of those.
    """
    random = np.random.default_rng(seed)

    def grow(rows: np.ndarray) -> np.ndarray:
        if len(rows) == vocab_size:
            return rows
        some, shape = rows[:: 1 + len(rows) // 2000], (vocab_size - len(rows), *rows.shape[1:])
        added = random.normal(some.mean(axis=0), some.std(axis=0), shape)
        whole = np.concatenate([rows, added], dtype=rows.dtype)
        for token, own in enumerate(parts if rows.ndim > 1 else (), vocab_size - len(parts)):
            whole[token] = whole[own].sum(axis=0) / len(own) ** 0.5
        return whole

    return with_token_rows(params, grow)


def embedded(
    config: TransformerConfig, params: Params, ids: Array, positions: Array | None = None
) -> Array:
    """The words' embeddings, and the positions' if the family has a table of them."""
    words = jnp.asarray(params["words"]["embedding"])[token_rows(params, ids)]
    if positions is None or "positions" not in params:
        return words
    return words + jnp.asarray(params["positions"]["embedding"])[config.first_position + positions]


def init_params(config: TransformerConfig, key: Array) -> Params:
    """Random weights: N(0, 0.02²), with zero biases and unit LayerNorm scales."""
    zeros = jnp.zeros((1, 1), jnp.int32)
    tokens = Tokens(ids=zeros, positions=zeros, segments=zeros, mask=jnp.ones((1, 1, 1), bool))

    def run(module: nn.Module) -> Array:
        return module.project(module(tokens, None, NO_PAST)[0])

    return dict(_module(config).init(key, method=run)["params"])


def _module_for(config: TransformerConfig, params: Params) -> nn.Module:
    return _module(replace(config, vocab_size=len(params["words"]["embedding"])))


def _module(config: TransformerConfig) -> nn.Module:
    return FAMILIES[config.family].module(config)
