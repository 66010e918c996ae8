"""ModernBERT (Warner et al., 2024) has rotary positions, local attention and a gated MLP."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.errors import UserError
from bison_jax.models import layers, weights
from bison_jax.models.attention import Attention
from bison_jax.models.dropout import Dropout
from bison_jax.models.families.base import Description, Family
from bison_jax.models.layers import Cache, Dense, LayerCache, Norm, Past, Tokens, TransformerConfig
from bison_jax.models.weights import Naming


class ModernBert(nn.Module):
    """Call this encoder through masked_lm.py, which explains the arguments. It has no segments."""

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        self.words = layers.embedding(config.vocab_size, config.width)
        self.norm = Norm(config)
        self.final_norm = Norm(config)
        self.dropout = Dropout(config.dropout)
        layer_class = layers.maybe_rematerialized(_ModernBertLayer, config)
        # Flax names the layers after this attribute: layer_0, layer_1 and so on.
        self.layer = [layer_class(config, is_first=index == 0) for index in range(config.layers)]
        self.head = layers.MaskedLmHead(config)

    def __call__(self, tokens: Tokens, read: Array | None, past: Past) -> tuple[Array, Cache]:
        config = self.config
        positions = tokens.positions
        # Distances go by positions and not by indices, so that neither padding nor a clean copy of
        # the slots takes up any of a local layer's window.
        key_positions = positions if past.positions is None else past.positions
        distances = jnp.abs(positions[:, :, None] - key_positions[:, None, :])  # [B, L, E]
        exponents = np.linspace(0, 1, config.head_width // 2, endpoint=False)

        x = self.words(tokens.ids)
        if tokens.hints is not None:
            x += tokens.hints
        x = self.dropout(self.norm(x))

        cache = []
        for index, layer_past in past.by_layer(config.layers):
            base, reach = config.rotary_layers[index]
            frequencies = np.float32(base**-exponents)
            angles = positions[:, :, None] * frequencies
            mask = tokens.mask
            if reach is not None:
                mask = mask & (distances <= reach)
            layer_read = read if index == config.layers - 1 else None
            layer = self.layer[index]
            x, entries = layers.call_layer(layer, x, angles, mask, layer_read, layer_past)
            cache.append(entries)
        return self.final_norm(x), tuple(cache)

    def project(self, states: Array) -> Array:
        """Returns the masked-LM logits of the states."""
        return self.head(states, self.words.embedding)


class _ModernBertLayer(nn.Module):
    """Applies attention and a gated MLP, each after a LayerNorm."""

    config: TransformerConfig
    is_first: bool  # The first layer's input comes from the embeddings' norm, and needs no other.

    @nn.compact
    def __call__(
        self, x: Array, angles: Array, mask: Array, read: Array | None, past: Past
    ) -> tuple[Array, LayerCache]:
        config = self.config
        attention = Attention(config, name="attention")
        normed = x if self.is_first else Norm(config, name="attention_norm")(x)

        # All tokens give keys and values, but only those that are read go on.
        entries = attention.entries(normed, past, angles)
        x = layers.select_tokens(x, read)
        normed = layers.select_tokens(normed, read)
        angles = layers.select_tokens(angles, read)
        mask = layers.select_tokens(mask, read)
        attended = attention(normed, entries, mask, angles)
        x += Dropout(config.attention_dropout)(attended)

        normed = Norm(config, name="mlp_norm")(x)
        expanded_and_gate = Dense(config, 2 * config.mlp_width, name="expand")(normed)
        expanded, gate = jnp.split(expanded_and_gate, 2, axis=2)
        gated = Dropout(config.dropout)(layers.gelu(expanded) * gate)
        x += Dense(config, config.width, name="contract")(gated)
        return x, entries


def _read_config(description: Description) -> TransformerConfig:
    layer_count = description.get("num_hidden_layers", 22)
    return TransformerConfig(
        vocab_size=description.get("vocab_size", 50368),
        width=description.get("hidden_size", 768),
        layers=layer_count,
        heads=description.get("num_attention_heads", 12),
        mlp_width=description.get("intermediate_size", 1152),
        positions=description.get("max_position_embeddings", 8192),
        segments=0,
        norm_epsilon=description.get("norm_eps", 1e-5),
        dropout=description.get("mlp_dropout", 0.0),
        attention_dropout=description.get("attention_dropout", 0.0),
        has_biases=False,
        rotary_layers=tuple(_rotary_layer(description, index) for index in range(layer_count)),
    )


def _rotary_layer(description: Description, index: int) -> layers.RotaryLayer:
    """Reads one layer's base and window from either spelling of the config.

    transformers 5 writes `layer_types` and `rope_parameters`, which take precedence over the keys
    that transformers 4 writes.
    """
    is_local = index % description.get("global_attn_every_n_layers", 3) != 0
    if description.get("layer_types"):
        is_local = description["layer_types"][index] == "sliding_attention"

    layer_type = "sliding_attention" if is_local else "full_attention"
    rope_by_layer_type = description.get("rope_parameters") or {}
    rope = rope_by_layer_type.get(layer_type) or {}
    if rope.get("rope_type", "default") != "default" or description.get("rope_scaling"):
        raise UserError("Scaled rotary positions are not supported. Use a ModernBERT without them.")

    base = description.get("global_rope_theta", 160_000)
    reach = None
    if is_local:
        base = description.get("local_rope_theta", 10_000) or base
        reach = description.get("local_attention", 128) // 2
    base = rope.get("rope_theta") or base
    return layers.RotaryLayer(float(base), reach)


MODERNBERT = Family(
    title="ModernBERT",
    example="answerdotai/ModernBERT-base",
    read_config=_read_config,
    required={
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "tie_word_embeddings": True,
        "decoder_bias": True,
        "attention_bias": False,
        "mlp_bias": False,
        "norm_bias": False,
        "classifier_bias": False,
    },
    module=ModernBert,
    naming=Naming(
        modules={
            "words": "model.embeddings.tok_embeddings",
            "norm": "model.embeddings.norm",
            "layer_{}.attention_norm": "model.layers.{}.attn_norm",
            # The checkpoint has these three in one module, Wqkv, which `unpack` splits.
            "layer_{}.attention.query": "model.layers.{}.attn.query",
            "layer_{}.attention.key": "model.layers.{}.attn.key",
            "layer_{}.attention.value": "model.layers.{}.attn.value",
            "layer_{}.attention.output": "model.layers.{}.attn.Wo",
            "layer_{}.mlp_norm": "model.layers.{}.mlp_norm",
            "layer_{}.expand": "model.layers.{}.mlp.Wi",
            "layer_{}.contract": "model.layers.{}.mlp.Wo",
            "final_norm": "model.final_norm",
            "head.transform": "head.dense",
            "head.norm": "head.norm",
            "head": "decoder",
        },
        body="model",
        tied={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
        unpack=functools.partial(weights.split_projections, "Wqkv"),
        pack=functools.partial(weights.join_projections, "Wqkv"),
    ),
    model_class="ModernBertForMaskedLM",
    tokenizer_class="PreTrainedTokenizerFast",
)
