"""ModernBERT (Warner et al., 2024): rotary positions, local attention, and a gated MLP."""

import functools

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from bison_jax.errors import UserError
from bison_jax.models import layers, weights
from bison_jax.models.dropout import Dropout
from bison_jax.models.families.base import Description, Family
from bison_jax.models.layers import Cache, Dense, LayerCache, Norm, Past, Tokens, TransformerConfig
from bison_jax.models.weights import PROJECTIONS, Naming


class ModernBert(nn.Module):
    """Use through masked_lm.py, which explains the arguments. It has no segments."""

    config: TransformerConfig

    def setup(self) -> None:
        config, layer = self.config, layers.checkpointed(_Layer, self.config)
        self.words = layers.embedding(config.vocab_size, config.width)
        self.norm, self.final_norm = Norm(config), Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [layer(config, is_first=number == 0) for number in range(config.layers)]
        self.head = layers.MaskedLmHead(config)

    def __call__(self, tokens: Tokens, read: Array | None, past: Past) -> tuple[Array, Cache]:
        config, positions = self.config, tokens.positions
        # By positions and not by indices, so that padding and a clean copy take up no window.
        key_positions = positions if past.positions is None else past.positions
        distances = jnp.abs(positions[:, :, None] - key_positions[:, None, :])
        exponents = np.linspace(0, 1, config.width // config.heads // 2, endpoint=False)
        x = self.words(tokens.ids)
        if tokens.hints is not None:
            x += tokens.hints
        x, cache = self.dropout(self.norm(x)), []
        for number, own in past.by_layer(config.layers):
            base, reach = config.rotary_layers[number]
            angles = positions[:, :, None] * np.float32(base**-exponents)
            mask = tokens.mask if reach is None else tokens.mask & (distances <= reach)
            wanted = read if number == config.layers - 1 else None
            x, entries = layers.through(self.layer[number], x, angles, mask, wanted, own)
            cache.append(entries)
        return self.final_norm(x), tuple(cache)

    def project(self, states: Array) -> Array:
        return self.head(states, self.words.embedding)


class _Layer(nn.Module):
    config: TransformerConfig
    is_first: bool  # Its input comes from the embeddings' norm, so it has none of its own.

    @nn.compact
    def __call__(
        self, x: Array, angles: Array, mask: Array, read: Array | None, past: Past
    ) -> tuple[Array, LayerCache]:
        config = self.config
        attention = layers.Attention(config, name="attention")
        normed = x if self.is_first else Norm(config, name="attention_norm")(x)
        entries = attention.entries(normed, past, angles)
        x, normed, angles, mask = layers.only_read(read, x, normed, angles, mask)
        x += Dropout(config.attention_dropout)(attention(normed, entries, mask, angles))
        normed = Norm(config, name="mlp_norm")(x)
        expanded, gate = jnp.split(Dense(config, 2 * config.mlp_width, name="expand")(normed), 2, 2)
        gated = Dropout(config.dropout)(layers.gelu(expanded) * gate)
        return x + Dense(config, config.width, name="contract")(gated), entries


def _read_config(description: Description) -> TransformerConfig:
    get = description.get
    count = get("num_hidden_layers", 22)
    return TransformerConfig(
        vocab_size=get("vocab_size", 50368),
        width=get("hidden_size", 768),
        layers=count,
        heads=get("num_attention_heads", 12),
        mlp_width=get("intermediate_size", 1152),
        positions=get("max_position_embeddings", 8192),
        segments=0,
        norm_epsilon=get("norm_eps", 1e-5),
        dropout=get("mlp_dropout", 0.0),
        attention_dropout=get("attention_dropout", 0.0),
        has_biases=False,
        rotary_layers=tuple(_rotary_layer(description, number) for number in range(count)),
    )


def _rotary_layer(description: Description, number: int) -> layers.RotaryLayer:
    """transformers 5 writes `layer_types` and `rope_parameters`, and 4 the other keys."""
    get = description.get
    is_local = number % get("global_attn_every_n_layers", 3) != 0
    if get("layer_types"):
        is_local = description["layer_types"][number] == "sliding_attention"
    rope = (get("rope_parameters") or {}).get("sliding_attention" if is_local else "full_attention")
    if (rope or {}).get("rope_type", "default") != "default" or get("rope_scaling"):
        raise UserError("Scaled rotary positions are not supported. Use a ModernBERT without them.")
    base = get("global_rope_theta", 160_000)
    base = (get("local_rope_theta", 10_000) or base) if is_local else base
    reach = get("local_attention", 128) // 2 if is_local else None
    return layers.RotaryLayer(float((rope or {}).get("rope_theta") or base), reach)


MODERNBERT = Family(
    title="ModernBERT",
    example="answerdotai/ModernBERT-base",
    read_config=_read_config,
    required={
        "hidden_activation": "gelu",
        "classifier_activation": "gelu",
        "tie_word_embeddings": True,
        "decoder_bias": True,
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
    },
    module=ModernBert,
    naming=Naming(
        modules={
            "words": "model.embeddings.tok_embeddings",
            "norm": "model.embeddings.norm",
            "layer_{}.attention_norm": "model.layers.{}.attn_norm",
            **{f"layer_{{}}.attention.{p}": f"model.layers.{{}}.attn.{p}" for p in PROJECTIONS},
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
