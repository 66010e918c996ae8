"""The baselines' Transformer has a LayerNorm before each sublayer, as in GPT-2 and OpenNMT.

A cache has S entries for the source, and then one for each target token. In GPT-2 one attention
sees both parts. After an encoder, a second attention sees the source's part.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.models import layers
from bison_jax.models.attention import Attention
from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import Cache, Dense, Norm, Params, Past, Tokens

_SINUSOID_BASE = 10_000


class Stack(nn.Module):
    """Applies embeddings, layers and a last norm. The masks make it an encoder or a decoder."""

    config: layers.TransformerConfig
    is_gpt2: bool = False  # learnt positions and tanh GELU, in place of sinusoids and ReLU
    has_encoder: bool = False  # whether each layer also attends to an encoder's states

    def setup(self) -> None:
        config = self.config
        self.words = layers.embedding(config.vocab_size, config.width)
        if self.is_gpt2:
            self.positions = layers.embedding(config.positions, config.width)
        layer_class = layers.maybe_rematerialized(_PreNormLayer, config)
        # Flax names the layers after this attribute: layer_0, layer_1 and so on.
        self.layer = [
            layer_class(config, self.is_gpt2, self.has_encoder) for _ in range(config.layers)
        ]
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self, tokens: Tokens, source_mask: Array | None, past: Past
    ) -> tuple[Array, Cache]:
        config = self.config
        x = self.words(tokens.ids)
        if self.is_gpt2:
            x += self.positions(tokens.positions)
        else:
            x = x * math.sqrt(config.width) + _sinusoids(tokens.positions, config.width)
        x = self.dropout(x)

        cache = []
        for index, layer_past in past.by_layer(config.layers):
            layer = self.layer[index]
            x, entries = layers.call_layer(layer, x, tokens.mask, source_mask, layer_past)
            cache.append(entries)
        return self.norm(x), tuple(cache)

    def source_entries(self, encoder_states: Array) -> Cache:
        """Returns the source's part of the cache, from an encoder's states [B, S, H]."""
        return tuple(layer.source_attention.entries(encoder_states) for layer in self.layer)

    @nn.nowrap
    def run(
        self,
        params: Params,
        tokens: Tokens,
        past: Past = layers.NO_PAST,
        source_mask: Array | None = None,  # like `tokens.mask`, for the attention to an encoder
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache]:
        """Returns the last states, and the keys and values that the tokens attended to."""
        rngs = {} if dropout_key is None else {"dropout": dropout_key}
        states_and_cache: Any = self.apply({"params": params}, tokens, source_mask, past, rngs=rngs)
        return states_and_cache

    def random_params(self, key: Array) -> Params:
        zeros = jnp.zeros((1, 1), jnp.int32)
        mask = jnp.ones((1, 1, 1), bool)
        tokens = Tokens(ids=zeros, positions=zeros, segments=zeros, mask=mask)

        def use_all_params(stack: Stack) -> None:
            states, _ = stack(tokens, mask, layers.NO_PAST)
            if stack.has_encoder:
                stack.source_entries(states)

        variables = self.init(key, method=use_all_params)
        return dict(variables["params"])


class _PreNormLayer(nn.Module):
    """Applies self-attention, then attention to the encoder if there is one, and then an MLP."""

    config: layers.TransformerConfig
    is_gpt2: bool
    has_encoder: bool

    def setup(self) -> None:
        config = self.config
        self.attention = Attention(config)
        self.attention_norm = Norm(config)
        if self.has_encoder:
            self.source_attention = Attention(config)
            self.source_norm = Norm(config)
        self.expand = Dense(config, config.mlp_width)
        self.contract = Dense(config, config.width)
        self.mlp_norm = Norm(config)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self, x: Array, mask: Array, source_mask: Array | None, past: Past
    ) -> tuple[Array, layers.LayerCache]:
        normed = self.attention_norm(x)
        entries = self.attention.entries(normed, past)
        x += self.dropout(self.attention(normed, entries, mask))

        if self.has_encoder and source_mask is not None:
            normed = self.source_norm(x)
            x += self.dropout(self.source_attention(normed, entries, source_mask))

        activation = jax.nn.gelu if self.is_gpt2 else jax.nn.relu
        expanded = activation(self.expand(self.mlp_norm(x)))
        x += self.dropout(self.contract(expanded))
        return x, entries


def _sinusoids(positions: Array, width: int) -> Array:
    """Returns the position encodings of Vaswani et al. (2017), with sines and cosines in turn."""
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies = _SINUSOID_BASE**-exponents
    angles = positions[..., None] * frequencies
    pairs = jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1)
    return pairs.reshape(*positions.shape, width)
