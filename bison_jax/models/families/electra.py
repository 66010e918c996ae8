"""ELECTRA (Clark et al., 2020) is BERT, with embeddings that may be narrower than its layers.

Only its generator has a masked-LM head. The discriminator, which is the usual one, gets a new head.
"""

from dataclasses import replace

from bison_jax.models.families import bert
from bison_jax.models.families.base import Description
from bison_jax.models.layers import TransformerConfig

# These are the defaults that differ from BERT's.
_DEFAULTS = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 1024}


def _read_config(description: Description) -> TransformerConfig:
    config = bert.BERT.read_config(_DEFAULTS | description)
    return replace(config, embedding_width=description.get("embedding_size", 128))


ELECTRA = replace(
    bert.BERT,
    title="ELECTRA",
    example="google/electra-small-discriminator",
    read_config=_read_config,
    naming=bert.naming(
        body="electra",
        transform="generator_predictions.dense",
        norm="generator_predictions.LayerNorm",
        bias="generator_lm_head",
        decoder="generator_lm_head",
    ),
    model_class="ElectraForMaskedLM",
)
