"""BERT (Devlin et al., 2019)."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bison_jax.models import layers
from bison_jax.models.dropout import Dropout
from bison_jax.models.families.base import Description, Family
from bison_jax.models.layers import Cache, Dense, LayerCache, Norm, Past, Tokens, TransformerConfig
from bison_jax.models.weights import PROJECTIONS, Naming


class Bert(nn.Module):
    """Use through masked_lm.py, which explains the arguments."""

    config: TransformerConfig

    def setup(self) -> None:
        config, layer = self.config, layers.checkpointed(_Layer, self.config)
        width = config.embedding_width or config.width
        self.words = layers.embedding(config.vocab_size, width)
        self.positions = layers.embedding(config.first_position + config.positions, width)
        self.segments = layers.embedding(config.segments, width) if config.segments else None
        self.widen = Dense(config, config.width) if width != config.width else None
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [layer(config) for _ in range(config.layers)]
        self.head = layers.MaskedLmHead(config)

    def __call__(self, tokens: Tokens, read: Array | None, past: Past) -> tuple[Array, Cache]:
        x = self.words(tokens.ids) + self.positions(self.config.first_position + tokens.positions)
        if tokens.hints is not None:
            x += tokens.hints
        if self.segments:  # RoBERTa has only one.
            x += self.segments(jnp.minimum(tokens.segments, self.config.segments - 1))
        x, cache = self.dropout(self.norm(x)), []
        x = self.widen(x).astype(x.dtype) if self.widen else x
        for number, own in past.by_layer(self.config.layers):
            wanted = read if number == self.config.layers - 1 else None
            x, entries = layers.through(self.layer[number], x, tokens.mask, wanted, own)
            cache.append(entries)
        return x, tuple(cache)

    def project(self, states: Array) -> Array:
        return self.head(states, self.words.embedding)


class _Layer(nn.Module):
    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Array, mask: Array, read: Array | None, past: Past
    ) -> tuple[Array, LayerCache]:
        config = self.config
        dropout = Dropout(config.dropout)
        attention = layers.Attention(config, name="attention")
        entries = attention.entries(x, past)
        x, mask = layers.only_read(read, x, mask)
        x = Norm(config, name="attention_norm")(x + dropout(attention(x, entries, mask)))
        expanded = layers.gelu(Dense(config, config.mlp_width, name="expand")(x))
        contracted = Dense(config, config.width, name="contract")(expanded)
        return Norm(config, name="mlp_norm")(x + dropout(contracted)), entries


def _read_config(description: Description) -> TransformerConfig:
    get = description.get
    return TransformerConfig(
        vocab_size=get("vocab_size", 30522),
        width=get("hidden_size", 768),
        layers=get("num_hidden_layers", 12),
        heads=get("num_attention_heads", 12),
        mlp_width=get("intermediate_size", 3072),
        positions=get("max_position_embeddings", 512),
        segments=get("type_vocab_size", 2),
        norm_epsilon=get("layer_norm_eps", 1e-12),
        dropout=get("hidden_dropout_prob", 0.1),
        attention_dropout=get("attention_probs_dropout_prob", 0.1),
    )


def naming(*, body: str, transform: str, norm: str, bias: str, decoder: str) -> Naming:
    """Of BERT's body under the prefix `body`, and of a head with these modules."""
    layer = f"{body}.encoder.layer.{{}}"
    return Naming(
        modules={
            "words": f"{body}.embeddings.word_embeddings",
            "positions": f"{body}.embeddings.position_embeddings",
            "segments": f"{body}.embeddings.token_type_embeddings",
            "norm": f"{body}.embeddings.LayerNorm",
            "widen": f"{body}.embeddings_project",
            **{f"layer_{{}}.attention.{p}": f"{layer}.attention.self.{p}" for p in PROJECTIONS},
            "layer_{}.attention.output": f"{layer}.attention.output.dense",
            "layer_{}.attention_norm": f"{layer}.attention.output.LayerNorm",
            "layer_{}.expand": f"{layer}.intermediate.dense",
            "layer_{}.contract": f"{layer}.output.dense",
            "layer_{}.mlp_norm": f"{layer}.output.LayerNorm",
            "head.transform": transform,
            "head.norm": norm,
            "head": bias,
        },
        tied={
            f"{decoder}.weight": f"{body}.embeddings.word_embeddings.weight",
            f"{decoder}.bias": f"{bias}.bias",
        },
        body=body,
        # Next-sentence prediction and index buffers.
        unused=rf"{body}\.pooler\..*|cls\.seq_relationship\..*|{body}\.embeddings\.\w+_ids",
    )


BERT = Family(
    title="BERT",
    example="google-bert/bert-base-cased",
    read_config=_read_config,
    required={
        "hidden_act": "gelu",
        "position_embedding_type": "absolute",
        "tie_word_embeddings": True,
        "is_decoder": False,
    },
    module=Bert,
    naming=naming(
        body="bert",
        transform="cls.predictions.transform.dense",
        norm="cls.predictions.transform.LayerNorm",
        bias="cls.predictions",
        decoder="cls.predictions.decoder",
    ),
    model_class="BertForMaskedLM",
    tokenizer_class="BertTokenizer",
)
