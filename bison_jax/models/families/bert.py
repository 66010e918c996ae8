"""Implements BERT (Devlin et al., 2019). Most other families use its layers too."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bison_jax.models import layers
from bison_jax.models.attention import Attention
from bison_jax.models.dropout import Dropout
from bison_jax.models.families.base import Description, Family
from bison_jax.models.layers import Cache, Dense, LayerCache, Norm, Past, Tokens, TransformerConfig
from bison_jax.models.weights import Naming


class Bert(nn.Module):
    """Call this encoder through masked_lm.py, which explains the arguments."""

    config: TransformerConfig

    def setup(self) -> None:
        config = self.config
        embedding_width = config.embedding_width or config.width
        self.words = layers.embedding(config.vocab_size, embedding_width)
        self.positions = layers.embedding(config.first_position + config.positions, embedding_width)
        if config.segments > 0:
            self.segments = layers.embedding(config.segments, embedding_width)
        if self._has_narrow_embeddings:
            self.widen = Dense(config, config.width)
        self.norm = Norm(config)
        self.dropout = Dropout(config.dropout)
        layer_class = layers.maybe_rematerialized(_BertLayer, config)
        # Flax names the layers after this attribute: layer_0, layer_1 and so on.
        self.layer = [layer_class(config) for _ in range(config.layers)]
        self.head = layers.MaskedLmHead(config)

    def __call__(self, tokens: Tokens, read: Array | None, past: Past) -> tuple[Array, Cache]:
        config = self.config
        x = self.words(tokens.ids) + self.positions(config.first_position + tokens.positions)
        if tokens.hints is not None:
            x += tokens.hints
        if config.segments > 0:
            # RoBERTa has only one segment, which then stands for all.
            x += self.segments(jnp.minimum(tokens.segments, config.segments - 1))
        x = self.dropout(self.norm(x))
        if self._has_narrow_embeddings:
            x = self.widen(x).astype(x.dtype)

        cache = []
        for index, layer_past in past.by_layer(config.layers):
            layer_read = read if index == config.layers - 1 else None
            layer = self.layer[index]
            x, entries = layers.call_layer(layer, x, tokens.mask, layer_read, layer_past)
            cache.append(entries)
        return x, tuple(cache)

    def project(self, states: Array) -> Array:
        """Returns the masked-LM logits of the states."""
        return self.head(states, self.words.embedding)

    @property
    def _has_narrow_embeddings(self) -> bool:
        """ELECTRA's embeddings may have another width than its layers."""
        return self.config.embedding_width not in (None, self.config.width)


class _BertLayer(nn.Module):
    """Applies attention and an MLP, each followed by a LayerNorm."""

    config: TransformerConfig

    @nn.compact
    def __call__(
        self, x: Array, mask: Array, read: Array | None, past: Past
    ) -> tuple[Array, LayerCache]:
        config = self.config
        dropout = Dropout(config.dropout)
        attention = Attention(config, name="attention")

        # All tokens give keys and values, but only those that are read go on.
        entries = attention.entries(x, past)
        x = layers.select_tokens(x, read)
        mask = layers.select_tokens(mask, read)
        attended = attention(x, entries, mask)
        x = Norm(config, name="attention_norm")(x + dropout(attended))

        expanded = Dense(config, config.mlp_width, name="expand")(x)
        contracted = Dense(config, config.width, name="contract")(layers.gelu(expanded))
        x = Norm(config, name="mlp_norm")(x + dropout(contracted))
        return x, entries


def _read_config(description: Description) -> TransformerConfig:
    return TransformerConfig(
        vocab_size=description.get("vocab_size", 30522),
        width=description.get("hidden_size", 768),
        layers=description.get("num_hidden_layers", 12),
        heads=description.get("num_attention_heads", 12),
        mlp_width=description.get("intermediate_size", 3072),
        positions=description.get("max_position_embeddings", 512),
        segments=description.get("type_vocab_size", 2),
        norm_epsilon=description.get("layer_norm_eps", 1e-12),
        dropout=description.get("hidden_dropout_prob", 0.1),
        attention_dropout=description.get("attention_probs_dropout_prob", 0.1),
    )


def naming(*, body: str, transform: str, norm: str, bias: str, decoder: str) -> Naming:
    """Returns the naming of a checkpoint that has BERT's modules under the prefix `body`.

    The other arguments name the modules of its masked-LM head: the dense layer, the LayerNorm, the
    one that holds the output's bias, and the output layer, which is tied to the word embeddings.
    """
    layer = f"{body}.encoder.layer.{{}}"
    return Naming(
        modules={
            "words": f"{body}.embeddings.word_embeddings",
            "positions": f"{body}.embeddings.position_embeddings",
            "segments": f"{body}.embeddings.token_type_embeddings",
            "norm": f"{body}.embeddings.LayerNorm",
            "widen": f"{body}.embeddings_project",
            "layer_{}.attention.query": f"{layer}.attention.self.query",
            "layer_{}.attention.key": f"{layer}.attention.self.key",
            "layer_{}.attention.value": f"{layer}.attention.self.value",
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
        # These are the modules of next-sentence prediction, and buffers of indices.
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
