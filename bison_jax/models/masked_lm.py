"""These functions run an encoder of any family, and its masked-LM head, on given parameters."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from bison_jax.models.families import FAMILIES
from bison_jax.models.layers import NO_PAST, Cache, Params, Past, Tokens, TransformerConfig, linear

# Where the tables hold only some of the tokens, as in training, this parameter has each one's row.
TOKEN_ROWS = "token_rows"
# A table's mean and deviation are estimated from at most this many evenly spaced rows.
_MAX_SAMPLE_ROWS = 2000


def encode(
    config: TransformerConfig,
    params: Params,
    tokens: Tokens,
    *,
    read: Int[Array, "B K"] | None = None,  # the tokens whose states are wanted; None wants all
    past: Past = NO_PAST,
    dropout_key: Array | None = None,  # Dropout is on when it has a key.
) -> tuple[Float[Array, "B K H"], Cache]:
    """Returns the last layer's states, and the keys and values that the tokens attended to."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    tokens = tokens._replace(ids=token_rows(params, tokens.ids))
    module = _module_for_params(config, params)
    states_and_cache: Any = module.apply({"params": params}, tokens, read, past, rngs=rngs)
    return states_and_cache


def attention_weights(
    config: TransformerConfig,
    params: Params,
    tokens: Tokens,
    *,
    read: Array,
    layer: int,
    past: Past = NO_PAST,
) -> Float[Array, "B heads K L"]:
    """Returns the attention weights of the tokens in `read`, in a layer counted from 0."""
    module = _module(config)
    _, variables = module.apply({"params": params}, tokens, read, past, mutable="intermediates")
    (weights,) = variables["intermediates"][f"layer_{layer}"]["attention"]["weights"]
    if layer == config.layers - 1:
        return weights  # The last layer has queries only for the tokens that are read.
    return jnp.take_along_axis(weights, read[:, None, :, None], axis=2)


def logits(
    config: TransformerConfig, params: Params, states: Array, favoured: Array | None = None
) -> Float[Array, "... V"]:
    """Returns the masked-LM head's logits, in float32. It needs only `head_params(params)`.

    A token's logit gains the product of its embedding with `favoured`.
    """
    module = _module_for_params(config, params)
    head_logits = jnp.asarray(module.apply({"params": params}, states, method="project"))
    if favoured is None:
        return head_logits
    embeddings = jax.lax.stop_gradient(params["words"]["embedding"])
    return head_logits + linear(config, favoured, embeddings)


def head_params(params: Params) -> Params:
    """Returns the head's parameters, with the word embeddings that it is tied to."""
    return {"head": params["head"], "words": params["words"]}


def token_rows(params: Params, ids: Array | np.ndarray) -> Array:
    """Returns the tokens' rows in the embedding table."""
    if TOKEN_ROWS in params:
        return jnp.asarray(params[TOKEN_ROWS])[ids]
    return jnp.asarray(ids)


def map_token_tables(params: Params, function: Callable[..., Any], *other_params: Params) -> Params:
    """Applies a function to the word embeddings and the head's bias, which have a row per token.

    As in `jax.tree.map`, the function also gets the same array of each tree in `other_params`.
    """
    trees = (params, *other_params)
    embeddings = [tree["words"]["embedding"] for tree in trees]
    biases = [tree["head"]["bias"] for tree in trees]
    words = {"embedding": function(*embeddings)}
    head = params["head"] | {"bias": function(*biases)}
    return params | {"words": words, "head": head}


def grow_vocabulary(
    params: Params, vocab_size: int, seed: int, phrase_tokens: Sequence[list[int]] = ()
) -> Params:
    """Extends the tokens' tables to `vocab_size`, with random rows that resemble the others.

    The last tokens may be phrases, and `phrase_tokens` then lists the tokens that each is made of.
    A phrase's embedding starts as the scaled sum of theirs.
    """
    random = np.random.default_rng(seed)
    first_phrase = vocab_size - len(phrase_tokens)

    def extend(table: np.ndarray) -> np.ndarray:
        if len(table) == vocab_size:
            return table
        stride = 1 + len(table) // _MAX_SAMPLE_ROWS
        sample = table[::stride]
        new_shape = (vocab_size - len(table), *table.shape[1:])
        new_rows = random.normal(sample.mean(axis=0), sample.std(axis=0), new_shape)
        extended = np.concatenate([table, new_rows], dtype=table.dtype)
        is_embedding = table.ndim > 1
        if is_embedding:
            for phrase, ids in enumerate(phrase_tokens, first_phrase):
                extended[phrase] = extended[ids].sum(axis=0) / len(ids) ** 0.5
        return extended

    return map_token_tables(params, extend)


def embed(
    config: TransformerConfig, params: Params, ids: Array, positions: Array | None = None
) -> Array:
    """Returns the words' embeddings, plus the positions' if the family has a table of them."""
    word_table = jnp.asarray(params["words"]["embedding"])
    words = word_table[token_rows(params, ids)]
    if positions is None or "positions" not in params:
        return words
    position_table = jnp.asarray(params["positions"]["embedding"])
    return words + position_table[config.first_position + positions]


# It is jitted so that a run, which asks for the shapes several times, traces it once.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def init_params(config: TransformerConfig, key: Array) -> Params:
    """Returns random weights from N(0, 0.02²), with zero biases and unit LayerNorm scales."""
    zeros = jnp.zeros((1, 1), jnp.int32)
    tokens = Tokens(ids=zeros, positions=zeros, segments=zeros, mask=jnp.ones((1, 1, 1), bool))

    def use_all_params(module: nn.Module) -> Array:
        states, _ = module(tokens, None, NO_PAST)
        return module.project(states)

    variables = _module(config).init(key, method=use_all_params)
    return dict(variables["params"])


def _module_for_params(config: TransformerConfig, params: Params) -> nn.Module:
    """Sizes the module by the table in `params`, which may hold only some of the tokens."""
    table_rows = len(params["words"]["embedding"])
    return _module(replace(config, vocab_size=table_rows))


def _module(config: TransformerConfig) -> nn.Module:
    return FAMILIES[config.family].module(config)
