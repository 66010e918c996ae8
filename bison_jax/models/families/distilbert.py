"""DistilBERT (Sanh et al., 2019) is BERT without segments, under other names."""

from dataclasses import replace

from bison_jax.models.families import bert
from bison_jax.models.families.base import Description
from bison_jax.models.layers import TransformerConfig
from bison_jax.models.weights import Naming

_LAYER = "distilbert.transformer.layer.{}"
_DEFAULTS = {"n_layers": 6}  # where they differ from BERT's
# This maps the keys of DistilBERT's config.json to BERT's.
_BERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}


def _read_config(description: Description) -> TransformerConfig:
    description = _DEFAULTS | description
    bert_description = {_BERT_KEYS.get(key, key): value for key, value in description.items()}
    config = bert.BERT.read_config(bert_description)
    return replace(config, segments=0, norm_epsilon=1e-12)


DISTILBERT = replace(
    bert.BERT,
    title="DistilBERT",
    example="distilbert/distilbert-base-uncased",
    read_config=_read_config,
    required={"activation": "gelu", "tie_word_embeddings": True},
    naming=Naming(
        modules={
            "words": "distilbert.embeddings.word_embeddings",
            "positions": "distilbert.embeddings.position_embeddings",
            "norm": "distilbert.embeddings.LayerNorm",
            "layer_{}.attention.query": f"{_LAYER}.attention.q_lin",
            "layer_{}.attention.key": f"{_LAYER}.attention.k_lin",
            "layer_{}.attention.value": f"{_LAYER}.attention.v_lin",
            "layer_{}.attention.output": f"{_LAYER}.attention.out_lin",
            "layer_{}.attention_norm": f"{_LAYER}.sa_layer_norm",
            "layer_{}.expand": f"{_LAYER}.ffn.lin1",
            "layer_{}.contract": f"{_LAYER}.ffn.lin2",
            "layer_{}.mlp_norm": f"{_LAYER}.output_layer_norm",
            "head.transform": "vocab_transform",
            "head.norm": "vocab_layer_norm",
            "head": "vocab_projector",
        },
        tied={"vocab_projector.weight": "distilbert.embeddings.word_embeddings.weight"},
        body="distilbert",
        unused=r"distilbert\.embeddings\.position_ids",
    ),
    model_class="DistilBertForMaskedLM",
    tokenizer_class="DistilBertTokenizer",
    layers_key="n_layers",
)
