"""The baselines' Transformer, with LayerNorm before each sublayer as in GPT-2 and OpenNMT.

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
from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import Attention, Cache, Dense, Norm, Params, Past, Tokens


class Stack(nn.Module):
    """Embeddings, layers and a last norm. The masks make it an encoder or a decoder."""

    config: layers.TransformerConfig
    is_gpt2: bool = False  # learnt positions and tanh GELU, in place of sinusoids and ReLU
    has_encoder: bool = False

    def setup(self) -> None:
        config = self.config
        self.words = layers.embedding(config.vocab_size, config.width)
        if self.is_gpt2:
            self.positions = layers.embedding(config.positions, config.width)
        layer = layers.checkpointed(_Layer, config)
        self.layer = [layer(config, self.is_gpt2, self.has_encoder) for _ in range(config.layers)]
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self, tokens: Tokens, source_mask: Array | None, past: Past
    ) -> tuple[Array, Cache]:
        x, positions, width = self.words(tokens.ids), tokens.positions, self.config.width
        if self.is_gpt2:
            x += self.positions(positions)
        else:
            x = x * math.sqrt(width) + _sinusoids(positions, width)
        x, attended = self.dropout(x), []
        for number, own in past.by_layer(self.config.layers):
            x, entries = layers.through(self.layer[number], x, tokens.mask, source_mask, own)
            attended.append(entries)
        return self.norm(x), tuple(attended)

    def remember(self, encoded: Array) -> Cache:
        """The source's part of the cache, from an encoder's states [B, S, H]."""
        return tuple(layer.source_attention.entries(encoded) for layer in self.layer)

    @nn.nowrap
    def run(
        self,
        params: Params,
        tokens: Tokens,
        past: Past = layers.NO_PAST,
        source_mask: Array | None = None,  # as the tokens' own, for the attention to an encoder
        key: Array | None = None,  # for dropout
    ) -> tuple[Array, Cache]:
        rngs = {} if key is None else {"dropout": key}
        result: Any = self.apply({"params": params}, tokens, source_mask, past, rngs=rngs)
        return result

    def random_params(self, key: Array) -> Params:
        zeros, mask = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1, 1), bool)

        def run(stack: Stack) -> None:
            states, _ = stack(Tokens(zeros, zeros, zeros, mask), mask, layers.NO_PAST)
            if stack.has_encoder:
                stack.remember(states)

        return dict(self.init(key, method=run)["params"])


class _Layer(nn.Module):
    config: layers.TransformerConfig
    is_gpt2: bool
    has_encoder: bool

    def setup(self) -> None:
        config = self.config
        self.attention, self.attention_norm = Attention(config), Norm(config)
        if self.has_encoder:
            self.source_attention, self.source_norm = Attention(config), Norm(config)
        self.expand, self.contract = Dense(config, config.mlp_width), Dense(config, config.width)
        self.mlp_norm = Norm(config)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self, x: Array, mask: Array, source_mask: Array | None, past: Past
    ) -> tuple[Array, layers.LayerCache]:
        normed = self.attention_norm(x)
        cache = self.attention.entries(normed, past)
        x += self.dropout(self.attention(normed, cache, mask))
        if self.has_encoder and source_mask is not None:
            x += self.dropout(self.source_attention(self.source_norm(x), cache, source_mask))
        expanded = self.expand(self.mlp_norm(x))
        expanded = jax.nn.gelu(expanded) if self.is_gpt2 else jax.nn.relu(expanded)
        return x + self.dropout(self.contract(expanded)), cache


def _sinusoids(positions: Array, width: int) -> Array:
    angles = positions[..., None] * 10_000 ** (-np.arange(0, width, 2, dtype=np.float32) / width)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, width)
