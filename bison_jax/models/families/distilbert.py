"""DistilBERT (Sanh et al., 2019): BERT without segments, under other names."""

from dataclasses import replace

from bison_jax.models.families import bert
from bison_jax.models.families.base import Description
from bison_jax.models.layers import TransformerConfig
from bison_jax.models.weights import PROJECTIONS, Naming

_LAYER = "distilbert.transformer.layer.{}"
_BERTS_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "dropout": "hidden_dropout_prob",
    "attention_dropout": "attention_probs_dropout_prob",
}


def _read_config(description: Description) -> TransformerConfig:
    renamed = {_BERTS_KEYS.get(key, key): x for key, x in ({"n_layers": 6} | description).items()}
    return replace(bert.BERT.read_config(renamed), segments=0, norm_epsilon=1e-12)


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
            **{f"layer_{{}}.attention.{p}": f"{_LAYER}.attention.{p[0]}_lin" for p in PROJECTIONS},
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
