"""BERT, and RoBERTa and XLM-R, which differ from it in their embedding tables alone."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import (
    NORMAL,
    Attention,
    Cache,
    Dense,
    Head,
    LayerCache,
    Norm,
    TransformerConfig,
    checkpointed,
    gelu,
    only_read,
)


class Bert(nn.Module):
    """Use through masked_lm.py, which explains the arguments."""

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        positions = config.first_position + config.positions
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=NORMAL)
        self.positions = nn.Embed(positions, config.width, embedding_init=NORMAL)
        self.segments = nn.Embed(config.segments, config.width, embedding_init=NORMAL)
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [checkpointed(_Layer, config)(config) for _ in range(config.layers)]
        self.head = Head(config)

    def __call__(
        self,
        token_ids: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        mask: jax.Array,
        read: jax.Array | None = None,
        cache: Cache | None = None,
        offsets: jax.Array | None = None,
        entry_positions: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        x = self.words(token_ids) + self.positions(self.config.first_position + positions)
        x += self.segments(jnp.minimum(segments, self.config.segments - 1))  # RoBERTa has one.
        x, attended = self.dropout(self.norm(x)), []
        for number, layer in enumerate(self.layer):
            wanted = read if layer is self.layer[-1] else None
            x, entries = layer(x, mask, wanted, cache[number] if cache else None, offsets)
            attended.append(entries)
        return x, tuple(attended)

    def project(self, states: jax.Array) -> jax.Array:
        return self.head(states, self.words.embedding)


class _Layer(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        mask: jax.Array,
        read: jax.Array | None,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        config = self.config
        dropout = Dropout(config.dropout)
        attention = Attention(config, name="attention")
        cache = attention.entries(x, cache, offsets)
        x, mask = only_read(read, x, mask)
        x = Norm(config, name="attention_norm")(x + dropout(attention(x, cache, mask)))
        expanded = gelu(Dense(config, config.mlp_width, name="expand")(x))
        contracted = Dense(config, config.width, name="contract")(expanded)
        return Norm(config, name="mlp_norm")(x + dropout(contracted)), cache
