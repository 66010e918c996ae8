"""ModernBERT (Warner et al., 2024): rotary positions, local attention, and a gated MLP."""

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
    Head,
    LayerCache,
    Norm,
    TransformerConfig,
    checkpointed,
    gelu,
    only_read,
)


class ModernBert(nn.Module):
    """Use through masked_lm.py, which explains the arguments. It has no segments."""

    config: TransformerConfig

    def setup(self) -> None:
        config, layer = self.config, checkpointed(_Layer, self.config)
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=NORMAL)
        self.norm, self.final_norm = Norm(config), Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [layer(config, is_first=number == 0) for number in range(config.layers)]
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
        config = self.config
        # By positions and not by indices, so that padding and a clean copy take up no window.
        key_positions = positions if entry_positions is None else entry_positions
        distances = jnp.abs(positions[:, :, None] - key_positions[:, None, :])
        exponents = np.linspace(0, 1, config.width // config.heads // 2, endpoint=False)
        x, attended = self.dropout(self.norm(self.words(token_ids))), []
        for number, layer in enumerate(self.layer):
            base, reach = config.rotary_layers[number]
            x, entries = layer(
                x,
                positions[:, :, None] * np.float32(base**-exponents),
                mask if reach is None else mask & (distances <= reach),
                read if layer is self.layer[-1] else None,
                cache[number] if cache else None,
                offsets,
            )
            attended.append(entries)
        return self.final_norm(x), tuple(attended)

    def project(self, states: jax.Array) -> jax.Array:
        return self.head(states, self.words.embedding)


class _Layer(nn.Module):
    config: TransformerConfig
    is_first: bool  # Its input comes from the embeddings' norm, so it has none of its own.

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        angles: jax.Array,
        mask: jax.Array,
        read: jax.Array | None,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        config = self.config
        attention = Attention(config, name="attention")
        normed = x if self.is_first else Norm(config, name="attention_norm")(x)
        cache = attention.entries(normed, cache, offsets, angles)
        x, normed, angles, mask = only_read(read, x, normed, angles, mask)
        x += Dropout(config.attention_dropout)(attention(normed, cache, mask, angles))
        normed = Norm(config, name="mlp_norm")(x)
        expanded, gate = jnp.split(Dense(config, 2 * config.mlp_width, name="expand")(normed), 2, 2)
        gated = Dropout(config.dropout)(gelu(expanded) * gate)
        return x + Dense(config, config.width, name="contract")(gated), cache
