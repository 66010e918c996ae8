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

from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import (
    NORMAL,
    Attention,
    Cache,
    Dense,
    LayerCache,
    Norm,
    TransformerConfig,
    checkpointed,
    linear,
)


class Stack(nn.Module):
    """Embeddings, layers and a last norm. The masks make it an encoder or a decoder."""

    config: TransformerConfig
    is_gpt2: bool = False  # learnt positions and GELU, in place of sinusoids and ReLU
    has_encoder: bool = False

    def setup(self) -> None:
        config = self.config
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=NORMAL)
        if self.is_gpt2:
            self.positions = nn.Embed(config.positions, config.width, embedding_init=NORMAL)
        layer = checkpointed(_Layer, config)
        self.layer = [layer(config, self.is_gpt2, self.has_encoder) for _ in range(config.layers)]
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)

    def __call__(
        self,
        token_ids: jax.Array,  # [B, L]
        positions: jax.Array,  # [B, L]
        mask: jax.Array,  # [B, L or 1, entries]
        source_mask: jax.Array | None = None,  # the same, for the attention to an encoder
        cache: Cache | None = None,
        offsets: jax.Array | None = None,  # [B], the tokens' first entry; None appends them
    ) -> tuple[jax.Array, Cache]:
        x, width = self.words(token_ids), self.config.width
        if self.is_gpt2:
            x += self.positions(positions)
        else:
            x = x * math.sqrt(width) + _sinusoids(positions, width)
        x, attended = self.dropout(x), []
        for number, layer in enumerate(self.layer):
            x, entries = layer(x, mask, source_mask, cache[number] if cache else None, offsets)
            attended.append(entries)
        return self.norm(x), tuple(attended)

    def remember(self, encoded: jax.Array) -> Cache:
        """The source's part of the cache, from an encoder's states [B, S, H]."""
        return tuple(layer.source_attention.entries(encoded) for layer in self.layer)

    def logits(self, states: jax.Array) -> jax.Array:
        return linear(self.config, states, self.words.embedding)

    def random_params(self, key: jax.Array) -> dict[str, Any]:
        ids, mask = jnp.zeros((1, 1), jnp.int32), jnp.ones((1, 1, 1), bool)

        def run(stack: Stack) -> None:
            states, _ = stack(ids, ids, mask, mask)
            if stack.has_encoder:
                stack.remember(states)

        return dict(self.init(key, method=run)["params"])


class _Layer(nn.Module):
    config: TransformerConfig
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
        self,
        x: jax.Array,
        mask: jax.Array,
        source_mask: jax.Array | None,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        normed = self.attention_norm(x)
        cache = self.attention.entries(normed, cache, offsets)
        x += self.dropout(self.attention(normed, cache, mask))
        if self.has_encoder and source_mask is not None:
            x += self.dropout(self.source_attention(self.source_norm(x), cache, source_mask))
        expanded = self.expand(self.mlp_norm(x))
        expanded = (
            jax.nn.gelu(expanded, approximate=True) if self.is_gpt2 else jax.nn.relu(expanded)
        )
        return x + self.dropout(self.contract(expanded)), cache


def _sinusoids(positions: jax.Array, width: int) -> jax.Array:
    angles = positions[..., None] * 10_000 ** (-np.arange(0, width, 2, dtype=np.float32) / width)
    return jnp.stack([jnp.sin(angles), jnp.cos(angles)], axis=-1).reshape(*positions.shape, width)
